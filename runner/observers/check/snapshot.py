"""All that the experiment can reach, leaf by leaf and nearest first, up to a bound."""

import contextlib
import functools
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from tqdm import tqdm

from runner.loader.cursor import Loader, parts_of
from runner.observers.check.scopes import Project, Scope, holder_of, module_scope
from runner.seeding.generators import GENERATORS
from runner.state import foreign, kinds
from runner.state.marks import array_mark, mark
from runner.state.registry import Registry

Slot = tuple[Any, str]
"""A place that holds something: a scope's key or an object's id, and a name, `.attribute` or `[key]` in it.

An empty name stands for the contents of a tensor, a container or any other object that is not taken apart.
"""
Route = tuple[str, ...]
"""A scope's key and the names that lead down from it. Unlike a slot, it means the same in another process."""

FEW = 24
"""A longer container is one leaf."""
_MOST_LEAVES = 4000
_HASHED_ITEMS, _HASHED_BYTES = 50_000, 2**22
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


class Leaf(NamedTuple):
    value: Any
    route: Route
    place: str
    above: "Leaf | None"
    """What holds it."""

    @property
    def path(self) -> str:
        return "".join(self.route[1:])


def item_name(key: Any) -> str:
    return f"[{key!r}]"


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for each in module.modules() for table in _HOOKS for hook in vars(each).get(table, {}).values()]


def _is_whole(value: Any) -> bool:
    """Whether it is taken as one leaf, though it has attributes."""
    is_torchs = type(value).__module__.startswith("torch.") and not isinstance(value, GENERATORS)
    return isinstance(value, nn.Module) or (is_torchs and kinds.has_state(value))


def _nodes(config: Any) -> Iterator[Any]:
    for inner in filter(foreign.is_config, dict(config.items_ex(resolve=False)).values()):
        yield from (inner, *_nodes(inner))


class Saved:
    """The ids of what a checkpoint holds."""

    def __init__(self, registry: Registry, loaders: Iterable[Loader]) -> None:
        self.ids = {id(value) for value in registry.originals.values()}
        self.ids |= {
            id(each.dataset) for each in loaders if hasattr(each.dataset, "__iter__") and kinds.has_state(each.dataset)
        }
        for value in registry.originals.values():
            if isinstance(value, nn.Module):
                self.ids.update(map(id, (*value.modules(), *value.parameters(), *value.buffers())))
            elif foreign.is_config(value):
                self.ids.update(map(id, _nodes(value)))
            elif isinstance(value, Optimizer):
                self.ids.update(map(id, (value.param_groups, *value.param_groups, value.state, *value.state.values())))
            self.ids.update(map(id, vars(value).get("_schedulers", ()) if _is_whole(value) else ()))


class Snapshot:
    def __init__(self, project: Project, frames: list[Scope], saved: Saved, loaders: dict[str, Loader]) -> None:
        self.leaves: dict[Slot, Leaf] = {}
        """Those that are not saved."""
        self.below: dict[int, list[tuple[Slot, Any]]] = {}
        """For each object that was taken apart, its slots and what they hold."""
        self.owners: set[Any] = set()
        self.frames, self.saved, self.project = frames, saved, project
        self.scopes: dict[str, Scope] = {}
        self._waiting: deque[tuple[Leaf, bool]] = deque()
        for scope in (*frames, *(module_scope(scope.frame.f_globals) for scope in frames if scope.frame)):
            self._add_scope(scope)
        self._add_scope(Scope("loaders", "given to run.loader", {f"loader {name!r}": v for name, v in loaders.items()}))
        while self._waiting and len(self.below) + len(self.leaves) < _MOST_LEAVES:
            with contextlib.suppress(Exception):  # An object that cannot be read must not hide the others.
                self._take_apart(*self._waiting.popleft())

    def _add_scope(self, scope: Scope) -> None:
        if self.scopes.setdefault(scope.key, scope) is not scope:
            return
        self.owners.add(scope.key)
        code = scope.frame.f_code if scope.frame else None
        for name, value in list(scope.variables.items()):
            borrowed = code and name in code.co_freevars and holder_of(code, name, self.frames)
            if isinstance(name, str) and not name.startswith("__") and not borrowed and name not in ("In", "Out"):
                self.leaves[scope.key, name] = leaf = Leaf(value, (scope.key, name), scope.place, None)
                self._wait_for(leaf, saved=False)

    def _wait_for(self, leaf: Leaf, saved: bool) -> None:
        if not isinstance(leaf.value, kinds.VALUES):
            self._waiting.append((leaf, saved))

    def _take_apart(self, leaf: Leaf, saved: bool) -> None:
        value, key = leaf.value, id(leaf.value)
        if key in self.below:
            return
        self.below[key], saved = [], saved or key in self.saved.ids
        saved = saved or (type(value) is types.SimpleNamespace and id(vars(value)) in self.saved.ids)  # run.state's.
        names = (
            vars(value)
            if type(value) is types.ModuleType
            else getattr(value, "__globals__", None)
            if type(value) is types.FunctionType
            else None
        )
        if names is not None and self.project.owns(names):
            self._add_scope(module_scope(names))
        parts = self.parts(value)
        if not parts and not kinds.is_plain_class(type(value)) and not self._has_contents(value):
            return
        self.owners.add(key)
        if not saved and self._has_contents(value):
            self.leaves[key, ""] = leaf
            self.below[key].append(((key, ""), None))
        hidden = self._hidden(value) if saved else ()
        is_code = isinstance(value, types.FunctionType | types.MethodType | functools.partial | type)
        for name, part in parts.items():
            inner = Leaf(part, (*leaf.route, name), leaf.place, leaf)
            is_saved = saved and not is_code and name not in hidden and name != ".__class__"
            self.below[key].append(((key, name), part))
            if not is_saved:
                self.leaves[key, name] = inner
            self._wait_for(inner, is_saved)

    def _has_contents(self, value: Any) -> bool:
        if isinstance(value, (*kinds.CONTAINERS, *kinds.ARRAYS, *GENERATORS)) or _is_whole(value):
            return True
        is_code = isinstance(
            value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType | functools.partial
        )
        return not (
            is_code or isinstance(value, DataLoader) or kinds.is_inert(value) or kinds.is_plain_class(type(value))
        )

    def parts(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Loader):
            return {f".{name}": part for name, part in parts_of(value).items()}
        if foreign.is_config(value):
            return {f".{key}": item for key, item in value.items_ex(resolve=False)}
        if isinstance(value, tqdm):
            return {".n": value.n}
        if isinstance(value, DataLoader):
            return {f".{name}": getattr(value, name) for name in ("dataset", "sampler", "generator", "collate_fn")}
        if isinstance(value, types.FunctionType):
            return self._closure(value) if self.project.owns(value.__globals__) else self._unwrapped(value)
        if isinstance(value, types.MethodType):
            return {".__self__": value.__self__}
        if isinstance(value, functools.partial):
            return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        if isinstance(value, type):
            own = vars(value).items() if self.project.owns_class(value) else ()
            return {f".{k}": v for k, v in own if not k.startswith(("__", "_abc")) and not hasattr(type(v), "__get__")}
        if isinstance(value, dict | list | tuple | deque):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            return (
                {item_name(key): item for key, item in pairs if type(key) in kinds.SCALARS} if len(value) <= FEW else {}
            )
        if isinstance(value, nn.Module):
            return {f".<hook {number}>": hook for number, hook in enumerate(hooks_of(value)[:FEW])} | self._code_of(
                value
            )
        if kinds.is_inert(value) or not kinds.is_plain_class(type(value)) or _is_whole(value):
            return {}
        return {f".{key}": item for key, item in kinds.attributes(value).items()} | self._code_of(value)

    def _code_of(self, value: Any) -> dict[str, Any]:
        if not self.project.owns_class(type(value)):
            return {}
        self._add_scope(module_scope(vars(sys.modules[type(value).__module__])))
        return {".__class__": type(value)}

    def _unwrapped(self, function: types.FunctionType) -> dict[str, Any]:
        return {".__wrapped__": vars(function)["__wrapped__"]} if "__wrapped__" in vars(function) else {}

    def _closure(self, function: types.FunctionType) -> dict[str, Any]:
        found = {f".{key}": item for key, item in vars(function).items()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                if not holder_of(function.__code__, name, self.frames):
                    found[f".<{name}>"] = cell.cell_contents
        return found | ({".__defaults__": function.__defaults__} if function.__defaults__ else {})

    def _hidden(self, value: Any) -> set[str]:
        """The attributes that a state dict of the project's own may leave out, as its code never mentions them."""
        if isinstance(value, nn.Module) or not kinds.has_state(value) or not self.project.owns_class(type(value)):
            return set()
        mentioned = set(_names_in(type(value), ("state_dict", "load_state_dict")))
        with contextlib.suppress(Exception):
            mentioned |= {key for key in value.state_dict() if isinstance(key, str)}
        return {f".{key}" for key in kinds.attributes(value) if key not in mentioned}

    def stamps(self) -> dict[Slot, Any]:
        """What each slot holds, in a form that keeps nothing large alive and holds for this process only."""
        return {slot: self.stamp(slot, leaf.value) for slot, leaf in self.leaves.items()}

    def stamp(self, slot: Slot, value: Any) -> Any:
        try:
            return self._stamp(slot, value)
        except Exception:
            return None

    def _stamp(self, slot: Slot, value: Any) -> Any:
        if slot[1]:
            if isinstance(value, kinds.VALUES):
                return value if type(value) in kinds.SCALARS and value == value else ("value", mark(value))
            if isinstance(value, tuple | types.FunctionType | types.MethodType):  # An equal one may take its place.
                return "value", mark(value, 2)
            return "object", None if kinds.is_inert(value) and not isinstance(value, Loader) else id(value)
        if isinstance(value, nn.Module):
            return self.module_mark(value), sum(t._version for t in self._unsaved(value) if not t.is_inference())
        if isinstance(value, torch.Tensor):
            return 0 if nn.parameter.is_lazy(value) or value.is_inference() else value._version, array_mark(value)
        if type(value) is np.ndarray and value.nbytes <= _HASHED_BYTES and not value.dtype.hasobject:
            return zlib.crc32(value.tobytes())
        if isinstance(value, dict | list | tuple | deque) and len(value) <= FEW:
            odd = (
                [mark(pair, 3) for pair in value.items() if type(pair[0]) not in kinds.SCALARS]
                if isinstance(value, dict)
                else ()
            )
            return len(value), odd
        with contextlib.suppress(TypeError):
            if isinstance(value, dict | list | deque | set) and len(value) <= _HASHED_ITEMS:
                items = tuple(value.values() if isinstance(value, dict) else value)
                if set(map(type, items)) <= kinds.SCALARS:
                    return hash(items)
        return self.mark(value)

    def _unsaved(self, module: nn.Module) -> list[torch.Tensor]:
        found = (*module.parameters(), *module.buffers())
        return [t for t in found if id(t) not in self.saved.ids and not nn.parameter.is_lazy(t)]

    def module_mark(self, module: nn.Module) -> int:
        tensors = self._unsaved(module)
        owners = (each for each in module.modules() if id(each) not in self.saved.ids)
        loose = [item for each in owners for key, item in kinds.loose_attributes(each).items() if "cache" not in key]
        numbers = [item for item in loose if isinstance(item, int | float | list | torch.Tensor)]
        return mark([mark(tensors[:: len(tensors) // 8 + 1] + tensors[-1:]), *(mark(item, 2) for item in numbers)])

    def mark(self, value: Any) -> int:
        """Holds in any process."""
        if isinstance(value, nn.Module):
            return self.module_mark(value)
        if isinstance(value, Loader):
            return mark(parts_of(value))
        return mark(value.state_dict() if _is_whole(value) else value)

    def follow(self, route: Route) -> tuple[bool, Any]:
        """Whether a route leads anywhere, and to what."""
        scope = self.scopes.get(route[0])
        found = scope.variables if scope else {}
        for name in route[1:-1]:
            found = self.parts(found[name]) if name in found else {}
        return route[-1] in found, found.get(route[-1])


def _names_in(kind: type, methods: Iterable[str], depth: int = 2) -> Iterator[str]:
    for base in kind.__mro__:
        for code in (getattr(vars(base).get(method), "__code__", None) for method in methods):
            if code is not None:
                yield from (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))
                yield from _names_in(kind, code.co_names, depth - 1) if depth else ()
