"""Values that never change and hold no other object, as what a default `torch.load` opens."""

import datetime
import decimal
import enum
import pathlib
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner.state.digest import NATIVE

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
_MANY = 256


def to_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _of_torch(kind: Any, name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), kind):
        raise ValueError(f"torch has no {name}")
    return found


def _member(kind: Any, saved: Any) -> Any:
    return kind(saved) if isinstance(saved, int) else kind[saved]


_Pair = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]
_CODECS: dict[Any, _Pair] = {
    enum.Enum: (lambda value: value.value if isinstance(value, enum.Flag) else value.name, _member),
    np.str_: (str, lambda _, text: np.str_(text)),
    int: (hex, lambda kind, text: int.__new__(kind, text, 16)),
    float: (float, lambda kind, number: float.__new__(kind, number)),
    str: (str.__str__, lambda kind, text: str.__new__(kind, text)),
    bytes: (lambda value: value.decode("latin-1"), lambda _, text: text.encode("latin-1")),
    (range, slice): (lambda value: (value.start, value.stop, value.step), lambda kind, parts: kind(*parts)),
    pathlib.Path: (str, lambda _, text: pathlib.Path(text)),
    pathlib.PurePath: (str, lambda _, text: pathlib.PurePath(text)),
    np.dtype: (np.lib.format.dtype_to_descr, lambda _, saved: np.lib.format.descr_to_dtype(saved)),
    (torch.layout, torch.memory_format, torch.qscheme): (lambda value: str(value).removeprefix("torch."), _of_torch),
    (datetime.date, datetime.time): (lambda value: value.isoformat(), lambda kind, text: kind.fromisoformat(text)),
    datetime.timedelta: (lambda t: (t.days, t.seconds, t.microseconds), lambda _, parts: datetime.timedelta(*parts)),
    decimal.Decimal: (str, lambda _, text: decimal.Decimal(text)),
    re.Pattern: (lambda value: (value.pattern, value.flags), lambda _, parts: re.compile(*parts)),
    types.EllipsisType: (str, lambda *_: ...),
}


def _codec(kind: type) -> _Pair | None:
    return next((pair for known, pair in _CODECS.items() if issubclass(kind, known)), None)


def is_atom(kind: type) -> bool:
    return kind in NATIVE or issubclass(kind, np.generic) or _codec(kind) is not None


def are_equal(one: Any, other: Any) -> bool:
    """Whether two values are one object, or atoms that nothing tells apart."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other) or kind not in NATIVE:
        return False
    if kind is complex or (kind is float and (one == 0 or one != one)):  # Zeros have a sign, and NaN equals nothing.
        return repr(one) == repr(other)
    return bool(one == other)


def write(kind: type, values: list[Any]) -> Any:
    if kind is int and max(map(int.bit_length, values)) > 63:
        return ("coded", list(map(hex, values)))
    if kind in _NUMBERS and len(values) >= _MANY:
        return ("numbers", torch.from_numpy(np.array(values, _NUMBERS[kind])))
    if kind in NATIVE:
        return ("native", values)
    if issubclass(kind, np.generic) and kind is not np.str_:
        together = [values] if issubclass(kind, np.inexact | np.bool_) else [[each] for each in values]
        together = [values] if issubclass(kind, np.integer) and kind is not np.timedelta64 else together
        arrays = map(np.array, together)
        return ("numpy", [(np.lib.format.dtype_to_descr(each.dtype), to_tensor(each.tobytes())) for each in arrays])
    return ("coded", list(map(_codec(kind)[0], values)))  # type: ignore[index]


def read(kind: Any, saved: Any) -> list[Any]:
    """Only the form "coded" needs the class."""
    form, values = saved
    if form == "native":
        return list(values)
    if form == "numbers":
        return list(values.tolist())
    if form == "numpy":
        return [each for dtype, data in values for each in data.numpy().view(np.lib.format.descr_to_dtype(dtype))]
    if (codec := _codec(kind)) is None:
        raise TypeError(f"{kind} is no plain value")
    return [codec[1](kind, each) for each in values]
