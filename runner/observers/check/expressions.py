"""Follows expressions over the live objects, into the project's own functions. It runs none of their code."""

import abc
import ast
import builtins
import functools
import inspect
import re
import time
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from runner.loader.cursor import Loader, parts_of
from runner.observers.check.scopes import Scope, holder_of
from runner.observers.check.snapshot import FEW, Slot, Snapshot, hooks_of, item_name
from runner.observers.check.uses import CLOCK, UNKNOWN, VARIES, Read, Uses, Value
from runner.state import foreign, kinds

_CLOCKS = (
    time.time,
    time.perf_counter,
    time.monotonic,
    time.process_time,
    time.time_ns,
    time.perf_counter_ns,
    time.monotonic_ns,
)
_MEASURES = re.compile(r"now|utcnow|elapsed_time|(max_)?memory_(allocated|reserved|info)")
_DRAWS = re.compile(r"rand|normal|uniform|sample|choice|shuffle|integers|bernoulli|multinomial")
_ADDS = ("append", "appendleft", "extend", "add", "update", "insert", "discard", "remove")
_RESETS = ("clear", "reset", "zero_", "fill_", "fill", "copy_", "normal_", "uniform_", "load_state_dict")
_SEEDS = ("seed", "manual_seed", "set_state", "setstate")
_FORM = ("shape", "size", "dtype", "device", "ndim", "dim", "numel", "train", "eval", "requires_grad_", "zero_grad")
_NO_LOOK = (isinstance, id, type, callable, hasattr)
_FETCHES = ("set_epoch", "__len__", "__iter__", "__getitem__")


@dataclass
class Place:
    """The function whose source is being read."""

    key: Any
    code: types.CodeType
    names: dict[str, Any]
    scope: Scope | None = None
    """Its open frame, if it has one."""
    function: types.FunctionType | None = None
    temporary: set[str] = field(default_factory=set)
    """The variables of its comprehensions and lambdas."""


@dataclass
class Method:
    holder: Any
    name: str
    function: Any


class Expressions(abc.ABC):
    def __init__(self, snapshot: Snapshot, uses: Uses) -> None:
        self.snapshot, self.uses = snapshot, uses

    @abc.abstractmethod
    def enter(self, function: types.FunctionType, arguments: list[Value], named: dict[str, Value]) -> Value | None:
        """Reads a call of one of the project's functions. None if it cannot."""

    def variable(self, name: str, place: Place) -> tuple[Slot, Any]:
        code, scope = place.code, place.scope
        if name in place.temporary:
            return ((place.key, "temporary"), name), UNKNOWN
        if name in code.co_freevars:
            scope = holder_of(code, name, self.snapshot.frames) or scope
            if scope is None and place.function is not None:
                key = f".<{name}>"
                return (id(place.function), key), self.snapshot.parts(place.function).get(key, UNKNOWN)
        elif name not in code.co_varnames and name not in code.co_cellvars:
            return (place.names.get("__name__"), name), place.names.get(name, vars(builtins).get(name, UNKNOWN))
        return ((scope.key, name), scope.variables.get(name, UNKNOWN)) if scope else ((place.key, name), UNKNOWN)

    def use(self, value: Value, how: Read = Read.PLAIN) -> int:
        """For a value that goes where the source cannot be followed. Gives its taint."""
        live = value.live
        if live is UNKNOWN or isinstance(live, kinds.VALUES):
            return value.taint
        if isinstance(live, Loader):
            self._load_from(live)
            return VARIES
        if isinstance(live, Method | types.FunctionType | types.MethodType | functools.partial):
            with self.uses.perhaps():
                return self.apply(value, [], {}).taint
        if kinds.is_inert(live) and not foreign.is_config(live):
            return value.taint
        for held in [part for _, part in self.snapshot.below.get(id(live), ())]:
            if isinstance(held, Loader):
                self._load_from(held)
        return value.taint | self.uses.read_all(live, how)

    def _load_from(self, loader: Loader) -> None:
        for name, part in parts_of(loader).items():
            if name == "collate_fn":
                self.apply(Value(part), [Value()], {})
            elif not self.snapshot.project.owns_class(type(part)):
                self._call_parts(part)
            else:
                for method in (method for method in _FETCHES if hasattr(type(part), method)):
                    self.apply(self.attribute(Value(part), method), [Value()], {})

    def _call_parts(self, part: Any) -> None:
        """Of a library's dataset or sampler. The runner sets the epoch, and lends a sampler its generators."""
        for name in (".epoch", ".generator"):
            if (
                not isinstance(part, kinds.ARRAYS)
                and hasattr(type(part), "__iter__")
                and (id(part), name) in self.snapshot.leaves
            ):
                self.uses.write((id(part), name), Value())
        self.uses.read_all(part)

    def used(self, node: ast.AST | None, place: Place) -> int:
        return 0 if node is None else self.use(self.evaluate(node, place))

    def evaluate(self, node: ast.AST, place: Place) -> Value:
        match node:
            case ast.Constant(constant):
                return Value(constant)
            case ast.Name(name):
                return self.uses.read(*self.variable(name, place))
            case ast.Attribute(holder, name):
                return self.attribute(self.evaluate(holder, place), name)
            case ast.Subscript(holder, key):
                return self.item(self.evaluate(holder, place), self.evaluate(key, place))
            case ast.Call():
                return self._call(node, place)
            case ast.NamedExpr(target, inner):
                self.assign(target, value := self.evaluate(inner, place), place)
                return value
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                return Value(UNKNOWN, self.evaluate(left, place).taint | self.evaluate(right, place).taint)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                return Value(UNKNOWN, self.used(left, place) | self.use(self.evaluate(right, place), Read.LOOKUP))
            case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._inner_scope(node, place)
        since, taint = len(self.uses.reads), 0
        for child in ast.iter_child_nodes(node):
            taint |= self.used(child, place) if isinstance(child, ast.expr) else 0
        if taint & CLOCK and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mult):
            self.uses.reclassify(since, Read.RATE)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and not isinstance(node.left, ast.Constant):
            return Value(UNKNOWN, VARIES if taint else 0)  # The clock's last digits are a draw, not a time.
        return Value(UNKNOWN, taint)

    def _inner_scope(self, node: ast.AST, place: Place) -> Value:
        before, taint = set(place.temporary), 0
        if isinstance(node, ast.Lambda):
            place.temporary |= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        for clause in getattr(node, "generators", ()):
            taint |= self.used(clause.iter, place)
            place.temporary |= {each.id for each in ast.walk(clause.target) if isinstance(each, ast.Name)}
            for test in clause.ifs:
                self.used(test, place)
        for name in ("body", "elt", "key", "value"):
            taint |= self.used(getattr(node, name, None), place)
        place.temporary = before
        return Value(UNKNOWN, taint)

    def attribute(self, holder: Value, name: str) -> Value:
        live = holder.live
        if live is UNKNOWN or isinstance(live, (Method, *kinds.VALUES)):
            return Value(UNKNOWN, holder.taint & ~VARIES if name in _FORM else holder.taint)
        if type(live) is types.ModuleType:
            return self.uses.read((live.__name__, name), vars(live).get(name, UNKNOWN))
        if isinstance(live, kinds.ARRAYS):
            return holder if name == "data" else Value() if name in _FORM else Value(Method(live, name, None))
        own = dict(vars(live)) if isinstance(live, type) else kinds.attributes(live)
        if foreign.is_config(live):
            own = {key[1:]: item for key, item in self.snapshot.parts(live).items()}
        for table in ("_modules", "_parameters", "_buffers") if isinstance(live, nn.Module) else ():
            own |= own.get(table, {})
        if isinstance(live, nn.Module) and name in own:
            self.uses.read((id(live), ""))
        if (name in own and not isinstance(live, type)) or (id(live), f".{name}") in self.uses.written:
            return self.uses.read((id(live), f".{name}"), own.get(name, UNKNOWN))
        return self._of_class(live, name)

    def _of_class(self, live: Any, name: str) -> Value:
        kind = live if isinstance(live, type) else type(live)
        base = next((base for base in kind.__mro__ if name in vars(base)), None)
        if base is None and isinstance(live, dict):
            return self.item(Value(live), Value(name))
        if base is None:
            self.uses.read((id(live), f".{name}"))
            return Value(Method(live, name, None)) if hasattr(kind, "__getattr__") else Value()
        found = vars(base)[name]
        if isinstance(found, property) and not isinstance(live, type):
            return self.apply(Value(Method(live, name, found.fget)), [], {})
        if isinstance(found, staticmethod) or (isinstance(live, type) and isinstance(found, types.FunctionType)):
            return Value(getattr(found, "__func__", found))
        if isinstance(found, classmethod):
            return Value(Method(kind, name, found.__func__))
        if hasattr(type(found), "__get__"):
            return Value(Method(live, name, found))
        self.uses.read((id(live), f".{name}"))
        return self.uses.read((id(base), f".{name}"), found)

    def _item_slot(self, live: Any, key: Any) -> Slot | None:
        if isinstance(live, dict | list | tuple | deque) and len(live) <= FEW and type(key) in kinds.SCALARS:
            return (id(live), item_name(key)) if isinstance(live, dict) or (type(key) is int and key >= 0) else None
        return None

    def item(self, holder: Value, key: Value) -> Value:
        live, taint = holder.live, self.use(key) | holder.taint
        slot = self._item_slot(live, key.live)
        if slot not in self.uses.written and (id(live), "") in self.uses.written:  # It has been emptied.
            return Value(UNKNOWN, taint | VARIES)
        if slot is not None:
            how = Read.LOOKUP if isinstance(live, dict) else Read.PLAIN
            return self.uses.read(slot, self.snapshot.parts(live).get(slot[1], UNKNOWN), how)
        if (
            live is not UNKNOWN
            and not isinstance(live, type)
            and self.snapshot.project.owns_class(type(live))
            and not isinstance(live, kinds.CONTAINERS)
        ):
            return self.apply(self.attribute(holder, "__getitem__"), [key], {})
        return Value(UNKNOWN, taint | self.use(holder, Read.LOOKUP if isinstance(live, dict) else Read.PLAIN))

    def slot_of(self, target: ast.AST, place: Place) -> tuple[Slot | None, bool]:
        """Where an assignment goes, and whether it replaces all that is there."""
        if isinstance(target, ast.Name):
            return self.variable(target.id, place)[0], True
        if not isinstance(target, ast.Attribute | ast.Subscript):
            return None, False
        live = self.evaluate(target.value, place).live
        if isinstance(target, ast.Attribute):
            if live is UNKNOWN or isinstance(live, (nn.Module, *kinds.ARRAYS)):
                return (None, False) if live is UNKNOWN else ((id(live), ""), target.attr == "data")
            if isinstance(live, dict) and hasattr(type(live), "__getattr__"):
                return (id(live), item_name(target.attr)), True
            return (live.__name__, target.attr) if type(live) is types.ModuleType else (
                id(live),
                f".{target.attr}",
            ), True
        key = self.evaluate(target.slice, place)
        self.use(key)
        if (slot := self._item_slot(live, key.live)) is not None:
            return slot, True
        everything = key.live is ... or ast.dump(target.slice) == ast.dump(ast.Slice())
        return (None, False) if live is UNKNOWN else ((id(live), ""), everything)

    def assign(self, target: ast.AST, value: Value, place: Place) -> Slot | None:
        if isinstance(target, ast.Tuple | ast.List | ast.Starred):
            part = Value(UNKNOWN, self.use(value))
            for each in (
                getattr(target, "elts", None) or [getattr(target, "value", target)][: isinstance(target, ast.Starred)]
            ):
                self.assign(each, part, place)
            return None
        slot, surely = self.slot_of(target, place)
        if slot is None or not slot[1]:
            value = Value(UNKNOWN, self.use(value))
        if slot is not None:
            self.uses.write(slot, value, surely)
        return slot

    def _call(self, node: ast.Call, place: Place) -> Value:
        callee = self.evaluate(node.func, place)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        arguments = [self.evaluate(each, place) for each in node.args]
        named = {each.arg or f"**{n}": self.evaluate(each.value, place) for n, each in enumerate(node.keywords)}
        if any(callee.live is clock for clock in _CLOCKS) or _MEASURES.fullmatch(name):
            return Value(UNKNOWN, CLOCK)
        if callee.live is UNKNOWN and name in _FORM:
            return Value()
        value = self.apply(callee, arguments, named)
        return Value(value.live, value.taint | VARIES * bool(_DRAWS.search(name)))

    def apply(self, callee: Value, arguments: list[Value], named: dict[str, Value]) -> Value:
        live = callee.live
        if isinstance(live, functools.partial):
            given = {key: Value(item) for key, item in live.keywords.items()}
            return self.apply(Value(live.func), [*map(Value, live.args), *arguments], given | named)
        if isinstance(live, types.MethodType):
            live = Method(live.__self__, getattr(live, "__name__", ""), live.__func__)
        elif isinstance(live, nn.Module):
            self._call_module(live, arguments)
            live, callee = UNKNOWN, Value(UNKNOWN, VARIES)
        elif (
            live is not UNKNOWN
            and not isinstance(live, Method | type)
            and inspect.isfunction(vars(type(live)).get("__call__"))
        ):
            live = Method(live, "__call__", type(live).__call__)
        function, first = (live.function, [Value(live.holder)]) if isinstance(live, Method) else (live, [])
        while isinstance(function, types.FunctionType):
            if self.snapshot.project.owns(function.__globals__):
                if (value := self.enter(function, [*first, *arguments], named)) is not None:
                    return value
                break
            function = vars(function).get("__wrapped__")
        if isinstance(live, Method):
            return self._foreign_method(live, arguments, named)
        return self._foreign_function(callee, arguments, named)

    def _call_module(self, module: nn.Module, arguments: list[Value]) -> None:
        self.uses.read((id(module), ""))
        for hook in hooks_of(module)[:FEW]:
            self.apply(Value(hook), [Value(UNKNOWN, VARIES)] * 3, {})
        for each in {type(each): each for each in module.modules()}.values():
            if self.snapshot.project.owns_class(type(each)) and hasattr(type(each), "forward"):
                self.apply(Value(Method(each, "forward", type(each).forward)), [Value(UNKNOWN, VARIES)] * 4, {})

    def _taint_of(self, arguments: list[Value], named: dict[str, Value]) -> int:
        return functools.reduce(int.__or__, map(self.use, [*arguments, *named.values()]), 0)

    def _foreign_function(self, callee: Value, arguments: list[Value], named: dict[str, Value]) -> Value:
        live = callee.live
        if any(live is each for each in _NO_LOOK):
            return Value()
        if live is getattr and len(arguments) > 1 and isinstance(arguments[1].live, str):
            return self.attribute(arguments[0], arguments[1].live)
        if (live is len or live is sorted) and arguments and isinstance(arguments[0].live, (*kinds.CONTAINERS, Loader)):
            if live is sorted:
                return Value(UNKNOWN, self.use(arguments[0], Read.OWN))
            return Value(UNKNOWN, self.uses.read((id(arguments[0].live), "")).taint)
        if live is not UNKNOWN and not isinstance(live, kinds.VALUES):
            self.uses.read_all(live)
        return Value(UNKNOWN, callee.taint | self._taint_of(arguments, named))

    def _foreign_method(self, method: Method, arguments: list[Value], named: dict[str, Value]) -> Value:
        live, name, uses = method.holder, method.name, self.uses
        if type(live).__module__ == "runner.run":
            return self._of_run(name, arguments, named)
        if isinstance(live, dict) and name in ("get", "setdefault") and arguments:
            return Value(
                UNKNOWN, self.use(self.item(Value(live), arguments[0]), Read.LOOKUP) | self._taint_of(arguments[1:], {})
            )
        taint = self._taint_of(arguments, named)
        if name in _FORM and isinstance(live, nn.Module):
            return Value(live)
        if name in _SEEDS or name in _RESETS:
            uses.write_all(live, generators=name in (*_SEEDS, "load_state_dict") or "seed" in named)
        if isinstance(live, kinds.CONTAINERS) and name in _ADDS:
            uses.write((id(live), ""), Value(UNKNOWN, taint), surely=False)
            for key, value in named.items() if isinstance(live, dict) else ():
                uses.write((id(live), item_name(key)), value)
            return Value()
        if (
            taint & CLOCK
            and not isinstance(live, Loader)
            and not kinds.is_inert(live)
            and name in ("update", "add", "add_")
        ):
            uses.clocked.update(slot for slot, _ in self.snapshot.below.get(id(live), ()))
        return Value(UNKNOWN, taint | (0 if isinstance(live, type | types.FunctionType) else self.use(Value(live))))

    def _of_run(self, name: str, arguments: list[Value], named: dict[str, Value]) -> Value:
        if name == "track":
            self.uses.replaced.clear()
        elif name != "ignore":
            self._taint_of(arguments, {})
            self.uses.timed_metrics.update(key for key, value in named.items() if self.use(value) & CLOCK)
        return Value(UNKNOWN, VARIES * (name not in ("cfg", "device", "dir", "rank", "world_size")))
