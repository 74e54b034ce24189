"""Batches of a stream, in an order that depends on the seed and the lanes alone."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader.options import Options
from runner.loader.source import Batches, BatchSource, Request, Say
from runner.loader.streams.checks import OverlapCheck, check_same_on_all_ranks
from runner.loader.streams.copies import private_copy
from runner.loader.streams.dealing import Turns, lanes_of
from runner.loader.streams.hosts import States
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.libraries.library import swapped
from runner.loader.streams.reader import LaneReader
from runner.loader.streams.rows import Recipe, collated
from runner.loader.streams.tail import leave_out


class StreamSource(BatchSource):
    """Each open pass has a reader, and with it workers, of its own."""

    reads_copies = True

    def __init__(self, request: Request, options: Options, say: Say) -> None:
        self._request, self._options, self._say, self._ranks = request, options, say, request.ranks
        self._own = self._lanes()
        self._place = f"loader {request.name!r}"
        self._readers: dict[int, LaneReader] = {}
        self._saved: dict[int, States] = {}
        self._kept: list[int] = []
        self._whole: list[int] = []
        """Passes in which each lane was found to need all of the stream."""
        self._inexact_on: dict[str, str] = {}
        """For each event that makes this run inexact, the reason. See `migrations`."""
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
        stream, lanes, libraries = request.dataset, options.lanes, libraries_of(request.dataset)
        whole = next(filter(None, (each.why_whole(lanes) for each in libraries if lanes > 1)), "")
        arguments = (1 if whole else lanes, request.world_size, options.buffer > 0, request.seed)
        if swaps := [swap for each in libraries for swap in each.swaps_for_lanes(*arguments)]:
            with swapped(swaps):
                stream = private_copy(stream)
        if lanes > 1 and (slow := whole or next(filter(None, (each.why_slow() for each in libraries_of(stream))), "")):
            message = "Each lane of loader %r reads all of a source and keeps its share, which is slow:\n  %s."
            self._say(logging.INFO, message, slow)
        batching = (request.batch_size, options.buffer, options.drop_last, options.collate_fn, options.worker_init_fn)
        keeps = request.world_size > 1 and bool(request.batch_size) and not (options.drop_last or options.microbatches)
        return Recipe(stream, request.name, request.seed, number, lanes, *batching, bool(whole), keeps)

    def read(self, number: int, start: int) -> Batches:
        if start and number not in self._saved:
            name = self._request.name
            inexact(f"Loader {name!r} was saved with other lanes or another buffer, and begins its pass again")
        self._readers[number] = reader = self._begin(number, self._saved.get(number, {}) if start else {})
        self._saved.pop(number, None)
        try:
            for batch, last in self._steps(reader, start):
                if last:
                    self._put_away(number, reader)
                yield batch, last
                if last:
                    return
        finally:
            self._put_away(number, reader)

    def _begin(self, number: int, states: States) -> LaneReader:
        recipe = self._recipe(number)
        if not self._compared:
            check_same_on_all_ranks(recipe, self._ranks)
            self._compared = True
        return self._open(recipe, states)

    def _open(self, recipe: Recipe, states: States) -> LaneReader:
        return LaneReader(recipe, self._own, states, self._options, self._say)

    def _steps(self, reader: LaneReader, start: int) -> Batches:
        """Is read no further than the last batch, so it comes to its end only if there is none."""
        ranks, recipe = self._ranks, reader.recipe
        turns, overlap = Turns(reader, self._own, ranks, self._place), OverlapCheck(recipe, reader, ranks, self._say)
        if not start:
            self._note_empty_lanes(reader)
        collate = None if recipe.drop_last else functools.partial(collated, recipe, recipe.derive("tail", ranks.rank))
        yield from self._deal(turns, collate, overlap.step)
        few = f"has fewer batches than the {ranks.world_size} ranks" if turns.left(1) else "is empty"
        raise self._too_short(recipe.number, start, few)

    def _deal(
        self, turns: Turns, collate: Callable[[list[Any]], Any] | None, before: Callable[[bool], None]
    ) -> Batches:
        return turns.steps(collate, before, self._leave_out, lambda: self._note_event("shared tail"))

    def _leave_out(self, count: int) -> None:
        leave_out(self._request, self._say, count)

    def _note_event(self, event: str) -> None:
        if event in self._inexact_on:
            inexact(self._inexact_on[event])

    def _too_short(self, number: int, start: int, how: str, suspect: str = "drop_last") -> RunnerError:
        remedy = "Its data has changed since the run was saved." if start else f"Check its source, and {suspect}."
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

    def _is_kept(self, number: int) -> bool:
        return number in self._kept

    def keep_open(self, numbers: list[int]) -> None:
        self._kept = numbers
        self._saved = {number: states for number, states in self._saved.items() if self._is_kept(number)}

    def _settings(self) -> list[int]:
        return [self._options.lanes, self._options.buffer]

    def _states_of(self, reader: LaneReader) -> States:
        return reader.state_dict()

    def state_dict(self) -> dict[str, Any]:
        passes = {number: states for number, states in self._saved.items() if self._is_kept(number)}
        passes |= {number: self._states_of(each) for number, each in self._readers.items() if self._is_kept(number)}
        return {
            "settings": self._settings(),
            "passes": passes,
            "whole": list(self._whole),
            "inexact_on": self._inexact_on,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._saved = dict(state["passes"]) if state["settings"] == self._settings() else {}
        self._kept, self._whole, self._inexact_on = list(self._saved), list(state["whole"]), state["inexact_on"]

    def take_over(self, states: list[Any], places: dict[int, int]) -> bool:
        passes: dict[int, States] = {}
        for number, lanes in (each for state in states for each in state["passes"].items()):
            passes.setdefault(number, {}).update({lane: lanes[lane] for lane in self._own if lane in lanes})
        self.load_state_dict(states[0] | {"passes": passes})
        return True

    def close(self) -> None:
        for number, reader in list(self._readers.items()):
            self._put_away(number, reader)
