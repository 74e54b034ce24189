"""Batches in pinned memory that nobody else writes to, since the copy to the card reads it later."""

import weakref
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from runner.device.driver import spare_captures
from runner.loader.source import Failed
from runner.tensors import map_tensors

_ours: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def pinned(batch: Any, wanted: bool = True) -> Any:
    """Unless `wanted`, it copies only what is pinned already, as a buffer that the dataset fills again may be."""

    def pin(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided or id(tensor) in _ours:
            return tensor
        was_pinned = tensor.is_pinned()
        if not (wanted or was_pinned):
            return tensor
        is_expanded = not tensor.is_nested and 0 in tensor.stride()  # torch would give the copy those strides, too.
        copy = (tensor.clone() if was_pinned or is_expanded else tensor).pin_memory()
        _ours[id(copy)] = copy
        return copy

    return map_tensors(pin, batch)


def pinned_for_the_loop(batch: Any) -> Any:
    """In a thread that pins the workers' batches."""
    spare_captures()
    return batch if type(batch) is Failed else pin_memory(pinned(batch))  # torch's own, for a class that pins itself.
