"""Which lane gives which batch on which rank, and when a pass ends."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from runner.loader.lanes.reader import LaneReader
from runner.process.ranks import Ranks


def lanes_of(rank: int, world_size: int, lanes: int) -> range:
    return range(rank, lanes, world_size)


class Turns:
    """The order of a pass, which all ranks work out alike: every lane's batch 0, every lane's batch 1, and so on.

    A lane that has ended is passed over. The ranks tell each other which have, once for each round.
    """

    def __init__(self, reader: LaneReader, own: Iterable[int], ranks: Ranks, place: str) -> None:
        self._reader, self._own, self._ranks, self._place = reader, list(own), ranks, place
        self._planned: deque[tuple[int, int]] = deque()
        going = [reader.given(lane) for lane in self._own if reader.has(lane, reader.given(lane))]
        self.round = min((given for each in ranks.gather(place, going) for given in each), default=0)
        """The next to be planned."""
        self._over = False

    def left(self, most: int) -> int:
        """How many batches are left in the pass, up to `most`."""
        while len(self._planned) < most and not self._over:
            reader, index = self._reader, self.round
            going = [lane for lane in self._own if reader.has(lane, max(index, reader.given(lane)))]
            due = [lane for lane in going if reader.given(lane) <= index]
            told = self._ranks.gather(self._place, (due, bool(going)))
            self._planned += sorted((lane, rank) for rank, (lanes, _) in enumerate(told) for lane in lanes)
            self._over, self.round = not any(goes_on for _, goes_on in told), index + 1
        return min(len(self._planned), most)

    def take(self, count: int) -> list[tuple[int, int]]:
        """The lanes of the next batches, each with the rank that reads it."""
        return [self._planned.popleft() for _ in range(self.left(count))]


def deal(reader: LaneReader, turns: Turns, ranks: Ranks) -> Any:
    """This rank's batch of the next step. Once a lane has ended, it may be one that another rank has read."""
    step = turns.take(ranks.world_size)
    read = {to: reader.take(lane) for to, (lane, rank) in enumerate(step) if rank == ranks.rank}
    if all(to == rank for to, (_, rank) in enumerate(step)):
        return read[ranks.rank]
    kept = [read.pop(ranks.rank)] if ranks.rank in read else []
    (batch,) = [*kept, *ranks.hand_over(read).values()]
    return batch
