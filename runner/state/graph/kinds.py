"""How an object of each class is taken apart. Nothing here runs any of the object's own code."""

import enum
import functools
import gc
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from runner.state.graph import atoms, compiler, outside, project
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
    slots = _slots(kind) | (
        {"default_factory": vars(defaultdict)["default_factory"]} if issubclass(kind, defaultdict) else {}
    )
    found = (vars(base).get("__dict__") for base in kind.__mro__)
    own: Any = next(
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
    return dict(zip(["cell_contents"], gc.get_referents(cell), strict=False))


def _of_class(kind: type) -> dict[str, Any]:
    if not project.owns_module(kind.__module__) or issubclass(kind, enum.Enum):
        return {}
    return {key: each for key, each in vars(kind).items() if not is_dunder(key) or type(each) is types.FunctionType}


def variables_of(names: dict[str, Any], hidden: Collection[str] = ()) -> dict[str, Any]:
    """Of a module, given its globals."""
    left_out = compiler.globals_in(names).union(hidden)
    return {key: each for key, each in names.copy().items() if not is_dunder(key) and key not in left_out}


def _of_method(method: Any) -> tuple[Any, ...]:
    owner, function = method.__self__, getattr(method, "__func__", None)
    if owner is None or isinstance(owner, types.ModuleType):
        return ()
    name = getattr(function or method, "__name__", "")
    usual = getattr(owner if isinstance(owner, type) else type(owner), name, None)
    return owner, name if function is None or getattr(usual, "__func__", usual) is function else function


def _of_proxy(proxy: Any) -> tuple[Any]:
    try:
        return (getattr(proxy.__sizeof__, "__self__", None),)  # Only a bound method gives the object itself.
    except ReferenceError:
        return (None,)


def itself(value: Any) -> Any:
    return value


_SPECIAL: dict[Any, Kind] = {
    types.FunctionType: Kind(Form.FIXED, {ATTRIBUTES: _of_function, ITEMS: _cells}, types.FunctionType),
    types.CellType: Kind(Form.PLAIN, {ATTRIBUTES: _of_cell}, types.CellType),
    types.MethodType: Kind(Form.FIXED, {ITEMS: _of_method}, types.MethodType),
    types.BuiltinMethodType: Kind(Form.FIXED, {ITEMS: _of_method}, types.MethodType),
    **dict.fromkeys(weakref.ProxyTypes, Kind(Form.FIXED, {ITEMS: _of_proxy}, weakref.ProxyType)),
    staticmethod: Kind(Form.OPAQUE, {ITEMS: lambda method: (method.__func__,)}),
    Globals: Kind(Form.PLAIN, {ATTRIBUTES: lambda scope: variables_of(scope.names, scope.hidden)}, Globals),
    ObjectArray: Kind(Form.PLAIN, {ITEMS: lambda array: array.reshape(-1)}, ObjectArray),
    object: Kind(Form.OUTSIDE),
}
BASES: dict[Any, tuple[Form, dict[int, Callable[[Any], Any]]]] = {
    OrderedDict: (Form.PLAIN, {PAIRS: itself}),
    defaultdict: (Form.PLAIN, {PAIRS: itself}),
    dict: (Form.PLAIN, {PAIRS: itself}),
    list: (Form.PLAIN, {ITEMS: itself}),
    deque: (Form.PLAIN, {ITEMS: itself}),
    set: (Form.PLAIN, {MEMBERS: itself}),
    frozenset: (Form.FIXED, {MEMBERS: itself}),
    tuple: (Form.FIXED, {ITEMS: itself}),
    functools.partial: (Form.FIXED, {ITEMS: lambda call: (call.func, call.args, call.keywords)}),
    weakref.ref: (Form.FIXED, {ITEMS: lambda reference: (weakref.ref.__call__(reference),)}),
    types.SimpleNamespace: (Form.PLAIN, {}),
    object: (Form.PLAIN, {}),
}


def _is_python(kind: type) -> bool:
    is_made_in_c = "__new__" in vars(kind) and not isinstance(vars(kind)["__new__"], staticmethod)
    is_heap_type, is_immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    return kind.__module__ == "typing" or bool(is_heap_type and not is_immutable and not is_made_in_c)


def _kind_of(kind: type) -> Kind:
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
    if any(_is_a(kind, f"{each}.core.optimizer", "LightningOptimizer") for each in outside.LIGHTNINGS):
        return Kind(Form.OUTSIDE)  # It only passes calls on, and its class is made anew for each optimizer.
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
    if base not in BASES:
        return Kind(Form.OPAQUE, attributes)
    form, sections = BASES[base]
    return Kind(form, attributes | sections, base)


kind_of: Callable[[type], Kind] = functools.lru_cache(maxsize=4096)(_kind_of)


def is_instance(value: Any) -> bool:
    """Whether it is nothing but its attributes."""
    kind = kind_of(type(value))
    return kind.form is Form.PLAIN and kind.base in (object, types.SimpleNamespace)


def class_of(value: Any) -> type:
    return ObjectArray if type(value) is np.ndarray and value.dtype == object else type(value)
