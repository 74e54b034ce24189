"""A patch: what has changed in a graph since its baseline, as tables of plain data.

Each value has a number, and the values of one class form a column. An object of the baseline is named by its place,
which is a path from a root. A new one is stored with the numbers of its parts.
"""

import bisect
import itertools
import operator
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from runner.state.graph import atoms, code, futures, opaque, parts, paths, resources
from runner.state.graph.arrays import ArrayWriter, Spans, numbers
from runner.state.graph.baseline import Baseline, Differences
from runner.state.graph.kinds import ITEMS, MEMBERS, PAIRS, Form, ObjectArray, is_outside_function, kind_of
from runner.state.graph.parts import Flat

ATOM, BUILT, NAMED, CELL, OUTSIDE, OBJECT = "atom", "built", "named", "cell", "outside", "object"
_ROWS = 32
"""Until the columns' lengths are known, a number is a column and, in this many low bits, a row."""
_LEAST_ADDRESS, _MOST_NAMED, _MANY = 2**24, 64, 8
_HAVE_NAMES = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.mean))
Spell = Callable[[int], str]


@dataclass
class _Column:
    role: str
    cls: Any
    first: int
    values: list[Any] = field(default_factory=list)
    done: int = 0
    sections: dict[int, tuple[list[int], list[np.ndarray], list[np.ndarray]]] = field(default_factory=dict)
    origins: list[tuple[int, Sequence[int], Spell]] = field(default_factory=list)
    """From which row on the values were at which positions of a list, and how to name one of those."""


class Encoder:
    def __init__(
        self,
        baseline: Baseline | None = None,
        device: torch.device | str = "cpu",
        elsewhere: Callable[[torch.Tensor], Any] = lambda _: None,
        variable_of: Callable[[Any], str | None] = lambda _: None,
        is_secret: Callable[[str], bool] | None = None,
        sealed: Collection[int] = (),
        leaves_code: bool = False,
    ) -> None:
        """`elsewhere` says where the checkpoint holds a tensor already, and `variable_of` whose cell one is.

        The objects with the ids `sealed` count as outside. With `leaves_code`, so do functions and what cannot be read.
        """
        self._sealed, self._leaves_code = set(sealed), leaves_code
        self.tensors: dict[str, torch.Tensor] = {}
        self.unmakeable: list[str] = []
        """What is new, and comes back only if the code on the way to the checkpoint makes it again."""
        self.lost: list[str] = []
        """What has changed and cannot be read."""
        self.with_graphs: list[tuple[str, torch.Tensor]] = []
        """Some of the tensors that are saved without their autograd graphs."""
        self.secrets: list[int] = []
        self.edited: list[str] = []
        """The names of the first entries that have changed."""
        self._baseline, self._changes = baseline or Baseline({}), Differences()
        self._elsewhere, self._variable_of, self._is_secret = elsewhere, variable_of, is_secret
        self._arrays, self._counts = ArrayWriter(torch.device(device), self._keep), Counter[str]()
        self._columns: dict[tuple[str, Any], _Column] = {}
        self._waiting: deque[_Column] = deque()
        self._known: dict[int, int] = {}
        self._texts: dict[str, int] = {}
        self._homes: dict[int, int] = {}
        """The nodes of the objects that are stored whole."""
        self._places: dict[Any, int] = {}
        self._steps: list[tuple[int, int, Any, int]] = []
        self._marks: list[tuple[int, int | None, str]] = []

    def _keep(self, tensor: torch.Tensor) -> Any:
        """Under a key that depends on little else, so that the ranks' tensors can be compared by it."""
        if (found := self._elsewhere(tensor)) is None:
            form = f"{tensor.dtype} {() if tensor.is_nested else tuple(tensor.shape)}"
            self._counts[form] += 1
            self.tensors[found := f"{form} {self._counts[form]}"] = tensor
        return found

    def _append(self, role: str, cls: Any, values: list[Any], at: Sequence[int] = (), spell: Spell = str) -> range:
        if (column := self._columns.get((role, cls))) is None:
            column = self._columns[role, cls] = _Column(role, cls, len(self._columns) << _ROWS)
        start = len(column.values)
        column.values += values
        if role == OBJECT:
            column.origins.append((start, at, spell))
            self._waiting.append(column)
        return range(column.first + start, column.first + start + len(values))

    def _numbers(self, values: list[Any], spell: Spell) -> np.ndarray:
        found = np.empty(len(values), np.int64)
        for cls, at in parts.by_class(values).items():
            own: Any = parts.picked(values, at)
            if cls is str:
                own = self._of_texts(own)
            elif kind_of(cls).form is Form.ATOM:
                own = self._append(ATOM, cls, own[:1] if own[0] is None else own)
                own = np.arange(own.start, own.stop)
            else:
                own = self._of_objects(cls, own, at, spell)
            found[slice(None) if len(at) == len(values) else np.fromiter(at, np.int64, len(at))] = own
        return found

    def _of_texts(self, texts: list[str]) -> list[int]:
        fresh = [text for text in dict.fromkeys(texts) if text not in self._texts]
        self._texts.update(zip(fresh, self._append(ATOM, str, fresh), strict=True))
        for text in filter(self._is_secret, fresh) if self._is_secret else ():
            # One that the code above the loop has made is whatever that makes today.
            blocks = (block for group in self._baseline.groups for block in group.blocks.values())
            found = ((b, n) for b in blocks for n, each in enumerate(b.flat.values) if each is text)
            if place := next(found, None):
                self._texts[text] = self._append(BUILT, str, [self._step(*self._baseline.at(*place))])[0]
            else:
                self.secrets.append(self._texts[text])
        return list(map(self._texts.__getitem__, texts))

    def _of_objects(self, cls: Any, values: list[Any], at: Sequence[int], spell: Spell) -> Any:
        ids, known, index = list(map(id, values)), self._known, self._baseline.index
        column = self._columns.get((OBJECT, cls))
        start = column.first + len(column.values) if column else len(self._columns) << _ROWS
        fresh = dict(zip(ids, itertools.count(start)))  # These are their numbers, if all are new and stored whole.
        rows: Any = range(len(ids))
        if len(fresh) < len(ids) or not known.keys().isdisjoint(fresh.keys()):
            rows = [number - start for key, number in fresh.items() if key not in known]
        is_usual = not issubclass(cls, (*_HAVE_NAMES, types.CellType)) and not self._is_outside(cls)
        is_usual = is_usual and not (callable(values[0]) and any(map(resources.wraps_outside_code, values)))
        has_nodes = not index.keys().isdisjoint(fresh.keys())
        if not is_usual or has_nodes or not fresh.keys().isdisjoint(self._sealed):
            rows = [row for row in rows if not self._is_referred_to(cls, values[row], is_usual)]
        new = [values[row] for row in rows if ids[row] not in index] if has_nodes else parts.picked(values, rows)
        if owners := resources.owners_of_resources(cls, new):
            outside = self._append(OUTSIDE, cls, [each for each in new if id(each) in owners])
            known.update(zip(owners, outside, strict=True))
            for row in rows if issubclass(cls, _BaseDataLoaderIter) else ():  # Its workers have drawn, and so has it.
                if ids[row] in owners:
                    self.lost.append(spell(at[row]))
                    self._marks.append((known[ids[row]], None, self.lost[-1]))
            rows = [row for row in rows if ids[row] not in owners]
        if rows:
            given = self._append(OBJECT, cls, parts.picked(values, rows), parts.picked(at, rows), spell)  # type: ignore[arg-type]
            fresh = fresh if len(rows) == len(ids) else dict(zip(parts.picked(ids, rows), given, strict=True))
            known.update(fresh)
            nodes = ((number, index[key]) for key, number in fresh.items() if key in index) if has_nodes else ()
            self._homes |= {number: node for number, node in nodes if not self._is_in_set(node)}
            if len(rows) == len(ids):
                return np.arange(given.start, given.stop)
        return list(map(known.__getitem__, ids))

    def _is_outside(self, cls: Any) -> bool:
        kind = kind_of(cls)
        is_code = kind.form is Form.OPAQUE or kind.base in (types.FunctionType, types.MethodType)
        return kind.form is Form.OUTSIDE or (self._leaves_code and (is_code or bool(kind.raw and not kind.raw.make)))

    def _is_in_set(self, node: int) -> bool:
        """Then it has no place, and is stored as a new object."""
        return self._baseline.group_of(node)[0].in_set

    def _is_referred_to(self, cls: Any, value: Any, is_usual: bool) -> bool:
        """Numbers a value unless it is to be stored with its parts."""
        node = self._baseline.index.get(id(value))
        if node is not None and not self._is_in_set(node):
            if self._baseline.group_of(node)[0].is_pinned or node in self._changes.rewritten:
                return False
            self._built(node)
        elif is_usual and id(value) not in self._sealed:
            return False
        elif issubclass(cls, _HAVE_NAMES) and (name := code.name_of(value)):
            self._known[id(value)] = self._append(NAMED, object, [name])[0]
        elif cls is types.CellType and (variable := self._variable_of(value)):
            self._known[id(value)] = self._append(CELL, cls, [variable])[0]
        elif (
            self._is_outside(cls)
            or is_outside_function(value)
            or resources.wraps_outside_code(value)
            or id(value) in self._sealed
        ):
            self._known[id(value)] = self._append(OUTSIDE, cls, [value])[0]
        return id(value) in self._known

    def _built(self, node: int) -> int:
        group, row = self._baseline.group_of(node)
        if (key := id(group.objects[row])) not in self._known:
            self._known[key] = self._append(BUILT, group.cls, [self._place(node)])[0]
        return self._known[key]

    def _place(self, node: int) -> int:
        chain = []
        while node >= 0 and node not in self._places:
            chain.append((node, origin := self._baseline.origin(node)))
            node = origin[0]
        for node, origin in reversed(chain):
            self._places[node] = self._step(*origin)
        return self._places[node]

    def _step(self, holder: int, section: int, key: Any, position: int) -> int:
        is_lasting = type(key) is str or (type(key) is int and key not in self._baseline.index)  # An `id` is not.
        step = -1 if holder < 0 else self._place(holder), section, key if is_lasting else None, position
        self._steps.append(step)
        return len(self._steps) - 1

    def _spell(self, number: int) -> str:
        column, row = list(self._columns.values())[number >> _ROWS], number % (1 << _ROWS)
        start, at, spell = column.origins[bisect.bisect(column.origins, row, key=operator.itemgetter(0)) - 1]
        return self._baseline.spell(self._homes[number]) if number in self._homes else spell(at[row - start])

    def _read_waiting(self) -> None:
        while self._waiting:
            column = self._waiting.popleft()
            kind, first, fresh = kind_of(column.cls), column.first + column.done, column.values[column.done :]
            column.done += len(fresh)
            for section in kind.sections if fresh else ():
                flat = parts.read(kind, section, fresh, self._baseline.hidden)
                lengths, keys, values = column.sections.setdefault(section, ([], [], []))
                spell = self._speller(flat, section, lambda row, first=first: self._spell(first + row))  # type: ignore[misc]
                lengths += flat.lengths
                keys.append(self._by_field(flat.keys or [], flat.lengths, spell))
                values.append(self._by_field(flat.values, flat.lengths, spell))

    def _by_field(self, values: list[Any], lengths: list[int], spell: Spell) -> np.ndarray:
        """Many short objects of one length mostly have values of one class in each place, or one name."""
        width = len(values) // len(lengths)
        if len(lengths) < _MANY * width or lengths.count(width) < len(lengths):
            return self._numbers(values, spell)
        found = np.empty(len(values), np.int64)
        for place in range(width):
            own = values[place::width]
            own = own[:1] if all(map(operator.is_, own, itertools.repeat(own[0]))) else own
            found[place::width] = self._numbers(own, lambda row, place=place: spell(row * width + place))  # type: ignore[misc]
        return found

    def _speller(self, flat: Flat, section: int, holder: Spell) -> Spell:
        def spell(position: int) -> str:
            starts = [0, *itertools.accumulate(flat.lengths)]
            row = bisect.bisect(starts, position) - 1
            key = flat.keys[position] if flat.keys else position - starts[row]
            return paths.spelt("", [holder(row), paths.step(section, key)])

        return spell

    def _edits(self) -> dict[str, Any]:
        """For each section that has changed, the keys that it has lost and the entries that it has gained."""
        baseline, rows = self._baseline, []
        dropped, places, keys, values, owners = (list[Any]() for _ in range(5))
        for node, sections in self._changes.edited.items():
            group, row = baseline.group_of(node)
            for section in sections:
                now = parts.read(group.kind, section, [group.objects[row]], baseline.hidden)
                gone, put = _difference(section, group.blocks[section].of(row), now)
                rows.append((section, len(now.values), len(gone), len(put)))
                dropped += gone
                places += gone.values()
                keys += parts.picked(now.keys, put) if now.keys else put
                values += parts.picked(now.values, put)
                owners += [(node, section)] * len(put)
        nodes = [node for node, sections in self._changes.edited.items() for _ in sections]

        def spell(position: int) -> str:
            return (baseline.spell(owners[position][0]) + paths.step(owners[position][1], keys[position])).lstrip(".")

        self.edited = list(map(spell, range(min(len(values), _MOST_NAMED))))
        return {
            "objects": self._numbers(list(map(baseline.object, nodes)), str),
            "sizes": numbers(list(itertools.chain.from_iterable(rows))),
            "places": numbers(places),
            "dropped": self._numbers(dropped, lambda _: "a key"),
            "keys": self._numbers(keys, spell),
            "values": self._numbers(values, spell),
        }

    def _take(self, changes: Differences) -> None:
        """A change to what only a set holds is a change of that set."""
        baseline, self._changes = self._baseline, changes
        for node in [each for each in (*changes.edited, *changes.rewritten) if self._is_in_set(each)]:
            changes.edited.pop(node, None)
            changes.rewritten.discard(node)
            while self._is_in_set(node):
                node = baseline.origin(node)[0]
            if baseline.group_of(node)[0].kind.form is Form.FIXED:
                self.lost.append(baseline.spell(node))
            elif MEMBERS not in changes.edited.setdefault(node, []):
                changes.edited[node].append(MEMBERS)
        for node in sorted(node for node in changes.unreadable if not self._is_in_set(node)):
            self.lost.append(baseline.spell(node))
            self._marks.append((self._built(node), opaque.opaque_digest(baseline.object(node)), self.lost[-1]))

    def _addresses(self) -> list[tuple[int, int]]:
        """The numbers that are the `id` of an object, each with that object's."""
        column, index = self._columns.get((ATOM, int)), self._baseline.index
        if column is None or max(column.values) < _LEAST_ADDRESS:
            return []
        found = [(n, each) for n, each in enumerate(column.values) if each >= _LEAST_ADDRESS]
        for key in [key for _, key in found if key in index and key not in self._known]:
            self._built(index[key])
        return [(column.first + n, self._known[key]) for n, key in found if key in self._known]

    def encode(
        self, roots: Mapping[str, Any], changes: Differences | None = None, firm: Collection[int] = ()
    ) -> dict[str, Any]:
        """The objects with the ids `firm` are put back whole under any code."""
        with parts.no_collection():
            self._take(changes or Differences())
            baseline, changes, names = self._baseline, self._changes, list(roots)
            for node in (baseline.index[key] for key in firm if key in baseline.index):
                if baseline.group_of(node)[0].is_pinned:
                    changes.edited.pop(node, None)
            given = self._numbers(list(roots.values()), lambda n: names[n].rpartition(":")[2])
            self._numbers(list(map(baseline.object, sorted(changes.rewritten | changes.recast))), str)
            edits = self._edits()
            self._read_waiting()
            addresses = self._addresses()
            arrays = self._finish_arrays()
            homes = np.array([(number, self._place(node)) for number, node in self._homes.items()], np.int64)
            steps = [step[2] for step in self._steps]
            keys = self._numbers(steps, str) if not self._is_secret else self._append_plainly(steps)
            flat = self._flattening()

            def of_nodes(nodes: Collection[int]) -> Any:
                return flat(
                    [self._known[id(baseline.object(node))] for node in sorted(nodes) if not self._is_in_set(node)]
                )

            recast = [code.class_name(type(baseline.object(node))) for node in sorted(changes.recast)]
            views, bases = arrays["views"], arrays["views"][:, 1]
            views[:, 0], views[bases >= 0, 1] = self._flat(views[:, 0]), self._flat(bases[bases >= 0])
            patch = {
                "columns": [self._written(column, flat) for column in self._columns.values()],
                "roots": dict(zip(names, self._flat(given).tolist(), strict=True)),
                "places": [*(numbers([step[n] for step in self._steps]) for n in (0, 1, 3)), flat(keys)],
                "homes": [flat(homes.reshape(-1, 2)[:, 0]), numbers(homes.reshape(-1, 2)[:, 1])],
                "edits": {key: each if key in ("sizes", "places") else flat(each) for key, each in edits.items()},
                "arrays": arrays | {"stacks": [[flat(at), *rest] for at, *rest in arrays["stacks"]]},
                "addresses": flat([each for pair in addresses for each in pair]),
                "firm": flat([self._known[key] for key in firm if key in self._known]),
                "recast": [of_nodes(changes.recast), recast],
                **{name: of_nodes(getattr(changes, name)) for name in ("rewritten", "moved", "toggled")},
                "marks": [(int(self._flat([number])[0]), *rest) for number, *rest in self._marks],
                "secrets": flat(self.secrets),
            }
            patch["arrays"]["views"] = torch.from_numpy(views) if len(views) else None
            self._columns.clear()  # These refer back to the encoder, and would keep objects alive until a collection.
            del self._arrays
            return {key: each for key, each in patch.items() if not isinstance(each, list) or each}

    def _append_plainly(self, keys: list[Any]) -> np.ndarray:
        """A key that is a secret is found by its position."""
        assert self._is_secret is not None
        return self._numbers([None if type(key) is str and self._is_secret(key) else key for key in keys], str)

    def secret_texts(self) -> list[str]:
        return [text for text, number in self._texts.items() if number in self.secrets]

    def _finish_arrays(self) -> dict[str, Any]:
        for column in list(self._columns.values()):
            if column.role == OBJECT and kind_of(column.cls).form is Form.ARRAY:
                is_free = np.ones(len(column.values), bool)
                own = ((n, node) for n, node in self._homes.items() if n >> _ROWS == column.first >> _ROWS)
                is_free[[n - column.first for n, node in own if node not in self._changes.moved]] = False
                self._arrays.add(column.values, column.first, is_free)
        return self._arrays.finish(lambda: Spans(self._baseline, self._changes.moved), self._built)

    def _flattening(self) -> Callable[[Any], Any]:
        self._offsets = np.cumsum([0, *(len(column.values) for column in self._columns.values())])
        return lambda given: numbers(self._flat(given))

    def _flat(self, given: Any) -> np.ndarray:
        given = np.asarray(given, np.int64)
        return np.asarray(self._offsets[given >> _ROWS] + (given & (1 << _ROWS) - 1))

    def _written(self, column: _Column, flat: Callable[[Any], Any]) -> dict[str, Any]:
        values, cls = column.values, column.cls
        written: dict[str, Any] = {"role": column.role, "class": code.class_name(cls), "count": len(values)}
        if column.role == ATOM:
            written["data"] = atoms.write(cls, values) if values else ("native", [])
        elif column.role != OBJECT and column.role != OUTSIDE:
            written["data"] = numbers(values) if column.role == BUILT else values
        elif column.role == OBJECT:
            written["data"] = self._particulars(column)
            written["sections"] = {
                section: (numbers(lengths), flat(np.concatenate(keys)), flat(np.concatenate(held)))
                for section, (lengths, keys, held) in column.sections.items()
                if any(lengths)
            }
        return written

    def _particulars(self, column: _Column) -> Any:
        """What it takes to make each object, besides its parts."""
        values, kind = column.values, kind_of(column.cls)
        found: Any = None
        lacking: Sequence[int] = () if code.can_make(column.cls) else range(len(values))
        if issubclass(column.cls, futures.CLASSES):
            futures.wait_for(values)
            for number in (column.first + row for row, each in enumerate(values) if not futures.read(each)):
                self.lost.append(self._spell(number))
                self._marks.append((number, None, self.lost[-1]))
        if kind.raw is not None:
            found = [pack(kind.raw.read(each)) for each in values]
            lacking = lacking if kind.raw.make else range(len(values))
        elif kind.base is types.FunctionType:
            found = [(code.place_of(each), each.__code__.co_qualname) for each in values]
            lacking = [row for row, (place, _) in enumerate(found) if place is None]
        elif kind.base is types.MethodType:
            found = [getattr(each, "__qualname__", "") for each in values]
            lacking = [row for row, each in enumerate(values) if not kind.sections[ITEMS](each)]
        elif kind.base is deque:
            found = [each.maxlen for each in values]
        elif kind.base is ObjectArray:
            found = [each.shape for each in values]
        elif issubclass(column.cls, torch.Tensor):
            cut = (row for row in self._arrays.learning(column.first) if values[row].grad_fn)
            found = {row: self._spell(column.first + row) if n < 8 else "a tensor" for n, row in enumerate(cut)}
            self.with_graphs += [(name, values[row]) for row, name in itertools.islice(found.items(), 8)]
        for row in (row for row in lacking if column.first + row not in self._homes):
            name = self._spell(column.first + row) if len(self.unmakeable) < 64 else column.cls.__name__
            self.unmakeable.append(name)
            self._marks.append(
                (column.first + row, opaque.opaque_digest(values[row]) if kind.form is Form.OPAQUE else None, name)
            )
        return found


def _difference(section: int, old: tuple[Any, list[Any]], now: Flat) -> tuple[dict[Any, int], list[int]]:
    """The keys to drop, with their places, and the positions in `now` to put. A key that has moved is in both."""
    if section == MEMBERS:
        return {}, list(range(len(now.values)))
    if section > PAIRS:
        others = itertools.compress(itertools.count(), map(operator.is_not, old[1], now.values))
        put = [n for n in others if not atoms.are_equal(old[1][n], now.values[n])]
        return {}, [*put, *range(len(old[1]), len(now.values))]
    keys, places, put, last = now.keys or [], dict(zip(old[0], itertools.count())), [], -1
    for count, key in enumerate(keys):
        if places.get(key, -1) <= last and (section == PAIRS or key not in places):
            if section == PAIRS:
                return places, [*put, *range(count, len(keys))]
            put.append(count)
            continue
        last = places.pop(key)
        put += [] if atoms.are_equal(old[1][last], now.values[count]) else [count]
    return places, put


def pack(value: Any, device: torch.device | str = "cpu") -> dict[str, Any]:
    """A value that is made anew when it is read. It shares memory with its tensors."""
    encoder = Encoder(device=device)
    patch = encoder.encode({"value": value})
    return {"patch": patch, "tensors": encoder.tensors, "unmakeable": encoder.unmakeable}
