"""Which samples make each batch of a pass, on each rank."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader.options import Options
from runner.loader.source import Request
from runner.seeding import derive
from runner.seeding.generators import GENERATORS, Borrowed, fresh_like, seed_cpu
from runner.state.digest import digest

LONGEST_UNSIZED = 20_000_000
_PART = 2**16


def _nested(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "sampler", None)
    return [] if sampler is None else [sampler, *_nested(None if inner is sampler else inner)]


def with_own_seed(sampler: Any, run_seed: int) -> list[Any]:
    """The parts that shuffle as `DistributedSampler` does, by a `seed` and the epoch, and were not given the run's."""
    shuffling = (part for part in _nested(sampler) if hasattr(part, "set_epoch") and getattr(part, "shuffle", True))
    return [
        part
        for part in shuffling
        if type(seed := getattr(part, "__dict__", {}).get("seed")) is int and seed != run_seed
    ]


@contextlib.contextmanager
def seeded_sampler(sampler: Any, seed: int, number: int, run_seed: int) -> Iterator[None]:
    """A block in which a sampler's draws depend on the run's seeds alone, whichever generator it uses."""
    with Borrowed(), contextlib.ExitStack() as stack:
        seed_cpu(seed)
        for part in with_own_seed(sampler, run_seed):
            stack.callback(vars(part).update, seed=part.seed)
            vars(part)["seed"] = derive(run_seed, part.seed) % 2**31  # NumPy takes 32 bits, and the epoch is added.
        for depth, part in enumerate(_nested(sampler)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
            for key, value in list(getattr(part, "__dict__", {}).items()):
                if isinstance(value, GENERATORS):
                    setattr(part, key, fresh_like(value, derive(seed, depth, key)))
                    stack.callback(setattr, part, key, value)
        yield


def is_distributed(request: Request, options: Options) -> bool:
    """Such a sampler says what each rank reads, even if that is the same on all, as under tensor parallelism."""
    return request.is_own_share or any(isinstance(part, DistributedSampler) for part in _nested(options.any_sampler))


def _compact(keys: list[Any]) -> Any:
    """Integers as a tensor, which workers share and a gather takes as it is."""
    whole = all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, keys)))
    return torch.from_numpy(np.array(keys, np.int64)) if whole else keys


def _is_plain(keys: Iterable[Any]) -> bool:
    return all(isinstance(key, int | float | str) or (type(key) in (tuple, list) and _is_plain(key)) for key in keys)


def draw(request: Request, options: Options, number: int) -> tuple[Any, torch.Tensor]:
    """A sampler's keys for one pass, packed as they come, and the sizes of its batches if it gives batches."""
    sampler, sizes, parts = options.any_sampler, [], []

    def unbatched() -> Iterator[Any]:
        for batch in sampler:
            sizes.append(len(batch))
            yield from batch

    with seeded_sampler(sampler, derive(request.seed, request.name, number), number, request.seed):
        keys = iter(sampler) if options.batch_sampler is None else unbatched()
        while part := list(itertools.islice(keys, _PART)):
            parts.append(_compact(part))
            if len(parts) * _PART > LONGEST_UNSIZED and not hasattr(sampler, "__len__"):
                raise RunnerError(
                    f"The sampler of loader {request.name!r} has no length and does not seem to end.\n"
                    "  Let it end after one pass: loader.next() runs on into the next."
                )
    if parts and all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat(parts), torch.tensor(sizes, dtype=torch.int64, device="cpu")
    listed = [key for part in parts for key in (part if isinstance(part, list) else part.tolist())]
    return listed, torch.tensor(sizes, dtype=torch.int64, device="cpu")


def bounds_of(request: Request, options: Options, count: int, sizes: Any) -> np.ndarray:
    """Where the batches of `count` keys would begin on one rank, and where the last would end."""
    if options.batch_sampler is not None:
        return np.append(0, sizes.numpy().cumsum())
    bounds = np.arange(0, count + 1, request.batch_size or 1)
    return bounds if options.drop_last or bounds[-1] == count else np.append(bounds, count)


class Order:
    """One pass. Batch `i` of all ranks together is `keys[bounds[i]:bounds[i + 1]]`."""

    def __init__(
        self, request: Request, options: Options, number: int, drawn: Any = None, extra: int | None = None
    ) -> None:
        """`drawn` is that attribute of an earlier order of this pass, to be followed instead of drawing again.

        With `extra`, the sampler gives this rank's own share, which is made into that many more batches.
        """
        self.number, self._request, self._options = number, request, options
        self.drawn: Any = drawn
        self._taken, sizes = 0, None
        """The batches that another number of ranks has read of this pass. `keys` are then what was left."""
        if isinstance(drawn, dict):
            self.keys, sizes, self._taken, extra = drawn["keys"], drawn["sizes"], drawn["taken"], None
        elif options.any_sampler is None:
            self.drawn = drawn if isinstance(drawn, int) else len(request.dataset)
        else:
            self.keys, sizes, extra = drawn if isinstance(drawn, tuple) else (*draw(request, options, number), extra)
            extra = 0 if is_distributed(request, options) else extra
            storable = isinstance(self.keys, torch.Tensor) or _is_plain(self.keys)
            self.drawn = (self.keys, sizes, extra) if storable else None
        count = self.drawn if isinstance(self.drawn, int) else len(self.keys)
        bounds = bounds_of(request, options, count, sizes)
        self._bounds = self._shared(bounds, options) if extra is None else lengthened(bounds, extra)
        # A pass that is too small to go round is read whole by every rank, which changes no mean.
        self.is_shared = extra is None and (len(self._bounds) > request.world_size or options.drop_last)
        if extra is None and not self.is_shared:
            self._bounds = bounds
        self._rank, self._stride = (request.rank, request.world_size) if self.is_shared else (0, 1)
        self.steps = self.length = self._taken + len(range(self._rank, len(self._bounds) - 1, self._stride))
        if len(self._bounds) <= self._stride:
            remedy = "a smaller batch or drop_last=False" if options.drop_last else "or check the sampler"
            raise RunnerError(
                f"Loader {request.name!r} has no batch to give: {count} samples, batch_size="
                f"{request.batch_size}, drop_last={options.drop_last}, {request.world_size} rank(s).\n"
                f"  Use more data, {remedy}."
            )

    @functools.cached_property
    def keys(self) -> Any:
        """With no sampler, they are made when first read: an order may be asked only for its length."""
        request = self._request
        if not request.shuffle:
            return torch.arange(self.drawn, device="cpu")
        generator = torch.Generator().manual_seed(derive(request.seed, request.name, self.number) % 2**63)
        return torch.randperm(self.drawn, generator=generator, device="cpu")

    @functools.cached_property
    def _listed(self) -> Any:
        return self.keys if isinstance(self.keys, list) else self.keys.numpy()  # Quicker to slice.

    def _shared(self, bounds: np.ndarray, options: Options) -> np.ndarray:
        ranks = self._request.world_size
        if options.batch_sampler is None and not options.drop_last:
            bounds = level(bounds, ranks)
        return share(bounds, ranks, options.drop_last, self._request.shuffle or options.any_sampler is not None)

    def following(self) -> "Order":
        """The next pass of a loader with no sampler."""
        return Order(self._request, self._options, self.number + 1)

    def _span(self, index: int) -> slice:
        position = max(index - self._taken, 0) * self._stride + self._rank
        return slice(self._bounds[position], self._bounds[position + 1])

    def batch(self, index: int) -> Any:
        return self.keys[self._span(index)]

    def task(self, index: int) -> tuple[int, list[Any]]:
        """The seed and the keys of this rank's batch `index`."""
        keys = self._listed[self._span(index)]
        return self.seed(index), keys if isinstance(keys, list) else keys.tolist()

    def seed(self, index: int) -> int:
        request = self._request
        return derive(request.seed, request.name, self.number, index * request.world_size + request.rank)


def rest_of_pass(
    request: Request, options: Options, number: int, taken: int, drawn: list[Any]
) -> dict[str, Any] | None:
    """What to follow after `taken` steps of as many ranks as there are items in `drawn`, as an order's `drawn`.

    None if that is not known, or if some ranks read the same batches, as under tensor parallelism.
    """
    replicas = (part.num_replicas for part in _nested(options.any_sampler) if isinstance(part, DistributedSampler))
    if (options.any_sampler is not None and None in drawn) or any(each != request.world_size for each in replicas):
        return None
    ranks = [replace(request, rank=rank, world_size=len(drawn)) for rank in range(len(drawn))]
    orders = [Order(each, options, number, own) for each, own in zip(ranks, drawn, strict=True)]
    own = [digest(each.keys) for each in orders if not each.is_shared]
    if len(set(own)) < len(own):
        return None
    left = [each.task(index)[1] for index in range(taken, orders[0].length) for each in orders if index < each.length]
    needed = request.world_size * ((request.batch_size or 1) if options.drop_last else 1)
    again = (each.task(index)[1] for index in reversed(range(taken)) for each in orders)
    while (len(left) if options.batch_sampler else sum(map(len, left[:needed]))) < needed and (
        more := next(again, None)
    ):
        left.append(more if options.batch_sampler else more[: needed - sum(map(len, left))])
        inexact(f"Loader {request.name!r} has too few samples left in its pass for the new ranks, so it repeats some.")
    keys = _compact([key for batch in left for key in batch])
    return {"keys": keys, "sizes": torch.tensor(list(map(len, left)), device="cpu"), "taken": taken}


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
    while not drop_last and (len(bounds) - 1) % ranks and (halved := _halved(bounds, 2 * ranks - 1)) is not None:
        bounds = halved
    return bounds[: len(bounds) - (len(bounds) - 1) % ranks] if drop_last or random else bounds


def lengthened(bounds: np.ndarray, extra: int) -> np.ndarray:
    """With `extra` more batches, as far as halving gives them. If that is negative, without the last ones."""
    for _ in range(extra):
        bounds = bounds if (halved := _halved(bounds, 2 * extra)) is None else halved
    return bounds[: len(bounds) + min(extra, 0)]


def _halved(bounds: np.ndarray, last: int) -> np.ndarray | None:
    """With the widest of the `last` batches as two, or None if each has one sample."""
    sizes = np.diff(bounds[-last - 1 :])
    if sizes.max(initial=0) < 2:
        return None
    widest = len(bounds) - 1 - len(sizes) + int(sizes.argmax())
    return np.insert(bounds, widest + 1, (bounds[widest] + bounds[widest + 1]) // 2)
