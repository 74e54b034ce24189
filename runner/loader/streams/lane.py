"""One lane of one pass of a stream: its batches, its shuffle buffer, and its state as of any recent batch."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runner.errors import MisuseError
from runner.loader import rereading
from runner.loader.encode import checksum, decode, encode, from_stored, to_stored
from runner.loader.source import Failed, attempt
from runner.loader.streams.overlap import WATCHED_ROWS, row_checksum
from runner.loader.streams.rows import Recipe
from runner.loader.streams.tail import kept

_STATE_BYTES = 2**12
"""What is copied of the stream's state for each batch, on average. A larger one is copied less often."""
_RAREST = 256
_WATCHED_PASSES = 2


@dataclass
class Piece:
    """A lane's batch, and what was noticed while it was made."""

    batch: Any
    checksums: dict[int, int]
    """The checksums of the rows that were read for it, by their place in the lane, early in a pass."""
    whole: bool
    """Whether the stream ignores the lanes. The checksums are then of chunks of the whole stream."""
    counted: bool
    """Whether it has asked how many lanes there are."""


@dataclass
class _Before:
    """How a lane stood before one batch, and what it takes to undo the batch."""

    chunks: int
    check: int
    drained: bool
    held: int
    drawn: list[tuple[int, bytes]] = field(default_factory=list)
    rows: bytes | None = None


def position(batches: int, ended: bool = False, check: int | None = None) -> dict[str, Any]:
    """The state of a lane that has nothing to seek by."""
    return {"batches": batches, "ended": ended, "check": check, "anchor": None, "stream": None, "buffer": None}


class Lane:
    """It runs ahead of the loop, so it can tell its state as of any batch that has not been `forget`-ed."""

    def __init__(self, recipe: Recipe, lane: int) -> None:
        self._recipe, self._lane = recipe, lane
        self._begin(whole=False)

    def _begin(self, whole: bool) -> None:
        self._rows = self._recipe.rows(self._lane, whole)
        self._buffer: list[bytes] = []
        self._made = 0
        self._recent: deque[_Before] = deque()
        self._anchors: deque[tuple[int, bytes]] = deque()
        """The stream's state after some counts of chunks."""
        self._next_anchor = 1
        self._checksums: dict[int, int] = {}

    def _anchor(self, chunks: int, state: bytes) -> None:
        self._anchors.append((chunks, state))
        self._next_anchor = chunks + min(len(state) // _STATE_BYTES + 1, _RAREST)

    def _note_checksums(self, rows: list[Any]) -> None:
        recipe, source = self._recipe, self._rows
        first = (source.chunks - 1) * (recipe.batch_size or 1)
        if source.whole:
            if first < WATCHED_ROWS or source.chunks.bit_count() == 1:
                self._checksums[first] = hash(tuple(map(checksum, rows)))
        elif recipe.lanes > 1 and recipe.number < _WATCHED_PASSES and first < WATCHED_ROWS:
            self._checksums.update(enumerate((row_checksum(row, source.info.counted) for row in rows), first))

    def _read(self) -> list[Any] | Failed:
        source = self._rows
        if self._rows.can_seek and source.chunks >= self._next_anchor:
            self._anchor(source.chunks, source.state())
        rows = source.read()
        if isinstance(rows, Failed):
            return rows
        if source.chunks == 1 and self._recipe.lanes > 1 and not (source.info.asked or source.whole):
            self._rows = self._recipe.rows(self._lane, whole=True)
            return self._read()
        self._note_checksums(rows)
        return rows[self._lane :: self._recipe.lanes] if source.whole else rows

    def _now(self) -> _Before:
        return _Before(self._rows.chunks, self._rows.check, self._rows.drained, len(self._buffer))

    def _draw(self) -> list[Any] | Failed:
        """The next batch's rows, encoded if they come from the buffer."""
        recipe, buffer, size = self._recipe, self._buffer, self._recipe.batch_size or 1
        self._recent.append(before := self._now())
        self._made += 1
        if not recipe.buffer:
            return [] if self._rows.drained else self._read()
        while len(buffer) < recipe.buffer + size and not self._rows.drained:
            if isinstance(rows := self._read(), Failed):
                return rows
            buffer += map(self._encoded, rows)
        generator = random.Random(recipe.derive(self._lane, self._made, "shuffle"))
        for _ in range(min(size, len(buffer))):
            slot = int(generator.random() * len(buffer))
            buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
            before.drawn.append((slot, buffer.pop()))
        return [row for _, row in before.drawn]

    def _encoded(self, row: Any) -> bytes:
        try:
            return encode(row)
        except Exception as error:
            raise MisuseError(
                f"Loader {self._recipe.name!r} cannot keep a row in its shuffle buffer: {error}\n"
                "  Yield data that can be pickled, such as tensors, arrays, strings and dicts of them."
            ) from error

    def next(self) -> Piece | None:
        """None at the end."""
        recipe, batch = self._recipe, self._draw()
        if isinstance(batch, list):
            if len(batch) < (self._rows.batch_size if recipe.drop_last else 1):
                return None
            rows = list(map(decode, batch)) if recipe.buffer else batch
            self._recent[-1].rows = kept(rows) if recipe.keeps_rows else None
            batch = self._rows.batch(self._made, rows)
        checksums, self._checksums = self._checksums, {}
        return Piece(batch, checksums, self._rows.whole, self._rows.info.counted)

    def forget(self, batches: int) -> None:
        """No state from before this many batches will be asked for."""
        while len(self._recent) > self._made - batches:
            self._recent.popleft()
        chunks = (self._recent[0] if self._recent else self._rows).chunks
        while len(self._anchors) > 1 and self._anchors[1][0] <= chunks - 2:
            self._anchors.popleft()

    def rows(self) -> list[bytes | None]:
        """Of each batch that has not been forgotten."""
        return [before.rows for before in self._recent]

    def state(self, batches: int) -> dict[str, Any]:
        """As it was after this many batches."""
        self.forget(batches)
        then, buffer = self._recent[0] if self._recent else self._now(), list(self._buffer)
        for before in reversed(self._recent):
            for slot, row in reversed(before.drawn):
                buffer.append(row)
                buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
            del buffer[before.held :]
        state: dict[str, Any] = {"batches": batches, "ended": then.drained and not buffer}
        state |= {"chunks": then.chunks, "check": then.check}
        state |= {"whole": self._rows.whole and then.chunks > 0, "anchor": None, "stream": None, "buffer": None}
        # Two chunks lie between the anchor and the position, so that a resume can prove that the state was complete.
        if self._anchors and self._anchors[0][0] <= then.chunks - 2:
            anchor, stream = self._anchors[0]
            state |= {"anchor": anchor, "stream": to_stored([stream]), "buffer": to_stored(buffer)}
        return state

    def restore(self, state: dict[str, Any], replayed: Callable[[int], None]) -> bool:
        """Says whether the lane is as it was. `replayed` is told of batches that had to be read again."""
        if state["stream"] and state["buffer"] and self._rows.can_seek:
            # What `__iter__` draws before its first row, such as an order of files, was drawn under chunk 0's seed.
            for seeded_as in (0, None):
                if attempt(self._seek, state, seeded_as) is True:
                    return True
                self.close()
                self._begin(whole=False)
        if self._rows.rewind():
            if self._replay(state, replayed):
                return True
            self.close()  # Before its first row, a stream's state may still be the end of the pass before.
            self._begin(whole=False)
        return self._replay(state, replayed)

    def _replay(self, state: dict[str, Any], replayed: Callable[[int], None]) -> bool:
        for _ in range(state["batches"]):
            self._draw()
            self.forget(self._made)
            self._checksums.clear()
            replayed(1)
        return self._agrees_with(state)

    def _agrees_with(self, state: dict[str, Any]) -> bool:
        return state["check"] is None or self._rows.agrees_with(state["check"])

    def close(self) -> None:
        self._rows.close()

    @rereading.seeking()
    def _seek(self, state: dict[str, Any], seeded_as: int | None) -> bool:
        if state["whole"]:
            self._begin(whole=True)
        (stream,) = from_stored(state["stream"])
        self._rows.seek(state["anchor"], stream)
        self._anchor(state["anchor"], stream)
        self._rows.read(seeded_as)
        while self._rows.chunks < state["chunks"]:
            self._read()
        self._buffer, self._made, self._checksums = from_stored(state["buffer"]), state["batches"], {}
        return self._agrees_with(state)
