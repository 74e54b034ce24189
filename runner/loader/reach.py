"""What loading a batch can read: the objects that a dataset holds, and the globals that its code names."""

import contextlib
import dis
import functools
import gc
import importlib.util
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from runner.seeding.generators import GENERATORS
from runner.state.graph import outside, parts, paths, project
from runner.state.graph.kinds import MEMBERS, PAIRS, Form, ObjectArray, class_of, is_dunder, kind_of, variables_of
from runner.state.liveness import codes_in

_LONG = 64
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_MOST_ITEMS = 2**11
"""What is cheap enough to compare for each batch."""
_ANY_GLOBAL = {"globals", "eval", "exec"}
_ANY_ATTRIBUTE = {"getattr", "vars", "attrgetter", "methodcaller", "__dict__", "getmembers"}
"""With these, code reads what it does not name."""
SEEDED = (*GENERATORS, np.random.BitGenerator)
_SINGLED_OUT = (*SEEDED, Dataset, types.FunctionType, types.ModuleType, type)
"""What is visited one by one, also in a long container."""
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
_BARE = {"builtins", "typing", "abc", "collections.abc", Dataset.__module__}
"""The modules whose classes read nothing of a subclass but its special methods."""


class _Names(NamedTuple):
    variables: list[str]
    attributes: set[str]
    imports: list[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType, package: str | None) -> _Names:
    found = _Names([], set(), [])
    for each in codes_in(code):
        found.attributes.update(each.co_names, (text for text in each.co_consts if type(text) is str))
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                found.variables.append(step.argval)
            elif step.opname == "IMPORT_NAME" and (package or not steps[at - 2].argval):
                name = importlib.util.resolve_name("." * steps[at - 2].argval + step.argval, package)
                found.imports.extend({name: None, name.partition(".")[0]: None})
    return found


def contents(container: Any) -> Iterator[tuple[type, list[Any]]]:
    """All that it holds at any depth, class by class, without looking into code or datasets."""
    level, seen = [container], set[int]()
    while level:
        found, level = level, []
        classes = set(map(type, found))
        if all(kind_of(cls).form is Form.ATOM for cls in classes):
            yield from ((cls, []) for cls in classes)
            return
        is_uniform = len(classes) == 1 and np.ndarray not in classes
        by_class = dict.fromkeys(classes, range(len(found))) if is_uniform else parts.by_class(found)
        for cls, positions in by_class.items():
            kind, objects = kind_of(cls), parts.picked(found, positions)
            if kind.form is not Form.ATOM and cls is not tuple:  # No cycle is made of tuples alone.
                fresh = dict(zip(map(id, objects), objects, strict=True))
                objects = list(map(fresh.__getitem__, itertools.filterfalse(seen.__contains__, fresh)))
                seen.update(fresh)
            yield cls, [] if kind.form is Form.ATOM else objects
            if cls in (tuple, list, dict):
                level += gc.get_referents(*objects)  # Several times as fast.
            elif not issubclass(cls, _SINGLED_OUT) or (objects[:1] and objects[0] is container):
                for section in kind.sections:
                    level += parts.read(kind, section, objects).values


def _is_long(value: Any) -> bool:
    base = kind_of(class_of(value)).base
    if base is ObjectArray:
        return bool(value.size > _LONG)
    return issubclass(base, CONTAINERS) and base.__len__(value) > _LONG


def _is_array(value: Any) -> bool:
    return kind_of(class_of(value)).form is Form.ARRAY


def _module_name(names: Any) -> str:
    return str(names.get("__name__")).replace("__mp_main__", "__main__")  # As a spawned worker calls it.


class Table(NamedTuple):
    """A long container, and the classes of all that is in it."""

    container: Any
    classes: set[type]
    singled_out: dict[type, list[Any]]
    is_small: bool


class Reach:
    """Each object is known by its path, which is the same in every process.

    The large `tables` of an earlier walk are not read again. Code is followed in the project, and in `modules`.
    """

    def __init__(
        self, roots: dict[str, Any], tables: dict[int, Table] | None = None, modules: Collection[str] = ()
    ) -> None:
        self.generators: dict[str, Any] = {}
        self.variables: dict[str, tuple[Any, str]] = {}
        """The module's globals or the class that holds each, and its name there."""
        self.data: dict[str, Any] = {}
        """The arrays and the long containers."""
        self.tables: dict[int, Table] = {}
        self.objects: list[Any] = []
        """The others, nearest first."""
        self.runs: list[Any] = []
        self.names: set[str] = set()
        """The attributes that the code names."""
        self._known, self._modules = tables or {}, modules
        self.owners: dict[Any, bool] = {}
        """The project's modules and classes, and whether the code holds the thing itself, and so may call it."""
        self._waiting, self._seen = deque(roots.items()), dict[int, Any]()
        with parts.no_collection():
            while self._waiting:
                while self._waiting:
                    self._visit(*self._waiting.popleft())
                for owner, is_held in self.owners.items():
                    self._follow_attributes(owner, is_held)

    def _visit(self, path: str, value: Any) -> None:
        cls = class_of(value)
        if id(value) in self._seen:
            return
        self._note_class(type(value))
        if (kind := kind_of(cls)).form is Form.ATOM:
            return
        self._seen[id(value)] = value
        if issubclass(cls, type):
            return self._note_class(value, is_held=True)
        if issubclass(cls, types.ModuleType):
            return self.owners.update({value: True} if project.owns(object.__getattribute__(value, "__dict__")) else {})
        if kind.raw and issubclass(cls, SEEDED):
            while path in self.generators:
                path += "'"
            self.generators[path] = value
        elif kind.form is Form.ARRAY:
            self.data[path] = value
        elif _is_long(value):
            return self._visit_table(path, value)
        elif kind.form is Form.OUTSIDE:
            return self._visit_outside(path, value)
        else:
            self.objects.append(value)
        if cls is types.FunctionType and (project.owns(value.__globals__) or value.__module__ in self._modules):
            self._follow_code(value)
        for section, key, part in parts.children(value):
            self._waiting.append((path + ("{}" if section == MEMBERS else paths.step(section, key)), part))

    def _visit_outside(self, path: str, value: Any) -> None:
        """No checkpoint holds these, but some decide what a batch is."""
        cls = type(value)
        if issubclass(cls, property | classmethod):
            self._waiting.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif cls.__module__ == "runner.run":
            self.runs.append(value)
        elif issubclass(cls, Dataset) or outside.is_from(cls.__module__, ("datasets", "transformers")):
            self._waiting.append((path, getattr(value, "__dict__", None)))

    def _visit_table(self, path: str, container: Any) -> None:
        if (table := self._known.get(id(container))) is None or table.is_small:
            classes, count, singled_out = set(), len(container), dict[type, list[Any]]()
            for cls, objects in contents(container):
                classes.add(cls)
                count += len(objects)
                if kind_of(cls).form is Form.OUTSIDE or issubclass(cls, _SINGLED_OUT):
                    singled_out.setdefault(cls, []).extend(objects)
            table = Table(container, classes, singled_out, count <= _MOST_ITEMS)
        self.tables[id(container)], self.data[path] = table, container
        for cls in sorted(table.classes, key=repr):
            self._note_class(cls)
        for cls, objects in table.singled_out.items():
            self._waiting += ((f"{path}[<{cls.__name__} {number}>]", each) for number, each in enumerate(objects))

    def _note_class(self, cls: type, is_held: bool = False) -> None:
        if cls.__module__ != "builtins" and (is_held or cls not in self.owners):
            for base in cls.__mro__:
                if project.owns_module(base.__module__) or base.__module__ in self._modules:
                    self.owners[base] = is_held or self.owners.get(base, False)

    def _follow(self, path: str, owner: Any, name: str) -> None:
        if path not in self.variables:
            self.variables[path] = owner, name
            self._waiting.append((path, namespace(owner).get(name)))

    def _follow_code(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        names = _names_in(function.__code__, scope.get("__package__"))
        self.names |= names.attributes
        takes_all = not _ANY_GLOBAL.isdisjoint(names.variables) or {"sys", "modules"} <= names.attributes
        self.names |= _ANY_ATTRIBUTE if takes_all else set()
        for name in sorted(variables_of(scope)) if takes_all else names.variables:
            if not is_dunder(name):
                self._follow(f"{_module_name(scope)}.{name}", scope, name)
        for name in names.imports:
            self._follow(name, sys.modules, name)

    def _follow_attributes(self, owner: Any, is_held: bool) -> None:
        """A library may call any method, and a library's base class may read any attribute."""
        is_class, own = isinstance(owner, type), vars(owner)
        bases = {base.__module__ for base in owner.__mro__} - _BARE if is_class else set()
        takes_all = not _ANY_ATTRIBUTE.isdisjoint(self.names) or not all(map(project.owns_module, bases))
        module = {"__name__": owner.__module__} if is_class else own
        prefix = _module_name(module) + (f".{owner.__qualname__}" if is_class else "")
        for name in sorted(own if is_class else variables_of(own)):
            is_method = is_class and hasattr(type(own[name]), "__get__")
            if name in _CONSTRUCTORS and not is_held and self.names.isdisjoint({"type", "__class__", "replace", name}):
                continue
            if is_method or (not is_dunder(name) and (takes_all or name in self.names)):
                self._follow(f"{prefix}.{name}", owner if is_class else own, name)


def namespace(owner: Any) -> Any:
    return vars(owner) if isinstance(owner, type) else owner


class Snapshot:
    """As much of a reach as can be compared for each batch, in microseconds. It proves nothing about the rest."""

    def __init__(self, reach: Reach, with_tables: bool) -> None:
        self._variables = [functools.partial(namespace(owner).get, name) for owner, name in reach.variables.values()]
        self._variables += [functools.partial(len, vars(owner)) for owner in reach.owners]  # One may be added.
        holders_of_all: list[Any] = []
        self._keys: list[Any] = []
        self.watched: set[int] = set()
        """The ids of the objects in which no edit goes unnoticed."""
        small = (table.container for table in reach.tables.values() if with_tables and table.is_small)
        inner = [each for container in small for _, objects in contents(container) for each in objects]
        self.arrays = list(filter(_is_array, (*reach.data.values(), *inner)))
        room = _MOST_ITEMS
        for value in (*reach.objects, *inner):
            kind = kind_of(class_of(value))
            if kind.raw or not kind.sections or kind.form is Form.ARRAY or kind.base is ObjectArray:
                continue
            holders = [value, (None,)]  # With nothing between them, an item could move to the next one unseen.
            with contextlib.suppress(AttributeError):
                holders.append(object.__getattribute__(value, "__dict__"))
            if (size := len(gc.get_referents(*holders))) <= room:
                room -= size
                holders_of_all += holders
                self._keys += [dict.keys(value)] if PAIRS in kind.sections else []
                self.watched.add(id(value))
        self._read = functools.partial(gc.get_referents, *holders_of_all)
        """What `children` would give, but for the keys of a dict, in one call for all objects."""
        self._parts: list[Any] = []
        self.replaced()

    def replaced(self) -> list[tuple[Any, Any]]:
        """The old and the new value of each part that is another object than at the last call."""
        old, new = self._parts, self._read()
        new += map(operator.call, self._variables)
        for keys in self._keys:
            new += keys
        if len(old) == len(new) and all(map(operator.is_, old, new)):
            return []
        self._parts = new
        return [pair for pair in itertools.zip_longest(old, new, fillvalue=self) if pair[0] is not pair[1]]
