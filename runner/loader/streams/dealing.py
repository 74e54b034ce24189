"""Which lane gives which batch on which rank, and when a pass ends."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from runner.loader.streams.tail import Tail
from runner.process.ranks import Ranks


class Readable(Protocol):
    """The lanes that one rank reads. See `LaneReader`."""

    def given(self, lane: int) -> int: ...

    def has(self, lane: int, index: int) -> bool: ...

    def take(self, lane: int) -> Any: ...

    def rows(self, lane: int) -> list[bytes | None]: ...


def lanes_of(rank: int, world_size: int, lanes: int) -> range:
    return range(rank, lanes, world_size)


class Turns:
    """The order of a pass, which all ranks work out alike: every lane's batch 0, every lane's batch 1, and so on.

    A lane that has ended is passed over. The ranks tell each other which have, once for each round.
    """

    def __init__(self, reader: Readable, own: Iterable[int], ranks: Ranks, place: str) -> None:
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

    def _take(self, count: int) -> dict[int, Any]:
        """Those of the next batches that this rank has read, by their place among them."""
        step = [self._planned.popleft() for _ in range(count)]
        return {to: self._reader.take(lane) for to, (lane, rank) in enumerate(step) if rank == self._ranks.rank}

    def _deal(self) -> Any:
        """This rank's batch of the next step. Once a lane has ended, it may be one that another rank has read."""
        ranks = self._ranks
        stays = all(to == self._planned[to][1] for to in range(ranks.world_size))
        read = self._take(ranks.world_size)
        kept = [read.pop(ranks.rank)] if ranks.rank in read else []
        (batch,) = kept if stays else [*kept, *ranks.hand_over(read).values()]
        return batch

    def _tail(self) -> Tail:
        own = {index: lane for index, (lane, rank) in enumerate(self._planned) if rank == self._ranks.rank}
        rows = {lane: iter(self._reader.rows(lane)) for lane in set(own.values())}
        return Tail({index: next(rows[lane]) for index, lane in own.items()}, self._ranks, self._place)

    def steps(
        self,
        collate: Callable[[list[Any]], Any] | None,
        before: Callable[[bool], None],
        leave_out: Callable[[int], None],
        on_sharing: Callable[[], None],
    ) -> Iterator[tuple[Any, bool]]:
        """This rank's batches, each with whether it is the last, which `before` is told before the batch is taken.

        Without `collate`, batches that do not go round are dropped, as `drop_last` asks. `leave_out` is told of any
        that cannot be shared, and `on_sharing` is called if they are.
        """
        count, last = self._ranks.world_size, False
        while not last:
            # All waiting comes before a batch is taken, so that a timeout or an interrupt loses none.
            left = self.left(2 * count)
            tail = self._tail() if collate and left % count else None
            shares = tail is not None and tail.can_be_shared
            if left < count and not shares:
                return
            if tail and not shares:
                leave_out(left - count)
            if shares:
                on_sharing()
            before(last := tail.is_one_step if tail and shares else left < 2 * count)
            if last and shares and tail and collate:
                batch = collate(tail.share())
                self._take(left)
            else:
                batch = self._deal()
                if last:
                    self._take(left - count)
            yield batch, last
