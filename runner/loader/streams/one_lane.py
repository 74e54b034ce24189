"""A stream without `lanes`: one lane on each rank, in the run's own process."""

import dataclasses
import functools
import itertools
import logging
import sys
from collections.abc import Iterator
from typing import Any

from runner.loader.options import Options
from runner.loader.source import Batches, Failed, Request, Say
from runner.loader.streams.dealing import Turns
from runner.loader.streams.hosts import States
from runner.loader.streams.in_place import InPlace, PassNotes
from runner.loader.streams.lane import position
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.rank_sharing import RankSharing
from runner.loader.streams.reader import LaneReader
from runner.loader.streams.source import StreamSource
from runner.loader.streams.tail import kept
from runner.state.graph.parts import has_state


class _Collating:
    """A rank's lane, whose chunks become batches as they are taken."""

    def __init__(self, reader: LaneReader, recipe: InPlace) -> None:
        self._reader, self._recipe = reader, recipe
        self.given, self.has = reader.given, reader.has
        self._noted = reader.given(0)

    def take(self, lane: int, tail: bool = False) -> Any:
        """With `tail`, the next chunk joins it, since that is too short to go round the ranks."""
        index, notes, chunk = self.given(lane), self._recipe.notes, self._reader.take(lane)
        if tail and type(rest := self._reader.take(lane)) is type(chunk):
            chunk += rest
        batch, check = self._recipe.checked_batch(index, chunk)
        notes.last_check = None if tail else check
        if not index:
            notes.first_check = notes.last_check
        return batch

    def rows(self, lane: int) -> list[bytes | None]:
        can_split = self._recipe.batch_size is not None
        return [kept(each) if can_split and type(each) is list else None for each in self._reader.ready(lane)]

    def note_rows(self) -> None:
        for index, chunk in enumerate(self._reader.ready(0), self.given(0)):
            if index >= self._noted and type(chunk) is list:
                self._recipe.sharing.note(chunk)
                self._noted = index + 1


class OneLane(StreamSource):
    """The latest pass is saved even if it has ended, since it has left the stream as the next one finds it."""

    reads_copies = False

    def __init__(self, request: Request, options: Options, say: Say) -> None:
        if options.num_workers:
            say(logging.INFO, "Loader %r reads its stream without workers. To use them, give run.loader lanes=8.")
        super().__init__(request, dataclasses.replace(options, num_workers=0), say)
        self.gives_part = request.world_size > 1
        self._sharing = RankSharing(request, say)
        self._notes: dict[int, PassNotes] = {}
        self._latest: int | None = None
        self._is_restored = False
        """Whether the reader of the latest pass is one that a resume has opened, and nobody has asked for."""

    def _lanes(self) -> list[int]:
        return [0]

    def __len__(self) -> int:
        if not hasattr(self._request.dataset, "__len__"):
            raise TypeError(f"Loader {self._request.name!r} has no length, as its IterableDataset has none")
        ranks = self._request.world_size  # Also if it splits itself: its length is taken to be that of all parts.
        whole, rest = divmod(len(self._request.dataset), (self._request.batch_size or 1) * ranks)
        return whole + (rest >= (ranks if whole else 1) and not self._options.drop_last)

    def _recipe(self, number: int) -> InPlace:
        request, options = self._request, self._options
        batching = (request.batch_size, 0, options.drop_last, options.collate_fn, None)
        own = {"notes": self._notes[number], "sharing": self._sharing}
        return InPlace(request.dataset, request.name, request.seed, number, 1, *batching, **own)  # type: ignore[arg-type]

    def _begin(self, number: int, states: States) -> LaneReader:
        restored = self._readers.get(self._latest) if self._is_restored and self._latest is not None else None
        self._is_restored = False
        if not states or self._latest is None:
            self._latest = number
        if restored is not None and states and restored.recipe.number == number:
            return restored
        if restored is not None:
            self._put_away(restored.recipe.number, restored)
        if not states:
            self._sharing.begin_pass(number)
            self._notes[number] = PassNotes()
        self._notes = {each: notes for each, notes in self._notes.items() if self._is_kept(each)}
        reader = self._open(self._recipe(number), states)
        if self._latest != number:  # A pass that began inside this one has left its epoch in the stream.
            self._recipe(self._latest).set_epochs(libraries_of(self._request.dataset))
        return reader

    def _steps(self, reader: LaneReader, start: int) -> Batches:
        recipe = reader.recipe
        assert isinstance(recipe, InPlace)
        is_dealt = self._sharing.way == "own" and self._sharing.together
        for batch, last in self._dealt(reader, recipe) if is_dealt else self._alone(reader, recipe):
            recipe.notes.ended = last
            yield batch, last
        if not start:
            raise self._too_short(recipe.number, start, "is empty", "that every __iter__ starts afresh")

    def _alone(self, reader: LaneReader, recipe: InPlace) -> Batches:
        """Needs no word from another rank."""
        lane, start, ranks = _Collating(reader, recipe), reader.given(0), self._sharing.stride
        while reader.has(0, index := reader.given(0)):
            goes_on = reader.has(0, index + 1)
            chunk, *ahead = reader.ready(0)
            tail = ahead[0] if goes_on and type(ahead[0]) is list and len(ahead[0]) < ranks else []
            last = bool(tail) or not goes_on
            if type(chunk) is not Failed:
                self._sharing.check_same(recipe.number, start, index, tail or chunk, last)
                if not recipe.batch_size and (count := len(chunk) + len(tail)) not in (1, ranks):
                    self._leave_out(count - ranks if count > ranks else count - 1)
            yield lane.take(0, bool(tail)), last

    def _dealt(self, reader: LaneReader, recipe: InPlace) -> Batches:
        """Once a rank's own part has ended, the others pass it batches, so all end together and no row is lost."""
        lane, looks = _Collating(reader, recipe), itertools.count(1)

        def look(last: bool) -> None:
            lane.note_rows()
            if next(looks).bit_count() == 1 or last:
                self._sharing.check_apart(last)
            if not last and not reader.has(0, reader.given(0) + 1):
                self._note_event("shared longer parts")

        collate = None if recipe.drop_last else functools.partial(recipe.collated, "tail")
        return self._deal(Turns(lane, [0], self._ranks, self._place), collate, look)

    def _is_kept(self, number: int) -> bool:
        return number == self._latest or super()._is_kept(number)

    def _states_of(self, reader: LaneReader) -> States:
        assert isinstance(reader.recipe, InPlace)
        return {0: reader.state_dict()[0] | {"check": reader.recipe.notes.last_check, "ended": False}}

    def _put_away(self, number: int, reader: LaneReader) -> None:
        """Without workers, the whole state is at hand."""
        if self._readers.get(number) is reader and not sys.is_finalizing():
            self._saved[number] = self._states_of(self._readers.pop(number))
        reader.close()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["notes"] = {number: dict(vars(self._notes[number])) for number in state["passes"]}
        return state | {"latest": self._latest, "way": self._sharing.way, "together": self._sharing.together}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._latest, self._is_restored = None, False
        if self._saved:
            self._notes = {number: PassNotes(**notes) for number, notes in state["notes"].items()}
            self._sharing.way, self._sharing.together = state["way"], state["together"]
            if state["latest"] in self._saved:
                self._restore(state["latest"])

    def _restore(self, number: int) -> None:
        """Takes the stream to where the pass had left it, if it can tell that the pass has changed it."""
        self._latest, stream, notes = number, self._request.dataset, self._notes[number]
        if notes.ended and any(each.starts_afresh() for each in libraries_of(stream)):
            return
        held = [stream, *getattr(stream, "__dict__", {}).values()]
        if self.is_edited and has_state(stream):  # Its rows are checked when the pass goes on.
            self._open(self._recipe(number), {0: self._saved[number][0] | {"check": None}}).close()
        elif has_state(stream) or any(isinstance(value, Iterator) for value in held):
            self._readers[number], self._is_restored = self._open(self._recipe(number), self._saved[number]), True
        elif notes.first_check is not None and not self.is_edited:
            # Reading that batch again shows whether it owes anything to earlier ones.
            self._open(self._recipe(number), {0: position(1, check=notes.first_check)}).close()

    def take_over(self, states: list[Any], places: dict[int, int]) -> bool:
        return False
