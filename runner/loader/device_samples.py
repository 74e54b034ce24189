"""Whether a dataset keeps its samples on an accelerator, where workers cannot read them."""

import itertools
from collections import deque
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

_MOST_OBJECTS = 200
_MOST_ITEMS = 16


def _on_device(value: Any) -> bool:
    """Whether it is such a tensor, or a sample that holds one."""
    if isinstance(value, dict | list | tuple):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return any(isinstance(item, torch.Tensor) and _on_device(item) for item in items)
    return isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta


def samples_on_device(dataset: Any) -> bool:
    """Whether the dataset, or one inside it, has an entry on an accelerator for each of its samples.

    Other tensors there, such as class weights, are no sign that loading reads them.
    """
    waiting = deque([(dataset, -1)])
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        value, length = waiting.popleft()
        if isinstance(value, IterableDataset):  # Its `len` may raise.
            continue
        if (value is dataset or isinstance(value, Dataset)) and hasattr(value, "__len__"):
            length = len(value)
            waiting += [(item, length) for item in getattr(value, "__dict__", {}).values()]
        if isinstance(value, torch.Tensor):
            if _on_device(value) and value.ndim and value.size(0) == length:
                return True
        elif type(value) in (list, tuple, dict):
            items = list(itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS))
            if items and len(value) == length and type(value) is not dict and _on_device(items[0]):
                return True
            waiting += [(item, length) for item in items]
    return False
