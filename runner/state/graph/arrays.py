"""The tensors and arrays of a patch. Those that shared memory share it again, and many small ones are stacked."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.state import sharded
from runner.state.digest import digest
from runner.state.graph import memory
from runner.state.graph.baseline import Baseline
from runner.state.graph.memory import Array, Layout

_MANY, _SMALL, _AT_ONCE, _ALIGNMENT = 64, 2**16, 4096, 16
_OWN_DEVICE = "device"


def numbers(values: Any) -> Any:
    """Whole numbers as a checkpoint holds them best."""
    values = np.asarray(values, np.int64)
    return values.tolist() if len(values) < 256 else torch.from_numpy(values.astype(np.int32))


def as_array(saved: Any) -> np.ndarray:
    return np.asarray(saved.numpy() if isinstance(saved, Tensor) else saved, np.int64)


class Spans:
    """The memory of a baseline's arrays, less that which they have left."""

    def __init__(self, baseline: Baseline, moved: Collection[int]) -> None:
        groups = [group for group in baseline.arrays() if not group.in_set]
        rows = [(*g.placement.spans(), g.first + np.arange(len(g.objects)), g.placement.addresses) for g in groups]
        starts, ends, nodes, addresses = np.concatenate([np.array([[-1], [-1], [-1], [1]]), *map(np.array, rows)], 1)
        order = np.flatnonzero((addresses != 0) & ~np.isin(nodes, list(moved)))
        order = order[np.argsort(starts[order], kind="stable")]
        self._starts, self._ends, self._nodes = starts[order], ends[order], nodes[order]
        is_furthest = np.diff(np.maximum.accumulate(self._ends), prepend=-2) > 0
        self._furthest = np.maximum.accumulate(np.where(is_furthest, np.arange(len(order)), 0))

    def around(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each span the node that holds it, or -1, and its offset there."""
        best = self._furthest[np.searchsorted(self._starts, starts, "right") - 1]
        is_inside = (self._ends[best] >= ends) & (ends > starts)
        return np.where(is_inside, self._nodes[best], -1), starts - self._starts[best]


class ArrayWriter:
    def __init__(self, device: torch.device, keep: Callable[[Tensor], Any]) -> None:
        """`keep` stores a tensor, and gives what finds it again."""
        self._device, self._keep = str(device), keep
        self._layouts: dict[Layout, int] = {}
        self._arrays: list[Array] = []
        self._found: list[Layout] = []
        self._columns: list[Any] = []
        self._learning: dict[int, list[int]] = {}

    def learning(self, first: int) -> list[int]:
        """The rows of those that require a gradient, among the arrays that were added from `first` on."""
        return self._learning[first]

    def add(self, arrays: list[Array], first: int, is_free: np.ndarray) -> None:
        """Of one class. The memory of those that are not free is part of the baseline."""
        placement, at = memory.placement(arrays), first + np.arange(len(arrays))
        self._arrays += arrays
        learns = np.take([each.learns for each in placement.distinct], placement.which)
        self._learning[first] = np.flatnonzero(learns).tolist()
        self._found += placement.layouts()
        which = np.array(list(map(self._layout, placement.distinct)))[placement.which]
        is_free = is_free & (placement.addresses != 0)
        self._columns.append(np.array([*placement.spans(), at, is_free, which, np.full(len(at), first)]))

    def _layout(self, layout: Layout) -> int:
        return self._layouts.setdefault(layout, len(self._layouts))

    def finish(self, spans: Callable[[], Spans], built: Callable[[int], int]) -> dict[str, Any]:
        """`built` gives the number of a node of the baseline. All numbers are still the encoder's."""
        starts, ends, at, is_free, which, firsts = np.concatenate([np.empty((6, 0), np.int64), *self._columns], 1)
        free = np.flatnonzero(is_free & (ends > starts))
        views: dict[int, tuple[int, int]] = {}
        if len(free):
            nodes, offsets = spans().around(starts[free], ends[free])
            views = {free[n]: (built(int(nodes[n])), offsets[n]) for n in np.flatnonzero(nodes >= 0)}
            free = free[nodes < 0]
        blocks: list[tuple[Any, str]] = []
        for rows in _overlapping(free, starts, ends):
            start, end = starts[rows].min(), ends[rows].max()
            whole = [n for n in rows if self._found[n].nbytes == ends[n] - starts[n] == end - start]
            whole = [n for n in whole if min(self._found[n].strides or [1]) > 0]
            if whole:
                base = min(whole, key=lambda n: (not isinstance(self._arrays[n], nn.Parameter), n))
                views |= {n: (at[base], starts[n] - start) for n in rows if n != base}
                continue
            first, start = rows[0], start - start % _ALIGNMENT
            before = self._found[first].reach[0] - starts[first]
            data = memory.as_bytes(self._arrays[first], int(before + start), int(before + end))
            blocks.append((self._keep(data), self._where(self._found[first].device)))
            views |= {n: (-len(blocks), starts[n] - start) for n in rows}
        rest = np.delete(np.arange(len(at)), list(views))
        rest = rest[np.lexsort((which[rest], firsts[rest]))]
        alike = np.split(rest, np.flatnonzero(np.diff(which[rest]) | np.diff(firsts[rest])) + 1)
        stacks = [each for rows in alike for each in self._stacks(rows, at)]
        columns = ((at[n], base, offset, self._layout(self._found[n])) for n, (base, offset) in views.items())
        listed = np.array(list(columns), np.int64).reshape(-1, 4)
        described = list(map(self._described, self._layouts))
        return {"stacks": stacks, "views": listed, "blocks": blocks, "layouts": described}

    def _stacks(self, rows: np.ndarray, at: np.ndarray) -> Iterator[list[Any]]:
        """Each is the numbers, their layout, whether they are stacked, and their data."""
        if not len(rows):
            return
        layout, arrays = self._found[rows[0]], list(map(self._arrays.__getitem__, rows.tolist()))
        is_packed = layout.strides is not None and sorted(layout.strides, reverse=True) == list(layout.strides)
        if len(rows) < _MANY or layout.nbytes > _SMALL or not is_packed or not memory.has_values(arrays[0]):
            data = [self._keep(memory.stored(each)) if memory.has_values(each) else None for each in arrays]
            yield [at[rows], self._layout(layout), False, data]
        elif isinstance(arrays[0], np.ndarray):
            yield [at[rows], self._layout(layout), True, self._keep(memory.stored(np.array(arrays, layout.dtype)))]
        else:
            with torch.no_grad():
                parts = [torch.stack(arrays[n : n + _AT_ONCE]).cpu() for n in range(0, len(arrays), _AT_ONCE)]
            yield [at[rows], self._layout(layout), True, self._keep(memory.stored(torch.cat(parts)))]

    def _where(self, device: str) -> str:
        return _OWN_DEVICE if device != "cpu" and self._device in (device, device.partition(":")[0]) else device

    def _described(self, layout: Layout) -> tuple[Any, ...]:
        dtype = np.lib.format.dtype_to_descr(layout.dtype) if isinstance(layout.dtype, np.dtype) else layout.dtype
        return self._where(layout.device), dtype, *layout[2:]


def _overlapping(rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Iterator[list[int]]:
    rows = rows[np.argsort(starts[rows], kind="stable")]
    joins = starts[rows][1:] < np.maximum.accumulate(ends[rows])[:-1]
    edges = np.flatnonzero(np.diff(joins.astype(np.int8), prepend=0, append=0))
    return (rows[first : last + 1].tolist() for first, last in edges.reshape(-1, 2))


class ArrayReader:
    """Gives arrays of their saved layout, with memory of their own or that of the checkpoint."""

    def __init__(self, saved: dict[str, Any], device: torch.device, fetch: Callable[[Any], Tensor]) -> None:
        self._saved, self._device, self._fetch = saved, device, fetch
        self._blocks: dict[int, Tensor] = {}
        self._layouts = [
            Layout(self._where(where), dtype if isinstance(dtype, torch.dtype) else _numpy_type(dtype), *rest)
            for where, dtype, *rest in saved["layouts"]
        ]

    def _where(self, where: str) -> str:
        return (
            where
            if where in ("cpu", "meta") or torch.device(self._device).type == where.partition(":")[0]
            else str(self._device)
        )

    def stacks(self) -> Iterator[tuple[np.ndarray, Layout, bool, list[Array | None]]]:
        """The numbers, their layout, whether they are copies, and the arrays, which are still on the CPU."""
        for at, index, is_stacked, data in self._saved["stacks"]:
            at, layout = as_array(at), self._layouts[index]
            is_numpy = isinstance(layout.dtype, np.dtype)
            found: Any
            if is_stacked and is_numpy:
                stack = memory.as_numpy(self._fetch(data), layout.dtype, (len(at), *layout.shape))
                found = map(np.ndarray.copy if layout.shape else np.array, stack)
            elif is_stacked:  # A view would keep the whole stack alive, and have another alignment.
                found = torch.unbind_copy(self._fetch(data))  # type: ignore[func-returns-value]
            else:
                found = (None if each is None else self._fetch(each) for each in data)
                found = (memory.as_numpy(each, layout.dtype, layout.shape) for each in found) if is_numpy else found
            yield at, layout, is_stacked, list(found)

    def views(self, made: Callable[[int], Any]) -> Iterator[tuple[int, Layout, Array | None]]:
        """None for one whose base is not there."""
        for number, base, offset, index in () if self._saved["views"] is None else self._saved["views"].tolist():
            if base < 0 and base not in self._blocks:
                data, where = self._saved["blocks"][-base - 1]
                self._blocks[base] = self._fetch(data).to(self._where(where), copy=True)
            holder, layout = self._blocks[base] if base < 0 else made(base), self._layouts[index]
            yield (
                number,
                layout,
                memory.view(holder, offset, layout) if isinstance(holder, Tensor | np.ndarray) else None,
            )


def _numpy_type(described: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(described)
    if dtype.hasobject:
        raise TypeError("an array's bytes cannot be objects")
    return dtype


def new_array(cls: Any, data: Array, layout: Layout, is_own: bool) -> Array:
    """`is_own` unless it lies in the memory that a file was read into, which cannot grow."""
    if isinstance(data, np.ndarray):
        return data if cls is np.ndarray or issubclass(cls, np.memmap) else data.view(cls)
    if sharded.is_sharded(data):
        return data
    data = data.to(layout.device, copy=not is_own and (layout.strides is None or layout.nbytes <= _SMALL))
    if cls is nn.Parameter:
        return nn.Parameter(data, layout.learns)
    if cls is not Tensor and cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return Tensor._make_subclass(cls, data, layout.learns)
    return data.detach().requires_grad_() if layout.learns else data


def with_cut_graph(data: Tensor, told: Callable[[], None]) -> Tensor:
    """No checkpoint holds an autograd graph. That matters only if a gradient is sent back through it."""
    with torch.enable_grad():
        cut = data.detach().requires_grad_()
        cut.register_hook(lambda _: told())
        return cut.clone()


def are_equal(live: Array, data: Array) -> bool:
    return tuple(live.shape) == tuple(data.shape) and digest(live) == digest(data)
