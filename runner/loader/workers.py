"""What makes a process a loader worker, which sits out the run's signals and never outlives it, or act as one."""

import contextlib
import fcntl
import logging
import multiprocessing
import os
import signal
import stat
import threading
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker

from runner.diagnostics import stacks
from runner.loader.options import Options
from runner.process.signals import STOP_SIGNALS, die_with_parent
from runner.seeding import numpy_bits
from runner.seeding.generators import call_seeded

_NOTHING = contextlib.nullcontext()
_DESCRIPTORS = "/proc/self/fd"


def on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Undoes `torch.set_default_device` for loading: a worker cannot use a card, and a batch's seed is the CPU's."""
    return torch.device("cpu") if torch._C._len_torch_function_stack() else _NOTHING


def like_a_worker(seed: int, load: Callable[..., Any], *arguments: Any) -> Any:
    """Loads in this process as a worker would: seeded, on one thread, and outside any autocast block."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        if not torch.is_autocast_enabled("cpu"):
            return call_seeded(seed, load, arguments)
        with torch.autocast("cpu", enabled=False):
            return call_seeded(seed, load, arguments)
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class WorkerInfo:
    """What `get_worker_info()` gives in a worker or a lane. It notes whether a stream asks which part is its own."""

    rng, worker_method = None, "multiprocessing"

    def __init__(self, number: int, count: int, base_seed: int, dataset: Any) -> None:
        self._number, self._count, self.asked, self.counted = number, count, False, False
        self.seed, self.dataset = base_seed % 2**62 + number, dataset  # Streams subtract `id` for a common seed.

    @property
    def id(self) -> int:
        self.asked = True
        return self._number

    @property
    def num_workers(self) -> int:
        self.asked = self.counted = True
        return self._count


def swap_worker_info(info: Any) -> Any:
    """Gives the one before."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    return before


def may_be_the_workers(error: Exception, options: Options) -> bool:
    """Whether to try a failed batch without workers. What has hung a worker would hang the run."""
    return options.optional_workers and not isinstance(error, TimeoutError) and "DataLoader timed out" not in str(error)


def warn_of_no_workers(name: str, error: Exception) -> None:
    cause = str(error).strip().rpartition("\n")[2] or type(error).__name__  # A worker's comes with its traceback.
    logging.getLogger("runner").warning(
        "Loader %r goes on without workers, as it fails only with them: %s\n"
        "  For workers, keep the dataset and collate_fn on the CPU, and them and the batches picklable.\n"
        "  num_workers=0 does not try them.",
        *(name, cause),
    )


def _watch(parent: int) -> None:
    while True:
        time.sleep(0.5)
        try:
            os.kill(parent, 0)
        except OSError:
            os._exit(1)


def start_worker(parent: int, then: Callable[[int], None] | None, worker: int) -> None:
    # Slurm signals every process of a job, and the run needs its workers to reach the next boundary.
    # A handler, unlike SIG_IGN, does not pass to the programs that a dataset starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    stacks.listen()
    numpy_bits.install()
    torch.set_autocast_enabled("cpu", False)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if then is not None:
        then(worker)


def _read_offsets() -> dict[int, int]:
    """Where this process stands in each file that it has open for reading. Only Linux tells."""
    offsets = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):
            reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if reads and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _run_worker(bound: bool, offsets: dict[int, int], target: Callable[..., None], *arguments: Any) -> None:
    # Forked processes share one offset in an open file, so that one's seek would move another's read.
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError), open(f"{_DESCRIPTORS}/{descriptor}", "rb", buffering=0) as own:
            own.seek(offset)
            if own.fileno() != descriptor:
                os.dup2(own.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
    if bound:
        die_with_parent()
    target(*arguments)


class Context(BaseContext):
    """A multiprocessing context that remembers the processes that it makes."""

    def __init__(self, base: Any) -> None:
        self._base: Any = base if isinstance(base, BaseContext) else multiprocessing.get_context(base)
        self._name = self._base.get_start_method()
        self.processes: list[Any] = []
        if self._name != "fork":
            resource_tracker.ensure_running()  # Starting it later would unblock the stop signals.

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        # The kernel ties a child to the thread that made it, so only the main thread may ask for that.
        bound = threading.current_thread() is threading.main_thread()
        offsets = _read_offsets() if self._name == "fork" else {}
        self.processes.append(self._base.Process(target=_run_worker, args=(bound, offsets, target, *args)))
        return self.processes[-1]
