"""What stood where in the tracked objects when a loop began.

Whatever stood there is restored in place. What was put there later is made anew, since writing into the
object that it replaced could change whatever else refers to that one.
"""

import sys
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from runner.state import kinds, modules
from runner.state.kinds import Address
from runner.state.marks import mark
from runner.state.packing import LONG

_RECENT = 64
_READ_WHOLE = 2**25


def _stamp(value: Any) -> tuple[int, int]:
    versioned = isinstance(value, torch.Tensor) and not value.is_inference() and not nn.parameter.is_lazy(value)
    if type(value) is np.ndarray and value.nbytes <= _READ_WHOLE and not value.dtype.hasobject:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data), 0  # It counts no writes.
    return mark(value, 6), value._version if versioned else 0


def holders(value: Any) -> Iterator[tuple[str, Any]]:
    """A module's submodules under their clean names, or the object itself."""
    return iter(modules.named_modules(value).items() if isinstance(value, nn.Module) else [("", value)])


def loose_parts(value: Any) -> dict[str, Any]:
    """The loose attributes of a dataset, or of a module at any depth, by dotted name."""
    return {
        f"{prefix}.{key}".lstrip("."): item
        for prefix, holder in holders(value)
        for key, item in kinds.loose_attributes(holder).items()
    }


def _working_tensors(value: Any) -> dict[Any, torch.Tensor]:
    """An optimizer's state by the parameter's number and the key, or else gradients by the parameter's name."""
    found: dict[Any, Any]
    if isinstance(value, torch.optim.Optimizer):
        states = (value.state.get(p) for group in value.param_groups for p in group["params"])
        found = {(n, key): each for n, own in enumerate(states) if isinstance(own, dict) for key, each in own.items()}
    else:
        found = {key: parameter.grad for key, parameter in modules.parameters_of(value).items()}
    return {key: each for key, each in found.items() if type(each) is torch.Tensor and each.layout == torch.strided}


class Survey:
    def __init__(self) -> None:
        self.at: dict[Address, Any] = {}
        self.origin: dict[tuple[str, int], Address] = {}
        """For a tracked name and an object's id, where that object stood first."""
        self.shared: set[int] = set()
        """The ids of those that stood in several places."""
        self._memory: dict[int, dict[Any, StorageWeakRef]] = {}

    def add(self, name: str, value: Any, roots: set[int], quick: bool = False) -> None:
        """Other `roots` are not entered. A `quick` one looks only at the newest items of a long container."""
        waiting: list[tuple[Address, Any]] = [((name,), value)]
        while waiting:
            address, value = waiting.pop()
            if isinstance(value, kinds.VALUES):
                continue
            if not isinstance(value, tuple | frozenset):
                self.at[address] = value
                known = self.origin.setdefault((name, id(value)), address) != address
                if known or (len(address) > 1 and id(value) in roots):
                    self.shared.add(id(value))
                    continue
                if tensors := _working_tensors(value):
                    self._memory[id(value)] = {key: StorageWeakRef(t.untyped_storage()) for key, t in tensors.items()}
            waiting += reversed([((*address, key), item) for key, item in self._parts(value, quick)])

    def unmoved(self, value: Any) -> dict[Any, torch.Tensor]:
        """The moments or gradients that still lie where they did."""
        if not (before := self._memory.get(id(value))):
            return {}
        now = _working_tensors(value).items()
        return {key: t for key, t in now if key in before and before[key].cdata == t.untyped_storage()._cdata}

    def _parts(self, value: Any, quick: bool) -> list[tuple[Any, Any]]:
        if kinds.saves_only_changes(value) and (isinstance(value, nn.Module) or not kinds.has_state(value)):
            return [((key,), item) for key, item in loose_parts(value).items()]
        if kinds.has_state(value) or kinds.is_inert(value):
            return []
        if not kinds.is_container(value):
            return list(kinds.attributes(value).items()) if kinds.is_plain_class(type(value)) else []
        if isinstance(value, set | frozenset) or (quick and len(value) >= LONG and not isinstance(value, list | deque)):
            return []
        if quick and len(value) > 4 * _RECENT and isinstance(value, list | deque):
            return [(index, value[index]) for index in range(len(value) - _RECENT, len(value))]
        keys, items = kinds.items_of(value)
        indices: Any = range(len(items))
        if len(items) >= LONG:  # An item that nothing else refers to may as well be made anew.
            held = [
                index for index in indices if sys.getrefcount(items[index]) > 3
            ]  # Its container, `items`, the call.
            some = dict(zip(map(type, items), items, strict=True))
            whole = {kind for kind, item in some.items() if kinds.has_state(item) or callable(item)}
            indices = sorted({*held, *(index for index in indices if type(items[index]) in whole)})
        return [(keys[index] if keys else index, items[index]) for index in indices]

    def drop(self, name: str) -> None:
        self.at = {address: value for address, value in self.at.items() if address[0] != name}
        self.origin = {key: address for key, address in self.origin.items() if key[0] != name}


class Baseline:
    """How the tracked objects were when the top-level loop began, to tell what has changed in it."""

    def __init__(self) -> None:
        self.trainable: dict[int, bool] = {}
        self.shapes: dict[int, dict[str, Any]] = {}
        """For each module its entries' shapes and types, and for each optimizer its number of groups."""
        self.names: dict[int, list[str]] = {}
        """For each plain object, its attributes."""
        self.opaque: dict[Address, int] = {}
        self._stamps: dict[int, dict[str, tuple[int, int] | None]] = {}

    def add(self, objects: dict[Address, Any]) -> None:
        for address, value in objects.items():
            for parameter in modules.parameters_of(value).values():
                self.trainable.setdefault(id(parameter), parameter.requires_grad)
            if isinstance(value, nn.Module):
                self.shapes[id(value)] = modules.shapes(modules.clean_state(value))
            elif isinstance(value, torch.optim.Optimizer):
                self.shapes[id(value)] = {"groups": len(value.param_groups)}
            if kinds.saves_only_changes(value):
                self._stamps[id(value)] = {key: _stamp(item) for key, item in loose_parts(value).items()}
            elif is_opaque(value):
                self.opaque[address] = mark(value)
            elif kinds.is_plain_class(type(value)):
                self.names[id(value)] = list(kinds.attributes(value))

    def drop(self, survey: Survey, name: str) -> None:
        """Before an object goes, since another may get its id."""
        for value in (
            each for address, each in survey.at.items() if address[0] == name and id(each) not in survey.shared
        ):
            for table in (self.shapes, self.names, self._stamps):
                table.pop(id(value), None)

    def changed_parts(self, value: Any) -> dict[str, Any]:
        """The loose attributes that have changed, now or at an earlier save."""
        stamps = self._stamps.get(id(value))
        if stamps is None:
            return {}
        changed = {k: v for k, v in loose_parts(value).items() if stamps.get(k) is None or stamps[k] != _stamp(v)}
        self.note_changed(value, changed)
        return changed

    def note_changed(self, value: Any, keys: Any) -> None:
        self._stamps.get(id(value), {}).update(dict.fromkeys(keys))


def is_opaque(value: Any) -> bool:
    """Whether a checkpoint cannot hold it."""
    if type(value) is np.ndarray or isinstance(value, (torch.Tensor, bytearray, *kinds.CONTAINERS, *kinds.VALUES)):
        return False
    return kinds.is_inert(value) or not (kinds.has_state(value) or kinds.is_plain_class(type(value)))
