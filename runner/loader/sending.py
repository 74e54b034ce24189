"""A batch as the bytes that a worker sends."""

import contextlib
from io import BytesIO
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from runner.loader.source import Failed, attempt

_BY_VALUE_BYTES = 2**20
"""Up to here, a tensor travels inside the message. Handing over shared memory costs a connection for each."""


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array).clone()  # For torch's own alignment, on which the bits of a kernel can depend.


def _failed(wrapper: ExceptionWrapper) -> Any:
    return attempt(wrapper.reraise)


def _is_small_and_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or vars(tensor):
        return False
    return tensor.nbytes <= _BY_VALUE_BYTES and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


class _Pickler(ForkingPickler):
    cpu_only = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Failed:
            error = value.error
            return _failed, (ExceptionWrapper((type(error), error, error.__traceback__), "in a loader worker"),)
        if isinstance(value, torch.Tensor):
            if self.cpu_only and not (value.is_cpu or value.is_meta):
                raise RuntimeError(f"the batch holds a tensor on {value.device}")
            if _is_small_and_plain(value):
                with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no form for it.
                    return _tensor, (value.numpy(),)
        return NotImplemented


def pickled(value: Any, cpu_only: bool) -> bytes:
    """A `Failed` in it arrives with the worker's traceback."""
    pickler = _Pickler(file := BytesIO())
    pickler.cpu_only = cpu_only
    pickler.dump(value)
    return file.getvalue()
