"""Gives a trainer a seeded, seekable loader of the run in the place of its own."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from runner.drivers.base import Driver
from runner.errors import MisuseError
from runner.loader.cursor import Loader, whole
from runner.loader.options import is_stream
from runner.state.graph.kinds import itself

_AS_THEY_ARE = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")


def is_usual(loader: Any) -> bool:
    """Whether it is a `DataLoader` that does no more than its arguments say."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")
    )


def is_empty(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not is_stream(loader.dataset) and _length(loader) == 0


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _order(loader: DataLoader[Any], is_alone: bool) -> dict[str, Any]:
    batches, size = loader.batch_sampler, loader.batch_size
    if is_stream(loader.dataset):
        return {"batch_size": size, "drop_last": loader.drop_last}
    if batches is not None and type(batches) is not BatchSampler:
        return {"batch_size": None, "batch_sampler": batches}
    sampler: Any = loader.sampler if batches is None else batches.sampler
    order = {"batch_size": batches.batch_size, "drop_last": batches.drop_last} if batches is not None else {}
    is_plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    if is_alone and is_plain and len(sampler) == len(sampler.data_source) == _length(loader.dataset):
        return {"batch_size": None, **order, "shuffle": type(sampler) is RandomSampler}
    return {"batch_size": None, **order, "sampler": sampler}


def _settings(loader: Any) -> tuple[Any, ...]:
    return (loader.collate_fn, getattr(loader.batch_sampler, "batch_size", None)) if is_usual(loader) else ()


class TrainerLoader:
    """To the trainer and its callbacks it has the attributes of the `original`.

    The library has shared the data out among the ranks already. Anything but a usual `DataLoader` is read as a stream
    of batches.
    """

    def __init__(self, driver: Driver, name: str, original: Any) -> None:
        self.original, self._driver, self._role = original, driver, name
        self._name, self._loader = self._make()

    def _make(self) -> tuple[str, Loader]:
        driver, original, self._settings = self._driver, self.original, _settings(self.original)
        if isinstance(original, Loader):
            return "", original
        names = itertools.chain([self._role], (f"{self._role} {number}" for number in itertools.count(2)))
        name = next(each for each in names if driver.loaders.born_at(each) != driver.loops.here)
        if is_usual(original):
            data, options = original.dataset, {key: getattr(original, key) for key in _AS_THEY_ARE}
            options |= _order(original, driver.ranks.world_size == 1)
            options["multiprocessing_context"] = original.multiprocessing_context
        else:
            data, options = original, {"batch_size": None, "collate_fn": itself, "num_workers": 0}
        size, shuffle = options.pop("batch_size"), options.pop("shuffle", False)
        request = driver.request(name, data, size, shuffle, options | {"to_device": False})
        is_sampled = "sampler" in options or "batch_sampler" in options
        return name, driver.loader(replace(request, is_own_share=True) if is_sampled else whole(request))

    def _is_replaced(self) -> bool:
        """Whether another loader has its name now."""
        return bool(self._name) and self._driver.loaders.loaders[self._name] is not self._loader

    def for_a_pass(self) -> Loader:
        original = self.original
        if _settings(original) != self._settings or self._is_replaced():
            self._name, self._loader = self._make()
        if isinstance(original, DataLoader):  # torch draws a seed here, and dropout follows on from that.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=original.generator)
        return self._loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.for_a_pass())

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_theirs = name in ("collate_fn", "dataset", "batch_size", "sampler", "batch_sampler")
        setattr(self.original, name, value) if is_theirs else super().__setattr__(name, value)

    # A pass that lasts over many iterations. Its place is in each checkpoint.

    def begin_pass(self, at_least: int = 0) -> None:
        self.for_a_pass().begin_pass(at_least)

    @property
    def pass_ended(self) -> bool:
        return self._loader.is_between_passes

    def rest_of_pass(self) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield self.next_in_pass()

    def next_in_pass(self) -> Any:
        if self._is_replaced():
            raise MisuseError(
                "An attached trainer has trained in the middle of another's pass, which a resume could not put back.\n"
                "  Attach only the outer one."
            )
        return self._loader.next_in_pass()
