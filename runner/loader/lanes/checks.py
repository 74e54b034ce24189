"""Makes sure that the lanes of a stream are parts of one whole."""

import dataclasses
import logging

from runner.errors import MisuseError
from runner.loader import libraries
from runner.loader.lanes.reader import LaneReader
from runner.loader.lanes.rows import Recipe, Rows
from runner.loader.overlap import are_copies, shared_rows
from runner.loader.source import Say
from runner.process.ranks import Ranks

_HOW_TO_SPLIT = "With info = torch.utils.data.get_worker_info(), read files[info.id :: info.num_workers]."
_HOW_TO_SHUFFLE = "Seed a shuffle that comes before the split alike in all lanes, as from info.seed - info.id."
_FIRST_ROWS = 4
_FIRST_LOOK = 16
"""How many rows of each lane are compared before the first batch is given."""


def _first_rows(recipe: Recipe) -> int:
    rows = Rows(dataclasses.replace(recipe, batch_size=_FIRST_ROWS), 0)
    rows.read()
    return rows.check


def check_same_on_all_ranks(recipe: Recipe, ranks: Ranks, say: Say) -> None:
    """A stream that also splits itself by rank would lose the other ranks' lanes of each part."""
    place, mine = f"loader {recipe.name!r}", _first_rows(recipe)
    if len(set(ranks.gather(place, mine))) == 1:
        return
    if all(ranks.gather(place, _first_rows(recipe) == mine)):
        raise MisuseError(
            f"The stream of loader {recipe.name!r} gives other rows on each rank, and its lanes are dealt to the\n"
            "  ranks as well, so rows would be lost. Build it alike on all ranks: take out its own split by rank,\n"
            "  and give its shuffles one seed. Or leave out lanes."
        )
    say(
        logging.WARNING,
        "The stream of loader %r gives other rows each time it is read, so the run is not exact, and rows are lost\n"
        "  if it also splits itself by rank. Draw from random, np.random or torch, which are seeded for you.",
    )


class Watch:
    """Compares the lanes' first rows, at steps that lie further and further apart. All ranks call it together."""

    def __init__(self, recipe: Recipe, reader: LaneReader, ranks: Ranks, say: Say) -> None:
        self._recipe, self._reader, self._ranks, self._say = recipe, reader, ranks, say
        self._calls = 0

    def step(self, last: bool) -> None:
        self._calls += 1
        recipe, reader = self._recipe, self._reader
        if recipe.lanes == 1 or not (last or self._calls.bit_count() == 1):
            return
        for lane in reader.marks if self._calls == 1 else ():  # Small batches show too little.
            reader.has(lane, (_FIRST_LOOK - 1) // (recipe.batch_size or 1))
        told = self._ranks.gather(f"loader {recipe.name!r}", (reader.whole, reader.marks))
        lanes = [marks for _, each in told for marks in each.values() if marks]
        if not lanes:
            return
        places = sorted(set(lanes[0]).intersection(*lanes))
        heads = [[marks[place] for place in places] for marks in lanes]
        if any(whole for whole, _ in told):
            self._check_whole(heads)
        elif not libraries.repeats_by_design(recipe.stream):
            self._check_apart(heads, [list(marks.values()) for marks in lanes])

    def _check_apart(self, heads: list[list[int]], lanes: list[list[int]]) -> None:
        shared = shared_rows(lanes)
        if (len(lanes) == self._recipe.lanes and are_copies(heads)) or 2 * shared > len(set().union(*lanes)):
            raise MisuseError(
                f"The lanes of loader {self._recipe.name!r} give the same rows, as its stream does not split itself.\n"
                f"  {_HOW_TO_SPLIT}\n  {_HOW_TO_SHUFFLE}"
            )
        if shared:
            self._say(
                logging.WARNING,
                "Several lanes of loader %r give the same rows, so a pass repeats some and may lose others.\n"
                f"  {_HOW_TO_SHUFFLE}",
            )

    def _check_whole(self, heads: list[list[int]]) -> None:
        name = self._recipe.name
        if any(marks != heads[0] for marks in heads):
            raise MisuseError(
                f"The stream of loader {name!r} does not split itself, and gives other rows each time it is read, so\n"
                f"  its lanes would overlap. Use lanes=1, or let it split itself.\n  {_HOW_TO_SPLIT}"
            )
        self._say(
            logging.WARNING,
            "The stream of loader %r does not split itself, so each of the %d lanes reads all of it and keeps its own\n"
            f"  share. {_HOW_TO_SPLIT}",
            self._recipe.lanes,
        )
