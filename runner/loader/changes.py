"""Notices that the experiment has changed a dataset, of which each worker holds an old copy."""

import logging
import operator
import types
import zlib
from collections import deque
from typing import Any

import numpy as np
import torch

from runner.state.digest import SCALARS

_MOST_CONTAINERS = 100
_MOST_ITEMS = 64  # Of a longer container, only the length and the ends are watched.
_MOST_BYTES = 2**26  # A larger array is sampled.
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger)


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container.values()) if len(container) <= _MOST_ITEMS else []
    return list(container) if len(container) <= _MOST_ITEMS else [container[0], container[-1]]


def _checksum(array: np.ndarray) -> int:
    rows = array[:: array.nbytes // _MOST_BYTES + 1] if array.ndim else array
    return zlib.crc32(rows.tobytes())


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


class Changes:
    """Watches the attributes of some objects, and of the objects in those, nearest first."""

    def __init__(self, *roots: Any) -> None:
        self._containers: list[tuple[Any, int, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, int]] = []
        self._arrays: list[tuple[np.ndarray, int]] = []
        waiting, seen = deque(roots), set()
        while waiting and len(self._containers) < _MOST_CONTAINERS:
            value = waiting.popleft()
            if type(value) in SCALARS or id(value) in seen or isinstance(value, _OPAQUE):
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                self._tensors += [] if value.is_inference() else [(value, value._version)]
            elif isinstance(value, np.ndarray):
                self._arrays += (
                    [(value, _checksum(value))] if value.flags.writeable and type(value) is np.ndarray else []
                )
            elif isinstance(value, types.MethodType):
                waiting.append(value.__self__)
            else:
                container = (
                    value if isinstance(value, dict | list | tuple | deque) else getattr(value, "__dict__", None)
                )
                if container is not None:
                    self._containers.append((container, len(container), _items(container)))
                    # A module's dozen empty tables of hooks would use up the budget.
                    inner = self._containers[-1][2]
                    is_module = isinstance(value, torch.nn.Module)
                    waiting.extend(each for each in inner if not (is_module and isinstance(each, dict) and not each))

    def found(self, thorough: bool) -> bool:
        """Quick enough for every batch, unless `thorough`, which also reads the arrays."""
        for container, length, before in self._containers:
            now = _items(container)
            if len(container) != length or not (all(map(operator.is_, before, now)) or all(map(_same, before, now))):
                return True
        if any(tensor._version != version for tensor, version in self._tensors):
            return True
        return thorough and any(_checksum(array) != before for array, before in self._arrays)
