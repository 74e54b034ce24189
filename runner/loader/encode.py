"""Rows and states as bytes: quick to compare, safe from later changes, and if they are plain data, safe to read."""

import contextlib
import io
import pickle
import zlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from runner.errors import RunnerError
from runner.state.digest import digest
from runner.state.entries import packed
from runner.state.migrations import unpack
from runner.tensors import as_bytes


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _number(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    return torch.from_numpy(_array(dtype, shape, data)).clone()  # For torch's own alignment.


def _wide_tensor(dtype: str, shape: tuple[int, ...], data: torch.Tensor) -> torch.Tensor:
    return data.view(vars(torch)[dtype]).reshape(shape)


_FIRST_NAME = (__name__.encode(), b"runner.loader.frozen")
"""The bytes name this module, and their length counts too."""
_MAKERS: dict[str, Any] = {each.__name__: each for each in (_array, _number, _tensor, _wide_tensor, OrderedDict)}


class _Encoder(pickle.Pickler):
    plain = True

    def reducer_override(self, value: Any) -> Any:
        """Python's own scalars and containers never get here."""
        kind = type(value)
        if kind is torch.Tensor and value.layout == torch.strided and value.is_cpu and not value.requires_grad:
            try:
                array = value.numpy()
            except TypeError:  # As for bfloat16.
                return _wide_tensor, (str(value.dtype).removeprefix("torch."), tuple(value.shape), as_bytes(value))
            return _tensor, (array.dtype.str, array.shape, array.tobytes())
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in "biufcSU":
            return _array, (value.dtype.str, value.shape, value.tobytes())
        if isinstance(value, np.number | np.bool_):
            return _number, (value.dtype.str, value.tobytes())
        self.plain &= kind is OrderedDict or any(value is maker for maker in _MAKERS.values())
        return NotImplemented


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _MAKERS:
            raise pickle.UnpicklingError(f"A stream's saved rows name {module}.{name}, and may hold only data")
        return _MAKERS[name]


class Foreign(bytes):
    """Encoded with classes in it. Such bytes never go into a checkpoint."""


def encode(value: Any, by_value: bool = False) -> bytes:
    """With `by_value` the bytes do not depend on which of the parts are one object."""
    file = io.BytesIO()
    encoder = _Encoder(file, 4)
    encoder.fast = by_value
    encoder.dump(value)
    return file.getvalue() if encoder.plain else Foreign(file.getvalue())


def decode(encoded: bytes) -> Any:
    return pickle.loads(encoded) if type(encoded) is Foreign else _DataOnly(io.BytesIO(encoded)).load()


def checksum(row: Any) -> int:
    """Equal for equal rows, in any process. Runs store these values."""
    with contextlib.suppress(Exception):
        if type(encoded := encode(row, by_value=True)) is bytes:
            return zlib.crc32(encoded.replace(*_FIRST_NAME))
    return _checksum_by_parts(row, 4)


def _checksum_by_parts(value: Any, depth: int) -> int:
    """Another class's pickle may hold an address or a cache, so only what is known to be its content counts."""
    if hasattr(value, "__array_interface__"):  # An image.
        return digest(np.asarray(value))
    if isinstance(value, dict) and depth:
        value = list(value.items())
    if isinstance(value, list | tuple) and depth and len(value) <= 64:
        return digest([_checksum_by_parts(item, depth - 1) for item in value])
    if depth and not isinstance(value, torch.Tensor) and (parts := getattr(value, "__dict__", None)):
        return _checksum_by_parts({key: item for key, item in parts.items() if key[0] != "_"}, depth - 1)
    return digest(value)


def to_stored(encoded: list[bytes]) -> dict[str, Any] | None:
    """Encoded values in a form for a checkpoint, or None if it cannot hold them."""
    if Foreign not in map(type, encoded):
        joined = np.frombuffer(b"".join(encoded), np.uint8).copy()
        return {"bytes": torch.from_numpy(joined), "sizes": torch.tensor(list(map(len, encoded)), device="cpu")}
    try:
        return packed(list(map(decode, encoded)), "rows")
    except (RunnerError, RecursionError):
        return None


def from_stored(stored: dict[str, Any]) -> list[bytes]:
    if "bytes" not in stored:
        return list(map(encode, unpack(stored, torch.device("cpu"))))
    file = io.BytesIO(stored["bytes"].numpy())
    return [file.read(size) for size in stored["sizes"].tolist()]
