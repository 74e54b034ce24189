"""A lane's own copy of a stream, which takes the lane for a worker and so gives its part of the rows."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from runner.loader.encode import checksum, decode, encode
from runner.loader.source import Failed, attempt
from runner.loader.streams import libraries
from runner.loader.streams.copies import private_copy
from runner.loader.streams.shared_generators import OwnStates, shared_by_copies
from runner.loader.workers import WorkerInfo, like_a_worker, swap_worker_info
from runner.seeding import derive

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


class Rows:
    """A lane's own copy of the stream, read in chunks of one batch's size, each under its own seed."""

    def __init__(self, recipe: Recipe, lane: int, whole: bool = False) -> None:
        """With `whole`, every lane reads all of the stream, under the same seeds, and keeps its turn of the rows."""
        self._recipe, self._lane, self.whole = recipe, lane, (whole := whole or recipe.whole)
        self.stream = private_copy(recipe.stream)
        self.info = WorkerInfo(*((0, 1) if whole else (lane, recipe.lanes)), recipe.derive(), self.stream)
        self.chunks, self.check, self.drained = 0, 0, False
        self._items: Iterator[Any] | None = None
        self._loaded: libraries.Loaded | None = None
        self._size = (recipe.batch_size or 1) * (recipe.lanes if whole else 1)
        self._block, self._generators = libraries.lane_block(self.stream), OwnStates(recipe.shared_generators)
        self._call("start", self._prepare)

    def _prepare(self) -> None:
        recipe = self._recipe
        libraries.prepare_lane(self.stream, recipe.number, recipe.derive(), recipe.buffer > 0)
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(0 if self.whole else self._lane)

    def _call(self, position: object, function: Callable[..., Any], *arguments: Any) -> Any:
        with seen_as(self.info), self._generators:
            seed = self._recipe.derive("all" if self.whole else self._lane, position)
            return like_a_worker(seed, function, *arguments)

    def _take(self) -> list[Any]:
        if self._items is None:
            self._items = iter(self.stream)
        with self._block():
            return list(itertools.islice(self._items, self._size))

    def read(self, seeded_as: int | None = None) -> list[Any] | Failed:
        rows = attempt(self._call, self.chunks if seeded_as is None else seeded_as, self._take)
        self.chunks += 1
        if self._loaded is not None:
            self._loaded.settle()
        if type(rows) is Failed:
            self.check, self.drained = 0, self._items is None
            return rows
        self.drained = len(rows) < self._size
        self.check = hash(tuple(map(checksum, rows[:: -(len(rows) // _CHECKED_ROWS + 1)])))
        return rows  # type: ignore[no-any-return]

    def state(self) -> bytes:
        return encode(self._call("state", self.stream.state_dict))

    def seek(self, chunks: int, state: bytes) -> None:
        self.chunks, self._loaded = chunks, self._call("state", libraries.Loaded, self.stream, decode(state))
