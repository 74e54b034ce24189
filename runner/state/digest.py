"""Checksums that read every bit."""

import dataclasses
import functools
import zlib
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from runner.state import sharded
from runner.tensors import as_bytes

SCALARS = frozenset({type(None), bool, int, float, str})
NATIVE = SCALARS | {complex, torch.dtype, torch.device, torch.Size}
"""What a default `torch.load` opens, besides tensors and containers."""
_WORDS = {1: torch.int8, 2: torch.int16}
_ROW, _ROWS_AT_ONCE = 4096, 2048


def digest(value: Any, crc: int = 0) -> int:
    """Of nested data, and equal in any process. Of any other object, only the type counts. Runs store these values."""
    if isinstance(value, torch.Tensor):
        data = as_bytes(_dense(value).cpu()).numpy().data
        return zlib.crc32(data, zlib.crc32(f"{value.dtype}{tuple(value.shape)}".encode(), crc))
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return digest(value.tolist(), crc)
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, crc) if value.nbytes else crc
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        value = sorted(digest(item) for item in value)
    if isinstance(value, list | tuple | deque):
        if value and SCALARS.issuperset(map(type, value)):
            return zlib.crc32(f"{','.join(map(repr, value))},]".encode(), crc)
        for item in value:
            crc = digest(item, crc)
        return zlib.crc32(b"]", crc)
    known = type(value) in NATIVE or isinstance(value, np.generic | bytes | PurePath)
    return zlib.crc32(f"{value!r},".encode() if known else type(value).__name__.encode(), crc)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = sharded.local(tensor).detach()
    tensor = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    if tensor.is_nested:
        return torch.cat([each.reshape(-1) for each in tensor.unbind()])
    if tensor.layout == torch.sparse_coo:  # It may be far too large to fill in.
        return torch.tensor([digest([tensor._indices(), tensor._values()])], device="cpu")
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).resolve_conj().resolve_neg()


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.default_rng(0).integers(0, 2**63, _ROW) | 1).to(device)


def device_digest(array: torch.Tensor | np.ndarray) -> int:
    """Taken where the array lies: from a card, only one weighted sum of each 4,096 words is copied."""
    if isinstance(array, np.ndarray) or sharded.local(array).is_cpu:
        return digest(array)
    flat = _dense(array).reshape(-1).contiguous()
    if flat.numel() < _ROW:
        return digest(flat)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    whole = len(words) // _ROW * _ROW
    rows = words[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE)
    return digest(torch.cat([*((part * _factors(flat.device)).sum(1) for part in rows), words[whole:].long()]))
