"""The rows of a stream without `lanes`. They come from the user's own object, which may change from pass to pass."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.errors import RunnerError
from runner.loader import rereading
from runner.loader.encode import from_stored, to_stored
from runner.loader.source import Failed, attempt
from runner.loader.streams.libraries.library import Library, swapped
from runner.loader.streams.rank_sharing import RankSharing
from runner.loader.streams.rows import Recipe, Rows
from runner.loader.workers import WorkerInfo, like_a_worker
from runner.state.digest import digest
from runner.state.graph.parts import has_state


@dataclass
class PassNotes:
    """What a resume needs of a pass, besides its lane's state."""

    epochs: dict[str, list[int]] | None = None
    """By the name of each `Library`. None until the pass has begun."""
    origin: dict[str, Any] | None = None
    """The stream's state when it began."""
    first_check: int | None = None
    last_check: int | None = None
    """The digests of the first and the latest batch."""
    ended: bool = False


@dataclass(frozen=True, kw_only=True)
class InPlace(Recipe):
    notes: PassNotes
    sharing: RankSharing

    def rows(self, lane: int, whole: bool = False) -> Rows:
        return _InPlaceRows(self)

    def set_epochs(self, libraries: list[Library]) -> None:
        notes = self.notes
        if notes.epochs is None:
            notes.epochs = {type(each).__name__: each.epochs(self.number) for each in libraries}
        for each in libraries:
            like_a_worker(self.derive(), each.set_epochs, notes.epochs.get(type(each).__name__, []))

    def collated(self, position: int | str, rows: list[Any] | Failed) -> Any:
        if isinstance(rows, Failed):
            return rows
        seed = self.derive(position, self.sharing.rank)
        return attempt(like_a_worker, seed, self.collate_fn, rows if self.batch_size else rows[0])

    def checked_batch(self, index: int, chunk: list[Any] | Failed) -> tuple[Any, int]:
        """This rank's batch of a chunk, and its digest."""
        batch = self.collated(index, chunk if isinstance(chunk, Failed) else self.sharing.own_rows(chunk))
        return batch, 0 if type(batch) is Failed else digest(batch)


class _InPlaceRows(Rows):
    """A chunk has the rows of all ranks that take turns, and is collated only when the loop asks for it."""

    _recipe: InPlace

    def __init__(self, recipe: InPlace) -> None:
        super().__init__(recipe, recipe.stream, WorkerInfo(0, 1, 0, recipe.stream), whole=False)
        self._latest: list[Any] | Failed = []
        notes, is_new = recipe.notes, recipe.notes.epochs is None
        recipe.set_epochs(self._libraries)
        for each in self._libraries:
            self._swaps += each.swaps_in_place(recipe.seed, recipe.derive())
        if is_new and has_state(self.stream):
            notes.origin = to_stored([self.state()])

    @property
    def batch_size(self) -> int:
        return (self._recipe.batch_size or 1) * self._recipe.sharing.stride

    size = batch_size

    def _call_for_state(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def _take(self, items: Any) -> list[Any]:
        count = self._recipe.batch_size or 1
        self._recipe.sharing.decide(rows := list(itertools.islice(items, count)))
        return rows + list(itertools.islice(items, self.size - count if len(rows) == count else 0))

    def _chunk(self, seeded_as: int) -> list[Any]:
        with swapped(self._swaps):
            if self._items is None:
                self._items = like_a_worker(self._recipe.derive(), iter, self.stream)
            rows: list[Any] = like_a_worker(self._recipe.derive(seeded_as), self._take, self._items)
        return rows

    def read(self, seeded_as: int | None = None) -> list[Any] | Failed:
        """The chunk before still waits for the loop. A buffer or ring that is filled anew shows at one of its ends."""
        waiting = [*self._latest[:1], *self._latest[1:][-1:]] if isinstance(self._latest, list) else []
        before, self._latest = digest(waiting), super().read(seeded_as)
        if digest(waiting) != before:
            raise RunnerError(
                f"The stream of loader {self._recipe.name!r} writes over a row that it has given, and the loader\n"
                "  reads one batch ahead. Yield a copy, as with tensor.clone(), or give the loader lanes=1."
            )
        return self._latest

    def agrees_with(self, check: int) -> bool:
        return bool(self._latest) and check == self._recipe.checked_batch(self.chunks - 1, self._latest)[1]

    def batch(self, number: int, rows: list[Any]) -> Any:
        return rows

    @rereading.seeking()
    def rewind(self) -> bool:
        if not (self._recipe.notes.origin and has_state(self.stream)):
            return False
        self.seek(0, *from_stored(self._recipe.notes.origin))
        self._forget_load(everywhere=True)  # Hugging Face's state before a pass is the end of the one before.
        return True
