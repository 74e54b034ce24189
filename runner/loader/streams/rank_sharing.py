"""How ranks share a stream that has no lanes: each takes its turn of the rows, unless the stream splits itself."""

import itertools
import logging
from collections import Counter
from typing import Any

from runner.errors import RunnerError
from runner.loader.encode import checksum
from runner.loader.source import Request, Say
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.overlap import WATCHED_ROWS, columns, fields_of, is_name, shared_rows

_PATIENCE_SECONDS = 15
_EVIDENCE, _EVIDENCE_AT_THE_END = 16, 4
"""In how many rows, besides those with its commonest value, a field must agree for that to be no chance."""
_REMEDY = "Seed its shuffles alike on all ranks, or give run.loader lanes=."


def _may_be_the_same_rows(ranks: list[list[list[int]]], names: set[int], evidence: int) -> bool:
    """Whether the ranks agree, row by row, in a field that varies, and differ in none that could name the rows."""
    fields = list(zip(*ranks, strict=False))
    length = min((len(column) for field in fields for column in field), default=0)
    alike = {index for index, field in enumerate(fields) if all(each[:length] == field[0][:length] for each in field)}
    varied = (length - max(Counter(fields[index][0][:length]).values()) for index in alike)
    named = any(len(set(column)) > 1 for index in names - alike if index < len(fields) for column in fields[index])
    return max(varied, default=0) >= evidence and not named


class RankSharing:
    """Its `way` is found from the first rows that the ranks read: `turns` if they are the same, and otherwise `own`.

    In a pass whose way is `unchecked`, the ranks take turns and are not compared.
    """

    def __init__(self, request: Request, say: Say) -> None:
        self._request, self._ranks, self._say, self.rank = request, request.ranks, say, request.rank
        self._place = f"loader {request.name!r}"
        self.way: str | None = None if request.ranks.world_size > 1 else "turns"
        self.together = False
        """Whether all ranks read this loader. One that rank 0 reads alone must not wait for the others."""
        self._checksums: list[int] = []
        self._fields: list[list[int]] = []
        self._names: set[int] = set()
        self._sum = 0
        """Of a row from each chunk that has been read, so that a difference in any is found at the next look."""

    @property
    def stride(self) -> int:
        return 1 if self.way == "own" else self._request.world_size

    def own_rows(self, chunk: list[Any]) -> list[Any]:
        """Each rank takes all of those that are too few to go round, which changes no mean."""
        return chunk[self.rank % self.stride :: self.stride] if len(chunk) >= self.stride else chunk

    def begin_pass(self, number: int) -> None:
        self._checksums, self._fields = [], []
        if self.way not in ("turns", "own"):
            self.way = None
            self.together = self._ranks.world_size > 1 and self._ranks.all_come(self._place, number, _PATIENCE_SECONDS)

    def _is_known_to_split(self) -> bool:
        return any(each.splits_by_rank() for each in libraries_of(self._request.dataset))

    def decide(self, rows: list[Any]) -> None:
        if self.way is not None:
            return
        ranks = self._ranks.gather(self._place, columns(rows)) if self.together else [[]]
        self.way = "own" if self._is_known_to_split() or ranks.count(ranks[0]) < len(ranks) else "turns"
        if self.way == "own" and self._ranks.rank == 0:
            self._say(logging.INFO, "The stream of loader %r splits itself among the ranks, and is not split again.")

    def check_same(self, number: int, start: int, index: int, rows: list[Any], last: bool) -> None:
        """While the ranks take turns: is shown each chunk, from chunk `start` of the pass on."""
        if self.way != "turns" or self._ranks.world_size == 1:
            return
        self._sum = hash((self._sum if index > start else 0, *map(checksum, rows[-1:])))
        if not (last or index.bit_count() <= 1):
            return
        if self._ranks.first_word(f"rows/{self._place}/{number}/{start}/{index}", str(self._sum)) != str(self._sum):
            raise RunnerError(
                f"The ranks read other rows from the stream of {self._place} (pass {number}, by batch {index}),\n"
                f"  and each keeps only its turn of them, so rows would be repeated and lost.\n  {_REMEDY}"
            )

    def note(self, rows: list[Any]) -> None:
        """While each rank reads its own part: is shown each chunk, for `check_apart`."""
        if not self._checksums:
            self._names = {place for row in rows[:1] for place, each in enumerate(fields_of(row)) if is_name(each)}
        if rows := rows[: WATCHED_ROWS - len(self._checksums)]:
            self._checksums += map(checksum, rows)
            pairs = itertools.zip_longest(self._fields, columns(rows), fillvalue=list[int]())
            self._fields = [before + more for before, more in pairs]

    def check_apart(self, last: bool) -> None:
        """On all ranks together."""
        told = self._ranks.gather(self._place, (self._checksums, self._fields, self._names))
        checksums, fields, names = zip(*told, strict=True)
        if any(each.repeats_by_design() for each in libraries_of(self._request.dataset)):
            return
        known = self._is_known_to_split()
        if shared := shared_rows(checksums):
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
