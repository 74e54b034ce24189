"""Reads the tables of a patch, and finds its places in today's baseline."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from runner.state.graph import code, paths
from runner.state.graph.arrays import as_array
from runner.state.graph.baseline import Baseline
from runner.state.graph.encoding import OBJECT
from runner.state.graph.kinds import WRAPPED, class_of, inner_module


class Blank:
    """Stands for a value that is not there. Its holder keeps what it has in that place."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        """None for a part of the outside world, which nobody misses."""


class Section(NamedTuple):
    starts: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class Column:
    def __init__(self, saved: dict[str, Any], first: int, baseline: Baseline) -> None:
        self.role, self.name, self.count = saved["role"], saved["class"], saved["count"]
        self.first, self._baseline = first, baseline
        self.numbers, self.range = slice(first, first + self.count), range(first, first + self.count)
        self.data: Any = saved.get("data")
        self.sections = {
            section: Section(np.concatenate([[0], np.cumsum(as_array(lengths))]), as_array(keys), as_array(values))
            for section, (lengths, keys, values) in saved.get("sections", {}).items()
        }

    @cached_property
    def cls(self) -> Any:
        """None if this process has no such class."""
        return self._baseline.roots.get("class {}:{}".format(*self.name)) or code.find_class(*self.name)

    def holds(self, value: Any) -> bool:
        """Whether a value is of this class. One that was defined in a function is another object in each call."""
        return bool(class_of(value).__qualname__ == self.name[1])


class Edit(NamedTuple):
    number: int
    section: int
    length: int
    places: np.ndarray
    dropped: np.ndarray
    keys: np.ndarray
    values: np.ndarray


class Patch:
    def __init__(self, saved: dict[str, Any], baseline: Baseline) -> None:
        self.saved, self.baseline = saved, baseline
        columns = saved.get("columns", [])
        self._firsts = [0, *itertools.accumulate(each["count"] for each in columns)]
        self.columns = [Column(each, first, baseline) for each, first in zip(columns, self._firsts, strict=False)]
        self.size = self._firsts[-1]
        self.homes = dict(zip(*(as_array(each).tolist() for each in saved["homes"]), strict=True))
        self.recast = dict(zip(as_array(saved["recast"][0]).tolist(), map(tuple, saved["recast"][1]), strict=True))
        """The names of the classes that the loop has given to objects of the baseline."""
        self._steps: list[tuple[int, int, int, Any]] = []

    def objects(self) -> Iterator[Column]:
        """The columns of objects that are stored with their parts, and whose class this process has."""
        return (each for each in self.columns if each.role == OBJECT and each.cls is not None)

    def listed(self, name: str) -> list[int]:
        return list(as_array(self.saved.get(name, [])).tolist())

    def column_of(self, number: int) -> Column:
        return self.columns[bisect.bisect(self._firsts, number) - 1]

    def parts_of(self, number: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each section, with the numbers of its keys and values."""
        column = self.column_of(number)
        for section, (starts, keys, values) in column.sections.items():
            part = slice(*starts[number - column.first : number - column.first + 2])
            yield section, keys[part], values[part]

    @cached_property
    def edits(self) -> list[Edit]:
        objects, sizes, places, dropped, keys, values = map(as_array, self.saved["edits"].values())
        found, gone, put = [], 0, 0
        for number, (section, length, drops, puts) in zip(objects.tolist(), sizes.reshape(-1, 4).tolist(), strict=True):
            own = (
                places[gone : gone + drops],
                dropped[gone : gone + drops],
                keys[put : put + puts],
                values[put : put + puts],
            )
            found.append(Edit(number, section, length, *own))
            gone, put = gone + drops, put + puts
        return found

    def resolve(self, made: np.ndarray, owners: Mapping[int, Any]) -> tuple[list[Any], list[Any]]:
        """What stands at each place, and which of `owners`, by id, it lies under. `made` has the keys."""
        holders, sections, positions, keys = map(as_array, self.saved["places"])
        self._steps = list(
            zip(holders.tolist(), sections.tolist(), positions.tolist(), made[keys].tolist(), strict=True)
        )
        found: list[Any] = []
        under: list[Any] = []
        tables: dict[tuple[int, int], Any] = {}
        for holder, section, position, key in self._steps:
            if holder < 0:
                value = self.root(key)
            elif key == WRAPPED or type(found[holder]) is Blank:
                value = inner_module(found[holder])
            else:
                if (holder, section) not in tables:
                    tables[holder, section] = self._table(inner_module(found[holder]), section)
                table, values = tables[holder, section]
                # A number that is not there may have been an address, or a hook's serial number.
                by_position = values[position] if type(key) is not str and position < len(values) else _NOWHERE
                value = table.get(key, by_position)
            found.append(value)
            under.append(owners.get(id(inner_module(value)), None if holder < 0 else under[holder]))
        return found, under

    def root(self, name: str) -> Any:
        """A variable is also found in a function that has been renamed."""
        roots, ending = self.baseline.roots, ":" + name.rpartition(":")[2]
        if name in roots or name.startswith(("class ", "module ")):
            return roots.get(name, _NOWHERE)
        alike = {id(value): value for other, value in roots.items() if other.endswith(ending)}
        return next(iter(alike.values())) if len(alike) == 1 else _NOWHERE

    def _table(self, holder: Any, section: int) -> tuple[dict[Any, Any], list[Any]]:
        node = self.baseline.index.get(id(holder))
        if node is None or section not in (found := self.baseline.group_of(node))[0].blocks:
            return {}, []
        keys, values = found[0].blocks[section].of(found[1])
        return {k: v for k, v in zip(keys or (), values, strict=False) if type(k) in (str, int)}, values

    def spell(self, place: int) -> str:
        steps = []
        while (step := self._steps[place])[0] >= 0:
            place, section, position, key = step
            steps.append(paths.step(section, position if key is None else key))
        return paths.spelt(str(step[3]), reversed(steps))


_NOWHERE = Blank("")
