"""Microbatches of a stream: of M, number j reads the lanes j, j + M and so on, in turn."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from runner.loader.source import Batches, Failed, Parts, held_by
from runner.loader.streams.checks import OverlapCheck
from runner.loader.streams.hosts import States
from runner.loader.streams.reader import LaneReader
from runner.loader.streams.rows import Recipe
from runner.loader.streams.source import StreamSource


@dataclasses.dataclass
class _Counting:
    """A `collate_fn` that also gives the number of rows."""

    collate: Callable[[Any], Any]

    def __call__(self, rows: list[Any]) -> tuple[int, Any]:
        return len(rows), self.collate(rows)


class StreamMicrobatches(StreamSource):
    def _lanes(self) -> list[int]:
        count = self._options.microbatches
        self._held = held_by(self._request.rank, self._request.world_size, count)
        return [lane for lane in range(self._options.lanes) if lane % count in self._held]

    def _recipe(self, number: int) -> Recipe:
        recipe = super()._recipe(number)
        size = (recipe.batch_size or 0) // self._options.microbatches
        return dataclasses.replace(recipe, batch_size=size, collate_fn=_Counting(recipe.collate_fn))

    def _open(self, recipe: Recipe, states: States) -> LaneReader:
        """With too few shards some microbatches would get no rows, and every batch would be short."""
        if states:
            return super()._open(
                dataclasses.replace(recipe, whole=recipe.whole or recipe.number in self._whole), states
            )
        reader = super()._open(recipe, states)
        going, count = (
            sum(self._ranks.gather(self._place, len(self._next_lanes(reader, {})))),
            self._options.microbatches,
        )
        if going in (0, count) or any(self._ranks.gather(self._place, reader.whole)):
            return reader
        reader.close()
        self._whole = [number for number in self._whole if number in self._kept] + [recipe.number]
        self._note_event("filled microbatches")
        message = "Loader %r has shards for %d of its %d microbatches, so each lane reads all of them, which is slow."
        self._say(logging.INFO, message, going, count)
        return super()._open(dataclasses.replace(recipe, whole=True), states)

    def _next_lanes(self, reader: LaneReader, taken: dict[int, int]) -> dict[int, int]:
        """The lane whose turn it is for each microbatch that has rows left, once those of `taken` have given."""
        lanes = {}
        for number in self._held:
            own = range(number, self._options.lanes, self._options.microbatches)
            given = {lane: reader.given(lane) + (taken.get(number) == lane) for lane in own}
            if going := [lane for lane in own if reader.has(lane, given[lane])]:
                lanes[number] = min(going, key=given.__getitem__)
        return lanes

    def _makes_a_step(self, microbatches: int) -> bool:
        return microbatches >= (self._options.microbatches if self._options.drop_last else 1)

    def _steps(self, reader: LaneReader, start: int) -> Batches:
        recipe = reader.recipe
        ranks, count, overlap = (
            self._ranks,
            self._options.microbatches,
            OverlapCheck(recipe, reader, self._ranks, self._say),
        )
        lanes = self._next_lanes(reader, {})
        going = sum(ranks.gather(self._place, len(lanes)))
        if not self._makes_a_step(going):
            raise self._too_short(recipe.number, start, "cannot fill each microbatch" if going else "is empty")
        step, last = start, False
        while not last:
            following = self._next_lanes(reader, lanes)  # All waiting comes before a batch is taken.
            taken = {number: reader.take(lane) for number, lane in lanes.items()}
            sized = {number: (1, each) if type(each) is Failed else each for number, each in taken.items()}
            told = ranks.gather(self._place, ({number: each[0] for number, each in sized.items()}, len(following)))
            sizes = {number: size for each, _ in told for number, size in each.items()}
            overlap.step(last := not self._makes_a_step(sum(left for _, left in told)))
            own = {number: each[1] for number, each in sized.items()}
            yield Parts(own, [sizes.get(number, 0) for number in range(count)], recipe.derive(step, "step")), last
            step, lanes = step + 1, following

    def _settings(self) -> list[int]:
        return [*super()._settings(), self._options.microbatches]
