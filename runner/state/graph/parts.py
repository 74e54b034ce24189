"""What an object is made of. Nothing here runs any of the object's own code."""

import contextlib
import enum
import functools
import gc
import operator
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from runner.state import sharded
from runner.state.graph import atoms, outside, project
from runner.state.graph.raw import Raw, raw_of


class Form(enum.Enum):
    ATOM = enum.auto()
    OUTSIDE = enum.auto()
    """No state: the code above the loop makes it again."""
    OPAQUE = enum.auto()
    """It may have state, which cannot be read."""
    PLAIN = enum.auto()
    """Made empty, and filled with its parts."""
    FIXED = enum.auto()
    """Made from its items, which never change: a tuple, a bound method, a closure."""
    ARRAY = enum.auto()
    RAW = enum.auto()


ATTRIBUTES, PAIRS, ITEMS, MEMBERS = range(4)
"""The sections of an object. The first two have keys."""
WRAPPED = "<wrapped>"
"""The one attribute of what `torch.compile` or DDP has made."""


@dataclass(eq=False)
class Globals:
    """A module's variables, less those `hidden`."""

    names: dict[str, Any]
    hidden: Collection[str] = ()


class ObjectArray:
    """Stands for `np.ndarray` where the array holds objects."""


class Kind(NamedTuple):
    form: Form
    sections: Mapping[int, Callable[[Any], Any]] = {}
    """How to read each, as a dict or as something with a length."""
    base: Any = object
    """The built-in class that gives it its memory."""
    raw: Raw | None = None


def is_dunder(name: Any) -> bool:
    return isinstance(name, str) and name[:2] == name[-2:] == "__"


def inner_module(value: Any) -> Any:
    """What a wrapper wraps, at any depth, or the value itself."""
    while _is_wrapper(type(value)):
        value = value._modules.get("_orig_mod", value._modules.get("module"))
    return value


def _is_a(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def _is_wrapper(kind: type) -> bool:
    return issubclass(kind, nn.Module) and (
        issubclass(kind, nn.parallel.DistributedDataParallel | nn.DataParallel)
        or _is_a(kind, "torch._dynamo.eval_frame", "OptimizedModule")
    )


def _slots(kind: type) -> dict[str, Any]:
    classes = (base for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return {k: v for base in classes for k, v in vars(base).items() if isinstance(v, types.MemberDescriptorType)}


def _attribute_reader(kind: type) -> Callable[[Any], dict[str, Any]] | None:
    slots = _slots(kind) | ({"default_factory": defaultdict.default_factory} if issubclass(kind, defaultdict) else {})
    found = (vars(base).get("__dict__") for base in kind.__mro__)
    own = next(
        (each for each in found if isinstance(each, types.GetSetDescriptorType | types.MemberDescriptorType)), None
    )
    is_usual = kind.__getattribute__ is object.__getattribute__ and not isinstance(vars(kind).get("__dict__"), property)
    table = own and (vars if is_usual else own.__get__)
    if not slots:
        return table

    def read(value: Any) -> dict[str, Any]:
        parts = {}
        for name, member in slots.items():
            try:  # noqa: SIM105 - this runs for each slot of each object.
                parts[name] = member.__get__(value)
            except AttributeError:
                pass
        return parts | table(value) if table else parts

    return read


def _of_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    own = tensor.__dict__
    return own if not tensor.is_leaf or tensor.grad is None else own | {"grad": tensor.grad}


def is_outside_function(value: Any) -> bool:
    """Such as what `torch.compile` makes of a function."""
    return type(value) is types.FunctionType and outside.is_outside_module(value.__globals__.get("__name__"))


def _of_function(function: types.FunctionType) -> dict[str, Any]:
    if is_outside_function(function):
        return {key: each for key, each in vars(function).items() if key == "__wrapped__"}
    return {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__, **vars(function)}


def _cells(function: types.FunctionType) -> Sequence[Any]:
    return () if is_outside_function(function) else function.__closure__ or ()


def _of_cell(cell: types.CellType) -> dict[str, Any]:
    return {"cell_contents": each for each in gc.get_referents(cell)}


def _of_class(kind: type) -> dict[str, Any]:
    if not project.owns_module(kind.__module__) or issubclass(kind, enum.Enum):
        return {}
    return {key: each for key, each in vars(kind).items() if not is_dunder(key) or type(each) is types.FunctionType}


def _of_globals(scope: Globals) -> dict[str, Any]:
    return {key: each for key, each in scope.names.copy().items() if not is_dunder(key) and key not in scope.hidden}


def _of_method(method: Any) -> tuple[Any, ...]:
    owner, function = method.__self__, getattr(method, "__func__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        return ()
    name = getattr(function or method, "__name__", "")
    usual = getattr(owner if isinstance(owner, type) else type(owner), name, None)
    return owner, name if function is None or getattr(usual, "__func__", usual) is function else function


def _same(value: Any) -> Any:
    return value


_SPECIAL: dict[Any, Kind] = {
    types.FunctionType: Kind(Form.FIXED, {ATTRIBUTES: _of_function, ITEMS: _cells}, types.FunctionType),
    types.CellType: Kind(Form.PLAIN, {ATTRIBUTES: _of_cell}, types.CellType),
    types.MethodType: Kind(Form.FIXED, {ITEMS: _of_method}, types.MethodType),
    types.BuiltinMethodType: Kind(Form.FIXED, {ITEMS: _of_method}, types.MethodType),
    staticmethod: Kind(Form.OPAQUE, {ITEMS: lambda method: (method.__func__,)}),
    Globals: Kind(Form.PLAIN, {ATTRIBUTES: _of_globals}, Globals),
    ObjectArray: Kind(Form.PLAIN, {ITEMS: lambda array: array.reshape(-1)}, ObjectArray),
    object: Kind(Form.OUTSIDE),
}
_BASES: dict[Any, tuple[Form, dict[int, Callable[[Any], Any]]]] = {
    OrderedDict: (Form.PLAIN, {PAIRS: _same}),
    defaultdict: (Form.PLAIN, {PAIRS: _same}),
    dict: (Form.PLAIN, {PAIRS: _same}),
    list: (Form.PLAIN, {ITEMS: _same}),
    deque: (Form.PLAIN, {ITEMS: _same}),
    set: (Form.PLAIN, {MEMBERS: _same}),
    frozenset: (Form.FIXED, {MEMBERS: _same}),
    tuple: (Form.FIXED, {ITEMS: _same}),
    functools.partial: (Form.FIXED, {ITEMS: lambda call: (call.func, call.args, call.keywords)}),
    weakref.ref: (Form.FIXED, {ITEMS: lambda reference: (weakref.ref.__call__(reference),)}),
    types.SimpleNamespace: (Form.PLAIN, {}),
    object: (Form.PLAIN, {}),
}


def _is_python(kind: type) -> bool:
    is_made_in_c = "__new__" in vars(kind) and not isinstance(vars(kind)["__new__"], staticmethod)
    is_heap_type, is_immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    return kind.__module__ == "typing" or bool(is_heap_type and not is_immutable and not is_made_in_c)


@functools.lru_cache(maxsize=4096)
def kind_of(kind: type) -> Kind:
    if kind in _SPECIAL:
        return _SPECIAL[kind]
    if atoms.is_atom(kind):
        return Kind(Form.ATOM)
    if issubclass(kind, type):
        return Kind(Form.OPAQUE, {ATTRIBUTES: _of_class}, type)
    if _is_wrapper(kind):
        return Kind(Form.OPAQUE, {ATTRIBUTES: lambda wrapper: {WRAPPED: inner_module(wrapper)}})
    if _is_a(kind, "torch.distributed.tensor", "DTensor"):
        return Kind(Form.ARRAY, {ATTRIBUTES: lambda t: {k: v for k, v in _of_tensor(t).items() if k == "grad"}})
    if (
        issubclass(kind, torch.jit.ScriptModule)
        or _is_a(kind, "torch.distributed.fsdp", "FullyShardedDataParallel")
        or _is_a(kind, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    ):
        return Kind(Form.OPAQUE)  # These are restored from their state dicts.
    reader = _attribute_reader(kind)
    attributes = {ATTRIBUTES: reader} if reader else {}
    if issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return Kind(Form.ARRAY, {ATTRIBUTES: _of_tensor}, torch.Tensor)
    if issubclass(kind, np.ndarray):
        return Kind(Form.ARRAY, {} if issubclass(kind, np.memmap) else attributes, np.ndarray)
    if issubclass(kind, random.SystemRandom | weakref.WeakMethod | weakref.finalize):
        return Kind(Form.OUTSIDE)
    if raw := raw_of(kind):
        return Kind(Form.RAW, attributes if project.owns_module(kind.__module__) and not raw.digest else {}, raw=raw)
    is_model = issubclass(kind, nn.Module | torch.optim.Optimizer | torch.GradScaler | dict | list | tuple)
    if not is_model and outside.is_outside(kind):
        return Kind(Form.OUTSIDE)
    base = tuple if hasattr(kind, "n_sequence_fields") else next(each for each in kind.__mro__ if not _is_python(each))
    if base not in _BASES:
        return Kind(Form.OPAQUE, attributes)
    form, sections = _BASES[base]
    return Kind(form, attributes | sections, base)


def is_instance(value: Any) -> bool:
    """Whether it is nothing but its attributes."""
    kind = kind_of(type(value))
    return kind.form is Form.PLAIN and kind.base in (object, types.SimpleNamespace)


def class_of(value: Any) -> type:
    return ObjectArray if type(value) is np.ndarray and value.dtype == object else type(value)


def by_class(values: list[Any]) -> dict[type, Sequence[int]]:
    """The positions of the values of each class."""
    classes = list(map(type, values))
    found: dict[type, Any] = dict.fromkeys(classes)
    if np.ndarray in found and any(each.dtype.hasobject for each in values if type(each) is np.ndarray):
        found = dict.fromkeys(classes := list(map(class_of, values)))
    if len(found) == 1:
        return dict.fromkeys(found, range(len(values)))
    found = {kind: [] for kind in found}
    deque(map(list.append, map(found.__getitem__, classes), range(len(values))), 0)
    return found


def picked(values: list[Any], positions: Sequence[int]) -> list[Any]:
    return values if len(positions) == len(values) else list(map(values.__getitem__, positions))


class Flat(NamedTuple):
    """One section of many objects, end to end."""

    lengths: list[int]
    keys: list[Any] | None
    values: list[Any]


Hidden = Callable[[Any], Collection[Any]]
"""The keys of an object that are left out."""


def read(kind: Kind, section: int, objects: Sequence[Any], hidden: Hidden | None = None) -> Flat:
    reader = kind.sections[section]
    base = kind.base if reader is _same else dict if section <= PAIRS else None
    tables = objects if reader is _same else list(map(reader, objects))
    if section > PAIRS:
        lengths = list(map(base.__len__ if base else len, tables))
        flat = Flat(lengths, None, list(chain.from_iterable(map(base.__iter__, tables) if base else tables)))
    else:
        if hidden and any(map(hidden, objects)):
            pairs = zip(map(hidden, objects), tables, strict=True)
            tables, base = [{k: v for k, v in base.items(each) if k not in keys} for keys, each in pairs], dict
        keys, values = (list(chain.from_iterable(map(part, tables))) for part in (base.keys, base.values))
        flat = Flat(list(map(dict.__len__, tables)), keys, values)
    is_whole = sum(flat.lengths) == len(flat.values) == len(flat.values if flat.keys is None else flat.keys)
    return flat if is_whole else read(kind, section, objects, hidden)  # Another thread has changed one.


def children(value: Any) -> Iterator[tuple[int, Any, Any]]:
    """The section, the key or position, and the value of each part."""
    kind = kind_of(class_of(value))
    for section in kind.sections:
        _, keys, values = read(kind, section, [value])
        yield from zip([section] * len(values), range(len(values)) if keys is None else keys, values, strict=True)


def attributes(value: Any) -> dict[str, Any]:
    reader = kind_of(class_of(value)).sections.get(ATTRIBUTES)
    return dict(reader(value)) if reader else {}


def set_attribute(value: Any, name: str, item: Any) -> None:
    """Past any `__setattr__`, which may refuse, as that of a frozen dataclass does."""
    member = None if isinstance(value, type) else getattr(type(value), name, None)
    if isinstance(value, type):
        type.__setattr__(value, name, item)
    elif isinstance(value, Globals):
        value.names[name] = item
    elif name == "grad" and isinstance(value, torch.Tensor):
        value.grad = None
        if item is not None:
            value.grad = sharded.like(value, item).to(value.device, value.dtype)
    elif isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        member.__set__(value, item)
    else:
        object.__getattribute__(value, "__dict__")[name] = item


def delete_attribute(value: Any, name: str) -> None:
    member = None if isinstance(value, type) else getattr(type(value), name, None)
    if isinstance(value, type):
        type.__delattr__(value, name)
    elif isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
        member.__delete__(value)
    else:
        del (value.names if isinstance(value, Globals) else object.__getattribute__(value, "__dict__"))[name]


def fill(
    value: Any, section: int, keys: Sequence[Any] | None, values: Sequence[Any], kept: Collection[Any] = ()
) -> None:
    """Makes one section what `read` gave. The keys `kept` stay as they are."""
    base = kind_of(class_of(value)).base
    if section == ATTRIBUTES:
        now, new = attributes(value), dict(zip(keys or (), values, strict=True))
        for name in [name for name in now if name not in new and name not in kept]:
            delete_attribute(value, name)
        for name in [name for name in new if name not in kept and (name not in now or now[name] is not new[name])]:
            set_attribute(value, name, new[name])
    elif section == PAIRS:
        staying = [pair for pair in base.items(value) if pair[0] in kept] if kept else []
        base.clear(value)
        for key, item in chain(zip(keys or (), values, strict=True), staying):
            base.__setitem__(value, key, item)
    elif section == MEMBERS:  # A set's order depends on its history. Changing it in place comes closest to that.
        deque(map(functools.partial(set.discard, value), set.difference(value, values)), 0)
        set.update(value, values)
        if not all(map(operator.eq, set.__iter__(value), values)):
            set.clear(value)
            set.update(value, values)
    elif base is ObjectArray:
        value[...] = np.fromiter(values, object, len(values)).reshape(value.shape)
    else:
        base.clear(value)
        base.extend(value, values)


def _resources_in(objects: list[Any]) -> set[type]:
    """Those that a library's objects own, through containers and other objects of libraries."""
    seen, found = set(map(id, objects)), set()
    while objects:
        level: list[Any] = []
        for each, positions in by_class(objects).items():
            if issubclass(each, outside.RESOURCES):
                found.add(each)
            elif (kind := kind_of(each)).base in _BASES and not _is_own(each):
                level += chain.from_iterable(read(kind, s, picked(objects, positions)).values for s in kind.sections)
        fresh = {id(each): each for each in level if type(each) not in atoms.NATIVE and id(each) not in seen}
        seen.update(fresh)
        objects = list(fresh.values())
    return found


def _is_own(kind: type) -> bool:
    return issubclass(kind, nn.Module | torch.optim.Optimizer) or project.owns_module(kind.__module__)


def owners_of_resources(kind: type, objects: list[Any]) -> dict[int, set[type]]:
    """By id, those of some objects of one class that are a library's, and own a file, a thread or the like."""
    about = kind_of(kind)
    if about.form is not Form.PLAIN or about.base is not object or _is_own(kind) or not _resources_in(objects):
        return {}
    if issubclass(kind, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return {}
    return {id(each): found for each in objects if (found := _resources_in([each]))}


def wraps_outside_code(value: Any) -> bool:
    """Whether it is a library's object around a function of the outside, as a hook that FSDP adds is."""
    held = attributes(value).values() if callable(value) and is_instance(value) and not _is_own(type(value)) else ()
    return any(
        is_outside_function(each) or kind_of(type(getattr(each, "__self__", 0))).form is Form.OUTSIDE
        for each in held
        if callable(each)
    )


def has_state(value: Any) -> bool:
    try:
        return not isinstance(value, type) and all(
            callable(getattr(type(value), name, None) or attributes(value).get(name) or _forwarded(value, name))
            for name in ("state_dict", "load_state_dict")
        )
    except Exception:  # A dict of attributes answers with a KeyError.
        return False


def _forwarded(value: Any, name: str) -> Any:
    return None if isinstance(value, Mapping) or kind_of(type(value)).form is not Form.PLAIN else getattr(value, name)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Each collection would walk every object that has been made so far."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def spelt(root: str, steps: Iterable[str]) -> str:
    """A root's name and the steps from it, as the experiment would write them."""
    path = root.rpartition(":")[2].rstrip("'") + "".join(steps)
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path).lstrip(".")


def step(section: int, key: Any) -> str:
    if section == ATTRIBUTES:
        return "" if key in (WRAPPED, "cell_contents") else f".{key}"
    return f"[{key!r}]" if atoms.is_atom(type(key)) else f"[<{type(key).__name__}>]"
