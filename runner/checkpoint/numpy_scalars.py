"""Lets torch's safe loader read NumPy's strings and numbers, as Python's.

Format 1 stored a metric's name as it came, and a name from `np.unique` is a `np.str_`. NumPy's own constructors
are not let in, since they unpickle objects: stand-ins take their names, and only decode bytes.
"""

import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

_PLAIN = re.compile(r"[<>|][biufU]\d{1,6}")


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, ""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    if not _PLAIN.fullmatch(spelling := f"{dtype.order}{dtype.code}") or not isinstance(data, bytes):
        raise ValueError("it holds pickled objects")
    return np.frombuffer(data, spelling).item()


def allowed() -> AbstractContextManager[Any]:
    scalars = [(_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    stand_ins: list[Any] = [(_Dtype, "numpy.dtype"), *scalars]
    return torch.serialization.safe_globals(stand_ins)
