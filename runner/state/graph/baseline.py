"""What stood where when a loop began, and what has changed since.

Objects of one class are read together, so that a million of them cost few Python instructions each.
"""

import bisect
import contextlib
import itertools
import operator
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from runner.state import sharded
from runner.state.digest import device_digest, digest
from runner.state.graph import atoms, memory, outside, parts, paths, project, resources
from runner.state.graph.kinds import ATTRIBUTES, ITEMS, MEMBERS, PAIRS, Form, Globals, Kind, class_of, kind_of
from runner.state.graph.opaque import opaque_digest
from runner.state.graph.parts import Flat
from runner.state.liveness import codes_in

KEYS = 4
"""A further section, for the keys of a dict that are objects."""
_END = Kind(Form.OUTSIDE)
_SMALL, _PINNED, _LARGE = 2**12, 2**20, 2**24
"""In bytes: up to where an array is copied, and a pinned one is compared, and from where one may lie in a file."""


@dataclass
class Block:
    """One section of a group, as it was."""

    group: "Group"
    section: int
    flat: Flat
    starts: list[int]

    def of(self, row: int) -> tuple[list[Any] | None, list[Any]]:
        part = slice(self.starts[row], self.starts[row + 1])
        return None if self.flat.keys is None else self.flat.keys[part], self.flat.values[part]


@dataclass
class Group:
    """Objects of one class that were found in one block. Each is a node, with a number from `first` on."""

    cls: type
    kind: Kind
    first: int
    objects: list[Any]
    source: Block | None
    """Where they were found, or None for a root."""
    positions: Sequence[Any]
    """In that block, or the root's name."""
    is_pinned: bool
    in_set: bool
    blocks: dict[int, Block] = field(default_factory=dict)
    states: list[Any] = field(default_factory=list)
    """For each one, whatever tells a change that its parts do not show."""
    layouts: list[memory.Layout] = field(default_factory=list)
    placement: Any = None


@dataclass
class Differences:
    edited: dict[int, list[int]] = field(default_factory=dict)
    """The sections that differ, by node."""
    rewritten: set[int] = field(default_factory=set)
    """Arrays, generators and the like, whose data differs."""
    moved: set[int] = field(default_factory=set)
    """The tensors among them that have other memory now."""
    toggled: set[int] = field(default_factory=set)
    """Those whose `requires_grad` has changed."""
    recast: set[int] = field(default_factory=set)
    """Those of another class now, as a lazy layer is."""
    unreadable: set[int] = field(default_factory=set)


def _holds_constants(cls: type) -> bool:
    """Whether tracking one means only what changes in it, and its state dict."""
    kind = kind_of(cls)
    is_code = kind.base in (types.FunctionType, types.MethodType) or kind.form in (Form.OPAQUE, Form.OUTSIDE)
    return (
        is_code
        or issubclass(cls, Dataset | np.memmap)
        or hasattr(cls, "state_dict")
        or bool(kind.raw and kind.raw.digest)
    )


class Baseline:
    """`pinned` roots are saved whole, changed or not. The walk does not enter the objects `sealed`, and takes the
    tensors `assumed` to change. Both are given by id."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        pinned: Collection[str] = (),
        hidden: parts.Hidden | None = None,
        sealed: Collection[int] = (),
        assumed: Collection[int] = (),
        scopes: Sequence[Globals] = (),
    ) -> None:
        self.roots, self.hidden = dict(roots), hidden
        self.index: dict[int, int] = {}
        """Each node's number, by its id."""
        self.groups: list[Group] = []
        self.unseen: list[int] = []
        """The nodes that may have state which no walk shows, such as another process."""
        self._firsts: list[int] = []
        self._sealed, self._assumed, self._tracked = sealed, assumed, {id(roots[name]) for name in pinned}
        self._scopes = {id(each.names): each for each in scopes}
        self._later: dict[str, Any] = {}
        self._members: list[Block] = []
        self._rewritten: set[int] = set()
        self._files: list[range] | None = None
        with parts.no_collection():
            self._walk(self._add_roots({name: roots[name] for name in pinned}, True))
            self._walk(self._add_roots(roots, False))
            for scope in scopes:
                self._note_module(scope.names)
        self.extend({})

    def extend(self, roots: Mapping[str, Any]) -> None:
        self._later |= roots
        with parts.no_collection():
            while self._later or self._members:
                later, self._later = self._later, {}
                self.roots |= later
                self._walk(self._add_roots(later, False) if later else self._found_in(self._members.pop()))

    def _add_roots(self, roots: Mapping[str, Any], is_pinned: bool) -> list[Group]:
        found = ((class_of(value), name, value) for name, value in roots.items())
        return [group for cls, name, value in found for group in self._add(cls, [value], None, [name], is_pinned)]

    def _add(self, cls: type, values: list[Any], source: Block | None, at: Sequence[Any], pins: bool) -> list[Group]:
        kind = kind_of(cls)
        if kind.form is Form.ATOM:
            return []
        ids = list(map(id, values))
        if not self.index.keys().isdisjoint(ids) or len(set(ids)) < len(ids):
            firsts = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
            rows = sorted(row for key, row in firsts.items() if key not in self.index)
            ids, values, at = ([each[row] for row in rows] for each in (ids, values, at))
        owners = resources.owners_of_resources(cls, values) if values else {}
        ends = {*owners, *(self._sealed and filter(self._sealed.__contains__, ids))} - self._tracked
        if not ends:
            return [self._group(cls, kind, values, source, at, pins)] if values else []
        made = []
        for is_end, about in ((False, kind), (True, _END)):
            if rows := [row for row, key in enumerate(ids) if (key in ends) == is_end]:
                made.append(self._group(cls, about, [values[n] for n in rows], source, [at[n] for n in rows], pins))
        far = (key for key in ends & owners.keys() if any(issubclass(c, outside.OTHER_PROCESSES) for c in owners[key]))
        self.unseen += sorted(map(self.index.__getitem__, far))
        return made

    def _group(self, cls: type, kind: Kind, values: list[Any], source: Block | None, at: Any, pins: bool) -> Group:
        in_set = source is not None and (source.section == MEMBERS or source.group.in_set)
        is_pinned = pins and not _holds_constants(cls) and kind.form is not Form.OUTSIDE
        group = Group(cls, kind, len(self.index), values, source, at, is_pinned, in_set)
        self.index.update(zip(map(id, values), itertools.count(group.first)))
        self.groups.append(group)
        self._firsts.append(group.first)
        if issubclass(cls, outside.OTHER_PROCESSES) or outside.is_from(cls.__module__, ("sqlite3",)):
            self.unseen.append(group.first)
        return group

    def _found_in(self, block: Block) -> list[Group]:
        values = block.flat.values
        if atoms.NATIVE.issuperset(map(type, values)):
            return []
        found = parts.by_class(values).items()
        pins = block.group.is_pinned
        return [each for cls, at in found for each in self._add(cls, parts.picked(values, at), block, at, pins)]

    def _walk(self, level: list[Group]) -> None:
        while level:
            blocks = [block for group in level for block in self._read(group)]
            self._members += [block for block in blocks if block.section == MEMBERS]  # A set has no fixed order.
            level = [group for block in blocks if block.section != MEMBERS for group in self._found_in(block)]

    def _read(self, group: Group) -> Iterator[Block]:
        kind, objects = group.kind, group.objects
        if kind is _END:
            return iter(())
        for module in objects if issubclass(group.cls, nn.Module) else ():
            sharded.reshard(module)
        # A gradient is left out, or each would stay in memory after the loop has replaced it.
        hidden = (lambda own: [("grad",)] * len(own)) if issubclass(group.cls, torch.Tensor) else self.hidden
        flats = {section: parts.read(kind, section, objects, hidden) for section in kind.sections}
        if PAIRS in flats and not {*map(type, flats[PAIRS].keys or ())} <= {*atoms.NATIVE, tuple}:
            flats[KEYS] = Flat(flats[PAIRS].lengths, None, flats[PAIRS].keys or [])
        for section, flat in flats.items():
            group.blocks[section] = Block(group, section, flat, [0, *itertools.accumulate(flat.lengths)])
        self._note_code(group)
        if kind.form is Form.ARRAY:
            group.placement = memory.placement(objects)
            group.layouts = group.placement.layouts()
            group.states = [
                None if group.is_pinned and layout.nbytes > _PINNED else self._array_state(array, layout, address)
                for array, layout, address in zip(objects, group.layouts, group.placement.addresses, strict=True)
            ]
        elif kind.raw is not None:
            group.states = list(map(kind.raw.digest or kind.raw.read, objects))
        elif kind.form is Form.OPAQUE:
            group.states = list(map(opaque_digest, objects))
            is_known = issubclass(group.cls, type | nn.Module | torch.optim.Optimizer) or callable(objects[0])
            if None in group.states and not is_known:
                self.unseen.append(group.first + group.states.index(None))
        return iter(group.blocks.values())

    def _note_code(self, group: Group) -> None:
        """The project's classes and modules are roots of their own, once something leads to them."""
        for value in group.objects if issubclass(group.cls, types.ModuleType | types.FunctionType) else ():
            names = (
                value.__globals__ if type(value) is types.FunctionType else object.__getattribute__(value, "__dict__")
            )
            if self._note_module(names) and type(value) is types.FunctionType:
                for name in value.__code__.co_names:  # It may import one.
                    self._note_module(vars(sys.modules[name]) if project.owns_module(name) else {})
        classes = group.objects if issubclass(group.cls, type) else [group.cls]
        for each in (base for cls in classes for base in cls.__mro__ if project.owns_module(base.__module__)):
            name = f"class {each.__module__}:{each.__qualname__}"
            while (known := self.roots.get(name, self._later.get(name, each))) is not each:
                name += "'"
            if name not in self.roots:
                self._later[name] = known

    def _note_module(self, names: dict[str, Any]) -> bool:
        name = f"module {names.get('__name__')}:"
        if name not in self.roots and name not in self._later and project.owns(names):
            self._later[name] = self._scopes.get(id(names)) or Globals(names)
        return name in self.roots or name in self._later

    def _array_state(self, array: Any, layout: memory.Layout, address: int) -> tuple[int, Any] | None:
        """Its count of writes, and its bytes or their digest. None for one that is taken to change."""
        if id(array) in self._assumed:
            return None
        if isinstance(array, np.ndarray) and layout.nbytes <= _SMALL:
            return 0, np.ndarray.tobytes(array)
        is_numpy = isinstance(array, np.ndarray)
        version = 0 if is_numpy or not memory.has_values(array) or array.is_inference() else array._version
        is_file = isinstance(array, np.memmap) and array.filename is not None
        if layout.nbytes >= _LARGE and layout.device == "cpu" and not isinstance(array, nn.Parameter):
            self._files = memory.mapped_files() if self._files is None else self._files
            is_file |= any(int(address) in each for each in self._files)
        return version, device_digest(array) if memory.has_values(array) and not is_file else None

    def group_of(self, node: int) -> tuple[Group, int]:
        """With the node's row in it."""
        group = self.groups[bisect.bisect(self._firsts, node) - 1]
        return group, node - group.first

    def object(self, node: int) -> Any:
        group, row = self.group_of(node)
        return group.objects[row]

    def origin(self, node: int) -> tuple[int, int, Any, int]:
        """Its holder, and its section, key and position there. A root has the holder -1, and its name as the key."""
        group, row = self.group_of(node)
        return (-1, 0, group.positions[row], 0) if group.source is None else self.at(group.source, group.positions[row])

    def at(self, block: Block, position: int) -> tuple[int, int, Any, int]:
        row = bisect.bisect(block.starts, position) - 1
        place = position - block.starts[row]
        return block.group.first + row, block.section, block.flat.keys[position] if block.flat.keys else place, place

    def spell(self, node: int) -> str:
        steps = []
        while (origin := self.origin(node))[0] >= 0:
            node, section, key, _ = origin
            group, row = self.group_of(node)
            is_cell = group.cls is types.FunctionType and section == ITEMS
            steps.append(f"'s {group.objects[row].__code__.co_freevars[key]}" if is_cell else paths.step(section, key))
        return paths.spelt(str(origin[2]), reversed(steps))

    def differences(self) -> Differences:
        found = Differences()
        with parts.no_collection():
            for group in self.groups:
                self._compare(group, found)
        self._rewritten |= {node for node in found.rewritten if self.group_of(node)[0].kind.form is Form.ARRAY}
        return found

    def _compare(self, group: Group, found: Differences) -> None:
        kind, objects, first = group.kind, group.objects, group.first
        for section in kind.sections if kind.form is not Form.FIXED else kind.sections.keys() & {ATTRIBUTES}:
            for row in _differing(group.blocks[section], parts.read(kind, section, objects, self.hidden)):
                found.edited.setdefault(first + row, []).append(section)
        if kind.form is Form.PLAIN and kind.base is object and {*map(type, objects)} != {group.cls}:
            found.recast |= {first + row for row, each in enumerate(objects) if type(each) is not group.cls}
        if kind.form is Form.ARRAY:
            placement = memory.placement(objects)
            has_left = (placement.addresses != group.placement.addresses).tolist()
            for row, (was, now) in enumerate(zip(group.layouts, placement.layouts(), strict=True)):
                if was[:4] != now[:4] or has_left[row] or type(objects[row]) is not group.cls:
                    found.moved.add(first + row)
                if was.learns != now.learns:
                    found.toggled.add(first + row)
                if first + row in found.moved or was != now or self.is_rewritten(group, row):
                    found.rewritten.add(first + row)
        elif kind.raw is not None:
            same = operator.eq if kind.raw.digest else _have_one_digest
            states = map(kind.raw.digest or kind.raw.read, objects)
            found.rewritten |= {first + row for row, now in enumerate(states) if not same(group.states[row], now)}
        elif kind.form is Form.OPAQUE:
            known = ((row, was) for row, was in enumerate(group.states) if was is not None)
            found.unreadable |= {first + row for row, was in known if was != opaque_digest(objects[row])}

    def is_rewritten(self, group: Group, row: int) -> bool:
        """Of an array. Once it has been, it counts as such for good."""
        array, was = group.objects[row], group.states[row]
        if was is None or group.first + row in self._rewritten:
            return True
        if type(was[1]) is bytes:
            return bool(np.ndarray.tobytes(array) != was[1])
        is_versioned = isinstance(array, torch.Tensor) and memory.has_values(array) and not array.is_inference()
        if (is_versioned and array._version != was[0]) or (was[1] is not None and device_digest(array) != was[1]):
            self._rewritten.add(group.first + row)
        return group.first + row in self._rewritten

    def has_changed(self, array: Any) -> bool:
        """True for one that is new, too."""
        node = self.index.get(id(array))
        return node is None or not (found := self.group_of(node))[0].states or self.is_rewritten(*found)

    def revert(self, node: int) -> bool:
        """Gives an array or a generator its first data again. Says whether that was kept."""
        group, row = self.group_of(node)
        value, was = group.objects[row], group.states[row]
        if group.kind.raw is not None and not group.kind.raw.digest:
            with contextlib.suppress(ValueError):
                group.kind.raw.write(value, was)
                return True
        elif group.kind.raw is None and was is not None and type(was[1]) is bytes:
            memory.write(value, np.frombuffer(was[1], value.dtype).reshape(value.shape))
            return True
        return False

    def close(self) -> None:
        """Lets go of the objects now. Groups and blocks refer to each other, and would wait for a collection."""
        for group in self.groups:
            group.blocks.clear()

    def codes(self) -> Iterator[types.CodeType]:
        """Of the project's functions that the walk has reached."""
        functions = (each for group in self.groups if group.cls is types.FunctionType for each in group.objects)
        return (inner for each in functions if project.owns(each.__globals__) for inner in codes_in(each.__code__))

    def arrays(self) -> Iterator[Group]:
        return (group for group in self.groups if group.kind.form is Form.ARRAY)


def _have_one_digest(one: Any, other: Any) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # It holds an array.
        return bool(one == other)
    return digest(one) == digest(other)


def _differing(block: Block, now: Flat) -> Iterator[int]:
    """The rows of a block that are otherwise now."""
    was, rows = block.flat, set[int]()
    if was.lengths == now.lengths:
        for old, new in ((was.values, now.values), (was.keys or [], now.keys or [])):
            for position in itertools.compress(itertools.count(), map(operator.is_not, old, new)):
                if not atoms.are_equal(old[position], new[position]):
                    rows.add(bisect.bisect(block.starts, position) - 1)
                    if len(was.lengths) == 1:
                        break
        yield from sorted(rows)
        return
    for row, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(now.lengths)])):
        keys, values = block.of(row)
        if len(values) != end - start:
            yield row
        elif values:
            old, new = values + (keys or []), now.values[start:end] + (now.keys[start:end] if now.keys else [])
            if not all(map(operator.is_, old, new)) and not all(map(atoms.are_equal, old, new)):
                yield row
