"""When two configs are one run's, although they differ: `directory.ignore` and `directory.assume`."""

import fnmatch
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from runner.config.keys import Config, leaves, map_text
from runner.errors import RunnerError
from runner.files import strict
from runner.spelling import KEY

_RULE_KEYS = ("ignore", "assume")
PROJECT_DIR = "<project>"


def portable(value: Any, project: Path) -> Any:
    """`value` with a stand-in for the project's folder, so that it is the same once that is renamed."""
    if isinstance(value, PurePath):
        return type(value)(portable(str(value), project))
    if len(project.parts) < 2 or str(project) not in repr(value):
        return value
    pattern = re.compile(rf"(?<![\w.-]){re.escape(str(project))}(?![^/,:\s])")
    return map_text(lambda text: pattern.sub(PROJECT_DIR, text), value)


def spelt(value: Any) -> str:
    """Equal for values that are, in type too: 1, 1.0 and true are three."""
    return json.dumps(strict(value), sort_keys=True, default=str, ensure_ascii=False)


@functools.lru_cache(maxsize=4096)
def _ignores(patterns: tuple[str, ...], key: str) -> bool:
    return any(fnmatch.fnmatchcase(f"{key}.", f"{each}.*") for each in patterns)


@dataclass(frozen=True)
class Rules:
    ignore: tuple[str, ...] = ()
    assume: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""

    @classmethod
    def of(cls, node: Any) -> "Rules":
        """From the config's `directory`."""
        ignore, assume = (node.get(key) if isinstance(node, Mapping) else None for key in _RULE_KEYS)
        ignore = [ignore] if isinstance(ignore, str) else ignore or []
        if not isinstance(ignore, list) or not all(isinstance(key, str) for key in ignore):
            raise RunnerError(
                f"{KEY}directory.ignore must be a list of keys, as in [workers, trainer.devices], not {ignore!r}"
            )
        if not isinstance(assume, Mapping | None):
            raise RunnerError(f"{KEY}directory.assume must give values by key, as in {{dropout: 0.0}}, not {assume!r}")
        return cls(tuple(ignore), dict(leaves(assume or {})))

    def __bool__(self) -> bool:
        return bool(self.ignore or self.assume)

    def node(self) -> Config:
        return {"ignore": list(self.ignore), "assume": self.assume}

    def ignores(self, key: str) -> bool:
        """A key stands for those below it too, and may have wildcards."""
        return _ignores(self.ignore, key)

    def without_ignored(self, tree: Any, above: str = "") -> Any:
        if not isinstance(tree, dict) or not self.ignore:
            return tree
        kept = ((key, value) for key, value in tree.items() if not self.ignores(f"{above}{key}"))
        return {key: self.without_ignored(value, f"{above}{key}.") for key, value in kept}

    def settled(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A run's dotted parameters with what is assumed, and less what is ignored."""
        lacking = {
            key: value
            for key, value in self.assume.items()
            if key not in params and not any(other.startswith(f"{key}.") for other in params)
        }
        everything = {**params, **lacking}
        # An empty section is a value, until a key joins it.
        filled = {key for key, value in params.items() if value == {} and any(k.startswith(f"{key}.") for k in lacking)}
        return {key: value for key, value in everything.items() if key not in filled and not self.ignores(key)}
