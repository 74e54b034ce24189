"""Which samples make each batch of a pass, on each rank."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from runner.diagnostics.once import warn_once
from runner.errors import RunnerError
from runner.loader.options import Options
from runner.loader.source import Request
from runner.seeding import derive
from runner.seeding.generators import GENERATORS, Borrowed, fresh_like, seed_cpu

LONGEST_UNSIZED = 20_000_000
_PART = 2**16


def _nested(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [] if sampler is None else [sampler, *_nested(None if inner is sampler else inner)]


@contextlib.contextmanager
def seeded_sampler(sampler: Any, seed: int, number: int) -> Iterator[None]:
    """A block in which a sampler's draws depend on `seed` alone, whichever generator it uses."""
    with Borrowed(), contextlib.ExitStack() as stack:
        seed_cpu(seed)
        for depth, part in enumerate(_nested(sampler)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
            for key, value in list(getattr(part, "__dict__", {}).items()):
                if isinstance(value, GENERATORS):
                    setattr(part, key, fresh_like(value, derive(seed, depth, key)))
                    stack.callback(setattr, part, key, value)
        yield


def is_distributed(options: Options) -> bool:
    sampler = options.sampler if options.batch_sampler is None else options.batch_sampler
    return any(isinstance(part, DistributedSampler) for part in _nested(sampler))


def warn_of_fixed_order(request: Request, options: Options) -> None:
    for part in _nested(options.sampler if options.batch_sampler is None else options.batch_sampler):
        if isinstance(part, DistributedSampler) and part.shuffle and part.seed == 0 and request.seed:
            warn_once(
                f"The DistributedSampler of loader {request.name!r} shuffles by its own seed, which is 0, so every\n"
                "  seed of the run gives one order. Give it the config's seed, or use shuffle=True in its place."
            )


def _compact(keys: list[Any]) -> Any:
    """Integers as a tensor, which workers share and a gather takes as it is."""
    whole = all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, keys)))
    return torch.from_numpy(np.array(keys, np.int64)) if whole else keys


def _is_plain(keys: Iterable[Any]) -> bool:
    return all(isinstance(key, int | float | str) or (type(key) in (tuple, list) and _is_plain(key)) for key in keys)


class Order:
    """One pass. Batch `i` of all ranks together is `keys[bounds[i]:bounds[i + 1]]`."""

    def __init__(self, request: Request, options: Options, number: int, drawn: Any = None) -> None:
        """`drawn` is that attribute of an earlier order of this pass, to be followed instead of drawing again."""
        self.number = number
        self._request = request
        sampler = options.sampler if options.batch_sampler is None else options.batch_sampler
        seed = derive(request.seed, request.name, number)
        self.keys: Any
        self.drawn: Any = drawn
        self._taken = 0
        """The batches that another number of ranks has read of this pass. `keys` are then what was left."""
        if isinstance(drawn, dict):
            self.keys, sizes, self._taken = drawn["keys"], drawn["sizes"], drawn["taken"]
        elif sampler is None:
            self.drawn = size = drawn if isinstance(drawn, int) else len(request.dataset)
            generator = torch.Generator().manual_seed(seed % 2**63)
            self.keys = (
                torch.randperm(size, generator=generator, device="cpu")
                if request.shuffle
                else torch.arange(size, device="cpu")
            )
        elif isinstance(drawn, tuple):
            self.keys, sizes = drawn
        else:
            with seeded_sampler(sampler, seed, number):
                self.keys, sizes = self._draw(sampler, batched=options.batch_sampler is not None)
            self.drawn = (self.keys, sizes) if isinstance(self.keys, torch.Tensor) or _is_plain(self.keys) else None
        if options.batch_sampler is None:
            bounds = even_bounds(len(self.keys), request.batch_size or 1, options.drop_last)
        else:
            bounds = np.append(0, sizes.numpy().cumsum())
        sharded = is_distributed(options) and not self._taken
        self._rank, self._stride = (0, 1) if sharded else (request.rank, request.world_size)
        if options.batch_sampler is None and not options.drop_last:
            bounds = level(bounds, self._stride)
        self._bounds = share(bounds, self._stride, options.drop_last, request.shuffle or sampler is not None)
        self.steps = self.length = self._taken + len(range(self._rank, len(self._bounds) - 1, self._stride))
        if len(self._bounds) <= self._stride:
            raise RunnerError(
                f"Loader {request.name!r} has no batch to give: {len(self.keys)} samples, batch_size="
                f"{request.batch_size}, drop_last={options.drop_last}, {self._stride} rank(s).\n"
                "  Use more data, a smaller batch or drop_last=False."
            )

    def _draw(self, sampler: Iterable[Any], batched: bool) -> tuple[Any, torch.Tensor]:
        """A sampler's keys, packed as they come, and the sizes of its batches if it gives batches."""
        sizes: list[int] = []

        def unbatched() -> Iterator[Any]:
            for batch in sampler:
                sizes.append(len(batch))
                yield from batch

        keys, parts = unbatched() if batched else iter(sampler), []
        while part := list(itertools.islice(keys, _PART)):
            parts.append(_compact(part))
            if len(parts) * _PART > LONGEST_UNSIZED and not hasattr(sampler, "__len__"):
                raise RunnerError(
                    f"The sampler of loader {self._request.name!r} has no length and does not seem to end.\n"
                    "  Let it end after one pass: loader.next() runs on into the next."
                )
        if parts and all(isinstance(part, torch.Tensor) for part in parts):
            return torch.cat(parts), torch.tensor(sizes, dtype=torch.int64, device="cpu")
        listed = [key for part in parts for key in (part if isinstance(part, list) else part.tolist())]
        return listed, torch.tensor(sizes, dtype=torch.int64, device="cpu")

    def batch(self, index: int) -> Any:
        position = max(index - self._taken, 0) * self._stride + self._rank
        return self.keys[self._bounds[position] : self._bounds[position + 1]]

    def task(self, index: int) -> tuple[int, list[Any]]:
        """The seed and the keys of this rank's batch `index`."""
        keys = self.batch(index)
        return self.seed(index), keys if isinstance(keys, list) else keys.tolist()

    def seed(self, index: int) -> int:
        request = self._request
        return derive(request.seed, request.name, self.number, index * request.world_size + request.rank)


def rest_of_pass(request: Request, options: Options, number: int, taken: int, drawn: list[Any]) -> dict[str, Any]:
    """What to follow after `taken` steps of as many ranks as there are items in `drawn`, as an order's `drawn`."""
    ranks = [replace(request, rank=rank, world_size=len(drawn)) for rank in range(len(drawn))]
    orders = [Order(each, options, number, own) for each, own in zip(ranks, drawn, strict=True)]
    left = [each.task(index)[1] for index in range(taken, orders[0].length) for each in orders if index < each.length]
    needed = request.world_size * ((request.batch_size or 1) if options.drop_last else 1)
    again = (each.task(index)[1] for index in reversed(range(taken)) for each in orders)
    while (len(left) if options.batch_sampler else sum(map(len, left[:needed]))) < needed and (
        more := next(again, None)
    ):
        left.append(more if options.batch_sampler else more[: needed - sum(map(len, left))])
        warn_once(
            f"Loader {request.name!r} has too few samples left in its pass for the new ranks, so it repeats some."
        )
    keys = _compact([key for batch in left for key in batch])
    return {"keys": keys, "sizes": torch.tensor(list(map(len, left)), device="cpu"), "taken": taken}


def even_bounds(size: int, batch_size: int, drop_last: bool) -> np.ndarray:
    bounds = np.arange(0, size + 1, batch_size)
    return bounds if drop_last or bounds[-1] == size else np.append(bounds, size)


def level(bounds: np.ndarray, ranks: int) -> np.ndarray:
    """Divides the samples of the last round of batches evenly, since DDP and `run.log` weigh all ranks alike."""
    first, count = max(len(bounds) - 2, 0) // ranks * ranks, ranks
    if first and bounds[-1] - bounds[first] < 2 * ranks:  # BatchNorm cannot train on one sample: take two rounds.
        first, count = first - ranks, 2 * ranks
    size, extra = divmod(bounds[-1] - bounds[first], count)
    if ranks == 1 or not size:
        return bounds
    return np.append(bounds[: first + 1], bounds[first] + np.cumsum(size + (np.arange(count) < extra)))


def share(bounds: np.ndarray, ranks: int, drop_last: bool, random: bool) -> np.ndarray:
    """Gives every rank the same number of batches, as DDP needs, with no sample used twice.

    The last batches are halved until the count divides. Batches of one sample cannot be: a random
    order then leaves the few extra samples out, and a fixed one gives some ranks a batch more.
    """
    while not drop_last and (len(bounds) - 1) % ranks:
        sizes = np.diff(bounds[-2 * ranks :])
        if sizes.max() < 2:
            break
        widest = len(bounds) - 1 - len(sizes) + int(sizes.argmax())
        bounds = np.insert(bounds, widest + 1, (bounds[widest] + bounds[widest + 1]) // 2)
    return bounds[: len(bounds) - (len(bounds) - 1) % ranks] if drop_last or random else bounds
