"""A step's batch as microbatches, which are the same however many ranks share them."""

import dataclasses
import math
from typing import Any

import numpy as np

from runner.errors import MisuseError
from runner.loader.indexed.rank_shares import Shares
from runner.loader.indexed.source import IndexedSource
from runner.loader.options import Options
from runner.loader.order import Order, is_distributed
from runner.loader.source import Batches, Parts, Request, held_by
from runner.seeding import derive


class MicrobatchOrder(Order):
    """A pass of whole batches, as one rank would draw it. Its items are this rank's microbatches of those."""

    def __init__(
        self, request: Request, options: Options, number: int, drawn: Any = None, extra: int | None = None
    ) -> None:
        super().__init__(dataclasses.replace(request, rank=0, world_size=1), options, number, drawn, extra)
        self.steps, self._count, self._of_rank = self.length, options.microbatches, request
        self._own = held_by(request.rank, request.world_size, self._count)
        self._lengths = lengths = np.diff(self._bounds)
        # A short batch has fewer microbatches, and not tiny ones: BatchNorm cannot train on one sample.
        full = (request.batch_size or 1) if options.batch_sampler is None else 1
        few = np.ceil(lengths / math.ceil(full / self._count)).astype(np.int64)
        self._filled = np.minimum(np.where(lengths < full, few, lengths), self._count)
        self.firsts = np.append(0, np.cumsum(np.clip(self._filled - self._own.start, 0, len(self._own))))
        self.length = int(self.firsts[-1])

    def following(self) -> Order:
        return MicrobatchOrder(self._of_rank, self._options, self.number + 1)

    def sizes(self, step: int) -> list[int]:
        filled = int(self._filled[step])
        size, extra = divmod(int(self._lengths[step]), filled)
        return [size + (number < extra) for number in range(filled)] + [0] * (self._count - filled)

    def _place(self, index: int) -> tuple[int, int]:
        step = int(self.firsts.searchsorted(index, "right")) - 1
        return step, self._own.start + index - int(self.firsts[step])

    def _span(self, index: int) -> slice:
        step, number = self._place(index)
        sizes = self.sizes(step)
        start = self._bounds[step] + sum(sizes[:number])
        return slice(start, start + sizes[number])

    def seed(self, index: int) -> int:
        return derive(self._request.seed, self._request.name, self.number, *self._place(index))


def _shared_twice(name: str) -> MisuseError:
    return MisuseError(
        f"Loader {name!r}: microbatches share the data among the ranks, and so does its sampler.\n"
        "  Let the sampler give the whole pass on every rank, or leave it out and use shuffle=True."
    )


class IndexedMicrobatches(IndexedSource):
    _kind = MicrobatchOrder

    def __init__(self, request: Request, options: Options) -> None:
        if is_distributed(request, options):
            raise _shared_twice(request.name)
        super().__init__(request, options)

    def _compare(self, shares: Shares) -> None:
        if shares.compare() is not None:
            raise _shared_twice(self._request.name)

    def read(self, number: int, start: int) -> Batches:
        order, request = self._begin(number, start), self._request
        assert isinstance(order, MicrobatchOrder)
        own = held_by(request.rank, request.world_size, self._options.microbatches)
        first = int(order.firsts[min(start, order.steps)])
        batches = self._from(order, first) if first < order.length else iter(())
        for step in range(start, order.steps):
            sizes, last = order.sizes(step), step + 1 == order.steps
            parts = {each: next(batches) for each in own if sizes[each]}
            if last:
                self._open.pop(number, None)
            yield Parts(parts, sizes, derive(request.seed, request.name, number, step, "step")), last

    def take_over(self, states: list[Any], places: dict[int, int]) -> bool:
        self.load_state_dict(states[0])
        return True
