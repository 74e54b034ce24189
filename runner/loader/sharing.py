"""How ranks share a stream that has no lanes: each takes its turn of the rows, unless the stream splits itself."""

import logging
from collections.abc import Iterator
from typing import Any

from runner.errors import RunnerError
from runner.loader import libraries
from runner.loader.frozen import checksum
from runner.loader.overlap import WATCHED_ROWS, fields_of, is_name, shared_rows
from runner.loader.source import Request, Say

Reader = Iterator[tuple[Any, bool]]
_PATIENCE_SECONDS = 15
_REMEDY = "Seed its shuffles alike on all ranks, or give run.loader lanes=."


def _columns(rows: list[Any]) -> list[tuple[list[int], bool]]:
    """The checksums of each field of the rows, and whether it could name them, as a number or a text does."""
    return [
        (list(map(checksum, column)), all(map(is_name, column)) and len(set(column)) > 1)
        for column in zip(*map(fields_of, rows), strict=False)
    ]


def _may_be_the_same_rows(ranks: list[list[tuple[list[int], bool]]]) -> bool:
    """Whether the ranks agree in a field that varies, and differ in none that could name the rows."""
    fields = [(each[0][0], each[0][1], each.count(each[0]) == len(each)) for each in zip(*ranks, strict=False)]
    agree = any(alike and len(set(marks)) > 1 for marks, _, alike in fields)
    return agree and not any(names and not alike for _, names, alike in fields)


class Sharing:
    """Its `way` is found from the first rows that the ranks read:

    `turns` if they are the same, `own` if each rank has its own, and `unsure`, which takes turns too, if only some
    of their fields differ, as under an augmentation that is seeded by rank. So does `untold`, for a pass that
    an earlier release began.
    """

    def __init__(self, request: Request, say: Say) -> None:
        self._request, self._ranks, self._say = request, request.ranks, say
        self._place = f"loader {request.name!r}"
        self.way: str | None = None if request.ranks.world_size > 1 else "turns"
        self.together = False
        """Whether all ranks read this loader. One that rank 0 reads alone must not wait for the others."""
        self._marks: list[int] = []
        self._sum = 0
        """Of a row from each chunk that has been read, so that a difference in any is found at the next look."""

    @property
    def stride(self) -> int:
        return 1 if self.way == "own" else self._request.world_size

    def meet(self, number: int) -> None:
        if self.way in (None, "untold"):
            self.way = None
            self.together = self._ranks.all_come(self._place, number, _PATIENCE_SECONDS)

    def decide(self, rows: list[Any]) -> None:
        known = libraries.splits_by_rank(self._request.dataset)
        ranks = self._ranks.gather(self._place, _columns(rows)) if self.together else [[]]
        if not known and all(columns == ranks[0] for columns in ranks):
            self.way = "turns"
        elif not known and _may_be_the_same_rows(ranks):
            self.way = "unsure"
            self._say(
                logging.WARNING,
                "The first rows of loader %r differ between ranks in some fields only. They are taken for the same\n"
                "  rows, and each rank keeps its turn of them. If the stream splits itself by rank, rows are lost:\n"
                "  take that split out.",
            )
        else:
            self.way = "own"
            if self._ranks.rank == 0:
                self._say(
                    logging.INFO, "The stream of loader %r splits itself among the ranks, and is not split again."
                )

    def see(self, number: int, start: int, index: int, rows: list[Any], last: bool) -> None:
        """Is shown each chunk that this rank reads, from chunk `start` of the pass on."""
        if self.way == "own":
            self._marks = self._marks if index else []
            self._marks += map(checksum, rows[: WATCHED_ROWS - len(self._marks)])
        elif self.way == "turns" and self._ranks.world_size > 1:
            self._sum = hash((self._sum if index > start else 0, *map(checksum, rows[-1:])))
            if not (last or index.bit_count() <= 1):
                return
            if self._ranks.first_word(f"rows/{self._place}/{number}/{start}/{index}", str(self._sum)) != str(self._sum):
                raise RunnerError(
                    f"The ranks read other rows from the stream of {self._place} (pass {number}, by batch {index}),\n"
                    f"  and each keeps only its turn of them, so rows would be repeated and lost.\n  {_REMEDY}"
                )

    def in_step(self, reader: Reader) -> Reader:
        """Ends the pass on all ranks when one of them has no more, since the others would wait for it."""
        if self.way != "own" or not self.together:
            yield from reader
            return
        for count, (batch, last) in enumerate(reader, 1):
            (ended,) = self._ranks.most(self._place, last)
            if ended or count.bit_count() == 1:
                self._check_apart()
            # Reading to the end leaves a stream with state ready for its next pass.
            if ended and (left := sum(1 for _ in reader)):
                message = (
                    "Loader %r leaves out %d batch(es) on rank %d, since another rank's part of the stream has ended.\n"
                    "  With lanes= the ranks share them."
                )
                self._say(logging.WARNING, message, left, self._ranks.rank)
            yield batch, bool(ended)

    def _check_apart(self) -> None:
        shared = shared_rows(self._ranks.gather(self._place, self._marks))
        if shared and not libraries.repeats_by_design(self._request.dataset):
            raise RunnerError(
                f"The ranks read the stream of {self._place} in different orders: {shared} rows have come on several\n"
                f"  of them, so a pass would repeat rows. {_REMEDY}"
            )
