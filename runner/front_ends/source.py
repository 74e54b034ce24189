"""Hydra's view of a config folder, reading files as editors really save them."""

import builtins
import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import yaml_text
from runner.config.copies import Original, create
from runner.config.keys import GROUPS
from runner.config.template import MOST_VALUES
from runner.errors import RunnerError
from runner.snapshot.sources import BUNDLED

SCHEME = "runner"
PROJECT = "project"
OURS = "exact-runner"
SETTINGS = "runner/settings"
"""Under `runner.main`, the config that holds the defaults of the runner's keys."""
MOST_BYTES = 2**20
_SUFFIXES = (".yaml", ".yml")
_PACKAGE = re.compile(r"(?:[ \t]*(?:#.*|---[ \t]*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")  # Above the first key.
_ODD_SPACE = re.compile("^[ \t-]*[\xa0\u200b\u3000]|^[^#'\"\n]*:[\xa0\u200b\u3000]|\\d[\xa0\u200b]+$", re.MULTILINE)


def _is_in_text(content: str, index: int) -> bool:
    """Whether a character stands in a quoted or block scalar, where any is meant."""
    with contextlib.suppress(yaml.YAMLError):
        texts = (token for token in yaml.scan(content) if isinstance(token, yaml.ScalarToken) and token.style)
        marks = ((token.start_mark, token.end_mark) for token in texts)
        return any(start and end and start.index <= index < end.index for start, end in marks)
    return False


def _text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise RunnerError(
            f"{path} is larger than a config's limit of 1 MiB. Keep data in a file that the config names."
        )
    content = path.read_bytes()
    try:
        text = path.read_text(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RunnerError(f"{path}, line {line}: the file is not UTF-8. Save it as UTF-8.") from None
    # YAML would take these for part of a key or a value, and say nothing.
    if odd := next((match for match in _ODD_SPACE.finditer(text) if not _is_in_text(text, match.end() - 1)), None):
        line = text.count("\n", 0, odd.start()) + 1
        raise RunnerError(f"{path}, line {line}: there is a special space ({odd[0][-1]!a}). Type a plain one instead.")
    return text


def _expanded_size(node: yaml.Node, sizes: dict[int, float]) -> float:
    if id(node) not in sizes:
        sizes[id(node)] = float("inf")  # For a node that holds itself.
        items = [] if isinstance(node, yaml.ScalarNode) else node.value
        children = [part for item in items for part in (item if isinstance(item, tuple) else [item])]
        keys = sum(isinstance(item, tuple) for item in items)
        sizes[id(node)] = 1 - keys + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


@functools.lru_cache(maxsize=256)
def _parsed(path: Path, text: str) -> Original:
    """Hydra reads each file several times for one command, and changes what it is given."""
    return Original(_parse(path, text))


def _parse(path: Path, text: str) -> Any:
    try:
        node = yaml_text.compose(text)
        if node is not None and _expanded_size(node, {}) > MOST_VALUES:
            raise RunnerError(
                f"{path} expands to more than a config's limit of {MOST_VALUES:,} values. Check its aliases."
            )
        if isinstance(node, yaml.ScalarNode) and node.value:
            raise RunnerError(
                f"{path} holds one piece of text. Write `key: value` lines, with a space after each colon."
            )
        tree = None if node is None else yaml_text.construct(node)
        return create({} if tree is None else tree)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if "\t" in text:
            indents = set(re.findall(r"^[ \t]+(?=[^#\s])", text, re.MULTILINE))
            if len(set("".join(indents))) < 2:
                return _parse(path, text.replace("\t", "  "))
            error.problem = "the file is indented with both tabs and spaces. Use spaces only"
        where = f", line {mark.line + 1}" if mark else ""
        raise RunnerError(
            f"{path}{where}: {error.problem}" + (f" ({error.context})" if error.context else "")
        ) from None
    except RecursionError:
        raise RunnerError(f"{path} is nested too deeply for a config.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError) as error:
        raise RunnerError(f"{path}: {error}") from None


class TolerantSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def _files(self, name: str) -> list[Path]:
        names = [name] if name.endswith(".yml") else [name.removesuffix(".yaml") + suffix for suffix in _SUFFIXES]
        return [Path(self.path, each) for each in names if os.path.isfile(os.path.join(self.path, each))]

    def load_config(self, config_path: str) -> ConfigResult:
        path, *others = self._files(config_path)
        shown = Path(os.path.relpath(path)) if path.is_relative_to(Path.cwd()) else path
        if others:
            raise RunnerError(f"Both {shown} and {others[0].name} exist. Remove the one that is not meant.")
        try:
            text = _text(shown)
        except OSError as error:
            raise RunnerError(f"{shown} cannot be read: {error.strerror}") from None
        config, header = _parsed(shown, text).copy(), _PACKAGE.match(text)
        is_experiment = config_path.startswith("exp/")
        if is_experiment and not OmegaConf.is_dict(config):
            raise RunnerError(f"{shown} holds a list. An experiment is made of `key: value` lines.")
        if config_path.removesuffix(".yaml") == "config" and "runner" not in str(OmegaConf.select(config, "defaults")):
            raise RunnerError(
                f"{shown} takes the place of the runner's own primary config, so it must have `runner` in its\n"
                "  defaults list, as in `defaults: [runner, _self_]`. If it belongs to a script of your own, leave\n"
                "  it as it is, and put @runner.main there in the place of @hydra.main."
            )
        package = header[1] if header else "_global_" if is_experiment else None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return True  # A project need not have configs of its own.

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(os.path.join(self.path, config_path))

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        entries = (
            [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))] if folder.is_dir() else []
        )
        groups = {entry.name for entry in entries if entry.is_dir() and results_filter != ObjectType.CONFIG}
        options = {entry.stem for entry in entries if entry.suffix in _SUFFIXES and results_filter != ObjectType.GROUP}
        return sorted(groups | options)


class SectionSource(TolerantSource):
    """For `runner.main`: the runner's groups below `runner/`, its launchers, and none of its other configs."""

    @staticmethod
    def scheme() -> str:
        return "runner-section"

    def _bundled(self, name: str) -> str | None:
        first, _, rest = name.removesuffix(".yaml").partition("/")
        if first == "runner" and rest.partition("/")[0] in GROUPS:
            return rest
        return "runner" if name.removesuffix(".yaml") == SETTINGS else name if first == "hydra" else None

    def _files(self, name: str) -> builtins.list[Path]:
        return super()._files(bundled) if (bundled := self._bundled(name)) else []

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        if config_path.removesuffix(".yaml") == SETTINGS:
            # Code that has never met deterministic mode must not begin to raise.
            defaults = [each for each in result.config["defaults"] if each != "hydra_settings"]  # type: ignore[index]
            result.config["defaults"] = [{"seeding": "warn"} if "seeding" in each else each for each in defaults]  # type: ignore[index]
        return result

    def is_group(self, config_path: str) -> bool:
        return bool(bundled := self._bundled(config_path)) and super().is_group(str(bundled))

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        return super().list(bundled, results_filter) if (bundled := self._bundled(config_path)) else []


def add_sources(search_path: ConfigSearchPath, adopted: bool) -> None:
    """They go ahead of `--config-dir` and the `ConfigStore`, but under `runner.main` behind all of the project's."""
    bundled = f"{SectionSource.scheme() if adopted else SCHEME}://{BUNDLED / 'configs'}"
    sources = {OURS: bundled} if adopted else {PROJECT: f"{SCHEME}://{Path.cwd() / 'configs'}", OURS: bundled}
    has_dir = not adopted and any(element.provider == "command-line" for element in search_path.get_path())
    for provider, path in sources.items():
        search_path.prepend(provider, path, SearchPathQuery(provider="command-line" if has_dir else "schema"))
