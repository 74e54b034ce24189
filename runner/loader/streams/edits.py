"""What the loop, and not reading, has changed in a stream that is read in place.

No checkpoint holds such a stream's attributes, since reading it again changes them too. So the witness compares these.
"""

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


def _items(value: Any) -> Any:
    """The contents of what is small enough to look into at each batch."""
    if type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided):
        return enumerate(value.tolist()) if value.ndim == 1 and len(value) <= _SMALL else ()
    if type(value) in (list, tuple, dict) and len(value) <= _SMALL:
        pairs = value.copy().items() if type(value) is dict else enumerate(value)
        return [pair for pair in pairs if type(pair[0]) in (int, str)]
    return ()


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
            waiting += (each for held in vars(value).values() for each in (held, *dict(_items(held)).values()))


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

    def _now(self) -> dict[tuple[Any, ...], Any]:
        found: dict[tuple[Any, ...], Any] = {}
        for holder, attributes in self._holders.items():
            for name, value in attributes.copy().items():
                found[holder, name] = value
                for key, item in _items(value):
                    found[holder, name, key] = item
        return found

    def __enter__(self) -> None:
        left, now = self._left, self._now()
        changed = [key for key, value in now.items() if left.get(key, _GONE) is not value]
        changed = [key for key in changed if not atoms.are_equal(left.get(key, _GONE), now[key])]
        self.paths.update(f"{holder}.{name}" for holder, name, *_ in (*changed, *left.keys() - now.keys()))

    def __exit__(self, *error: object) -> None:
        self._left = self._now()

    def values(self) -> dict[str, Any]:
        """Today's value of each attribute that the loop has ever changed."""
        with self:
            places = {path: path.split(".", 1) for path in sorted(self.paths)}
            return {path: self._holders.get(holder, {}).get(name, _GONE) for path, (holder, name) in places.items()}
