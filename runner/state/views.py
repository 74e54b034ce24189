"""Objects as plain data, for the top of a checkpoint. A view shares its tensors with the object."""

import enum
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import Dataset

from runner.state import modules, sharded
from runner.state.digest import NATIVE, SCALARS
from runner.state.graph import atoms, memory, parts, resources
from runner.state.graph.kinds import ITEMS, MEMBERS, PAIRS, Form, Kind, class_of, kind_of

Address = tuple[Any, ...]
"""A name, and the keys and attributes that lead down from it."""
LONG = 4096
_LONGEST_INT, _DEEPEST = 2000, 32
_ONLY_IN_THE_PATCH = "<not shown>"


def view(value: Any, above: tuple[int, ...] = (), whole: bool = False) -> Any:
    """Unless `whole`, a long container is a tensor if it holds numbers, and a line of text if it holds objects."""
    if type(value) in NATIVE:
        return hex(value) if type(value) is int and value.bit_length() > _LONGEST_INT else value
    kind = kind_of(class_of(value))
    if kind.form is Form.ATOM:
        return _atom(value)
    if kind.form is Form.ARRAY:
        return memory.stored(value) if memory.has_values(value) and not isinstance(value, np.memmap) else None
    if id(value) in above or len(above) > _DEEPEST or isinstance(value, torch.Tensor):
        return None
    above = (*above, id(value))
    if isinstance(value, nn.Module):
        return OrderedDict((key, view(each, above)) for key, each in modules.clean_state(value).items())
    if sharded.is_zero(value):
        return view(sharded.zero_state(value), above, whole=True)
    if parts.has_state(value) and not type(value).__module__.startswith("runner.loader"):
        return view(value.state_dict(), above, whole or isinstance(value, torch.optim.Optimizer))
    if OmegaConf.is_config(value) or (kind.raw and not kind.raw.digest):
        return view(kind.raw.read(value), above) if kind.raw else None
    if kind.sections.keys() & {PAIRS, ITEMS, MEMBERS} and (kind.form is Form.PLAIN or kind.base in (tuple, frozenset)):
        return _container(value, kind, above, whole)
    if kind.form is not Form.PLAIN or isinstance(value, Dataset) or resources.owners_of_resources(type(value), [value]):
        return None
    return {str(key): view(each, above, whole) for key, each in parts.attributes(value).items()}


def _atom(value: Any) -> Any:
    if isinstance(value, np.generic) and type(value.item()) in NATIVE:
        return value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bytes):
        return atoms.to_tensor(value)
    base = next((each for each in (int, float) if isinstance(value, each)), None)
    return view(base(value)) if base else str.__str__(str(value))


def _container(value: Any, kind: Kind, above: tuple[int, ...], whole: bool) -> Any:
    if len(value) >= LONG and not whole:
        classes = set(map(type, value)) if PAIRS not in kind.sections else {dict}
        return torch.from_numpy(np.array(list(value), np.float64)) if classes == {float} else _ONLY_IN_THE_PATCH
    _, keys, items = parts.read(kind, max(kind.sections), [value])
    items = [view(each, above, whole) for each in items]
    if keys is None:
        return tuple(items) if isinstance(value, tuple) else items
    base = type(value) if type(value) in (OrderedDict, Counter) else dict
    return base(dict(zip(map(key_of, keys, range(len(keys))), items, strict=True)))


def key_of(key: Any, position: int) -> Any:
    """What stands for a dict's key in a view and in an address."""
    if type(key) is tuple and SCALARS.issuperset(map(type, key)):
        return key
    return view(key) if atoms.is_atom(type(key)) and not isinstance(key, bytes) else f"<key {position}>"


def at(value: Any, steps: Address) -> Any:
    """The part of a view at an address, or None."""
    for step in steps:
        try:
            value = value[step] if isinstance(value, dict | list | tuple) else None
        except (LookupError, TypeError):
            return None
    return value


def tensors_in(value: Any, address: Address) -> Iterator[tuple[Address, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield address, value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if type(each) not in NATIVE:
                yield from tensors_in(each, (*address, key))


def spell(address: Address) -> str:
    return str(address[0]) + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in address[1:])
