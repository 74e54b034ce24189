"""Gives objects their saved attributes and items: all of them, or those of the baseline with an edit."""

import itertools
from collections.abc import Iterable
from typing import Any

from runner.state.graph import parts
from runner.state.graph.kinds import ATTRIBUTES, ITEMS, MEMBERS, PAIRS, WRAPPED, Form, class_of, kind_of
from runner.state.graph.patch import Blank, Column, Edit
from runner.state.graph.values import Values


class Filler:
    def __init__(self, values: Values) -> None:
        self.reordered = False
        """Whether a set has come back in another order."""
        self._values, self._baseline = values, values.patch.baseline

    def fill_columns(self, sections: Iterable[int]) -> None:
        old = {*self._values.homed, *self._values.matching.claimed}
        for column in self._values.patch.objects():
            kind = kind_of(column.cls)
            for section in (each for each in sections if each in kind.sections):
                if kind.form not in (Form.FIXED, Form.OPAQUE) or section == ATTRIBUTES:
                    self._fill_column(column, section, old)

    def _fill_column(self, column: Column, section: int, old: set[int]) -> None:
        """The objects `old` were there before, and have parts already."""
        values, saved, kind = self._values, column.sections.get(section), kind_of(column.cls)
        if saved is None:
            for number in filter(column.range.__contains__, old):
                self._fill_whole(number, section, [], [], True)
            return
        keys, held, starts = values.made[saved.keys].tolist(), values.made[saved.values].tolist(), saved.starts.tolist()
        is_ready = values.ready[saved.values]
        is_full = is_ready.all() and not values.blank[saved.values].any() and not values.blank[saved.keys].any()
        is_simple = is_full and section == ATTRIBUTES and kind.base is object and kind.form is Form.PLAIN
        is_simple = is_simple and not any(vars(base).get("__slots__") for base in column.cls.__mro__)
        objects = values.made[column.numbers].tolist()
        for number, value, start, end in zip(itertools.count(column.first), objects, starts, starts[1:]):
            if is_simple and number not in old and type(value) is not Blank:
                kind.sections[section](value).update(zip(keys[start:end], held[start:end], strict=True))
            elif (start < end or number in old) and (is_full or is_ready[start:end].all()) and values.ready[number]:
                self._fill_whole(number, section, keys[start:end], held[start:end], is_full)

    def _fill_whole(self, number: int, section: int, keys: list[Any], held: list[Any], is_full: bool) -> None:
        values = self._values
        if not (values.blank[number] or values.is_skipped(number) or keys[:1] == [WRAPPED]) and values.is_whole(number):
            self._fill(values.made[number], section, keys if section <= PAIRS else None, held, is_full)

    def _fill(self, live: Any, section: int, keys: list[Any] | None, held: list[Any], is_full: bool = False) -> None:
        """`is_full` if it is known that no part is a blank."""
        if not is_full and Blank in {*map(type, held), *map(type, keys or ())}:
            _, names, own = parts.read(kind_of(class_of(live)), section, [live])
            now, noted = dict(enumerate(own) if names is None else zip(names, own, strict=True)), self._values.noted
            kept = [
                (key, now.get(key) if type(value) is Blank else value)
                for key, value in zip(
                    range(len(held)) if keys is None else map(noted, keys), map(noted, held), strict=True
                )
                if type(key) is not Blank and (type(value) is not Blank or key in now or section == ITEMS)
            ]
            keys, held = None if keys is None else [key for key, _ in kept], [value for _, value in kept]
        parts.fill(live, section, keys, held, *(self._baseline.hidden([live]) if self._baseline.hidden else ()))
        self.reordered |= section == MEMBERS and list(map(id, live)) != list(map(id, held)) and list(live) != held

    def edit(self, live: Any, section: int, edit: Edit | None = None) -> None:
        """Makes one section what it was in the baseline, with an edit."""
        made = self._values.made
        group, row = self._baseline.group_of(self._baseline.index[id(live)])
        keys, held = group.blocks[section].of(row)
        put = zip(made[edit.keys].tolist(), made[edit.values].tolist(), strict=True) if edit else ()
        if keys is None:
            if edit is not None:
                if section == ITEMS and not set(range(len(held), edit.length)) <= set(made[edit.keys].tolist()):
                    return self._values.miss(edit.number)
                held = (held + [None] * edit.length)[: edit.length]
            for position, value in put:
                held[position] = value
            return self._fill(live, section, None, held)
        table = dict(zip(keys, held, strict=True))
        _, names, own = parts.read(group.kind, section, [live], self._baseline.hidden)
        for name, value in zip(names or (), own, strict=True):
            is_newer = not self._values.same_code and section == ATTRIBUTES and name not in table and name != "grad"
            is_outside = kind_of(type(value)).form in (Form.OUTSIDE, Form.OPAQUE) and not callable(value)
            if is_newer or (is_outside and name in table and type(table[name]) is type(value)):
                table[name] = value
        for key, place in zip(made[edit.dropped].tolist(), edit.places.tolist(), strict=True) if edit else ():
            table.pop(keys[place] if type(key) is int and key not in table and place < len(keys) else key, None)
        table.update(put)
        return self._fill(live, section, list(table), list(table.values()))
