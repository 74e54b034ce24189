"""Makes the new objects of a patch, without calling their classes."""

import contextlib
import functools
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.state.graph import atoms, code, parts
from runner.state.graph.encoding import CELL, OBJECT, OUTSIDE
from runner.state.graph.kinds import ITEMS, MEMBERS, Form, ObjectArray, inner_module, kind_of
from runner.state.graph.patch import Blank, Column
from runner.state.graph.raw import Raw
from runner.state.graph.values import Values

_IS_BASE_TYPE = 1 << 10


class Maker:
    def __init__(self, values: Values, device: torch.device, unpack: Callable[[Any, torch.device], Any]) -> None:
        self._values, self._device, self._unpack = values, device, unpack
        self._patch, self._claimed, self._alike = values.patch, values.matching.claimed, values.matching.alike

    def make_empty(self, cell_of: Callable[[str], Any]) -> None:
        """All but arrays, and what is made from its items. `cell_of` gives the cell of a variable."""
        values = self._values
        for column in self._patch.columns:
            if column.role in (OUTSIDE, CELL):
                for row, number in enumerate(column.range):
                    cell = cell_of(column.data[row]) if column.role == CELL else None
                    values.put(number, cell or self._alike.get(number, Blank(values.names.get(number))))
            elif column.role == OBJECT and kind_of(column.cls or object).form not in (Form.FIXED, Form.ARRAY):
                self._make_column(column, np.flatnonzero(~values.ready[column.numbers]).tolist())
        for column in self._patch.objects():
            if (raw := kind_of(column.cls).raw) is not None:
                for number in column.range:
                    self._write_raw(raw, number, column)
            elif kind_of(column.cls).form is Form.OPAQUE and issubclass(column.cls, nn.Module):
                for number in column.range:  # A wrapper must wrap what the saved one did.
                    inner = [values.made[n] for _, _, own in self._patch.parts_of(number) for n in own]
                    if inner and inner[0] is not inner_module(values.made[number]):
                        values.lack(number)

    def _make_column(self, column: Column, rows: list[int]) -> None:
        values, cls, kind = self._values, column.cls, kind_of(column.cls or object)
        can_make = cls is not None and code.can_make(cls) and (kind.raw is None or kind.raw.make is not None)
        is_plain = kind.form is Form.PLAIN and column.data is None and cls is not types.CellType
        if can_make and is_plain and not self._claimed:
            values.put_all(column.first + np.array(rows, np.int64), list(map(kind.base.__new__, [cls] * len(rows))))
            return
        for row in rows:
            number = column.first + row
            live = self._claimed.get(number, None if can_make else self._alike.get(number))
            if kind.base is ObjectArray and (live is None or live.shape != tuple(column.data[row])):
                values.put(number, np.empty(column.data[row], object))
            elif live is not None and (kind.base is not deque or live.maxlen == column.data[row]):
                values.put(number, live)
                if cls is not None and not column.holds(live):
                    self.recast(number, column.name)
            elif not can_make:
                values.lack(number)
            elif kind.raw is not None and kind.raw.make is not None:
                values.put(number, kind.raw.make(cls, self._unpack(column.data[row], self._device), self._device))
            else:
                made: Any = types.CellType() if cls is types.CellType else kind.base.__new__(cls)
                if kind.base is deque:
                    deque.__init__(made, (), column.data[row])
                values.put(number, made)

    def _write_raw(self, raw: Raw, number: int, column: Column) -> None:
        values = self._values
        if not values.blank[number] and values.is_whole(number):
            try:
                raw.write(values.made[number], self._unpack(column.data[number - column.first], self._device))
            except (ValueError, RuntimeError, TypeError):
                values.miss(number)

    def recast(self, number: int, name: code.Name) -> None:
        values = self._values
        live, cls = values.homed.get(number, values.made[number]), code.find_class(*name)
        if type(live) is Blank or values.is_skipped(number):
            return
        try:
            object.__setattr__(live, "__class__", cls if cls is not None and code.can_make(cls) else None)
        except TypeError:
            values.miss(number)

    def make_fixed(self, hashing: bool) -> None:
        """Each once its items are made, and with `hashing` frozen sets too. An object's `id` waits for that object."""
        values = self._values
        addresses = dict(np.reshape(self._patch.listed("addresses"), (-1, 2)).tolist())
        values.ready[list(addresses)] = False
        columns = [each for each in self._patch.objects() if kind_of(each.cls).form is Form.FIXED]
        count = -1
        while count < (count := int(values.ready.sum())):
            for number, target in addresses.items():
                if values.ready[target]:
                    values.put(number, id(values.made[target]))
            for column in (each for each in columns if hashing or kind_of(each.cls).base is not frozenset):
                self._make_ready_rows(column)

    def _make_ready_rows(self, column: Column) -> None:
        values, section = self._values, column.sections.get(ITEMS) or column.sections.get(MEMBERS)
        starts, _, held = section or (np.zeros(column.count + 1, int), None, np.zeros(0, int))
        waiting = np.concatenate([[0], np.cumsum(~values.ready[held])])
        rows = np.flatnonzero(~values.ready[column.numbers] & (waiting[starts[1:]] == waiting[starts[:-1]]))
        items = values.made[held].tolist() if len(rows) else []
        own: Iterable[Any] = map(items.__getitem__, map(slice, starts[rows].tolist(), starts[rows + 1].tolist()))
        if len(rows) == column.count and starts[1] and (np.diff(starts) == starts[1]).all():
            own = zip(*[iter(items)] * starts[1], strict=True)
        is_tuple = kind_of(column.cls).base is tuple and not hasattr(column.cls, "n_sequence_fields")
        if is_tuple and not self._alike and not values.blank[held].any() and code.can_make(column.cls):
            make: Any = tuple if column.cls is tuple else functools.partial(tuple.__new__, column.cls)
            values.put_all(column.first + rows, list(map(make, own)))
            return
        for row, each in zip(rows.tolist(), own, strict=True):
            self._make_one_fixed(column, row, list(each))

    def _make_one_fixed(self, column: Column, row: int, items: list[Any]) -> None:
        values, number, kind = self._values, column.first + row, kind_of(column.cls)
        live, about = self._alike.get(number), column.data[row] if column.data else None
        if live is not None and _is_made_of(live, items, about):
            return values.put(number, live)
        if blanks := [each for each in items if type(each) is Blank]:
            if kind.base is not tuple or any(each.name for each in blanks):
                return values.put(number, max(blanks, key=lambda each: each.name or ""))
            items = [None if type(each) is Blank else each for each in items]
        with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
            if code.can_make(column.cls):
                return values.put(number, _fixed(column.cls, kind.base, items, about))
        return values.lack(number)


def _is_made_of(live: Any, items: list[Any], about: Any) -> bool:
    kind = kind_of(type(live))
    own = parts.read(kind, MEMBERS if kind.base is frozenset else ITEMS, [live]).values
    if kind.base is types.FunctionType and (code.place_of(live), live.__code__.co_qualname) != about:
        return False
    if kind.base is types.MethodType and getattr(live, "__qualname__", "") != about:
        return False
    pairs = zip(own, items, strict=True)
    return len(own) == len(items) and all(type(saved) is Blank or atoms.are_equal(now, saved) for now, saved in pairs)


def _fixed(cls: Any, base: Any, items: list[Any], about: Any) -> Any:
    if base is types.FunctionType:
        module, name, number = about[0]
        return code.closure(module, name, number, tuple(items))
    if base is types.MethodType:
        return code.method(*items)
    if base is weakref.ref:
        return weakref.ref.__new__(cls, set() if items[0] is None else items[0])
    if base is weakref.ProxyType:
        return weakref.proxy(set() if items[0] is None else items[0])
    if base is functools.partial:
        made = functools.partial.__new__(cls, items[0])
        functools.partial.__setstate__(made, (*items, None))  # type: ignore[attr-defined]
        return made
    is_record = hasattr(cls, "n_sequence_fields") and not cls.__flags__ & _IS_BASE_TYPE  # As `torch.max` gives.
    return cls(items) if is_record else base.__new__(cls, items)
