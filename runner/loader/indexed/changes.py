"""Notices that the experiment has changed what a dataset reads, of which each worker holds an old copy."""

import contextlib
import ctypes
import functools
import operator
from collections import deque
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

import numpy as np
import torch

from runner.loader.reach import Reach, Snapshot, namespace
from runner.state.graph import atoms, memory, parts
from runner.state.graph.baseline import Baseline
from runner.state.graph.kinds import Globals

_MOST_BYTES = 2**17
"""Of the arrays that are compared for each batch."""
_LONGEST_SHIFT = 1024


def _ends(container: Any) -> tuple[int, ...]:
    is_indexed = type(container) in (list, deque) and container
    return (len(container), id(container[0]), id(container[-1])) if is_indexed else (len(container),)


class QuickChanges:
    """Those that can be looked for at each batch."""

    def __init__(self, reach: Reach) -> None:
        self._snapshot = snapshot = Snapshot(reach, with_tables=True)
        self.noticed: set[int] = set()
        """The ids of the arrays and long containers in which `found` has last seen a change."""
        self.watched = snapshot.watched
        self._readers: list[tuple[Any, Callable[[], Any]]] = []
        room = _MOST_BYTES
        for array in snapshot.arrays:
            if isinstance(array, torch.Tensor):
                if memory.has_values(array) and not array.is_inference():
                    self._readers.append((array, functools.partial(getattr, array, "_version")))
            elif array.nbytes <= room:
                room -= array.nbytes
                self._readers.append((array, array.tobytes))
        for value in reach.objects:
            if isinstance(value, ctypes._SimpleCData):  # As in a `multiprocessing.Value`.
                self._readers.append((value, functools.partial(bytes, value)))
        for table in reach.tables.values():
            if id(table.container) not in self.watched:
                self._readers.append((table.container, functools.partial(_ends, table.container)))
        for name in sorted(reach.names & {"step", "epoch"}):
            self._readers += [(run, functools.partial(getattr, run, name, None)) for run in reach.runs]
        self._reads = [read for _, read in self._readers]
        self._readings = list(map(operator.call, self._reads))

    def found(self) -> bool:
        """Whether there is one since the last call."""
        replaced, readings = self._snapshot.replaced(), list(map(operator.call, self._reads))
        if readings == self._readings:
            return bool(replaced) and not all(atoms.are_equal(*pair) for pair in replaced)
        pairs, self._readings = zip(self._readings, readings, strict=True), readings
        self.noticed = {id(value) for (value, _), (was, now) in zip(self._readers, pairs, strict=True) if was != now}
        return True


def _hidden(value: Any) -> Collection[str]:
    """A reach has chosen among the variables of modules and classes already."""
    if type(value) is Globals:
        return value.names
    return vars(value) if isinstance(value, type) else ("grad",) if isinstance(value, torch.Tensor) else ()


def _is_read_only(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.flags.writeable or value.dtype.hasobject:
        return False
    return value.base is None or isinstance(value.base, bytes) or _is_read_only(value.base)


def _is_shared_memory(value: Any) -> bool:
    """The workers may have written to it themselves, as to a cache."""
    if isinstance(value, torch.Tensor) and (not value.is_cpu or value.is_shared()):
        return value.is_cpu
    with contextlib.suppress(TypeError):
        is_array = isinstance(value, np.ndarray | torch.Tensor)
        address = memory.placement([value]).addresses[0] if is_array else ctypes.addressof(value)
        return any(each.is_shared for each in memory.regions() if int(address) in each.addresses)
    return False


def _differ_only_at_the_ends(old: list[Any], new: list[Any]) -> bool:
    """As after `append`, `pop` or `popleft`."""
    shifts = range(1, min(len(old) - 1, _LONGEST_SHIFT))
    return any(all(map(atoms.are_equal, islice(old, n, len(old) - 1), islice(new, 1, None))) for n in shifts)


class Changes:
    """All of them, by a whole comparison."""

    def __init__(self, roots: dict[str, Any], reach: Reach) -> None:
        variables = {path: namespace(owner).get(name) for path, (owner, name) in reach.variables.items()}
        sealed = {*map(id, reach.generators.values()), *map(id, filter(_is_read_only, reach.data.values()))}
        self._baseline = Baseline(
            roots | variables | reach.data, hidden=lambda own: list(map(_hidden, own)), sealed=sealed
        )

    def found(self, quick: QuickChanges | None) -> tuple[bool, list[str]]:
        """Whether there is any, and the paths of a few that may be older than what `quick` has just found."""
        changes = self._baseline.differences()
        nodes = sorted({*changes.edited, *changes.rewritten, *changes.toggled, *changes.recast, *changes.unreadable})
        missed = (node for node in nodes if self._was_missed(node, changes.edited.get(node, []), quick))
        return bool(nodes), list(map(self._baseline.spell, islice(missed, 3)))

    def _was_missed(self, node: int, sections: list[int], quick: QuickChanges | None) -> bool:
        group, row = self._baseline.group_of(node)
        value = group.objects[row]
        if quick is None or id(value) not in quick.noticed:
            return not (quick and id(value) in quick.watched) and not _is_shared_memory(value)
        return not all(
            _differ_only_at_the_ends(group.blocks[each].of(row)[1], parts.read(group.kind, each, [value]).values)
            for each in sections
        )
