"""Checksums of values: of all their bits, or of a bounded part."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import pickle
import random
import types
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from runner.seeding.generators import GENERATORS, get_state
from runner.state import foreign, sharded
from runner.state.kinds import CONTAINERS, NATIVE, SCALARS, VALUES, attributes, is_inert, is_plain_class

_WHOLE = 2**14
"""An array with more elements is sampled."""
_ITEMS = 48
_PICKLED_BYTES = 2**16


def fingerprint(value: Any, crc: int = 0) -> int:
    """A checksum of the bits of nested data. Of any other object, only the type counts."""
    if isinstance(value, torch.Tensor):
        tensor = sharded.local(value).detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
        crc = zlib.crc32(f"{value.dtype}{tuple(value.shape)}".encode(), crc)
        return zlib.crc32(flat.view(torch.uint8).numpy().data, crc) if flat.numel() else crc
    if isinstance(value, np.ndarray):
        return fingerprint(value.tolist(), crc) if value.dtype.hasobject else zlib.crc32(value.tobytes(), crc)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        value = sorted(fingerprint(item) for item in value)
    if isinstance(value, list | tuple | deque):
        for item in value:
            crc = fingerprint(item, crc)
        return zlib.crc32(b"]", crc)
    known = type(value) in NATIVE or isinstance(value, np.generic | bytes | PurePath)
    return zlib.crc32(f"{value!r},".encode() if known else type(value).__name__.encode(), crc)


def spread(length: int, most: int = _ITEMS) -> list[int]:
    """At most about `most` indices: both ends, and evenly between."""
    if length <= most:
        return list(range(length))
    edge = most // 4
    return sorted({*range(edge), *range(0, length, 2 * length // most + 1), *range(length - edge, length)})


def array_mark(value: torch.Tensor | np.ndarray) -> int:
    """Of a large one: its first and last elements and a sample, since a buffer fills from one end."""
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value) or value.is_meta or value.is_nested:
            return 0
        value = sharded.local(value).detach()
        if value.layout != torch.strided or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return zlib.crc32(repr(tuple(value.shape)).encode())
    size = int(np.prod(value.shape))
    if size <= _WHOLE:
        return fingerprint(value)
    if isinstance(value, np.memmap) and not value.flags.writeable:
        return size
    edge = _WHOLE // 8
    places = np.concatenate([np.arange(edge), np.arange(0, size, size // edge | 1), np.arange(size - edge, size)])
    if isinstance(value, np.ndarray):
        return fingerprint(value.flat[places], size & 0xFFFFFFFF)
    return fingerprint(value[np.unravel_index(places, value.shape)], size & 0xFFFFFFFF)


class _Full(Exception):
    pass


class _Summing:
    crc = size = 0

    def write(self, data: Any) -> None:
        part = memoryview(data).cast("B")[:_PICKLED_BYTES]
        self.crc, self.size = zlib.crc32(part, self.crc), self.size + len(part)
        if self.size >= _PICKLED_BYTES:
            raise _Full


def _opaque_mark(value: Any, depth: int) -> Any:
    """What can be seen of an object whose state is not in attributes."""
    if isinstance(value, types.MethodType | functools.partial):
        return mark(value.__func__ if isinstance(value, types.MethodType) else value.func, depth)
    if isinstance(value, types.FunctionType | type | types.BuiltinFunctionType):
        code = getattr(value, "__code__", None)
        return value.__qualname__, code and (code.co_code, code.co_names, mark(code.co_consts, 1))
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, mark(dict(frame.f_locals), min(depth, 2)))
    if isinstance(value, Iterator) and hasattr(value, "__length_hint__"):
        return operator.length_hint(value)
    if hasattr(value, "_num_yielded"):  # A DataLoader's iterator.
        return value._num_yielded
    summing = _Summing()
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pickle.Pickler(summing, 5).dump(value)
    return summing.crc, len(value) if hasattr(type(value), "__len__") else None


def mark(value: Any, depth: int = 4) -> int:
    """Equal for equal values, in any process. It reads a bounded part, and changes nothing."""
    seen: Any
    if type(value) in SCALARS:
        seen = hex(value) if type(value) is int else value[:4096] if type(value) is str else value
    elif isinstance(value, VALUES):
        seen = value[:4096] if isinstance(value, bytes) else repr(value)
    elif isinstance(value, torch.Tensor | np.ndarray):
        return array_mark(value)
    elif isinstance(value, GENERATORS):
        return 0 if isinstance(value, random.SystemRandom) else fingerprint(get_state(value))
    elif foreign.is_known(value):
        seen = foreign.summary(value)
    elif depth == 0 or is_inert(value):
        return 0
    elif isinstance(value, list | tuple | deque | dict) and len(value) <= _WHOLE and _is_flat(value):
        seen = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, CONTAINERS):
        seen = len(value), [mark(item, depth - 1) for item in _sample(value, _ITEMS if depth > 2 else 8)]
    elif is_plain_class(type(value)):
        seen = type(value).__name__, mark(attributes(value), depth)
    else:
        try:
            seen = _opaque_mark(value, depth)
        except Exception:
            seen = None
    try:
        return zlib.crc32(repr(seen).encode(errors="replace"))
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return 0


def _is_flat(container: Any) -> bool:
    kinds = {*map(type, container), *map(type, container.values() if isinstance(container, dict) else ())}
    return kinds <= {float, bool, str, type(None)} or (kinds <= SCALARS and len(container) > _ITEMS)


def _sample(container: Any, most: int) -> list[Any]:
    if isinstance(container, set | frozenset):
        small = len(container) <= 4096
        return [sum(mark(item, 1) for item in container)] if small else []
    if isinstance(container, dict):
        pairs = [*itertools.islice(container.items(), most), *itertools.islice(reversed(container.items()), most)]
        return [part for pair in pairs[: len(container)] for part in pair]
    return [container[index] for index in spread(len(container), most)]
