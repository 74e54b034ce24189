"""Reads and writes the parts of objects."""

import contextlib
import functools
import gc
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.state import sharded
from runner.state.graph.kinds import (
    ATTRIBUTES,
    MEMBERS,
    PAIRS,
    Form,
    Globals,
    Kind,
    ObjectArray,
    class_of,
    itself,
    kind_of,
)

_MANY = 64


def by_class(values: list[Any]) -> dict[type, Sequence[int]]:
    """The positions of the values of each class."""
    classes = list(map(type, values))
    found = dict.fromkeys(classes[:1] if classes and classes.count(classes[0]) == len(classes) else classes)
    if np.ndarray in found:
        arrays = values if len(found) == 1 else compress(values, map(operator.is_, classes, repeat(np.ndarray)))
        if np.dtype(object) in set(map(operator.attrgetter("dtype"), arrays)):
            found = dict.fromkeys(classes := list(map(class_of, values)))
    if len(found) == 1:
        return dict.fromkeys(found, range(len(values)))
    positions: dict[type, Any] = {kind: [] for kind in found}
    deque(map(list.append, map(positions.__getitem__, classes), range(len(values))), 0)
    return positions


def picked(values: list[Any], positions: Sequence[int]) -> list[Any]:
    return values if len(positions) == len(values) else list(map(values.__getitem__, positions))


class Flat(NamedTuple):
    """One section of many objects, end to end."""

    lengths: list[int]
    keys: list[Any] | None
    values: list[Any]


Hidden = Callable[[Sequence[Any]], Sequence[Collection[Any]]]
"""For each of some objects of one class, the keys that are left out. It may give nothing if there are none."""


def _are_bare(tensors: Sequence[Any]) -> bool:
    """Whether none has an attribute, a graph or a gradient."""
    return (
        not any(map(operator.attrgetter("requires_grad"), tensors))
        and not any(map(operator.is_not, map(operator.attrgetter("grad"), tensors), repeat(None)))
        and not any(map(vars, tensors))
    )


def _at_one_moment(*columns: Iterator[Any]) -> list[list[Any]]:
    """No Python instruction lies between them, so no other thread can add an item to what they read."""
    return list(map(list, columns))


def read(kind: Kind, section: int, objects: Sequence[Any], hidden: Hidden | None = None) -> Flat:
    reader = kind.sections[section]
    if kind.base is torch.Tensor and len(objects) > _MANY and _are_bare(objects):
        return Flat([0] * len(objects), [], [])
    base: Any = kind.base if reader is itself else dict if section <= PAIRS else None
    tables = objects if reader is itself else list(map(reader, objects))
    if section > PAIRS:
        items = chain.from_iterable(map(base.__iter__, tables) if base else tables)
        lengths, values = _at_one_moment(map(base.__len__ if base else len, tables), items)
        flat = Flat(lengths, None, values)
    else:
        if hidden and any(left_out := hidden(objects)):
            pairs = zip(left_out, map(list, map(base.items, tables)), strict=True)
            tables, base = [{k: v for k, v in each if k not in keys} for keys, each in pairs], dict
        halves = (chain.from_iterable(map(half, tables)) for half in (base.keys, base.values))
        flat = Flat(*_at_one_moment(map(dict.__len__, tables), *halves))
    is_whole = sum(flat.lengths) == len(flat.values) == len(flat.values if flat.keys is None else flat.keys)
    return flat if is_whole else read(kind, section, objects, hidden)  # A key's hash has let a thread in.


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
