"""Loader workers that sit out the run's signals and never outlive it, and loading without them."""

import contextlib
import fcntl
import functools
import logging
import multiprocessing
import os
import signal
import stat
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader

from runner.diagnostics import stacks
from runner.loader.options import Options
from runner.loader.pinning import Unpinned
from runner.loader.portable import check_sendable
from runner.process.signals import STOP_SIGNALS, blocked, die_with_parent
from runner.seeding.generators import Borrowed, call_seeded

_BY_VALUE_BYTES = 2**15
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


def _arrived(array: Any) -> torch.Tensor:
    return torch.from_numpy(array).clone()  # For torch's own alignment, on which the bits of a kernel can depend.


class _ByValue:
    """A tensor that travels inside the message. Handing over shared memory costs a connection for each."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self._array,)


def for_sending(batch: Any, most_bytes: int = _BY_VALUE_BYTES) -> Any:
    if type(batch) is list or type(batch) is tuple:
        return type(batch)(for_sending(item, most_bytes) for item in batch)
    if type(batch) is dict:
        return {key: for_sending(value, most_bytes) for key, value in batch.items()}
    plain = type(batch) is torch.Tensor and batch.layout == torch.strided and not batch.is_nested and not vars(batch)
    if plain and batch.nbytes <= most_bytes and batch.stride() == torch.empty(batch.shape, device="meta").stride():
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no form for it.
            return _ByValue(batch)
    return batch


class _Collate:
    """A worker's `collate_fn`. With `checks`, its first batch raises if it could not be sent."""

    def __init__(self, collate: Callable[[Any], Any], checks: bool, pins: bool) -> None:
        self._collate, self._checks, self._pins = collate, checks, pins

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._checks:
            check_sendable(batch)
            self._checks = False
        return Unpinned(for_sending(batch)) if self._pins else for_sending(batch)


def may_be_the_workers(error: Exception, options: Options) -> bool:
    """Whether to try a failed batch without workers. What has hung a worker would hang the run."""
    return options.optional_workers and "DataLoader timed out" not in str(error)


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


def _stop(iterators: list[Any], processes: list[Any], owner: int) -> None:
    if os.getpid() != owner:
        return
    started = [process for process in processes if process.pid is not None]
    deadline = time.monotonic() + 0.5

    def join(process: Any, timeout: float | None = None) -> None:
        type(process).join(process, max(deadline - time.monotonic(), 0))

    # torch gives each worker 5 s to finish a batch that nobody wants, and then a SIGTERM that ours ignore.
    for process in started:
        process.join, process.terminate = functools.partial(join, process), process.kill
    for iterator in iterators:
        with contextlib.suppress(RuntimeError):  # That a worker has died.
            iterator._shutdown_workers()
    for process in started:
        del process.join, process.terminate
        process.kill()
        process.join()
        # Older torch keeps a pinned pool's processes until exit, and joins them then, which `close` would forbid.
        process._popen.close()


class Pool:
    """A `DataLoader` with workers."""

    def __init__(self, dataset: Any, options: Options, **arguments: Any) -> None:
        context = Context(options.multiprocessing_context)
        self._iterators: list[Any] = []
        self._forks = context.get_start_method() == "fork"
        self.close = weakref.finalize(self, _stop, self._iterators, context.processes, os.getpid())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                dataset,
                num_workers=options.num_workers,
                collate_fn=_Collate(options.collate_fn, options.optional_workers, options.pin_memory),
                pin_memory=options.pin_memory,
                timeout=options.timeout,
                prefetch_factor=options.prefetch_factor,
                worker_init_fn=functools.partial(start_worker, os.getpid(), options.worker_init_fn),
                multiprocessing_context=context,
                persistent_workers=True,
                **arguments,
            )
        self._loader.check_worker_number_rationality = lambda: None  # type: ignore[method-assign]

    @property
    def will_pickle(self) -> bool:
        """Whether `restart` will send the dataset to new workers, which do not inherit it."""
        return not self._forks and not self._iterators

    def restart(self) -> Iterator[Any]:
        """Begins the sampler again, on the same workers if they are already there."""
        # Workers are born with the stop signals blocked, until they have their handlers.
        with Borrowed(), contextlib.nullcontext() if self._iterators else blocked():
            self._iterators[:] = [iter(self._loader)]
        iterator: Iterator[Any] = self._iterators[0]
        return iterator
