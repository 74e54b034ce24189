"""What the names that `run.ignore` was given stand for."""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from runner.state.finding import is_model
from runner.state.graph import parts
from runner.state.graph.kinds import PAIRS, Globals, inner_module, kind_of

_STEP = re.compile(r"\.(\w+)|\[([^\]]+)\]")


def is_ignored(path: str, names: Iterable[str]) -> bool:
    """`self.cache` also stands for the `cache` of an object that has another name."""
    inner = "self" + re.sub(r"^[^.\[]*", "", path)
    return any(
        each == name or each.startswith((f"{name}.", f"{name}["))
        for name in names
        for each in (path, inner)[: 1 + (name != "self")]
    )


class Ignored:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.objects: set[int] = set()
        """The ids of what ignored variables hold, which a closure may reach too."""
        self._keys: dict[int, set[Any]] = {}

    def keys_of(self, objects: Sequence[Any]) -> list[Collection[Any]]:
        if type(objects[0]) is Globals:
            return [self.names] * len(objects)
        return [self._keys.get(id(each), ()) for each in objects] if self._keys else []

    def resolve(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._keys, self.objects = defaultdict(set), set()
        for root, value in roots if self.names else ():
            for name in self.names:
                start = re.split(r"[.\[]", name)[0]
                if name == root and not is_model(value):
                    self.objects.add(id(value))
                elif start in (root, "self") and name != start:
                    with contextlib.suppress(ValueError, SyntaxError):
                        self._follow(value, [a or ast.literal_eval(b) for a, b in _STEP.findall(name)])

    def _follow(self, value: Any, steps: list[Any]) -> None:
        for step in steps[:-1]:
            children: Mapping[Any, Any] = {k: v for _, k, v in parts.children(inner_module(value))}
            value = children.get(step, children.get("_modules", {}).get(step))
        if steps and min(kind_of(type(value)).sections, default=PAIRS + 1) <= PAIRS:
            self._keys[id(inner_module(value))].add(steps[-1])
