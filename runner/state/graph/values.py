"""The values of a patch while it is put back: which are made, and which of today's objects stands for each."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from runner.state.graph import atoms, code
from runner.state.graph.arrays import as_array
from runner.state.graph.encoding import ATOM, BUILT, NAMED, OBJECT
from runner.state.graph.kinds import Form, class_of, inner_module, kind_of
from runner.state.graph.matching import OWN_THEIR_PARTS, Claim, Matching
from runner.state.graph.patch import Blank, Column, Patch


class Values:
    """Under the `same_code`, what was stored whole is put back whole. Under other code only what had changed is.

    `owners`, by id, are objects that the caller can restore in another way.
    """

    def __init__(self, patch: Patch, same_code: bool, owners: Mapping[int, Any]) -> None:
        self.patch, self.same_code = patch, same_code
        self.made = np.empty(patch.size, object)
        self.ready, self.blank = np.zeros(patch.size, bool), np.zeros(patch.size, bool)
        self.homed: dict[int, Any] = {}
        """The objects of today's baseline that stand where a saved one stood."""
        self.missed: dict[str, None] = {}
        """What could not be put back."""
        self.gone: dict[str, bool] = {}
        """What had changed and has no place today, and whether that is data in an array."""
        self.unfit: set[Any] = set()
        """The owners of such things."""
        self.skipped: Collection[Any] = ()
        """The owners under which only arrays are written."""
        self.rewritten, self._firm = set(patch.listed("rewritten")), set(patch.listed("firm"))
        self.names = {number: name for number, _, name in patch.saved.get("marks", ())}
        """Of what the save knew that it could not hold."""
        self._under: dict[int, Any] = {}
        self._read_plain_values()
        self._find_places(owners)
        self.matching = Matching(patch, self.made, self.ready)

    def put_all(self, numbers: Any, values: Sequence[Any]) -> None:
        self.made[numbers], self.ready[numbers] = np.fromiter(values, object, len(values)), True

    def put(self, number: int, value: Any) -> None:
        self.made[number], self.ready[number], self.blank[number] = value, True, type(value) is Blank

    def lack(self, number: int, what: str | None = None) -> None:
        what = self.names.get(number) or what
        self.put(number, Blank(what or "an object of the class {}.{}".format(*self.patch.column_of(number).name)))

    def miss(self, number: int) -> None:
        self.missed[self.spell(number)] = None

    def noted(self, value: Any) -> Any:
        """A blank is missed once something needs it."""
        if type(value) is Blank and value.name is not None:
            self.missed[value.name] = None
        return value

    def spell(self, number: int) -> str:
        if number in self._places:
            return self.patch.spell(self._places[number])
        return self.names.get(number) or f"a {self.patch.column_of(number).name[1]}"

    def is_skipped(self, number: int) -> bool:
        return self._under.get(number) is not None and self._under[number] in self.skipped

    def is_whole(self, number: int) -> bool:
        """Whether an object that is there gets all of its saved parts."""
        if number not in self.patch.homes:
            return self.patch.column_of(number).role == OBJECT
        return self.same_code or number in self.rewritten or number in self._firm or number not in self.homed

    def _read_plain_values(self) -> None:
        for column in self.patch.columns:
            if column.role == ATOM and column.data[0] != "coded":
                self.put_all(column.numbers, atoms.read(None, column.data))
            elif column.role == ATOM and column.cls is not None:
                self.put_all(column.numbers, atoms.read(column.cls, column.data))
            elif column.role == ATOM:
                for number in column.range:
                    self.lack(number)
            elif column.role == NAMED:
                for number, name in zip(column.range, column.data, strict=True):
                    found = self.patch.baseline.roots.get("class {}:{}".format(*name)) or code.by_name(*name)
                    self.lack(number, ".".join(name)) if found is None else self.put(number, found)

    def _find_places(self, owners: Mapping[int, Any]) -> None:
        patch = self.patch
        found, under = patch.resolve(self.made, owners)
        built = (enumerate(as_array(each.data).tolist(), each.first) for each in patch.columns if each.role == BUILT)
        self._places = dict(itertools.chain.from_iterable(built)) | patch.homes
        self._owned = [False] * len(found)
        for place, holder in enumerate(as_array(patch.saved["places"][0]).tolist()):
            self._owned[place] = isinstance(found[place], OWN_THEIR_PARTS) or (holder >= 0 and self._owned[holder])
        changed = {*self.rewritten, *self._firm, *(edit.number for edit in patch.edits), *patch.recast}
        for number, place in self._places.items():
            column, live = patch.column_of(number), found[place]
            self._under[number] = owner = under[place]
            if column.role == BUILT:
                self.put(number, Blank(patch.spell(place)) if type(live) is Blank else live)
                live = live if column.holds(live) else inner_module(live)
            # One that was stored whole gets a new place from its holder, which was stored whole too.
            is_remade = (
                column.role == OBJECT and self.same_code and (number in self.rewritten or number not in self._firm)
            )
            if self._stands_for(column, live):
                self.homed[number] = live
            elif number in changed and owner is not None:
                self.unfit.add(owner)
            elif number in changed and not is_remade:
                self.gone[patch.spell(place)] = _is_array(column)

    def _stands_for(self, column: Column, live: Any) -> bool:
        if column.holds(live):
            return True
        if _is_array(column) and isinstance(live, np.ndarray if issubclass(column.cls, np.ndarray) else torch.Tensor):
            return True
        return column.role == OBJECT and tuple(column.name) in self.patch.recast.values() and type(live) is not Blank

    def match_below_places(self) -> None:
        patch = self.patch
        for number, live in self.homed.items():
            if number in patch.homes and kind_of(class_of(live)).form is Form.FIXED and self.is_whole(number):
                self.matching.alike[number] = live
            elif number in patch.homes:
                self.put(number, live)
        whole = ((number, part) for number in patch.homes if number in self.homed for part in patch.parts_of(number))
        edited = ((edit.number, (edit.section, edit.keys, edit.values)) for edit in patch.edits)
        for number, part in itertools.chain(whole, edited):
            if number in self.homed:
                claim = Claim.ALL if self._owned[self._places[number]] else Claim.INSTANCES
                self.matching.below(self.homed[number], *part, claim)


def _is_array(column: Column) -> bool:
    return column.cls is not None and kind_of(column.cls).form is Form.ARRAY
