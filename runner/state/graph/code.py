"""Classes and functions by name. A checkpoint can name only what this process has, and none of it is called."""

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from runner.state.graph import futures, outside, project
from runner.state.graph.kinds import Form, kind_of
from runner.state.liveness import codes_in

Name = tuple[str, str]
_COMPUTING = (
    *("math", "cmath", "statistics", "heapq", "_heapq", "bisect", "_bisect", "collections", "itertools", "fractions"),
    *("torch.nn", "torch._C._nn", "torch.optim", "torch.amp", "torch.distributions", "torch.functional"),
    *("torch._C._linalg", "torch._C._special", "torch._C._fft", "numpy.linalg", "numpy._core.fromnumeric"),
    *("torchmetrics.metric", "torchmetrics.utilities.data"),
    *(f"{each}.trainer.connectors.logger_connector.result" for each in outside.LIGHTNINGS),
)
_PYTHONS_DATA = {"builtins", "collections", "types", "argparse", "functools", "weakref", "random", "array", "time"}
_PYTHONS_DATA |= {"queue", "fractions", "uuid", "statistics", "abc"}
_FUNCTIONS = {
    "builtins": {"abs", "min", "max", "sum", "pow", "round", "len", "sorted", "any", "all", "divmod"}
    | {"int", "float", "bool", "str", "list", "dict", "set", "tuple", "frozenset", "complex"},
    "_operator": {"add", "sub", "mul", "truediv", "floordiv", "neg", "pow", "mod", "lt", "le", "gt", "ge", "eq", "ne"},
    "numpy": {"mean", "median", "std", "var", "sum", "max", "min", "argmax", "argmin", "zeros", "ones", "array"},
}


def _at(module: object, path: str) -> Any:
    found: Any = sys.modules.get(str(module))
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
        found = found.__func__ if isinstance(found, staticmethod) else found
    return found


def find_class(module: str, name: str) -> Any:
    """None if there is none. Of those that were defined inside a function, the latest counts."""
    if isinstance(found := _at(module, name), type) and found.__qualname__ == name:
        return found
    seen, waiting, found = set[int](), [object], None
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                found = kind if kind.__qualname__ == name and kind.__module__ == module else found
    return found


def class_name(kind: type) -> Name:
    return str(kind.__module__), kind.__qualname__


def can_make(kind: type) -> bool:
    """Whether an instance can be made, and dropped, without running a library's code."""
    is_tidy = not hasattr(kind, "__del__") or project.owns_module(getattr(kind.__del__, "__module__", None))
    package = str(kind.__module__).partition(".")[0]
    is_data = package not in sys.stdlib_module_names or package in _PYTHONS_DATA or project.owns_module(package)
    is_data = is_data or issubclass(kind, futures.CLASSES)
    return kind_of(kind).form not in (Form.OPAQUE, Form.OUTSIDE) and is_tidy and is_data


def method(owner: Any, function: Any) -> Any:
    """Not that of a path, an array or a table, which may write a file."""
    kind = kind_of(type(owner))
    if kind.form in (Form.ATOM, Form.ARRAY) or (kind.raw and kind.raw.digest):
        raise LookupError(function)
    if not isinstance(function, str):
        return types.MethodType(function, owner)
    if isinstance(owner, type):
        return getattr(owner, function)
    return getattr(type(owner), function).__get__(owner)


def _may_refer_to(value: Any, module: str, name: str) -> bool:
    """The project's own code, and what only computes."""
    if project.owns_module(module) or outside.is_from(module, _COMPUTING) or name in _FUNCTIONS.get(module, ()):
        return True
    is_operator = module == "torch" and isinstance(value, types.BuiltinFunctionType) and name[0] != "_"
    return (is_operator and "file" not in name) or type(value).__name__ == "ufunc"


def name_of(value: Any) -> Name | None:
    """Of a class or function that `by_name` gives back."""
    if isinstance(value, type):
        name = class_name(value)
        return name if _may_refer_to(value, *name) else None
    module = str(getattr(value, "__module__", None) or "numpy")
    for path in (str(getattr(value, each, "")) for each in ("__qualname__", "__name__")):
        if _at(module, path) is value and _may_refer_to(value, module, path):
            return module, path
    return None


def by_name(module: str, name: str) -> Any:
    """None for what is not there, or is not allowed. A name that a module has only imported does not count."""
    found = _at(module, name)
    found = find_class(module, name) if found is None or isinstance(found, type) else found
    return found if callable(found) and name_of(found) == (module, name) else None


def functions_in(names: Any, depth: int = 3) -> Iterator[types.FunctionType]:
    """Of a module: those at its top, in its classes, and inside decorators."""
    for value in list(names.values()) if depth else ():
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if type(value) is types.FunctionType:
            yield value
            yield from functions_in({key: each for key, each in vars(value).items() if key == "__wrapped__"}, depth)
        elif isinstance(value, type):
            yield from functions_in(vars(value), depth - 1)


def _namesakes(module: str, name: str) -> list[types.CodeType]:
    """The inner functions and lambdas of one name, in the order of the source."""
    names = vars(sys.modules[module]) if module in sys.modules else {}
    outer = [each.__code__ for each in functions_in(names) if each.__globals__ is names]
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        outer += [frame.f_code] * (frame.f_globals is names)
    found = {id(code): code for each in outer for code in codes_in(each) if code.co_qualname == name}
    return sorted(found.values(), key=lambda code: code.co_firstlineno)


@functools.lru_cache(maxsize=256)
def _place_of(module: str, code: types.CodeType) -> tuple[str, str, int] | None:
    found = _namesakes(module, code.co_qualname) if _may_refer_to(None, module, "") else []
    return (module, code.co_qualname, found.index(code)) if code in found else None


def place_of(function: types.FunctionType) -> tuple[str, str, int] | None:
    """Where `closure` finds its code."""
    return _place_of(str(function.__globals__.get("__name__")), function.__code__)


def closure(module: str, name: str, number: int, cells: tuple[Any, ...]) -> types.FunctionType:
    if not _may_refer_to(None, module, ""):
        raise LookupError(module)
    return types.FunctionType(_namesakes(module, name)[number], vars(sys.modules[module]), None, None, cells or None)
