"""torch's own `DataLoader`, seeded for each pass. A resume replays the pass up to its position."""

import contextlib
import functools
import itertools
import os
import pickle
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader import rereading
from runner.loader.encode import checksum
from runner.loader.options import Options, is_stream
from runner.loader.order import seeded_sampler
from runner.loader.pinning import pinned_for_the_loop
from runner.loader.sending import pickled
from runner.loader.source import Batches, BatchSource, Failed, Request, attempt
from runner.loader.workers import Context, may_be_the_workers, start_worker, warn_of_no_workers
from runner.process.signals import blocked
from runner.seeding import derive
from runner.seeding.generators import Borrowed
from runner.spelling import GROUP

_END = object()


class _Unpinned:
    """`DataLoader`'s pinning thread calls the method, and passes on what that gives."""

    def __init__(self, sent: Any) -> None:
        self._batch = sent

    def pin_memory(self) -> Any:
        return pinned_for_the_loop(self._batch)


class _Sent:
    """Pickled at once. A worker's queue would only print an error, and leave the run to wait for the batch for ever."""

    def __init__(self, batch: Any, cpu_only: bool) -> None:
        self._bytes = pickled(batch, cpu_only)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)


def _collate(collate: Callable[[Any], Any], cpu_only: bool, pins: bool, samples: Any) -> Any:
    sent = _Sent(collate(samples), cpu_only)
    return _Unpinned(sent) if pins else sent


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


class _TorchWorkers:
    """A `DataLoader` whose workers sit out the run's signals."""

    def __init__(self, dataset: Any, options: Options, **arguments: Any) -> None:
        context = Context(options.multiprocessing_context)
        self._iterators: list[Any] = []
        self.close = weakref.finalize(self, _stop, self._iterators, context.processes, os.getpid())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                dataset,
                num_workers=options.num_workers,
                collate_fn=functools.partial(
                    _collate, options.collate_fn, options.optional_workers, options.pin_memory
                ),
                pin_memory=options.pin_memory,
                timeout=options.timeout,
                prefetch_factor=options.prefetch_factor,
                worker_init_fn=functools.partial(start_worker, os.getpid(), options.worker_init_fn),
                multiprocessing_context=context,
                persistent_workers=True,
                **arguments,
            )
        self._loader.check_worker_number_rationality = lambda: None  # type: ignore[method-assign]

    def start(self) -> Iterator[Any]:
        with Borrowed(), blocked():  # They are born with the stop signals blocked, until they have their handlers.
            self._iterators.append(batches := iter(self._loader))
        return batches


def _going_on(batches: Iterator[Any]) -> Iterator[Any]:
    while not (type(batch := attempt(next, batches)) is Failed and isinstance(batch.error, StopIteration)):
        yield batch


class PlainSource(BatchSource):
    def __init__(self, request: Request, options: Options) -> None:
        self._request, self._options = request, options
        self.workers = options.num_workers
        self._pools: list[_TorchWorkers] = []
        self._sampler = options.sampler
        self._orders: dict[int, int] = {}
        """A checksum of what the sampler gave for each open pass."""
        self.gives_part = request.world_size > 1 and options.any_sampler is None
        if self.gives_part:
            if is_stream(request.dataset):
                raise RunnerError(
                    f"{GROUP}loader=plain cannot share an IterableDataset among ranks. Use {GROUP}loader=seeded."
                )
            self._sampler = DistributedSampler(
                request.dataset, request.world_size, request.rank, request.shuffle, request.seed
            )

    def _arguments(self) -> dict[str, Any]:
        if self._options.batch_sampler is not None:
            return {"batch_sampler": self._options.batch_sampler}
        shuffle = self._request.shuffle and self._sampler is None
        return {
            "batch_size": self._request.batch_size,
            "shuffle": shuffle,
            "sampler": self._sampler,
            "drop_last": self._options.drop_last,
        }

    def __len__(self) -> int:
        return len(DataLoader(self._request.dataset, **self._arguments()))

    def _note_order(self, number: int, start: int, order: int) -> None:
        if start and self._orders.get(number, order) != order:
            inexact(
                f"The sampler of loader {self._request.name!r} gives its open pass another order than before.",
                f"{GROUP}loader=seeded keeps the order.",
            )
        self._orders[number] = order

    def keep_open(self, numbers: list[int]) -> None:
        self._orders = {number: order for number, order in self._orders.items() if number in numbers}

    def state_dict(self) -> dict[str, Any]:
        return {"workers": self.workers, "orders": dict(self._orders)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The dataset's draws depend on the number of workers, so `auto` is the number that the run has had."""
        workers, self._orders = state["workers"], dict(state["orders"])
        if self._options.auto_workers:
            self.workers = self._options.num_workers = workers
        elif workers != self.workers:
            inexact(
                f"Loader {self._request.name!r} had {workers} workers and now has {self.workers}, on which the "
                f"dataset's random draws depend under {GROUP}loader=plain.",
                f"{GROUP}loader=seeded gives the same batches at any number.",
            )

    def _without_workers(self, arguments: dict[str, Any]) -> Iterator[Any]:
        return _going_on(iter(DataLoader(self._request.dataset, collate_fn=self._options.collate_fn, **arguments)))

    def _with_workers(self, pool: _TorchWorkers, arguments: dict[str, Any]) -> Iterator[Any]:
        """Only a pass's first batch can show that workers do not serve: after it, the draws depend on them."""
        if not self._options.optional_workers:
            return _going_on(pool.start())
        unused = arguments["generator"].clone_state()
        started = attempt(pool.start)
        batches = iter([started]) if type(started) is Failed else _going_on(started)
        first = next(batches, _END)
        if type(first) is Failed and may_be_the_workers(first.error, self._options):
            with Borrowed():
                own = next(self._without_workers(arguments | {"generator": unused.clone_state()}))
            if type(own) is not Failed:
                warn_of_no_workers(self._request.name, first.error)
                pool.close()
                self.workers = 0
                return self._without_workers(arguments | {"generator": unused})
        if type(started) is Failed:
            raise started.error
        return batches if first is _END else itertools.chain([first], batches)

    def read(self, number: int, start: int) -> Batches:
        request, arguments = self._request, self._arguments()
        seed = derive(request.seed, request.name, number, request.rank)
        arguments["generator"] = torch.Generator().manual_seed(seed % 2**63)
        length = None
        if not is_stream(request.dataset):
            key = "batch_sampler" if "batch_sampler" in arguments else "sampler"
            if arguments[key] is not None:
                with seeded_sampler(arguments[key], seed, number, request.seed):
                    arguments[key] = list(arguments[key])
                self._note_order(number, start, checksum(arguments[key]))
            length = len(DataLoader(request.dataset, **arguments))
        pool = _TorchWorkers(request.dataset, self._options, **arguments) if self.workers else None
        self._pools += [pool] if pool else []
        try:
            batches = self._with_workers(pool, arguments) if pool else self._without_workers(arguments)
            with Borrowed():
                rereading.skip(request.name, batches, start)
            if length is not None:
                yield from ((batch, index == length - 1) for index, batch in enumerate(batches, start))
            else:
                pairs = itertools.pairwise(itertools.chain(batches, [_END]))
                yield from ((batch, following is _END) for batch, following in pairs)
        finally:
            if pool in self._pools:
                self._pools.remove(pool)
                pool.close()

    def close(self) -> None:
        while self._pools:
            self._pools.pop().close()
