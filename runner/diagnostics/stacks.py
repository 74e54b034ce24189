"""Writing down where every thread of a process, and of its workers, stands."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import psutil

ASK = signal.SIGURG
"""A process that does not listen for it ignores it."""
_FILE = "RUNNER_STACKS"
_DEBUGGERS = ("bdb", "pdb", "pudb", "ipdb", "pydevd", "_pydevd_bundle", "debugpy", "code")
_WAITING = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "runner.process.ranks", "runner.microbatches")


def listen() -> int | None:
    """In a worker of a watched run. Gives the file's descriptor."""
    with contextlib.suppress(KeyError, OSError):
        descriptor = os.open(os.environ[_FILE], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        faulthandler.register(ASK, descriptor)
        return descriptor
    return None


@contextlib.contextmanager
def listening(path: Path) -> Iterator[int | None]:
    os.environ[_FILE] = str(path)
    descriptor = listen()
    try:
        yield descriptor
    finally:
        os.environ.pop(_FILE, None)
        if descriptor is not None:
            faulthandler.unregister(ASK)
            os.close(descriptor)


def write(descriptor: int, title: str, spared: int | None) -> None:
    """Those of this process, and then of each below it but `spared`."""
    os.write(descriptor, f"\nThe stacks of {title} (process {os.getpid()}):\n".encode())
    faulthandler.dump_traceback(descriptor)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.pid != spared and "resource_tracker" not in " ".join(child.cmdline()):
                os.write(descriptor, f"\nThe stacks of a worker of {title} (process {child.pid}):\n".encode())
                child.send_signal(ASK)
                time.sleep(0.05)


def _main_modules() -> list[str]:
    """Those of the main thread's frames, innermost first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return [str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame)] if frame else []


def is_paused() -> bool:
    """Whether the main thread stands at a debugger's prompt. `python -m pdb` has frames further out all along."""
    modules = _main_modules()
    own = next((index for index, name in enumerate(modules) if name.startswith("runner.launch")), len(modules))
    return any(name.partition(".")[0] in _DEBUGGERS for name in modules[:own])


def waits_for_ranks() -> bool:
    return any(name.startswith(_WAITING) for name in _main_modules()[:1])
