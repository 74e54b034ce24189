"""Accelerate's `Accelerator`. The loops are the user's, and each one over a prepared training loader is the run's."""

import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from runner.adapters.base import Attachment
from runner.adapters.journal import Journal
from runner.adapters.loaders import TrainerLoader, is_empty, is_usual
from runner.drivers.base import Driver
from runner.errors import MisuseError
from runner.loader.cursor import Loader, Pass
from runner.loader.options import is_stream
from runner.loop.feeds import Whole
from runner.loop.frames import is_at_for, is_for_statement, loop_frame

OLDEST, NEWEST = (1, 12), (1, 16)
_KINDS = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def _as_torchs(prepared: Any, given: DataLoader[Any], accelerator: Any) -> DataLoader[Any]:
    """A usual `DataLoader` of the share that Accelerate would give this rank."""
    if not is_stream(given.dataset):
        if (shard := prepared.batch_sampler) is not None and hasattr(shard, "batch_sampler"):
            shard.sampler = shard.batch_sampler  # Where a loader of the run looks for a sampler to seed.
        return prepared.base_dataloader  # type: ignore[no-any-return]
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
        if is_usual(given):
            accelerator._dataloaders.remove(self._theirs)
        super().__init__(driver, name, _as_torchs(self._theirs, given, accelerator) if is_usual(given) else given)
        self._state, self._device = accelerator.gradient_state, getattr(self._theirs, "device", accelerator.device)
        self._non_blocking = accelerator.non_blocking

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_theirs", "original"):
            raise AttributeError(name)
        return getattr(self._theirs, name)

    @property
    def end_of_dataloader(self) -> bool:
        return self._loader.pass_ended

    @property
    def remainder(self) -> int:
        """The samples of the last round of batches that are no padding, or -1."""
        try:
            return -1 if self._theirs._drop_last else len(self._theirs.dataset) % int(self._theirs.total_batch_size)
        except (AttributeError, TypeError):
            return -1

    def set_epoch(self, epoch: int) -> None:
        """The run's loader gives each pass its number too, to a sampler and to a stream."""
        if hasattr(dataset := getattr(self.original, "dataset", None), "set_epoch") and not is_stream(dataset):
            dataset.set_epoch(epoch)  # type: ignore[union-attr]

    def moved(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        self._state._add_dataloader(self)
        try:
            for batch in batches:
                yield self._on_device(batch)
        finally:
            self._state._remove_dataloader(self)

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
        return self._on_device(self.next_in_pass())

    def _on_device(self, batch: Any) -> Any:
        return batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)


class _InUsersLoop(Prepared):
    trains: Callable[[], bool]

    def __iter__(self) -> Iterator[Any]:
        return self._pass(is_wrapped=not is_for_statement(sys._getframe(1)))

    def _pass(self, is_wrapped: bool) -> Iterator[Any]:
        driver, frame = self._driver, loop_frame()
        driver.loops.settle()
        loader, inner = self.for_a_pass(), driver.loops.open[-1:]
        self.set_epoch(loader.passes)
        if inner and not inner[0].is_trainers and inner[0].code.is_at_head(inner[0].frame):  # Zipped with that loop's.
            loader.begin_pass()
            yield from self.moved(self.rest_of_pass())
        elif not is_at_for(frame) or not self.trains():
            yield from self.moved(iter(loader))
        else:
            driver.before_loop()
            yield from self.moved(driver.loops.iterations("batch", Whole(Pass(loader)), lambda _: None, is_wrapped))


def take_place(attachment: Attachment, accelerator: Any, for_cpu: str) -> None:
    """Refuses what cannot be exact, and puts the `accelerator` on the run's card."""
    device, kind = attachment.driver.device, accelerator.distributed_type
    if kind not in _KINDS or getattr(accelerator, "parallelism_config", None) is not None:
        name = kind.value if kind not in _KINDS else "a parallelism_config"
        raise attachment.refuse(f"Accelerate with {name}", "Use one device, or DDP under torchrun")
    remedies = f"leave out {for_cpu}", f"For ranks on CPUs, give it {for_cpu}"
    attachment.check_place(accelerator.device.type, accelerator.num_processes, *remedies)
    if device.type == "cuda":
        accelerator.state.device = PartialState().device = device
        torch.cuda.set_device(device)
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP would be told that the card is the local rank's.
    if accelerator.num_processes > 2:
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs(find_unused_parameters=True)
        attachment.check_sums(accelerator.ddp_handler.to_dict())


class Adapter(Attachment):
    def __init__(self, driver: Driver, journal: Journal, accelerator: Any, package: str) -> None:
        super().__init__(driver, package, OLDEST, NEWEST)
        if accelerator._dataloaders or accelerator._models:
            raise MisuseError("run.attach came after accelerator.prepare. Call it right after making the Accelerator.")
        take_place(self, accelerator, "cpu=True")
        self._accelerator, self._first = accelerator, list[Prepared]()
        accelerator.prepare_data_loader = functools.partial(self._loader, accelerator.prepare_data_loader)
        accelerator.prepare_model = functools.partial(self._model, accelerator.prepare_model)
        accelerator.prepare = functools.partial(self._prepare, accelerator.prepare)
        accelerator.log = functools.partial(self._log, accelerator.log)

    def _prepare(self, prepare: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """`prepare` gives back as it is what it does not know, such as a loader of the run."""
        return prepare(*(self._loader(lambda x: x, e) if isinstance(e, Loader) else e for e in given), **options)

    def _loader(self, prepare: Callable[..., Any], given: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(given, Prepared) or is_empty(given):
            return given
        loops = self.driver.loops
        loops.settle()
        name = "data" if not loops.phases else f"later data{'+' * len(loops.open)}"
        made = _InUsersLoop(self.driver, name, given, self._accelerator, lambda x: prepare(x, *arguments, **options))
        self._first = self._first or [made]
        made.trains = functools.partial(self._trains, made is self._first[0])
        return made

    def _trains(self, is_first: bool) -> bool:
        """A pass that only scores is part of the code around it. It is exact either way, but is then not saved."""
        return torch.is_grad_enabled() and (is_first or any(each.training for each in self._accelerator._models))

    def _model(self, prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.note_wrapper(model := prepare(*arguments, **options))
        return model

    def _log(self, log: Callable[..., None], values: dict[str, Any], *arguments: Any, **options: Any) -> None:
        self.post(values)
        if not self.driver.repeating:
            log(values, *arguments, **options)
