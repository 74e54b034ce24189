"""Finds the objects of libraries that own a file, a thread or the like, where the walk ends."""

import functools
from itertools import chain
from typing import Any

import torch
from torch import nn

from runner.state.graph import atoms, outside, project
from runner.state.graph.kinds import BASES, Form, is_instance, is_outside_function, kind_of
from runner.state.graph.parts import attributes, by_class, picked, read


def _resources_in(objects: list[Any]) -> set[type]:
    """Those that a library's objects own, through containers and other objects of libraries."""
    seen, found = set(map(id, objects)), set()
    while objects:
        level: list[Any] = []
        for each, positions in by_class(objects).items():
            if issubclass(each, outside.RESOURCES):
                found.add(each)
            elif (kind := kind_of(each)).base in BASES and not _is_own(each):
                level += chain.from_iterable(read(kind, s, picked(objects, positions)).values for s in kind.sections)
        fresh = {id(each): each for each in level if type(each) not in atoms.NATIVE and id(each) not in seen}
        seen.update(fresh)
        objects = list(fresh.values())
    return found


def _is_own(kind: type) -> bool:
    return _trains(kind) or project.owns_module(kind.__module__)


@functools.lru_cache(maxsize=4096)
def _trains(kind: type) -> bool:
    is_trainers = any(outside.is_from(base.__module__, outside.TRAINERS) for base in kind.__mro__)
    return issubclass(kind, nn.Module | torch.optim.Optimizer) or (is_trainers and not outside.is_outside(kind))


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
