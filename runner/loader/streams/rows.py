"""The rows of one lane, in chunks of a batch's size, each read under its own seed."""

import abc
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from runner.errors import MisuseError
from runner.loader.encode import checksum, decode, encode
from runner.loader.source import Failed, attempt
from runner.loader.streams.copies import private_copy
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.libraries.library import swapped
from runner.loader.streams.shared_generators import OwnStates, shared_by_copies
from runner.loader.workers import WorkerInfo, like_a_worker, swap_worker_info
from runner.seeding import derive
from runner.state.graph.parts import has_state
from runner.tensors import map_tensors

_CHECKED_ROWS = 6
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


@dataclass(frozen=True)
class Recipe:
    """All that the batches of one pass depend on."""

    stream: Any
    name: str
    seed: int
    number: int
    lanes: int
    batch_size: int | None
    buffer: int
    """0 for no shuffling."""
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    whole: bool = False
    """Whether each lane is to read all of the stream, though that could split itself."""
    keeps_rows: bool = False
    """Whether the rows of a batch may be asked for until it is taken."""

    def derive(self, *parts: object) -> int:
        return derive(self.seed, self.name, self.number, *parts)

    def rows(self, lane: int, whole: bool = False) -> "Rows":
        """With `whole`, every lane reads all of the stream, under the same seeds, and keeps its turn of the rows."""
        return CopiedRows(self, lane, whole or self.whole)

    @functools.cached_property
    def shared_generators(self) -> list[Any]:
        return shared_by_copies(self.stream)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has globals of its own."""
        return {name: value for name, value in vars(self).items() if name != "shared_generators"}


@contextlib.contextmanager
def seen_as(info: WorkerInfo) -> Iterator[None]:
    """WebDataset reads its rank from the environment. The lanes have split the stream among ranks already."""
    hides = torch.distributed.is_available() and torch.distributed.is_initialized()
    hidden = {key: os.environ.get(key) for key in _ALONE} if hides or "WORLD_SIZE" in os.environ else {}
    before = swap_worker_info(info)
    os.environ.update(_ALONE if hidden else {})
    try:
        yield
    finally:
        swap_worker_info(before)
        for key, value in hidden.items():
            os.environ.pop(key) if value is None else os.environ.update({key: value})


def collated(recipe: Recipe, seed: int, rows: list[Any], info: WorkerInfo | None = None) -> Any:
    info = info or WorkerInfo(0, recipe.lanes, recipe.derive(), recipe.stream)
    # In a worker `default_collate` makes shared memory for each tensor, which is slow for small ones.
    with contextlib.nullcontext() if recipe.collate_fn is default_collate else seen_as(info):
        return attempt(like_a_worker, seed, recipe.collate_fn, rows if recipe.batch_size else rows[0])


class Rows(abc.ABC):
    def __init__(self, recipe: Recipe, stream: Any, info: WorkerInfo, whole: bool) -> None:
        self._recipe, self.stream, self.info, self.whole = recipe, stream, info, whole
        self.chunks, self.check, self.drained = 0, 0, False
        self._items: Iterator[Any] | None = None
        self._libraries = libraries_of(stream)
        self._swaps = [swap for each in self._libraries for swap in each.swaps_while_reading()]
        self.can_seek = has_state(stream) and all(each.has_whole_state() for each in self._libraries)

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The rows of a full chunk."""

    @property
    def batch_size(self) -> int:
        return self._recipe.batch_size or 1

    @abc.abstractmethod
    def _chunk(self, seeded_as: int) -> list[Any]: ...

    @abc.abstractmethod
    def _call_for_state(self, function: Callable[..., Any], *arguments: Any) -> Any: ...

    @abc.abstractmethod
    def agrees_with(self, check: int) -> bool:
        """Whether the latest chunk is the one that gave a saved state its check."""

    @abc.abstractmethod
    def batch(self, number: int, rows: list[Any]) -> Any:
        """The lane's batch `number`, counted from 1."""

    def rewind(self) -> bool:
        """Before a pass is read again from its start. Says whether it has given the stream a state."""
        return False

    def read(self, seeded_as: int | None = None) -> list[Any] | Failed:
        rows: list[Any] | Failed = attempt(self._chunk, self.chunks if seeded_as is None else seeded_as)
        self.chunks += 1
        self._forget_load(everywhere=False)
        if isinstance(rows, Failed):
            self.check, self.drained = 0, self._items is None
        else:
            self.drained = len(rows) < self.size
        return rows

    def state(self) -> bytes:
        try:
            return encode(self._call_for_state(self.stream.state_dict))
        except Exception as error:
            raise MisuseError(
                f"Loader {self._recipe.name!r} cannot copy its stream's state_dict(): {error!r}\n"
                "  Let it return plain data, such as a file's number and an offset."
            ) from error

    def seek(self, chunks: int, state: bytes) -> None:
        for each in self._libraries:
            each.before_load()
        self._call_for_state(self.stream.load_state_dict, decode(state))
        self.chunks = chunks

    def _forget_load(self, everywhere: bool) -> None:
        for each in self._libraries:
            each.forget_load(everywhere)

    def close(self) -> None:
        self._items = None
        self._forget_load(everywhere=True)


class CopiedRows(Rows):
    """From a lane's own copy of the stream, which takes the lane for a worker and so gives its part of the rows."""

    def __init__(self, recipe: Recipe, lane: int, whole: bool) -> None:
        stream = private_copy(recipe.stream)
        info = WorkerInfo(*((0, 1) if whole else (lane, recipe.lanes)), recipe.derive(), stream)
        super().__init__(recipe, stream, info, whole)
        self._lane, self._generators = lane, OwnStates(recipe.shared_generators)
        self._call("start", self._prepare)

    @property
    def size(self) -> int:
        return self.batch_size * (self._recipe.lanes if self.whole else 1)

    def _prepare(self) -> None:
        recipe = self._recipe
        for each in self._libraries:
            each.prepare_lane(recipe.number, recipe.derive(), recipe.buffer > 0)
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(0 if self.whole else self._lane)

    def _call(self, position: object, function: Callable[..., Any], *arguments: Any) -> Any:
        with seen_as(self.info), self._generators:
            seed = self._recipe.derive("all" if self.whole else self._lane, position)
            return like_a_worker(seed, function, *arguments)

    def _call_for_state(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._call("state", function, *arguments)

    def _take(self) -> list[Any]:
        if self._items is None:
            self._items = iter(self.stream)
        with swapped(self._swaps):
            return list(itertools.islice(self._items, self.size))

    def _chunk(self, seeded_as: int) -> list[Any]:
        rows: list[Any] = self._call(seeded_as, self._take)
        self.check = hash(tuple(map(checksum, rows[:: -(len(rows) // _CHECKED_ROWS + 1)])))
        return rows

    def agrees_with(self, check: int) -> bool:
        return check == self.check

    def batch(self, number: int, rows: list[Any]) -> Any:
        batch = collated(self._recipe, self._recipe.derive(self._lane, number, "collate"), rows, self.info)
        # A row that is a batch has not been copied, and the stream may fill it anew before the loop takes it.
        return batch if self._recipe.batch_size or self._recipe.buffer else map_tensors(torch.clone, batch)
