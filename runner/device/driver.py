"""What the runner asks of CUDA's driver directly, since torch has no call for it."""

import contextlib
import ctypes
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_RELAXED = 2


def loaded() -> ctypes.CDLL:
    """Raises OSError unless torch has loaded it."""
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def spare_captures() -> None:
    """Lets this thread pin memory and wait for copies while another captures a CUDA graph, which that would ruin."""
    with contextlib.suppress(OSError):
        loaded().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def after_all_streams(device: "torch.device") -> None:
    """Makes the current stream wait for what any stream has been given so far. Before CUDA 12.5, the host waits."""
    import torch

    with torch.cuda.device(device), contextlib.suppress(OSError, AttributeError):
        event, context, driver = torch.cuda.current_stream().record_event(), ctypes.c_void_p(), loaded()
        driver.cuCtxGetCurrent(ctypes.byref(context))
        if driver.cuCtxRecordEvent(context, ctypes.c_void_p(event.cuda_event)) == 0:
            return event.wait()
    torch.cuda.synchronize(device)
