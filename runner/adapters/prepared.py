"""What `accelerator.prepare` gives for a loader. The Hugging Face `Trainer` gets these too."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from runner.adapters.loaders import TrainerLoader
from runner.drivers.base import Driver
from runner.loader.cursor import Pass
from runner.loader.options import is_stream
from runner.loop.feeds import Whole
from runner.loop.frames import is_at_for, is_for_statement, loop_frame


class _Dispatched:
    """The batches that rank 0 reads and deals out, as a stream. It is read ahead, so it must not tell of its end."""

    def __init__(self, dispatcher: Any) -> None:
        dispatcher.gradient_state = SimpleNamespace(_add_dataloader=id, _remove_dataloader=id)
        dispatcher.base_dataloader.num_workers = 0
        self._begin, self._count, self.set_epoch = dispatcher.__iter__, dispatcher.__len__, dispatcher.set_epoch

    def __iter__(self) -> Iterator[Any]:
        return self._begin()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return int(self._count())


def _as_torchs(prepared: Any, given: DataLoader[Any], accelerator: Any) -> Any:
    """The share that Accelerate would give this rank, as a usual `DataLoader` where that can be."""
    if isinstance(prepared, DataLoaderDispatcher) and accelerator.num_processes > 1:
        return _Dispatched(prepared)
    if not is_stream(given.dataset):
        if isinstance(shard := prepared.batch_sampler, BatchSamplerShard):
            shard.sampler = shard.batch_sampler  # Where a loader of the run looks for a sampler to seed.
        return prepared.base_dataloader
    count, splits, size = accelerator.num_processes, accelerator.split_batches, given.batch_size
    if count == 1:
        return given
    share = IterableDatasetShard(given.dataset, size or 1, given.drop_last, count, accelerator.process_index, splits)
    size = size and size // (count if splits else 1)
    return DataLoader(share, size, collate_fn=given.collate_fn, drop_last=given.drop_last)


class Prepared(TrainerLoader):
    """It tells Accelerate where a pass ends, as its own loaders do, for accumulation and `gather_for_metrics`."""

    _is_accelerate_prepared = True

    def __init__(self, driver: Driver, name: str, given: Any, accelerator: Any, prepare: Callable[..., Any]) -> None:
        self._theirs = prepare(given)
        if is_remade := self._theirs is not given:
            accelerator._dataloaders.remove(self._theirs)
        super().__init__(driver, name, _as_torchs(self._theirs, given, accelerator) if is_remade else given)
        self._state, self._device = accelerator.gradient_state, getattr(self._theirs, "device", accelerator.device)
        self._non_blocking = accelerator.non_blocking

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_theirs", "original"):
            raise AttributeError(name)
        return getattr(self._theirs, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's functions ask with `isinstance` what kind of loader they have."""
        return type(vars(self).get("_theirs", self))

    @property
    def end_of_dataloader(self) -> bool:
        return self._loader.pass_ended

    @property
    def remainder(self) -> int:
        """The samples of the last round of batches that are no padding, or -1."""
        if isinstance(self.original, _Dispatched):
            return int(self._theirs.remainder)
        try:
            return -1 if self._theirs._drop_last else len(self._theirs.dataset) % int(self._theirs.total_batch_size)
        except (AttributeError, TypeError):
            return -1

    def set_epoch(self, epoch: int) -> None:
        """The run's loader gives each pass its number too, to a sampler and to a stream."""
        if hasattr(dataset := getattr(self.original, "dataset", None), "set_epoch") and not is_stream(dataset):
            dataset.set_epoch(epoch)  # type: ignore[union-attr]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._state._add_dataloader(self)
        try:
            yield
        finally:
            self._state._remove_dataloader(self)

    def moved(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        with self.in_use():
            for batch in batches:
                yield self.on_device(batch)

    def __iter__(self) -> Iterator[Any]:
        return self.moved(iter(self.for_a_pass()))

    def next(self) -> Any:
        """As a loader of the run does, for `run.steps`."""
        if self.pass_ended:
            self.set_epoch(self._loader.passes)
            self.begin_pass()
        if self._state.active_dataloader is not self:
            self._state._remove_dataloader(self)
            self._state._add_dataloader(self)
        return self.on_device(self.next_in_pass())

    def on_device(self, batch: Any) -> Any:
        return batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)


class InUsersLoop(Prepared):
    """A `for` over it that trains is a loop of the run."""

    trains: Callable[[], bool]

    def __iter__(self) -> Iterator[Any]:
        return self.batches(0, is_wrapped=not is_for_statement(sys._getframe(1)))

    def batches(self, skipped: int, is_wrapped: bool) -> Iterator[Any]:
        driver, frame = self._driver, loop_frame()
        driver.loops.settle()
        loader, inner = self.for_a_pass(), driver.loops.open[-1:]
        self.set_epoch(loader.passes)
        if inner and not inner[0].is_trainers and inner[0].code.is_at_head(inner[0].frame):  # Zipped with that loop's.
            loader.begin_pass()
            batches: Iterator[Any] = islice(self.rest_of_pass(), skipped, None)
        elif is_at_for(frame) and self.trains():
            driver.before_loop()
            batches = driver.loops.iterations("batch", Whole(Pass(loader, skipped)), lambda _: None, is_wrapped)
        else:
            batches = islice(loader, skipped, None)
        yield from self.moved(batches)


class Skipping:
    """What `accelerator.skip_first_batches` gives."""

    def __init__(self, loader: InUsersLoop, count: int) -> None:
        self._loader, self._count = loader, count

    def __len__(self) -> int:
        return len(self._loader) - self._count

    def __iter__(self) -> Iterator[Any]:
        return self._loader.batches(self._count, is_wrapped=not is_for_statement(sys._getframe(1)))
