"""A template's values, with stand-ins for what is not the same in each attempt at a run, or is not to be stored."""

import copy
import enum
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from runner.config.copies import create
from runner.config.keys import Config, leaves, map_text, ours, section
from runner.config.secrets import mask, reveal
from runner.config.variables import Variables, is_stored_as_it_is, may_be_secret
from runner.direction import usual_mode
from runner.errors import RunnerError, suggest

RUN_DIR = "<run_dir>"
"""What `${run_dir:}` resolves to until the folder is known, and so what the identity sees."""
NOW = "<now>"
REGISTER_EARLIER = (
    "\n  The config is composed before the entry's module is imported. Register resolvers and schemas, and load\n"
    "  .env files, in configs/__init__.py, or keep your own script and use @runner.main."
)
_HYDRA_FOLDERS = ("runtime.output_dir", "run.dir", "sweep.dir")
_SECRET_CALLS = re.compile(r"(?<!\\)\$\{\s*(oc\.env|secret)\s*:")
_CHANGING_CALLS = re.compile(r"(?<!\\)\$\{\s*(hydra|now|run_dir)\s*:")
_NOTES = "runner.notes"
_NAMES = (("name",), ("entry",), ("checkpoint", "monitor"), ("checkpoint", "mode"))
"""The runner's keys that are stored as they are, wherever they come from."""


@dataclass
class Notes:
    """What resolving has come across."""

    reveal: bool = False
    stand_ins: int = 0
    digests: Variables | None = None
    secrets: dict[str, None] = field(default_factory=dict)
    read: dict[str, None] = field(default_factory=dict)
    """All variables of `${oc.env:}`."""
    hidden: dict[str, None] = field(default_factory=dict)
    """Those among them whose text is in the last entry, and is not to be stored."""


def _notes(root: Any) -> Notes:
    return OmegaConf.get_cache(root)[_NOTES][()]  # type: ignore[no-any-return]


def _secret(name: Any) -> str:
    if str(name) not in os.environ:
        raise KeyError(f"The environment variable {name} is not set")
    return os.environ[str(name)]


def _secret_stand_in(name: Any, *, _root_: Container) -> Any:
    notes = _notes(_root_)
    notes.stand_ins += 1
    notes.secrets[str(name)] = None
    return OmegaConf.create({"own": f"${{secret:{name}}}"}).own if notes.reveal else mask(str(name))


def _env_stand_in(name: Any, *default: Any, _root_: Container) -> Any:
    notes, value = _notes(_root_), oc.env(name, *default)
    notes.read[name] = None
    if name not in os.environ or is_stored_as_it_is(name, os.environ[name]):
        return value
    notes.hidden[name] = None
    return notes.digests.stand_in(name) if notes.digests else value


def _folder_stand_in(*_: Any, _root_: Container) -> str:
    _notes(_root_).stand_ins += 1
    return RUN_DIR


def _hydra_stand_in(path: str, *, _root_: Container) -> Any:
    from hydra.core.hydra_config import HydraConfig

    if path == "sweep.subdir":
        return "."
    if path in _HYDRA_FOLDERS:
        return _folder_stand_in(_root_=_root_)
    return OmegaConf.select(HydraConfig.get(), path)  # type: ignore[arg-type]


def _now_stand_in(pattern: str, *, _root_: Container) -> Any:
    _notes(_root_).stand_ins += 1
    return OmegaConf.create({"own": f"${{now:'{pattern}'}}"}).own if _notes(_root_).reveal else NOW


def register_resolvers() -> None:
    stand_ins = {"secret": _secret_stand_in, "oc.env": _env_stand_in, "run_dir": _folder_stand_in}
    for name, function in (stand_ins | {"hydra": _hydra_stand_in, "now": _now_stand_in}).items():
        OmegaConf.register_new_resolver(f"runner.{name}", function, replace=True)  # type: ignore[arg-type]
    OmegaConf.register_new_resolver("run_dir", lambda *_: RUN_DIR, replace=True)
    if not OmegaConf.has_resolver("secret"):  # A project's own stays, and is masked all the same.
        OmegaConf.register_new_resolver("secret", _secret)


def plain(value: Any) -> Any:
    """A resolved value as YAML's own types. A resolver may return any object, for which this raises TypeError."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, PurePath):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    raise TypeError(f"a resolver gives a {type(value).__name__}, which a config cannot store")


class Resolution:
    """Resolves a template's entries one by one.

    Hydra resolves an entry only when the program reads it. So under `runner.main` one that fails is no error here,
    and stands for itself as it is written.
    """

    def __init__(self, template: Config, reveal: bool = False, cached: DictConfig | None = None) -> None:
        self.notes = Notes(reveal)
        self._template, self._section, self._cached = template, section(template), cached
        self._root: Any = None

    def _stand_in(self, text: str) -> str:
        text = _SECRET_CALLS.sub(r"${runner.\1:", text)
        return _CHANGING_CALLS.sub(r"${runner.\1:", text) if self._section else text

    def value(self, address: tuple[Any, ...], written: str) -> Any:
        if self._root is None:  # Making it takes milliseconds, and many configs have no reference.
            self._root = create(map_text(self._stand_in, self._template))
            if self._cached is not None:
                OmegaConf.copy_cache(self._cached, self._root)
            OmegaConf.get_cache(self._root)[_NOTES] = {(): self.notes}
        self.notes.hidden = {}
        try:
            value = plain(entry_at(self._root, address))
        except (OmegaConfBaseException, TypeError) as error:
            if self._section not in (None, address[0]):
                return written
            raise self._refusal(".".join(map(str, address)), error) from None
        doubtful = next(filter(may_be_secret, self.notes.hidden), None)
        if self._section in (None, address[0]) and address[bool(self._section) :] in _NAMES:
            if doubtful:
                raise RunnerError(
                    f"{'.'.join(address)} is stored and shown as it is, and {doubtful} looks like a secret.\n"
                    f"  Read another variable there, or write ${{secret:{doubtful}}}."
                )
            self.notes.hidden = {}
        elif not doubtful and self.notes.hidden and not _has_text(value):
            self.notes.hidden = {}
        self.notes.stand_ins += len(self.notes.hidden)
        return value

    def _refusal(self, key: str, error: Exception) -> RunnerError:
        key, cause = getattr(error, "full_key", None) or key, str(error).splitlines()[0]
        if isinstance(error, MissingMandatoryValue):
            return RunnerError(f"{key} has no value. Give one, as in {key}=VALUE")
        if missing := re.search(r"Interpolation key '(.*)' not found", cause):
            cause += f". {suggest(missing[1], dict(leaves(self._template)))}"
        elif self._section is None and re.search("Unsupported interpolation|[Ee]nvironment variable", cause):
            cause += REGISTER_EARLIER
        return RunnerError(f"{key}: {cause}")


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes | PurePath)


def entry_at(tree: Any, address: tuple[Any, ...]) -> Any:
    for step in address:
        tree = tree[step]
    return tree


def map_references(function: Callable[[tuple[Any, ...], str], Any], tree: Any, address: tuple[Any, ...] = ()) -> Any:
    """A copy in which `function` has replaced each entry that is no plain value, given its address and its text."""
    if isinstance(tree, dict):
        return {key: map_references(function, value, (*address, key)) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_references(function, value, (*address, index)) for index, value in enumerate(tree)]
    return function(address, tree) if isinstance(tree, str) and ("${" in tree or tree == "???") else copy.copy(tree)


def resolve(template: Config, reveal: bool = False) -> Config:
    """With `reveal`, secrets and the time have their true values."""
    config: Config = map_references(Resolution(template, reveal).value, template)
    policy = ours(config).get("checkpoint")
    if isinstance(policy, dict) and "mode" in policy:
        if policy["mode"] is None and isinstance(policy.get("monitor"), str):
            policy["mode"] = usual_mode(policy["monitor"])
        elif isinstance(policy["mode"], str) and str(policy.get("_target_")).startswith("runner."):
            policy["mode"] = policy["mode"].lower()
    return config


def _notes_on(template: Config) -> tuple[Notes, dict[tuple[Any, ...], list[str]]]:
    """Also the entries that hold text from the environment, each with those variables."""
    resolution = Resolution(template)
    hidden: dict[tuple[Any, ...], list[str]] = {}

    def look(address: tuple[Any, ...], text: str) -> None:
        resolution.value(address, text)
        if resolution.notes.hidden:
            hidden[address] = list(resolution.notes.hidden)

    if _SECRET_CALLS.search(repr(template)):
        map_references(look, template)
    return resolution.notes, hidden


def variables_read(template: Config) -> list[str]:
    return list(_notes_on(template)[0].read)


def variables_hidden(template: Config) -> tuple[list[str], list[str]]:
    """The variables whose text is not stored: those of `${secret:}`, and those of `${oc.env:}`."""
    notes, hidden = _notes_on(template)
    return list(notes.secrets), list(dict.fromkeys(name for names in hidden.values() for name in names))


def stored_form(template: Config, project: Path, config: Config | None = None) -> Config:
    """The resolved `config` as it is hashed and stored, with digests for text from the environment."""
    config = resolve(template) if config is None else config
    if not (hidden := _notes_on(template)[1]):
        return config
    config, resolution = copy.deepcopy(config), Resolution(template)
    resolution.notes.digests = variables = Variables(str(ours(config)["entry"]), project)
    for address, names in hidden.items():
        value = entry_at(config, address)
        try:
            stored = resolution.value(address, "")
        except RunnerError:
            stored = None
        if reveal(stored) != reveal(value) or stored == value:
            stored = _computed_from(value, names, variables)
        entry_at(config, address[:-1])[address[-1]] = stored
    return config


def _computed_from(value: Any, names: list[str], variables: Variables) -> Any:
    """For a value that a resolver has made of those variables, in which their text need not stand."""
    if isinstance(value, dict):
        return {key: _computed_from(item, names, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_computed_from(item, names, variables) for item in value]
    if not _has_text(value) and not any(map(may_be_secret, names)):
        return value
    stand_ins = "".join(map(variables.stand_in, names))
    return stand_ins if reveal(stand_ins) == value else f"{stand_ins}#{variables.digest('', repr(value))}"


def place(config: Config, folder: str) -> Config:
    return dict(map_text(lambda text: text.replace(RUN_DIR, folder), config))
