"""Whether this process has started a device's driver, which a forked child could then not use."""

import contextlib
import ctypes
import glob
import os
import sys

from runner.device import driver

_NOT_INITIALIZED = 3


def _cuda_driver() -> bool:
    # `torch.cuda.is_available()` starts the driver and leaves `is_initialized()` false, so only the driver knows.
    try:
        return bool(driver.loaded().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
    except (OSError, AttributeError):
        return False


def _other_driver() -> bool:
    for descriptor in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(("/dev/kfd", "/dev/dri/render")):  # AMD's and Intel's.
                return True
    return False


def driver_started() -> bool:
    torch = sys.modules.get("torch")
    kinds = ("cuda", "xpu", torch._C._get_privateuse1_backend_name()) if torch else ()
    known = any(getattr(getattr(torch, kind, None), "is_initialized", bool)() for kind in kinds)
    return known or _cuda_driver() or _other_driver()
