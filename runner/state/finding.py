"""Finds the modules, optimizers and trainable tensors, tracked or not. They get names, and make up a best state."""

import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from runner.state.digest import NATIVE
from runner.state.graph import parts, project
from runner.state.graph.kinds import ATTRIBUTES, MEMBERS, Form, class_of, inner_module, kind_of
from runner.state.views import LONG, Address, key_of, spell

MODELS = (nn.Module, Optimizer, LRScheduler, torch.GradScaler)
_SHORT = 64


def is_model(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, MODELS) or (issubclass(cls, torch.Tensor) and value.requires_grad and value.is_leaf)


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = kind_of(class_of(value))
    if type(value) is types.FunctionType and project.owns(value.__globals__):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, each) for name, cell in cells for each in parts.attributes(cell).values())
    elif kind.form is Form.PLAIN or kind.base is tuple:
        for section in kind.sections.keys() - {MEMBERS}:
            _, keys, values = parts.read(kind, section, [value])
            is_data = len(values) >= LONG // 4 and not any(issubclass(each, MODELS) for each in set(map(type, values)))
            for position, each in () if is_data else enumerate(values):
                if type(each) not in NATIVE:
                    yield position if keys is None else key_of(keys[position], position), each


def walk(roots: Iterable[tuple[Address, Any]], seen: set[int], ends: Any) -> Iterator[tuple[Address, Any]]:
    """Each object once, nearest first. It enters no model, no dataset, and nothing for which `ends` holds."""
    waiting = deque(roots)
    while waiting:
        address, value = waiting.popleft()
        if type(value) not in NATIVE and id(value) not in seen:
            seen.add(id(value))
            yield address, value
            if not issubclass(type(value), (*MODELS, torch.Tensor, Dataset)) and not ends(value):
                waiting += (((*address, key), each) for key, each in _inside(value))


def in_tracked(tracked: Mapping[str, Any]) -> dict[Address, Any]:
    """The objects that have attributes or a state, each at the address that it has in the views."""

    def ends(value: Any) -> bool:
        is_long = isinstance(value, list | dict | deque | tuple) and len(value) >= LONG
        return is_long or type(value) is types.FunctionType or parts.has_state(value)

    found = walk((((name,), each) for name, each in tracked.items()), set(), ends)
    own = {at: each for at, each in found if kind_of(type(each)).base not in (list, dict, tuple, types.FunctionType)}
    return {(name,): each for name, each in tracked.items()} | own


def untracked(variables: Iterable[tuple[str, Any]], known: Iterable[Any]) -> list[tuple[str, Any]]:
    """The outermost models that are not among `known` or part of one, each with the name that the code has for it."""
    roots = sorted(variables, key=lambda pair: inner_module(pair[1]) is not pair[1])
    reached = walk((((name,), each) for name, each in roots), set(), lambda _: False)
    found = [(address, inner_module(each)) for address, each in reached if is_model(each)]
    others = {id(each): each for each in map(inner_module, known)}
    found = [
        (at, each) for at, each in found if id(each) not in others and kind_of(type(each)).form is not Form.OUTSIDE
    ]
    held: set[int] = set()
    for module in (each for each in (*others.values(), *(each for _, each in found)) if isinstance(each, nn.Module)):
        inner = list(nn.Module.modules(module)) if found else []
        held.update(map(id, inner[1:]), (id(p) for each in inner for p in each._parameters.values()))
    named: dict[int, tuple[str, Any]] = {}
    for address, each in found:
        if id(each) not in held and (not isinstance(each, nn.Module) or _has_weights(each)):
            is_attribute = address[0] == "self" and len(address) > 1
            named.setdefault(id(each), (spell(address[is_attribute:]), each))
    return list(named.values())


def _has_weights(module: nn.Module) -> bool:
    return any(True for own in (module.parameters(), module.buffers()) for _ in own)


def nearby(values: Iterable[Any]) -> set[int]:
    """The ids of the models among some values or directly in one. While these stay, no walk is worth its time."""
    found = list(values)
    for value in found.copy():
        if type(value) in (list, tuple, dict):
            found += (value.values() if type(value) is dict else value) if len(value) <= _SHORT else ()
        elif read := _attributes_of(type(value)):  # type: ignore[arg-type]
            found += read(value).values()
    return {id(each) for each in found if type(each) not in NATIVE and is_model(each)}


@functools.lru_cache(maxsize=1024)
def _attributes_of(cls: Any) -> Callable[[Any], dict[str, Any]] | None:
    kind = kind_of(cls)
    return kind.sections.get(ATTRIBUTES) if kind.form is Form.PLAIN and not issubclass(cls, MODELS) else None
