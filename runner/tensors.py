"""Functions over the tensors in a nested structure. Containers keep their type; the input is not changed."""

import copy
import dataclasses
import functools
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

__all__ = ["detach", "map_tensors", "nbytes", "to_cpu", "to_device", "to_numpy"]

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),  # `indices()` refuses a tensor that is not coalesced.
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def map_tensors(function: Callable[[Tensor], Any], data: Any) -> Any:
    """A copy of `data` with `function(tensor)` in the place of each tensor. Other values pass through."""
    if isinstance(data, Tensor):
        return function(data)
    if type(data) in (list, tuple) and _SCALARS.issuperset(map(type, data)):
        return type(data)(data)
    return _rebuild(data, lambda item: map_tensors(function, item))


@functools.cache
def has_float64(device: torch.device) -> bool:
    """MPS has none, and nor have some of Intel's GPUs."""
    if device.type in ("cpu", "cuda", "meta"):
        return True
    try:
        torch.ones(1, dtype=torch.float64, device=device).add_(1)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    return True


def to_device(batch: Any, device: torch.device | str | int, non_blocking: bool = False) -> Any:
    """`batch` with its tensors on `device`. Any other object that has a `to` method is moved by it.

    On a device that has no float64, such tensors become float32.
    """
    if isinstance(batch, Tensor):
        if batch.dtype in _SINGLE and not has_float64(torch.device(device)):
            batch = batch.to(_SINGLE[batch.dtype])
        return batch.to(device, non_blocking=non_blocking)
    kind = type(batch)
    # Every batch of every loader comes through here, so the usual containers skip the general walk.
    if kind is list or kind is tuple:
        moved = [to_device(item, device, non_blocking) for item in batch]
        return moved if kind is list else tuple(moved)
    if kind is dict:
        return {key: to_device(item, device, non_blocking) for key, item in batch.items()}
    if kind in _SCALARS:
        return batch
    if _moves_itself(batch):
        return batch.to(device)
    return _rebuild(batch, lambda item: to_device(item, device, non_blocking))


def to_cpu(data: Any) -> Any:
    """`data` with its tensors on the CPU. Those already there are not copied."""
    return to_device(data, "cpu")


def to_numpy(data: Any) -> Any:
    """`data` with arrays for its tensors. Floats that NumPy lacks, such as bfloat16, become float32."""
    return map_tensors(_array, data)


def detach(data: Any) -> Any:
    """`data` cut from the autograd graph, as a recurrent state must be between batches."""
    return map_tensors(Tensor.detach, data)


def nbytes(data: Any) -> int:
    """The bytes of memory that the tensors in `data` keep alive. Views of one storage count it once."""
    sizes: dict[tuple[torch.device, int], int] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            for key, size in storages(item):
                sizes[key] = max(size, sizes.get(key, 0))
        elif isinstance(item, PackedSequence):
            visit(tuple(item))
        else:
            _rebuild(item, visit)
        return item

    visit(data)
    return sum(sizes.values())


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of a dense tensor's values, in order and on its own device. A view where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    # `contiguous` leaves the stride of a single element as it is, which `view` refuses.
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def storages(tensor: Tensor) -> Iterator[tuple[tuple[torch.device, int], int]]:
    """The blocks of memory behind a tensor, as ((device, address), bytes)."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper around other tensors, such as DTensor.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from storages(inner)
    elif tensor.layout in _SPARSE_PARTS:
        for name in _SPARSE_PARTS[tensor.layout]:
            yield from storages(getattr(tensor.detach(), name)())
    elif tensor.is_mkldnn:  # It does not show its storage.
        yield (tensor.device, id(tensor)), tensor.numel() * tensor.element_size()
    else:
        storage = tensor.untyped_storage()
        yield (storage.device, storage.data_ptr()), storage.nbytes()


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    elif tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    return tensor.numpy(force=True)


def _is_graph(data: Any) -> bool:
    # PyTorch Geometric's `Data`, `HeteroData` and their batches, told without importing it.
    return hasattr(type(data), "stores") and hasattr(type(data), "edge_stores")


def _moves_itself(data: Any) -> bool:
    # The `to` of a module, a graph or a BatchEncoding works in place, which would change the caller's object.
    return callable(getattr(type(data), "to", None)) and not (
        isinstance(data, torch.nn.Module | dict | UserDict | PackedSequence)
        or _is_graph(data)
        or dataclasses.is_dataclass(data)
    )


def _rebuild(data: Any, convert: Callable[[Any], Any]) -> Any:
    """A container like `data` that holds its converted items, or `data` itself when it is no container.

    Subclasses are copied and then filled: their constructors may take anything, and a state dict keeps its
    `_metadata` that way.
    """
    kind = type(data)
    if kind in _SCALARS:
        return data
    if isinstance(data, tuple):
        return _rebuild_tuple(data, convert)
    result: Any
    if isinstance(data, list | UserList | deque):
        result = copy.copy(data)
        result.clear()
        result.extend(map(convert, data))
    elif isinstance(data, dict | UserDict):
        items = {key: convert(item) for key, item in data.items()}
        try:
            result = copy.copy(data)
            for key, item in items.items():
                result[key] = item
        except (TypeError, KeyError):  # It is read-only, or its `__getattr__` breaks `copy`.
            result = kind(items)
    elif _is_graph(data):
        result = copy.copy(data)
        for store in result.stores:
            for key, item in list(store.items()):
                store[key] = convert(item)
    elif isinstance(data, SimpleNamespace) or dataclasses.is_dataclass(kind):
        result = copy.copy(data)
        fields = [field.name for field in dataclasses.fields(data)] if dataclasses.is_dataclass(data) else []
        for name in dict.fromkeys([*fields, *getattr(data, "__dict__", ())]):
            if hasattr(data, name):
                object.__setattr__(result, name, convert(getattr(data, name)))  # It may be frozen.
    elif isinstance(data, Mapping):
        result = _rebuild_mapping(data, convert)
    else:
        result = data
    return result


def _rebuild_tuple(data: tuple[Any, ...], convert: Callable[[Any], Any]) -> Any:
    kind = type(data)
    if isinstance(data, PackedSequence):
        values = convert(data.data)
        if isinstance(values, Tensor):
            # The rest is bookkeeping: the sizes must stay on the CPU, and the indices go where the data goes.
            indices = [None if index is None else index.to(values.device) for index in data[2:]]
            return tuple.__new__(kind, (values, data.batch_sizes, *indices))
        return tuple.__new__(kind, (values, *map(convert, data[1:])))
    items = [convert(item) for item in data]
    try:
        result = tuple.__new__(kind, items)
    except TypeError:  # Written in C, as `torch.Size` and the result of `torch.max` are.
        return kind(items)
    if hasattr(data, "__dict__"):
        vars(result).update(vars(data))
    return result


def _rebuild_mapping(data: Mapping[Any, Any], convert: Callable[[Any], Any]) -> Any:
    # A shallow copy of an unknown mapping may share its table with the original, so it cannot be filled.
    before = dict(data)
    items = {key: convert(item) for key, item in before.items()}
    if all(items[key] is item for key, item in before.items()):
        return data
    try:
        return type(data)(items)  # type: ignore[call-arg]
    except TypeError:
        return items
