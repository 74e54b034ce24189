"""What the runner asks of a device's driver directly, since torch has no call for it."""

import contextlib
import ctypes
import glob
import os
import sys

_RELAXED = 2
_NOT_INITIALIZED = 3


def _libcuda() -> ctypes.CDLL:
    """Raises OSError unless torch has loaded it."""
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def spare_captures() -> None:
    """Lets this thread pin memory and wait for copies while another captures a CUDA graph, which that would ruin."""
    with contextlib.suppress(OSError):
        _libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def _cuda_driver() -> bool:
    # `torch.cuda.is_available()` starts the driver and leaves `is_initialized()` false, so only the driver knows.
    try:
        return bool(_libcuda().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False


def _other_driver() -> bool:
    for descriptor in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(("/dev/kfd", "/dev/dri/render")):  # AMD's and Intel's.
                return True
    return False


def driver_started() -> bool:
    """Whether this process has started a device's driver, which a forked child could then not use."""
    torch = sys.modules.get("torch")
    kinds = ("cuda", "xpu", torch._C._get_privateuse1_backend_name()) if torch else ()
    known = any(getattr(getattr(torch, kind, None), "is_initialized", bool)() for kind in kinds)
    return known or _cuda_driver() or _other_driver()
