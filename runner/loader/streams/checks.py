"""Makes sure that the lanes of a stream are parts of one whole."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from runner.errors import MisuseError
from runner.loader import rereading
from runner.loader.source import Failed, Say
from runner.loader.streams.libraries import libraries_of
from runner.loader.streams.overlap import WATCHED_ROWS, are_copies, columns, row_checksum, shared_rows
from runner.loader.streams.reader import LaneReader
from runner.loader.streams.rows import Recipe
from runner.process.ranks import Ranks

_HOW_TO_SPLIT = "With info = torch.utils.data.get_worker_info(), read files[info.id :: info.num_workers]."
_HOW_TO_SHUFFLE = "Seed a shuffle that comes before the split alike in all lanes, as from info.seed - info.id."
_FIRST_ROWS = 4
_FIRST_LOOK = 16
"""How many rows of each lane are compared before the first batch is given."""
_SEARCHED = 16
"""How many times the compared rows are read to find out whether the data holds some twice."""


def _first_rows(recipe: Recipe) -> list[list[int]]:
    rows = dataclasses.replace(recipe, batch_size=_FIRST_ROWS).rows(0).read()
    return [] if isinstance(rows, Failed) else columns(rows)


def check_same_on_all_ranks(recipe: Recipe, ranks: Ranks) -> None:
    """A stream that also splits itself by rank would lose the other ranks' lanes of each part."""
    place = f"loader {recipe.name!r}"
    first = ranks.gather(place, _first_rows(recipe))
    if first.count(first[0]) == len(first):
        return
    again = ranks.gather(place, _first_rows(recipe))
    # Only a field that is the same each time it is read can tell.
    fields = zip(zip(*first, strict=False), zip(*again, strict=False), strict=False)
    steady = [field for field, second in fields if field == second]
    if first == again or any(field.count(field[0]) < len(field) for field in steady):
        raise MisuseError(
            f"The stream of loader {recipe.name!r} gives other rows on each rank, and its lanes are dealt to the\n"
            "  ranks as well, so rows would be lost. Build it alike on all ranks: take out its own split by rank,\n"
            "  and give its shuffles one seed. Or leave out lanes."
        )
    if not any(len(set(field[0])) > 1 for field in steady):
        raise MisuseError(
            f"The stream of loader {recipe.name!r} gives other rows each time it is read, so the ranks may not have\n"
            "  the same stream, and rows may be lost. Draw from random, np.random or torch, which are seeded for you.\n"
            "  Or leave out lanes."
        )


def _alone(recipe: Recipe, most: int) -> Iterator[Any]:
    """The first rows of the stream when it is not split."""
    source = dataclasses.replace(recipe, lanes=1, batch_size=64).rows(0)
    while not source.drained and source.chunks * 64 < most and isinstance(rows := source.read(), list):
        yield from rereading.counted(rows)


class OverlapCheck:
    """Compares the lanes' first rows, at steps that lie further and further apart. All ranks call it together."""

    def __init__(self, recipe: Recipe, reader: LaneReader, ranks: Ranks, say: Say) -> None:
        self._recipe, self._reader, self._ranks, self._say = recipe, reader, ranks, say
        self._calls = 0
        self._trusted = any(each.repeats_by_design() for each in libraries_of(recipe.stream))

    def step(self, last: bool) -> None:
        self._calls += 1
        recipe, reader = self._recipe, self._reader
        if recipe.lanes == 1 or not (last or self._calls.bit_count() == 1):
            return
        for lane in reader.checksums if self._calls == 1 else ():  # Small batches show too little.
            reader.has(lane, (_FIRST_LOOK - 1) // (recipe.batch_size or 1))
        told = self._ranks.gather(f"loader {recipe.name!r}", (reader.whole, reader.counted, reader.checksums))
        lanes = [checksums for *_, each in told for checksums in each.values() if checksums]
        if not lanes:
            return
        places = sorted(set(lanes[0]).intersection(*lanes))
        heads = [[checksums[place] for place in places] for checksums in lanes]
        if any(whole for whole, *_ in told):
            self._check_whole(heads)
        elif not self._trusted:
            self._check_apart(heads, [list(checksums.values()) for checksums in lanes], any(each[1] for each in told))

    def _check_apart(self, heads: list[list[int]], lanes: list[list[int]], counted: bool) -> None:
        name, shared = self._recipe.name, shared_rows(lanes)
        if len(lanes) == self._recipe.lanes and are_copies(heads):
            raise MisuseError(
                f"The lanes of loader {name!r} give the same rows, as its stream does not split itself.\n"
                f"  {_HOW_TO_SPLIT}\n  {_HOW_TO_SHUFFLE}"
            )
        if shared and not self._are_duplicates(lanes, counted):
            raise MisuseError(
                f"{shared} rows of loader {name!r} have come in several lanes, as its stream does not split itself\n"
                f"  cleanly, so a pass would repeat rows and may lose others.\n  {_HOW_TO_SPLIT}\n  {_HOW_TO_SHUFFLE}\n"
                "  If the files do hold the same rows, give each row its file's name as a field."
            )

    def _are_duplicates(self, lanes: list[list[int]], counted: bool) -> bool:
        """Whether the stream gives these rows as often when it is not split. If so, it is not looked at again."""
        self._trusted = any(each.splits_cleanly() for each in libraries_of(self._recipe.stream))
        missing = {
            value: times for value, times in Counter(m for each in lanes for m in set(each)).items() if times > 1
        }
        for row in () if self._trusted else _alone(self._recipe, _SEARCHED * WATCHED_ROWS * self._recipe.lanes):
            value = row_checksum(row, counted)
            if (times := missing.pop(value, 0)) > 1:
                missing[value] = times - 1
            elif not missing:
                self._trusted = True
                break
        return self._trusted

    def _check_whole(self, heads: list[list[int]]) -> None:
        name = self._recipe.name
        if any(checksums != heads[0] for checksums in heads):
            raise MisuseError(
                f"The stream of loader {name!r} does not split itself, and gives other rows each time it is read, so\n"
                f"  its lanes would overlap. Use lanes=1, or let it split itself.\n  {_HOW_TO_SPLIT}"
            )
        if not self._recipe.whole:
            self._say(
                logging.WARNING,
                "The stream of loader %r does not split itself, so each of the %d lanes reads all of it and keeps its\n"
                f"  own share. {_HOW_TO_SPLIT}",
                self._recipe.lanes,
            )
