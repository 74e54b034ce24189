"""The last batches of a pass, which are too few to go round the ranks: their rows are shared out anew."""

import itertools
import logging
from typing import Any

from runner.errors import RunnerError
from runner.loader.encode import decode, encode
from runner.loader.source import Failed, Request, Say, attempt
from runner.loader.streams.libraries import libraries_of
from runner.process.ranks import Ranks


def kept(rows: list[Any]) -> bytes | None:
    """A batch's rows, safe from what collating does to them. None if they could not go to another rank."""
    encoded = attempt(encode, rows)
    return None if type(encoded) is Failed else encoded


def leave_out(request: Request, say: Say, count: int) -> None:
    """For last batches that cannot be shared. Only from a shuffled stream is it not the same ones in every pass."""
    if not (request.shuffle or any(each.shuffles() for each in libraries_of(request.dataset))):
        raise RunnerError(
            f"The last {count} batch(es) of loader {request.name!r} do not go round the {request.world_size} ranks, "
            "and cannot be split, so their rows would be lost.\n"
            "  Yield single rows that can be pickled, and give run.loader a batch_size: the ranks then share them.\n"
            "  Or give it drop_last=True to leave them out."
        )
    if request.rank == 0:
        message = "Loader %r leaves out the last %d batch(es) of a shuffled pass, which do not go round the %d ranks."
        say(logging.INFO, message, count, request.world_size)


class Tail:
    """`own` has the rows of the batches that this rank has read, by their place among those that are left."""

    def __init__(self, own: dict[int, bytes | None], ranks: Ranks, place: str) -> None:
        self._ranks = ranks
        self._rows: dict[int, list[Any]] = {index: decode(rows) if rows else [] for index, rows in own.items()}
        told = ranks.gather(place, [(index, len(rows)) for index, rows in self._rows.items()])
        self._sizes = [size for _, size in sorted(itertools.chain(*told))]
        self.can_be_shared = all(self._sizes)
        self.is_one_step = sum(self._sizes[ranks.world_size :]) < ranks.world_size
        """If not, the rows that a usual step leaves are enough for another."""

    def share(self) -> list[Any]:
        """This rank's rows. A pass that has fewer than there are ranks is read whole by each, which changes no mean."""
        count, starts = self._ranks.world_size, [0, *itertools.accumulate(self._sizes)]
        total, parcels = starts[-1], dict[int, list[Any]]()
        for index, rows in self._rows.items():
            for place, row in enumerate(rows, starts[index]):
                for rank in [place * count // total] if total >= count else range(count):
                    parcels.setdefault(rank, []).append((place, row))
        came = self._ranks.hand_over({rank: encode(rows) for rank, rows in parcels.items()})
        placed = dict(pair for rows in came.values() for pair in decode(rows))
        return [placed[place] for place in sorted(placed)]
