"""Batches of a stream that is split into lanes, in an order that depends on the seed and the lanes alone."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader.options import Options
from runner.loader.source import Request, Say
from runner.loader.streams import libraries
from runner.loader.streams.checks import Watch, check_same_on_all_ranks
from runner.loader.streams.dealing import Turns, lanes_of
from runner.loader.streams.hosts import States
from runner.loader.streams.reader import LaneReader
from runner.loader.streams.rows import Recipe, collated
from runner.loader.streams.tail import leave_out


class Laned:
    """Each open pass has a reader, and with it workers, of its own."""

    def __init__(self, request: Request, options: Options, say: Say) -> None:
        self._request, self._options, self._say, self._ranks = request, options, say, request.ranks
        self._own = self._lanes()
        self._place = f"loader {request.name!r}"
        self._readers: dict[int, LaneReader] = {}
        self._saved: dict[int, States] = {}
        self._kept: list[int] = []
        self._whole: list[int] = []
        """Passes in which each lane was found to need all of the stream."""
        self._released = False
        """Whether an earlier release began the run."""
        self._compared = request.world_size == 1
        self.workers = min(options.num_workers, len(self._own))
        if options.lanes % request.world_size and request.rank == 0 and not options.microbatches:
            message = (
                "Loader %r has %d lanes for %d ranks, which must pass batches around. A multiple of that is faster."
            )
            say(logging.INFO, message, options.lanes, request.world_size)

    def _lanes(self) -> list[int]:
        return list(lanes_of(self._request.rank, self._request.world_size, self._options.lanes))

    def __len__(self) -> int:
        raise TypeError(
            f"Loader {self._request.name!r} has no length, as each of its lanes may end with a short batch. "
            "Count in steps: loop over run.steps(n), and call loader.next()."
        )

    def _recipe(self, number: int) -> Recipe:
        request, options = self._request, self._options
        whole = libraries.why_whole(request.dataset, options.lanes)
        parts = 1 if whole else options.lanes
        stream, slow = libraries.for_lanes(request.dataset, parts, request.world_size, options.buffer > 0, request.seed)
        if options.lanes > 1 and (whole or slow):
            message = "Each lane of loader %r reads all of a source and keeps its share, which is slow:\n  %s."
            self._say(logging.INFO, message, whole or slow)
        batching = (request.batch_size, options.buffer, options.drop_last, options.collate_fn, options.worker_init_fn)
        keeps = request.world_size > 1 and bool(request.batch_size) and not (options.drop_last or options.microbatches)
        return Recipe(stream, request.name, request.seed, number, options.lanes, *batching, bool(whole), keeps)

    def read(self, number: int, start: int) -> Iterator[tuple[Any, bool]]:
        recipe, ranks = self._recipe(number), self._ranks
        if not self._compared:
            check_same_on_all_ranks(recipe, ranks)
            self._compared = True
        if start and number not in self._saved:
            inexact(f"Loader {recipe.name!r} was saved with other lanes or another buffer, and begins its pass again")
        reader = self._open(recipe, self._saved.get(number, {}) if start else {})
        self._readers[number] = reader
        self._saved.pop(number, None)
        try:
            for batch, last in self._steps(reader, reader.recipe, start):
                if last:
                    self._put_away(number, reader)
                    self._saved.pop(number, None)
                yield batch, last
        finally:
            self._put_away(number, reader)

    def _open(self, recipe: Recipe, states: States) -> LaneReader:
        return LaneReader(recipe, self._own, states, self._options, self._say)

    def _steps(self, reader: LaneReader, recipe: Recipe, start: int) -> Iterator[tuple[Any, bool]]:
        ranks = self._ranks
        turns, watch = Turns(reader, self._own, ranks, self._place), Watch(recipe, reader, ranks, self._say)
        if not start:
            self._note_empty_lanes(reader)
        collate = None if recipe.drop_last else functools.partial(collated, recipe, recipe.derive("tail", ranks.rank))
        left_out, last = functools.partial(leave_out, self._request, self._say), False
        for batch, last in turns.steps(collate, watch.step, left_out, self._released):
            yield batch, last
        if not last:
            few = f"has fewer batches than the {ranks.world_size} ranks" if turns.left(1) else "is empty"
            raise self._too_short(recipe.number, start, few)

    def _too_short(self, number: int, start: int, how: str) -> RunnerError:
        remedy = "Its data has changed since the run was saved." if start else "Check its source and drop_last."
        part = f"{'the rest of ' * bool(start)}pass {number}"
        return RunnerError(f"Loader {self._request.name!r}: {part} {how}.\n  {remedy}")

    def _note_empty_lanes(self, reader: LaneReader) -> None:
        empty = sum(self._ranks.gather(self._place, sum(not reader.has(lane, 0) for lane in self._own)))
        if 0 < empty < self._options.lanes and self._ranks.rank == 0:
            message = "In loader %r, %d of the %d lanes are empty. No row is lost, but more shards would load faster."
            self._say(logging.INFO, message, empty, self._options.lanes)

    def _put_away(self, number: int, reader: LaneReader) -> None:
        reader.close()
        if self._readers.get(number) is reader:
            del self._readers[number]
            self._saved[number] = reader.state_dict()

    def keep_open(self, numbers: list[int]) -> None:
        """The passes that a resume may go on with."""
        self._kept = numbers
        self._saved = {number: states for number, states in self._saved.items() if number in numbers}

    def _settings(self) -> list[int]:
        return [self._options.lanes, self._options.buffer]

    def state_dict(self) -> dict[str, Any]:
        passes = {number: states for number, states in self._saved.items() if number in self._kept}
        passes |= {number: reader.state_dict() for number, reader in self._readers.items() if number in self._kept}
        return {"settings": self._settings(), "passes": passes, "whole": list(self._whole), "released": self._released}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._saved = dict(state["passes"]) if state.get("settings") == self._settings() else {}
        self._kept = list(self._saved)
        self._whole, self._released = list(state.get("whole", ())), state.get("released", True)
        if "released" not in state:
            request, options = self._request, self._options
            libraries.mark_if_mended(request.name, request.dataset, options.lanes, options.buffer > 0)

    def take_over(self, states: list[Any], places: dict[int, int]) -> None:
        passes: dict[int, States] = {}
        for number, lanes in (each for state in states for each in state.get("passes", {}).items()):
            passes.setdefault(number, {}).update({lane: lanes[lane] for lane in self._own if lane in lanes})
        self.load_state_dict(states[0] | {"passes": passes})

    def close(self) -> None:
        for number, reader in list(self._readers.items()):
            self._put_away(number, reader)
