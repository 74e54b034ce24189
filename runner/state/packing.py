"""Thousands of small items as a few columns, since a checkpoint pays for each tensor and each object in it."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch

from runner.state import kinds

LONG = 4096
_WIDEST, _DEEPEST = 256, 6
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
Column = tuple[Any, ...]


class Irregular(Exception):
    """The items have to be stored one by one."""


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Each collection would walk every item made so far."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _groups(keys: list[Any]) -> list[list[int]]:
    if len(set(keys)) == 1:
        return [list(range(len(keys)))]
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def _indices(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))


class _Packer:
    def __init__(self) -> None:
        self.arrays: dict[int, Any] = {}
        """By id, so that a state which is also the last transition's next state is stored once."""

    def column(self, items: Sequence[Any], depth: int) -> Column:
        forms: list[Any] = list(map(type, items))
        if set(forms) <= {torch.Tensor, np.ndarray}:
            ids = list(map(id, items))
            self.arrays.update(zip(ids, items, strict=True))
            return "arrays", ids
        if len(set(forms)) == 1 and issubclass(forms[0], tuple | list | dict):
            forms = list(map(tuple if issubclass(forms[0], dict) else len, items))
        groups = _groups(forms)
        if len(groups) > _WIDEST or depth > _DEEPEST:
            raise Irregular
        if len(groups) > 1:
            return "mixed", [(_indices(group), self.column([items[i] for i in group], depth)) for group in groups]
        return self._alike(items, depth + 1)

    def _alike(self, items: Sequence[Any], depth: int) -> Column:
        first, kind = items[0], type(items[0])
        if kind in _NUMBERS or (issubclass(kind, np.generic) and first.dtype.kind in "biuf"):
            try:
                return "numbers", torch.from_numpy(np.array(items, _NUMBERS.get(kind, kind))), kind not in _NUMBERS
            except (OverflowError, TypeError):
                raise Irregular from None
        if kind in kinds.SCALARS:
            return ("same", first, len(items)) if len(set(items)) == 1 else ("listed", list(items))
        # Rebuilding would pull apart what several items share.
        if not issubclass(kind, tuple) and len(set(map(id, items))) < len(items):
            raise Irregular
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            columns = [self.column(each, depth) for each in zip(*items, strict=True)]
            named = (kind.__module__, kind.__name__, kind._fields) if kind not in (tuple, list) else None
            return "rows", columns, len(items), kind is list, named
        if kind is dict and all(type(key) in kinds.SCALARS for key in first):
            return "dicts", list(first), self.column([tuple(item.values()) for item in items], depth)
        if kinds.can_make(kind) and not kinds.has_state(first):
            parts = list(map(kinds.attributes if hasattr(kind, "__slots__") else vars, items))
            return "objects", kind.__module__, kind.__qualname__, self.column(parts, depth)
        raise Irregular

    def stacks(self) -> tuple[list[tuple[torch.Tensor, str]], dict[int, int]]:
        """The arrays, stacked by kind, and the place of each among all the stacks' rows."""
        stacks, order = [], []
        for kind, form in (
            (np.ndarray, ("dtype", "shape")),
            (torch.Tensor, ("dtype", "shape", "is_cpu", "requires_grad")),
        ):
            arrays = [array for array in self.arrays.values() if type(array) is kind]
            for group in _groups(list(map(attrgetter(*form), arrays))) if arrays else ():
                alike = [arrays[index] for index in group]
                order += alike
                stacks.append(_stack(alike))
        return stacks, dict(zip(map(id, order), range(len(order)), strict=True))


def _stack(alike: list[Any]) -> tuple[torch.Tensor, str]:
    first = alike[0]
    try:
        if isinstance(first, np.ndarray):
            return torch.from_numpy(np.array(alike, first.dtype)), "numpy"
        if first.requires_grad or first.layout != torch.strided:
            raise Irregular
        if first.is_cpu:
            return torch.stack(alike), "cpu"
        return torch.cat([torch.stack(alike[n : n + LONG]).cpu() for n in range(0, len(alike), LONG)]), "device"
    except (TypeError, ValueError, RuntimeError):
        raise Irregular from None


def _placed(column: Any, places: dict[int, int]) -> Any:
    match column:
        case ("arrays", ids):
            return "arrays", _indices(list(map(places.__getitem__, ids)))
        case ("mixed", groups):
            return "mixed", [(indices, _placed(inner, places)) for indices, inner in groups]
        case ("rows", columns, *rest):
            return ("rows", [_placed(inner, places) for inner in columns], *rest)
        case ("dicts" | "objects", *_):
            return (*column[:-1], _placed(column[-1], places))
    return column


def pack(items: Sequence[Any]) -> dict[str, Any]:
    with _no_collection():
        packer = _Packer()
        column = packer.column(items, 0)
        stacks, places = packer.stacks()
        return {"columns": _placed(column, places), "stacks": stacks}


def unpack(packed: dict[str, Any], device: torch.device) -> list[Any]:
    with _no_collection():
        arrays: list[Any] = []
        for stack, kind in packed["stacks"]:
            # Each gets memory of its own: a view would keep the whole stack alive, and have another alignment.
            if kind == "numpy":
                arrays += map(np.array, stack.numpy())
            else:
                arrays += cast(Any, torch).unbind_copy(stack) if kind == "cpu" else [row.to(device) for row in stack]
        return _items(packed["columns"], arrays)


def _items(column: Column, arrays: list[Any]) -> list[Any]:
    match column:
        case ("arrays", places):
            return list(map(arrays.__getitem__, places.tolist()))
        case ("numbers", values, is_numpy):
            return list(values.numpy()) if is_numpy else list(values.tolist())
        case ("same", value, count):
            return [value] * count
        case ("listed", values):
            return list(values)
        case ("mixed", groups):
            items: list[Any] = [None] * sum(len(indices) for indices, _ in groups)
            for indices, inner in groups:
                for index, item in zip(indices.tolist(), _items(inner, arrays), strict=True):
                    items[index] = item
            return items
        case ("rows", columns, count, is_list, named):
            rows = zip(*(_items(inner, arrays) for inner in columns), strict=True) if columns else [()] * count
            kind = kinds.named_tuple(*named) if named else None
            return [tuple.__new__(kind, row) for row in rows] if kind else list(map(list, rows) if is_list else rows)
        case ("dicts", keys, inner):
            return [dict(zip(keys, row, strict=True)) for row in _items(inner, arrays)]
        case ("objects", module, name, inner):
            kind = kinds.class_to_make(module, name)
            return [kinds.make(kind, parts) for parts in _items(inner, arrays)]
    raise ValueError(f"it is packed as {column[0]!r}")
