"""The memory of tensors and arrays: where it lies, what shares it, and writing to it."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.state import sharded
from runner.state.graph.atoms import to_tensor

Array = Any
_DATA = object.__basicsize__
"""Where NumPy's C API has an array's address. Its Python API takes ten times as long."""


class Layout(NamedTuple):
    device: str
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes. None for what is not one stretch of memory, as a sparse or sharded tensor."""
    learns: bool = False

    @property
    def reach(self) -> tuple[int, int]:
        """The bytes that it spans, from its address."""
        if self.strides is None or not math.prod(self.shape):
            return 0, 0
        ends = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


def has_values(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return not array.dtype.hasobject
    return not nn.parameter.is_lazy(array) and not array.is_meta


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def layout_of(array: Array) -> Layout:
    if isinstance(array, np.ndarray):
        return Layout("cpu", array.dtype, array.shape, array.strides)
    is_lazy = nn.parameter.is_lazy(array)
    if is_lazy or sharded.is_sharded(array) or not _is_strided(array) or array.is_conj():
        shape = () if is_lazy or array.is_nested else tuple(array.shape)
        return Layout(str(sharded.local(array).device), array.dtype, shape, None, array.requires_grad)
    strides = tuple(stride * array.dtype.itemsize for stride in array.stride())
    return Layout(str(array.device), array.dtype, tuple(array.shape), strides, array.requires_grad)


class Placement(NamedTuple):
    """Where some arrays lie. Thousands of them mostly have a few layouts."""

    distinct: list[Layout]
    which: np.ndarray
    """For each array, its layout among these."""
    addresses: np.ndarray

    def layouts(self) -> list[Layout]:
        return list(map(self.distinct.__getitem__, self.which.tolist()))

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each begins and ends. Devices are kept apart by a high bit."""
        table = np.array([np.add(each.reach, (each.device != "cpu") << 60) for each in self.distinct], np.int64)
        return self.addresses + table[self.which, 0], self.addresses + table[self.which, 1]


def placement(arrays: list[Array]) -> Placement:
    """Of arrays of one class."""
    if isinstance(arrays[0], np.ndarray):
        fields = np.fromiter(map(id, arrays), np.int64, len(arrays)) + _DATA
        heap = _memory_at(int(fields.min()), int(np.ptp(fields)) + 8).view(np.int64)
        traits = map(operator.attrgetter("dtype", "shape", "strides"), arrays)
        return Placement(*_by_traits(arrays, traits), heap[(fields - fields.min()) // 8])
    with contextlib.suppress(RuntimeError):  # One is not strided.
        if type(arrays[0]) is Tensor and (found := _of_plain_tensors(arrays)):
            return found
    layouts = list(map(layout_of, arrays))
    addresses = [0 if layout.strides is None else each.data_ptr() for each, layout in zip(arrays, layouts, strict=True)]
    return Placement(*_by_traits(arrays, layouts), np.array(addresses, np.int64))


def _by_traits(arrays: list[Array], traits: Iterable[Any]) -> tuple[list[Layout], np.ndarray]:
    """Arrays with equal traits have one layout."""
    firsts: dict[Any, int] = {}
    rows = np.fromiter(map(firsts.setdefault, traits, itertools.count()), np.int64, len(arrays))
    return [layout_of(arrays[row]) for row in firsts.values()], np.searchsorted(list(firsts.values()), rows)


def _of_plain_tensors(tensors: list[Tensor]) -> Placement | None:
    """Reading strides is slow. Those of a contiguous tensor tell no more than its shape, below four dimensions."""
    traits = map(operator.attrgetter("dtype", "shape", "device", "requires_grad"), tensors)
    addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    distinct, which = _by_traits(tensors, traits)
    if any(each.strides is None or each.dtype.is_complex for each in distinct):
        return None
    if any(len(each.shape) > 3 for each in distinct) or not all(map(Tensor.is_contiguous, tensors)):
        distinct, which = _by_traits(tensors, zip(which.tolist(), map(Tensor.stride, tensors), strict=True))
    return Placement(distinct, which, addresses)


def _memory_at(address: int, size: int, owner: Any = None) -> np.ndarray:
    about = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=about, owner=owner))


class Region(NamedTuple):
    addresses: range
    is_shared: bool
    path: bytes


def regions() -> list[Region]:
    """This process's memory map, on Linux. psutil's takes time for each page in use."""
    try:
        rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    return [
        Region(range(*(int(end, 16) for end in span.split(b"-"))), rights.endswith(b"s"), b"".join(rest[3:]))
        for span, rights, *rest in rows
    ]


def mapped_files() -> list[range]:
    """The addresses at which files are mapped. What lies there belongs to the file."""
    files = (each for each in regions() if each.path.startswith(b"/") and not each.path.startswith(b"/dev/"))
    return [each.addresses for each in files if not each.path.endswith(b"(deleted)")]


def as_bytes(array: Array, first: int, last: int) -> Tensor:
    """The memory around an array, counted from its address."""
    if isinstance(array, Tensor):
        start = array.storage_offset() * array.element_size() + first
        whole = torch.empty(0, dtype=torch.uint8, device=array.device).set_(array.untyped_storage())
        return whole[start : start + last - first]
    return torch.from_numpy(_memory_at(array.ctypes.data + first, last - first, array))


def view(base: Array, offset: int, layout: Layout) -> Array:
    """An array within `base`, `offset` bytes from the start of that one's span."""
    memory = as_bytes(base, *layout_of(base).reach)
    if isinstance(layout.dtype, np.dtype):
        return np.ndarray(layout.shape, layout.dtype, memory.numpy(), offset, layout.strides)
    size = layout.dtype.itemsize
    whole = torch.empty(0, dtype=layout.dtype, device=memory.device).set_(memory.untyped_storage())
    strides = [stride // size for stride in layout.strides or ()]
    return whole.as_strided(layout.shape, strides, (memory.storage_offset() + offset) // size).detach()


def stored(array: Array) -> Tensor:
    """As a checkpoint holds it, and if possible in the same memory."""
    if isinstance(array, Tensor):
        plain = array.detach()
        return plain if type(plain) is Tensor or sharded.is_sharded(plain) else plain.as_subclass(Tensor)
    array = np.asarray(array)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG" or not array.dtype.isnative:
        return to_tensor(array.tobytes())
    return torch.from_numpy(array if array.flags.writeable and array.flags.forc else array.copy("K"))


def as_numpy(tensor: Tensor, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    array = tensor.numpy()
    return array if array.dtype == dtype else array.reshape(-1).view(dtype).reshape(shape)


def write(live: Array, value: Array) -> None:
    if isinstance(live, np.ndarray):
        if live.flags.writeable:
            np.asarray(live)[...] = value
        return
    target = live.detach()
    if _is_strided(live) and not sharded.is_sharded(live) and 0 in live.stride():  # It was expanded.
        once = tuple(slice(None if stride else 1) for stride in live.stride())
        target, value = target[once], value[once]
    with torch.inference_mode() if live.is_inference() else torch.no_grad():
        target.copy_(sharded.like(live, value))


def replace(live: Array, value: Array) -> None:
    """Writes a saved value, which for a tensor that does not train may be of another shape or type."""
    if isinstance(live, np.ndarray) and isinstance(value, Tensor):
        is_bytes = value.dtype == torch.uint8 and value.numel() == live.nbytes
        value = as_numpy(value, live.dtype, live.shape) if is_bytes else value.numpy()
    if tuple(live.shape) != tuple(value.shape) and (isinstance(live, np.ndarray) or live.requires_grad):
        raise ValueError(f"its shape was {tuple(value.shape)}, not {tuple(live.shape)}")
    if isinstance(live, Tensor) and (live.shape, live.dtype) != (value.shape, value.dtype) and not live.requires_grad:
        live.data = value.to(live.device)
    else:
        write(live, value)


def fills_its_storage(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and (array.flags.owndata or isinstance(array.base, Tensor))
    part = sharded.local(array)
    return _is_strided(part) and (part is not array or part.untyped_storage().nbytes() == part.nbytes)
