"""A template's values, with stand-ins for what is not the same in each attempt at a run, or is not to be stored."""

import copy
import enum
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from runner.config.copies import create
from runner.config.keys import Config, leaves, map_text, ours, section
from runner.config.secrets import Secrets, looks_secret, mask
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


@dataclass
class Notes:
    """What resolving has come across."""

    reveal: bool = False
    stand_ins: int = 0
    secrets: dict[str, None] = field(default_factory=dict)


def _notes(root: Any) -> Notes:
    return OmegaConf.get_cache(root)[_NOTES][()]  # type: ignore[no-any-return]


def _secret(name: Any) -> str:
    if str(name) not in os.environ:
        raise KeyError(f"The environment variable {name} is not set")
    return os.environ[str(name)]


def _masked(name: Any, real: Callable[[], Any], notes: Notes) -> Any:
    notes.stand_ins += 1
    notes.secrets[str(name)] = None
    return real() if notes.reveal else mask(str(name))


def _secret_stand_in(name: Any, *, _root_: Container) -> Any:
    return _masked(name, lambda: OmegaConf.create({"own": f"${{secret:{name}}}"}).own, _notes(_root_))


def _env_stand_in(name: Any, *default: Any, _root_: Container) -> Any:
    if looks_secret(str(name)):
        return _masked(name, lambda: oc.env(name, *default), _notes(_root_))
    return oc.env(name, *default)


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
        try:
            return plain(entry_at(self._root, address))
        except (OmegaConfBaseException, TypeError) as error:
            if self._section not in (None, address[0]):
                return written
            raise self._refusal(".".join(map(str, address)), error) from None

    def _refusal(self, key: str, error: Exception) -> RunnerError:
        key, cause = getattr(error, "full_key", None) or key, str(error).splitlines()[0]
        if isinstance(error, MissingMandatoryValue):
            return RunnerError(f"{key} has no value. Give one, as in {key}=VALUE")
        if missing := re.search(r"Interpolation key '(.*)' not found", cause):
            cause += f". {suggest(missing[1], dict(leaves(self._template)))}"
        elif self._section is None and re.search("Unsupported interpolation|[Ee]nvironment variable", cause):
            cause += REGISTER_EARLIER
        return RunnerError(f"{key}: {cause}")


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


def secrets_in(template: Config) -> Secrets:
    resolution = Resolution(template)
    if _SECRET_CALLS.search(repr(template)):
        map_references(resolution.value, template)
    return Secrets(tuple(resolution.notes.secrets))


def place(config: Config, folder: str) -> Config:
    return dict(map_text(lambda text: text.replace(RUN_DIR, folder), config))
