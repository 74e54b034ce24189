"""What the loop, and not reading, has changed in a stream that is read in place.

No checkpoint holds such a stream's attributes, since reading it again changes them too. So the witness compares these.
"""

import operator
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from runner.state.graph import atoms, project
from runner.state.graph.kinds import is_instance

_SMALL = 64
_GONE = "<deleted>"


def _with_items(value: Any) -> tuple[Any, ...]:
    """It, and its contents if it is small enough to look into at each batch."""
    cls = type(value)
    if cls is np.ndarray or (cls is torch.Tensor and value.is_cpu and value.layout == torch.strided):
        return (value, *value.tolist()) if value.ndim == 1 and len(value) <= _SMALL else (value,)
    if cls in (list, tuple, dict) and len(value) <= _SMALL:
        return (value, *value, *value.values()) if cls is dict else (value, *value)
    return (value,)


def _are_same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(atoms.are_equal, old, new)))


def _own_objects(stream: Any) -> Iterator[Any]:
    """The streams and the project's objects that a stream is made of. Those in a long container are its data."""
    waiting, seen = deque([stream]), set()
    while waiting:
        value = waiting.popleft()
        if id(value) in seen or not is_instance(value) or isinstance(value, torch.nn.Module):
            continue
        seen.add(id(value))
        is_own = project.owns_module(type(value).__module__)
        if (is_own or isinstance(value, IterableDataset)) and hasattr(value, "__dict__"):
            yield value
            waiting += (each for held in vars(value).values() for each in _with_items(held))


class Edits:
    """A block in which the loader itself uses the stream."""

    def __init__(self, stream: Any) -> None:
        self.paths: set[str] = set()
        self._holders: dict[str, dict[str, Any]] = {}
        counts = Counter[str]()
        for part in _own_objects(stream):
            counts[name := type(part).__name__] += 1
            self._holders[name if counts[name] == 1 else f"{name} {counts[name]}"] = vars(part)
        self._left = self._now()

    def _now(self) -> dict[tuple[str, str], tuple[Any, ...]]:
        holders = self._holders.items()
        return {(holder, name): _with_items(value) for holder, own in holders for name, value in own.copy().items()}

    def __enter__(self) -> None:
        left, now = self._left, self._now()
        for holder, name in left | now:
            if not _are_same(left.get((holder, name), ()), now.get((holder, name), ())):
                self.paths.add(f"{holder}.{name}")

    def __exit__(self, *error: object) -> None:
        self._left = self._now()

    def values(self) -> dict[str, Any]:
        """Today's value of each attribute that the loop has ever changed."""
        with self:
            places = {path: path.split(".", 1) for path in sorted(self.paths)}
            return {path: self._holders.get(holder, {}).get(name, _GONE) for path, (holder, name) in places.items()}
