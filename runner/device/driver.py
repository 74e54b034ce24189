"""What the runner asks of CUDA's driver directly, since torch has no call for it."""

import contextlib
import ctypes
import os

_RELAXED = 2


def loaded() -> ctypes.CDLL:
    """Raises OSError unless torch has loaded it."""
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def spare_captures() -> None:
    """Lets this thread pin memory and wait for copies while another captures a CUDA graph, which that would ruin."""
    with contextlib.suppress(OSError):
        loaded().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
