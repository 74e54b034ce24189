"""Puts a patch into today's objects, and makes the new ones. No class or function that it names is called."""

import contextlib
import functools
import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.state.graph import arrays, atoms, code, memory, opaque, parts
from runner.state.graph.baseline import Baseline
from runner.state.graph.encoding import ATOM, BUILT, CELL, NAMED, OBJECT, OUTSIDE
from runner.state.graph.matching import OWN_THEIR_PARTS, Claim, Matching
from runner.state.graph.parts import ATTRIBUTES, ITEMS, MEMBERS, PAIRS, WRAPPED, Form, kind_of
from runner.state.graph.patch import Blank, Column, Edit, Patch

_ELSEWHERE = Blank()


class Misfit(ValueError):
    """A saved array is of another shape than today's."""

    def __init__(self, name: str, was: Any, now: Any) -> None:
        super().__init__(f"its shape was {tuple(was)}, not {tuple(now)}")
        self.place = name


class Decoder:
    """Under the `same_code`, what was stored whole is put back whole. Under other code only what had changed is.

    `owners`, by id, are objects that the caller can restore in another way.
    """

    def __init__(
        self,
        saved: dict[str, Any],
        fetch: Callable[[Any], torch.Tensor],
        device: torch.device,
        baseline: Baseline | None = None,
        same_code: bool = True,
        owners: Mapping[int, Any] | None = None,
    ) -> None:
        self.baseline = baseline or Baseline({})
        self.patch = patch = Patch(saved, self.baseline)
        self.made, self._ready = np.empty(patch.size, object), np.zeros(patch.size, bool)
        self.missed: dict[str, None] = {}
        """What could not be put back."""
        self.gone: dict[str, Any] = {}
        """What had changed and has no place today, and whether that is data in an array."""
        self.unfit: set[Any] = set()
        """The owners of such things."""
        self.reordered = False
        """Whether a set has come back in another order."""
        self.on_cut: Callable[[str], None] = lambda name: None
        self.cell_of: Callable[[str], Any] = lambda name: None
        self._blank = np.zeros(patch.size, bool)
        self._fetch, self._device, self._same_code = fetch, device, same_code
        self._names = {number: name for number, _, name in saved.get("marks", ())}
        self._rewritten = set(patch.listed("rewritten"))
        self._always = self._rewritten | set(patch.listed("firm"))
        self._homed: dict[int, Any] = {}
        self._under: dict[int, Any] = {}
        self._skipped: Collection[Any] = ()
        self._read_values()
        self._find_places(owners or {})
        self._matching = Matching(patch, self.made, self._ready)

    def _put(self, numbers: Any, values: Sequence[Any]) -> None:
        self.made[numbers], self._ready[numbers] = np.fromiter(values, object, len(values)), True

    def _set(self, number: int, value: Any) -> None:
        self.made[number], self._ready[number], self._blank[number] = value, True, type(value) is Blank

    def _lack(self, number: int, what: str | None = None) -> None:
        column = self.patch.column_of(number)
        self._set(number, Blank(self._names.get(number) or what or "an object of the class {}.{}".format(*column.name)))

    def _read_values(self) -> None:
        for column in self.patch.columns:
            if column.role == ATOM and (column.data[0] != "coded" or column.cls is not None):
                self._put(column.numbers, atoms.read(lambda column=column: column.cls, column.data))  # type: ignore[misc]
            for row in range(column.count) if column.role == ATOM and not self._ready[column.numbers].all() else ():
                self._lack(column.first + row)
            for number, name in enumerate(column.data, column.first) if column.role == NAMED else ():
                found = self.baseline.roots.get("class {}:{}".format(*name)) or code.by_name(*name)
                self._lack(number, ".".join(name)) if found is None else self._set(number, found)

    def _find_places(self, owners: Mapping[int, Any]) -> None:
        patch = self.patch
        found, under = patch.resolve(self.made, owners)
        built = (enumerate(arrays.as_array(c.data).tolist(), c.first) for c in patch.columns if c.role == BUILT)
        self._places = dict(itertools.chain.from_iterable(built)) | patch.homes
        changed = {
            *self._always,
            *(edit.number for edit in patch.edits),
            *arrays.as_array(patch.saved["recast"][0]).tolist(),
        }
        self._owned = [False] * len(found)
        for place, holder in enumerate(arrays.as_array(patch.saved["places"][0]).tolist()):
            self._owned[place] = isinstance(found[place], OWN_THEIR_PARTS) or (holder >= 0 and self._owned[holder])
        for number, place in self._places.items():
            column, live = patch.column_of(number), found[place]
            if column.role == BUILT:
                self._set(number, Blank(patch.spell(place)) if type(live) is Blank else live)
                live = live if column.holds(live) else parts.inner_module(live)
            is_array = column.cls is not None and kind_of(column.cls).form is Form.ARRAY
            self._under[number] = under[place]
            if (
                column.holds(live)
                or (
                    is_array
                    and isinstance(
                        live, kind_of(column.cls).base if kind_of(column.cls).base is not object else torch.Tensor
                    )
                )
                or self._becomes(column, live)
            ):
                self._homed[number] = live
            elif number in changed and (
                column.role == BUILT
                or not column_is_remade(self._same_code, number, self._always - self._rewritten, under[place])
            ):
                self.unfit.add(under[place]) if under[place] is not None else self.gone.update(
                    {patch.spell(place): is_array}
                )

    def _becomes(self, column: Column, live: Any) -> bool:
        """Whether the loop gave it the column's class."""
        return (
            column.role == OBJECT
            and tuple(column.name) in map(tuple, self.patch.saved["recast"][1])
            and type(live) is not Blank
        )

    def match(self, name: str, live: Any, claim: Claim) -> None:
        """Tells what a root holds now."""
        if name in self.patch.saved["roots"] and not self._ready[number := self.patch.saved["roots"][name]]:
            self._matching.root(number, live, claim)

    def root(self, name: str) -> Any:
        """After `apply`. A `Blank` for one that is not there."""
        return self.noted(self.made[self.patch.saved["roots"][name]])

    def noted(self, value: Any) -> Any:
        if type(value) is Blank and value.name is not None:
            self.missed[value.name] = None
        return value

    def apply(self, skipped: Collection[Any] = ()) -> None:
        """Of what lies under the owners `skipped`, only arrays are written."""
        self._skipped, patch = skipped, self.patch
        with parts.no_collection():
            now = self.baseline.changes()
            self._match_below_places()
            self._make_empty()
            self._make_arrays()
            self._make_fixed(hashing=False)
            if not self._ready.all():  # A member of a frozenset needs its attributes for its hash.
                self._fill_columns([ATTRIBUTES])
                self._make_fixed(hashing=True)
            if not self._ready.all():
                raise ValueError("it refers to values that it does not hold")
            for number, name in zip(
                arrays.as_array(patch.saved["recast"][0]).tolist(), patch.saved["recast"][1], strict=True
            ):
                self._recast(number, name)
            edits = [edit for edit in patch.edits if self._is_edited(edit.number)]
            done = {(id(self._homed[edit.number]), edit.section) for edit in edits}
            whole = {id(live) for number, live in self._homed.items() if self._is_whole(number)}
            for sections in ([ATTRIBUTES, ITEMS], [PAIRS, MEMBERS]):  # Keys are hashed once they are whole.
                for node, section in ((node, s) for node, own in now.edited.items() for s in own if s in sections):
                    if id(live := self.baseline.object(node)) not in whole and (id(live), section) not in done:
                        self._edit(live, section, None)
                self._fill_columns(sections)
                for edit in (edit for edit in edits if edit.section in sections):
                    self._edit(self._homed[edit.number], edit.section, edit)
            for node in (node for node in now.rewritten if id(self.baseline.object(node)) not in whole):
                self.baseline.revert(node)
            for number, saved, name in patch.saved.get("marks", ()):
                if saved is not None and not self._blank[number] and opaque.mark(self.made[number]) != saved:
                    self.missed[name] = None

    def _is_skipped(self, number: int) -> bool:
        return self._under.get(number) is not None and self._under[number] in self._skipped

    def _is_whole(self, number: int) -> bool:
        """Whether an object that is there gets all of its saved parts."""
        if number not in self.patch.homes:
            return self.patch.column_of(number).role == OBJECT
        return self._same_code or number in self._always or number not in self._homed

    def _is_edited(self, number: int) -> bool:
        return number in self._homed and not self._is_whole(number) and not self._is_skipped(number)

    def _match_below_places(self) -> None:
        patch, matching = self.patch, self._matching
        for number, live in self._homed.items():
            if number in patch.homes and kind_of(parts.class_of(live)).form is Form.FIXED and self._is_whole(number):
                matching.alike[number] = live
            elif number in patch.homes:
                self._set(number, live)
        whole = ((number, part) for number in patch.homes if number in self._homed for part in patch.parts_of(number))
        edited = ((edit.number, (edit.section, edit.keys, edit.values)) for edit in patch.edits)
        for number, part in itertools.chain(whole, edited):
            if number in self._homed:
                claim = Claim.ALL if self._owned[self._places[number]] else Claim.INSTANCES
                matching.below(self._homed[number], *part, claim)

    def _make_empty(self) -> None:
        matching = self._matching
        for column in self.patch.columns:
            rows = np.flatnonzero(~self._ready[column.numbers]).tolist()
            if column.role in (OUTSIDE, CELL):
                for number in range(column.first, column.first + column.count):
                    cell = self.cell_of(column.data[number - column.first]) if column.role == CELL else None
                    self._set(number, cell or matching.alike.get(number, _ELSEWHERE))
            elif column.role == OBJECT and (column.cls is None or kind_of(column.cls).form in _MADE_EMPTY):
                self._make_column(column, rows)
        for column in (each for each in self.patch.columns if each.role == OBJECT and each.cls is not None):
            if (raw := kind_of(column.cls).raw) is not None:
                for number in range(column.first, column.first + column.count):
                    self._write_raw(raw, number, column)
            elif kind_of(column.cls).form is Form.OPAQUE and issubclass(column.cls, nn.Module):
                for number in range(column.first, column.first + column.count):
                    inner = [self.made[n] for _, _, own in self.patch.parts_of(number) for n in own]
                    if inner and inner[0] is not parts.inner_module(self.made[number]):
                        self._lack(number)

    def _make_column(self, column: Column, rows: list[int]) -> None:
        cls, claimed = column.cls, self._matching.claimed
        kind = kind_of(cls or object)
        can_make = cls is not None and code.can_make(cls) and (kind.raw is None or kind.raw.make is not None)
        if (
            can_make
            and kind.form is Form.PLAIN
            and column.data is None
            and kind.base is not types.CellType
            and not claimed
        ):
            self._put(column.first + np.array(rows, np.int64), list(map(kind.base.__new__, [cls] * len(rows))))
            return
        for row in rows:
            number = column.first + row
            live = claimed.get(number, None if can_make else self._matching.alike.get(number))
            if kind.base is parts.ObjectArray and (live is None or live.shape != tuple(column.data[row])):
                self._set(number, np.empty(column.data[row], object))
            elif live is not None and (kind.base is not deque or live.maxlen == column.data[row]):
                self._set(number, live)
                if cls is not None and not column.holds(live):
                    self._recast(number, column.name)
            elif not can_make:
                self._lack(number)
            elif kind.raw is not None and kind.raw.make is not None:
                self._set(number, kind.raw.make(cls, unpack(column.data[row], self._device), self._device))
            else:
                self._set(number, made := types.CellType() if cls is types.CellType else kind.base.__new__(cls))
                if kind.base is deque:
                    deque.__init__(made, (), column.data[row])

    def _write_raw(self, raw: Any, number: int, column: Column) -> None:
        if not self._blank[number] and self._is_whole(number):
            try:
                raw.write(self.made[number], unpack(column.data[number - column.first], self._device))
            except (ValueError, RuntimeError, TypeError):
                self.missed[self._spell(number)] = None

    def _spell(self, number: int) -> str:
        if number in self._places:
            return self.patch.spell(self._places[number])
        return self._names.get(number) or f"a {self.patch.column_of(number).name[1]}"

    def _recast(self, number: int, name: code.Name) -> None:
        live, cls = self._homed.get(number, self.made[number]), code.find_class(*name)
        if type(live) is Blank or self._is_skipped(number):
            return
        try:
            object.__setattr__(live, "__class__", cls if cls is not None and code.can_make(cls) else None)
        except TypeError:
            self.missed[self._spell(number)] = None

    def _make_arrays(self) -> None:
        reader, claimed = (
            arrays.ArrayReader(self.patch.saved["arrays"], self._device, self._fetch),
            self._matching.claimed,
        )
        self._moved, self._toggled = set(self.patch.listed("moved")), set(self.patch.listed("toggled"))
        self._spans = functools.cache(functools.partial(arrays.Spans, self.baseline, ()))
        self._written: set[int] = set()
        for numbers, layout, is_own, found in reader.stacks():
            column = self.patch.column_of(numbers[0])
            is_plain = (
                is_own and column.cls in (np.ndarray, torch.Tensor) and layout.device == "cpu" and not layout.learns
            )
            if (
                is_plain
                and not self._ready[numbers].any()
                and not (claimed and any(map(claimed.__contains__, numbers)))
            ):
                self._put(numbers, found)
                continue
            for number, data in zip(numbers.tolist(), found, strict=True):
                self._make_array(number, data, layout, is_own, is_view=False)
        for number, layout, data in reader.views(self.made.__getitem__):
            self._lack(number, "a view of an array") if data is None else self._make_array(
                number, data, layout, True, True
            )

    def _make_array(self, number: int, data: Any, layout: memory.Layout, is_own: bool, is_view: bool) -> None:
        column = self.patch.column_of(number)
        cut = (column.data or {}).get(number - column.first)
        live = self._homed.get(number, self._matching.claimed.get(number))
        if live is not None and data is not None and nn.parameter.is_lazy(live):
            live.materialize(data.shape, live.device, data.dtype)
        if number in self._homed:
            if data is not None and self._is_whole(number):
                self._rewrite(number, live, data, layout)
        elif column.cls is None or (data is None and live is None):
            self._set(
                number, nn.parameter.UninitializedParameter()
            ) if column.cls is nn.UninitializedParameter else self._lack(number)
        elif data is None or (cut and live is not None and live.grad_fn is not None and arrays.are_equal(live, data)):
            self._set(number, live)
        elif cut:
            self._set(number, arrays.with_cut_graph(data.to(layout.device), functools.partial(self.on_cut, cut)))
        elif live is not None and not is_view and self._may_write(live, layout):
            memory.write(live, data)
            self._set(number, live if isinstance(live, np.ndarray) else live.requires_grad_(layout.learns))
        elif isinstance(live, nn.Parameter):
            live.grad, live.data = None, data.to(layout.device)
            self._set(number, live.requires_grad_(layout.learns))
        else:
            self._set(number, arrays.new_array(column.cls, data, layout, is_own))

    def _may_write(self, live: Any, layout: memory.Layout) -> bool:
        """Whether nothing else has a claim to its memory."""
        [now], addresses = memory.layouts([live])
        if now[1:4] != layout[1:4] or not memory.fills_its_storage(live) or getattr(live, "grad_fn", None) is not None:
            return False
        if now.strides is None:
            return True
        is_free = addresses[0] not in self._written and self._spans().around(*memory.spans([now], addresses))[0][0] < 0
        self._written.add(addresses[0])
        return bool(is_free) and (now.device == "cpu") == (layout.device == "cpu")

    def _rewrite(self, number: int, live: Any, data: Any, layout: memory.Layout) -> None:
        if (
            number in self._moved
            and isinstance(live, torch.Tensor)
            and type(data) is torch.Tensor
            and not parts.sharded.is_sharded(live)
        ):
            live.grad, live.data = None, data.to(layout.device)
        elif tuple(live.shape) != tuple(data.shape):
            if number in self._rewritten or isinstance(live, np.ndarray) or live.requires_grad:
                raise Misfit(self._spell(number), data.shape, live.shape)
            live.data = data.to(live.device)
        elif number in self._rewritten or not arrays.are_equal(live, data):
            memory.write(live, data)
        if number in self._toggled:
            live.requires_grad_(layout.learns)

    def _make_fixed(self, hashing: bool) -> None:
        """Each once its items are made."""
        addresses = dict(np.reshape(self.patch.listed("addresses"), (-1, 2)).tolist())
        self._ready[list(addresses)] = False
        columns = [c for c in self.patch.columns if c.role == OBJECT and c.cls and kind_of(c.cls).form is Form.FIXED]
        count = -1
        while count < (count := int(self._ready.sum())):
            for number, target in addresses.items():
                if self._ready[target]:
                    self._set(number, id(self.made[target]))
            for column in (each for each in columns if hashing or kind_of(each.cls).base is not frozenset):
                self._make_ready_rows(column)

    def _make_ready_rows(self, column: Column) -> None:
        held = column.sections.get(ITEMS) or column.sections.get(MEMBERS)
        starts, values = (held.starts, held.values) if held else (np.zeros(column.count + 1, int), np.zeros(0, int))
        waiting = np.concatenate([[0], np.cumsum(~self._ready[values])])
        rows = np.flatnonzero(~self._ready[column.numbers] & (waiting[starts[1:]] == waiting[starts[:-1]]))
        items = self.made[values].tolist() if len(rows) else []
        own = map(items.__getitem__, map(slice, starts[rows].tolist(), starts[rows + 1].tolist()))
        is_tuple = kind_of(column.cls).base is tuple and not hasattr(column.cls, "n_sequence_fields")
        if is_tuple and not self._matching.alike and not self._blank[values].any() and code.can_make(column.cls):
            self._put(column.first + rows, list(map(functools.partial(tuple.__new__, column.cls), own)))
            return
        for row, each in zip(rows.tolist(), own, strict=True):
            self._make_one_fixed(column, row, each)

    def _make_one_fixed(self, column: Column, row: int, items: list[Any]) -> None:
        number, cls, kind = column.first + row, column.cls, kind_of(column.cls)
        live, about = self._matching.alike.get(number), column.data[row] if column.data else None
        if live is not None:
            own = parts.read(kind, MEMBERS if kind.base is frozenset else ITEMS, [live]).values
            is_same = len(own) == len(items) and all(
                type(b) is Blank or atoms.are_equal(a, b) for a, b in zip(own, items, strict=True)
            )
            if kind.base is types.FunctionType:
                is_same &= (code.place_of(live), live.__code__.co_qualname) == about
            if is_same and (kind.base is not types.MethodType or getattr(live, "__qualname__", "") == about):
                return self._set(number, live)
        if blanks := [each for each in items if type(each) is Blank]:
            if kind.base is not tuple or any(each.name for each in blanks):
                return self._set(number, max(blanks, key=lambda each: each.name or ""))
            items = [None if type(each) is Blank else each for each in items]
        with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
            if code.can_make(cls):
                return self._set(number, _fixed(cls, kind.base, items, about))
        return self._lack(number)

    def _fill_columns(self, sections: Iterable[int]) -> None:
        old = {*self._homed, *self._matching.claimed}
        for column in (each for each in self.patch.columns if each.role == OBJECT and each.cls is not None):
            kind = kind_of(column.cls)
            for section in (each for each in sections if each in kind.sections):
                if kind.form not in (Form.FIXED, Form.OPAQUE) or section == ATTRIBUTES:
                    self._fill_column(column, section, old)

    def _fill_column(self, column: Column, section: int, old: set[int]) -> None:
        saved = column.sections.get(section)
        if saved is None:
            for number in (each for each in old if column.first <= each < column.first + column.count):
                self._fill_whole(number, section, [], [])
            return
        keys, values, starts = self.made[saved.keys].tolist(), self.made[saved.values].tolist(), saved.starts.tolist()
        kind, is_ready = kind_of(column.cls), self._ready[saved.values]
        is_whole = is_ready.all() and not self._blank[saved.values].any() and not self._blank[saved.keys].any()
        is_simple = is_whole and section == ATTRIBUTES and kind.base is object and kind.form is Form.PLAIN
        is_simple = is_simple and not any(vars(base).get("__slots__") for base in column.cls.__mro__)
        objects = self.made[column.numbers].tolist()
        for number, value, start, end in zip(itertools.count(column.first), objects, starts, starts[1:]):
            if is_simple and number not in old and type(value) is not Blank:
                kind.sections[section](value).update(zip(keys[start:end], values[start:end], strict=True))
            elif (start < end or number in old) and (is_whole or is_ready[start:end].all()) and self._ready[number]:
                self._fill_whole(number, section, keys[start:end], values[start:end], is_whole)

    def _fill_whole(self, number: int, section: int, keys: list[Any], values: list[Any], is_whole: bool = True) -> None:
        if (
            not self._blank[number]
            and self._is_whole(number)
            and not self._is_skipped(number)
            and keys[:1] != [WRAPPED]
        ):
            self._fill(self.made[number], section, keys if section <= PAIRS else None, values, is_whole)

    def _fill(self, live: Any, section: int, keys: list[Any] | None, values: list[Any], is_whole: bool = False) -> None:
        if not is_whole and Blank in {*map(type, values), *map(type, keys or ())}:
            _, names, held = parts.read(kind_of(parts.class_of(live)), section, [live])
            now = dict(enumerate(held) if names is None else zip(names, held, strict=True))
            pairs = zip(
                range(len(values)) if keys is None else map(self.noted, keys), map(self.noted, values), strict=True
            )
            kept = [
                (k, now.get(k) if type(v) is Blank else v)
                for k, v in pairs
                if type(k) is not Blank and (type(v) is not Blank or k in now or section == ITEMS)
            ]
            keys, values = None if keys is None else [k for k, _ in kept], [v for _, v in kept]
        parts.fill(live, section, keys, values, self.baseline.hidden(live) if self.baseline.hidden else ())
        self.reordered |= section == MEMBERS and list(map(id, live)) != list(map(id, values)) and list(live) != values

    def _edit(self, live: Any, section: int, edit: Edit | None) -> None:
        """Makes one section what it was in the baseline, with an edit."""
        group, row = self.baseline.group_of(self.baseline.index[id(live)])
        keys, values = group.blocks[section].of(row)
        put = zip(self.made[edit.keys].tolist(), self.made[edit.values].tolist(), strict=True) if edit else ()
        if keys is None:
            if edit is not None:
                if section == ITEMS and not set(range(len(values), edit.length)) <= set(self.made[edit.keys].tolist()):
                    self.missed[self._spell(edit.number)] = None
                    return
                values = (values + [None] * edit.length)[: edit.length]
            for position, value in put:
                values[position] = value
            return self._fill(live, section, None, values)
        table = dict(zip(keys, values, strict=True))
        _, names, held = parts.read(group.kind, section, [live], self.baseline.hidden)
        for name, value in zip(names or (), held, strict=True):
            is_newer = not self._same_code and section == ATTRIBUTES and name not in table and name != "grad"
            if is_newer or (
                kind_of(type(value)).form in (Form.OUTSIDE, Form.OPAQUE)
                and name in table
                and type(table[name]) is type(value)
                and not callable(value)
            ):
                table[name] = value
        for key, place in zip(self.made[edit.dropped].tolist(), edit.places.tolist(), strict=True) if edit else ():
            table.pop(keys[place] if type(key) is int and key not in table and place < len(keys) else key, None)
        table.update(put)
        return self._fill(live, section, list(table), list(table.values()))


def column_is_remade(same_code: bool, number: int, firm: Collection[int], owner: Any) -> bool:
    """Whether an object that was stored whole, and has lost its place, gets a new one from its holder."""
    return same_code and number not in firm and owner is None


_MADE_EMPTY = (Form.PLAIN, Form.OPAQUE, Form.RAW, Form.OUTSIDE)


def _fixed(cls: Any, base: Any, items: list[Any], about: Any) -> Any:
    if base is types.FunctionType:
        return code.closure(*about[0], tuple(items))
    if base is types.MethodType:
        return code.method(*items)
    if base is weakref.ref:
        return weakref.ref.__new__(cls, set() if items[0] is None else items[0])
    if base is functools.partial:
        made = functools.partial.__new__(cls, items[0])
        functools.partial.__setstate__(made, (*items, None))  # type: ignore[attr-defined]
        return made
    return (
        cls(items) if hasattr(cls, "n_sequence_fields") and cls.__flags__ & 1 << 10 == 0 else base.__new__(cls, items)
    )


def unpack(packed: dict[str, Any], device: torch.device) -> Any:
    decoder = Decoder(packed["patch"], packed["tensors"].__getitem__, device)
    decoder.apply()
    value = decoder.root("value")
    if decoder.missed:
        raise TypeError(
            f"it holds {next(iter(decoder.missed))}, which the code above the loop does not define or import"
        )
    return None if type(value) is Blank else value
