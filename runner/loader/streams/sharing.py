"""How ranks share a stream that has no lanes: each takes its turn of the rows, unless the stream splits itself."""

import functools
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader.encode import checksum
from runner.loader.source import Request, Say
from runner.loader.streams import libraries
from runner.loader.streams.dealing import Turns
from runner.loader.streams.overlap import WATCHED_ROWS, columns, fields_of, is_name, shared_rows
from runner.loader.streams.tail import kept, leave_out

Reader = Iterator[tuple[Any, bool]]
_PATIENCE_SECONDS = 15
_EVIDENCE, _EVIDENCE_AT_THE_END = 16, 4
"""In how many rows, besides those with its commonest value, a field must agree for that to be no chance."""
_REMEDY = "Seed its shuffles alike on all ranks, or give run.loader lanes=."


class Read(NamedTuple):
    """A batch whose rows have been read."""

    rows: list[Any] | None
    """None if it is no list of rows."""
    last: bool
    take: Callable[[], Any]
    """Collates it, and makes it the stream's position."""


class _Part:
    """A rank's own part of the stream, as one lane."""

    def __init__(self, reads: Iterator[Read], given: int, taken: Callable[[int], None]) -> None:
        self._reads, self._given, self._taken = reads, given, taken
        self._ready: deque[Read] = deque()

    def given(self, lane: int) -> int:
        return self._given

    def has(self, lane: int, index: int) -> bool:
        while len(self._ready) <= index - self._given:
            if self._ready and len(self._ready) == index - self._given:
                return not self._ready[-1].last
            if (read := next(self._reads, None)) is None:
                return False
            self._ready.append(read)
        return True

    def take(self, lane: int) -> Any:
        batch = (self._ready.popleft() if self._ready else next(self._reads)).take()
        self._given += 1
        self._taken(self._given)
        return batch

    def rows(self, lane: int) -> list[bytes | None]:
        self._ready += self._reads
        return [kept(read.rows) if read.rows else None for read in self._ready]


def _may_be_the_same_rows(ranks: list[list[list[int]]], names: set[int], evidence: int) -> bool:
    """Whether the ranks agree, row by row, in a field that varies, and differ in none that could name the rows."""
    fields = list(zip(*ranks, strict=False))
    length = min((len(column) for field in fields for column in field), default=0)
    alike = {index for index, field in enumerate(fields) if all(each[:length] == field[0][:length] for each in field)}
    varied = (length - max(Counter(fields[index][0][:length]).values()) for index in alike)
    named = any(len(set(column)) > 1 for index in names - alike if index < len(fields) for column in fields[index])
    return max(varied, default=0) >= evidence and not named


class Sharing:
    """Its `way` is found from the first rows that the ranks read: `turns` if they are the same, and otherwise `own`.

    Any other is from a pass that an earlier release began, and takes turns too.
    """

    def __init__(self, request: Request, say: Say) -> None:
        self._request, self._ranks, self._say = request, request.ranks, say
        self._place = f"loader {request.name!r}"
        self.leave_out = functools.partial(leave_out, request, say)
        self.way: str | None = None if request.ranks.world_size > 1 else "turns"
        self.together = False
        """Whether all ranks read this loader. One that rank 0 reads alone must not wait for the others."""
        self.released = False
        """Whether an earlier release began the run."""
        self.taken: dict[int, int] = {}
        """For each open pass, how many batches have come from this rank's own part."""
        self._marks: list[int] = []
        self._fields: list[list[int]] = []
        self._names: set[int] = set()
        self._sum = 0
        """Of a row from each chunk that has been read, so that a difference in any is found at the next look."""

    @property
    def stride(self) -> int:
        return 1 if self.way == "own" else self._request.world_size

    def meet(self, number: int) -> None:
        if self.way not in ("turns", "own"):
            self.way = None
            self.together = self._ranks.all_come(self._place, number, _PATIENCE_SECONDS)

    def decide(self, rows: list[Any]) -> None:
        known = libraries.splits_by_rank(self._request.dataset)
        ranks = self._ranks.gather(self._place, columns(rows)) if self.together else [[]]
        if not known and ranks.count(ranks[0]) == len(ranks):
            self.way = "turns"
        else:
            self.way = "own"
            if self._ranks.rank == 0:
                self._say(
                    logging.INFO, "The stream of loader %r splits itself among the ranks, and is not split again."
                )

    def see(self, number: int, start: int, index: int, rows: list[Any], last: bool) -> None:
        """Is shown each chunk that this rank reads, from chunk `start` of the pass on."""
        if self.way == "own":
            if not index or not self._marks:
                self._marks, self._fields = [], []
                self._names = {place for row in rows[:1] for place, each in enumerate(fields_of(row)) if is_name(each)}
            rows = rows[: WATCHED_ROWS - len(self._marks)]
            self._marks += map(checksum, rows)
            if rows:
                pairs = itertools.zip_longest(self._fields, columns(rows), fillvalue=list[int]())
                self._fields = [before + more for before, more in pairs]
        elif self.way == "turns" and self._ranks.world_size > 1:
            self._sum = hash((self._sum if index > start else 0, *map(checksum, rows[-1:])))
            if not (last or index.bit_count() <= 1):
                return
            if self._ranks.first_word(f"rows/{self._place}/{number}/{start}/{index}", str(self._sum)) != str(self._sum):
                raise RunnerError(
                    f"The ranks read other rows from the stream of {self._place} (pass {number}, by batch {index}),\n"
                    f"  and each keeps only its turn of them, so rows would be repeated and lost.\n  {_REMEDY}"
                )

    def in_step(
        self, reads: Iterator[Read], number: int, given: int, collate: Callable[[list[Any]], Any] | None
    ) -> Reader:
        """Once a rank's own part has ended, the others pass it batches, so all end together and no row is lost."""
        if self.way != "own" or not self.together:
            yield from ((read.take(), read.last) for read in reads)
            return
        part, counts = _Part(reads, given, functools.partial(self.taken.__setitem__, number)), itertools.count(1)
        self.taken[number] = given

        def look(last: bool) -> None:
            if next(counts).bit_count() == 1 or last:
                self._check_apart(last)
            if self.released and not last and not part.has(0, part.given(0) + 1):
                inexact(f"The {self._place} now shares the longer parts of its stream, which an earlier release cut")

        turns, last = Turns(part, [self._ranks.rank], self._ranks, self._place), False
        for batch, last in turns.steps(collate, look, self.leave_out, self.released):
            if last:
                del self.taken[number]
            yield batch, last

    def _check_apart(self, last: bool) -> None:
        dataset = self._request.dataset
        marks, fields, names = zip(
            *self._ranks.gather(self._place, (self._marks, self._fields, self._names)), strict=True
        )
        if libraries.repeats_by_design(dataset):
            return
        known = libraries.splits_by_rank(dataset)
        if shared := shared_rows(marks):
            raise RunnerError(
                f"The ranks read the stream of {self._place} in different orders: {shared} rows have come on several\n"
                f"  of them, so a pass would repeat rows. {_REMEDY}"
            )
        if not known and _may_be_the_same_rows(list(fields), names[0], _EVIDENCE_AT_THE_END if last else _EVIDENCE):
            raise RunnerError(
                f"The rows of {self._place} differ between ranks in some fields only, so they may be the same rows.\n"
                "  If a draw is seeded by rank, draw from random, np.random or torch instead.\n"
                "  If the stream splits itself by rank, take that split out, or give each row its number as a field."
            )
