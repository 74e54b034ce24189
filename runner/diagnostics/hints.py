"""When to tell the user something: once, or when readings show that loading is slow or leaks."""

import functools
import itertools
import logging
from collections.abc import Mapping

from runner.diagnostics.formats import format_bytes
from runner.spelling import KEY

_MIB = 2**20


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has already logged the same text this way."""
    logging.getLogger("runner").warning("%s", message)


class SlowData:
    """Speaks when two periods in a row were mostly spent waiting for data. One long stall is not enough."""

    PERIOD_SECONDS = 4.5  # Just under the default interval, so that each row is a period.

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None
        self._was_slow = False

    def observe(self, now: float, waited: float) -> str | None:
        """Takes a reading made after a batch has arrived. `waited` is cumulative."""
        if self._start is None:  # The wait for the first batch is start-up.
            self._start = (now, waited)
        seconds = now - self._start[0]
        if seconds < self.PERIOD_SECONDS:
            return None
        share = min((waited - self._start[1]) / seconds, 1.0)
        sustained = self._was_slow and share > 0.5
        self._start, self._was_slow = (now, waited), share > 0.5
        if not sustained:
            return None
        return (
            f"The loop spends {share:.0%} of its time waiting for data. Raise {KEY}loader.num_workers, which does "
            "not change a seeded loader's results, or do less work per sample in the dataset."
        )


class GrowingWorkers:
    """Speaks when workers' memory has risen through all of their recent life.

    A worker's history is cut into five parts, and the lowest reading of each must be above the one before.
    That passes over batches in flight, which come and go, and over single steps, such as opening a file.
    """

    PARTS = 5
    HISTORY = 240
    LEAST_RISE = _MIB // 2
    LEAST_GROWTH = 16 * _MIB

    def __init__(self) -> None:
        self._histories: dict[int, list[int]] = {}

    def observe(self, sizes: Mapping[int, int]) -> str | None:
        """Takes each worker's memory by pid, read after a batch has arrived."""
        # A worker's first reading may fall in its start-up, so it is dropped.
        self._histories = {
            pid: [*self._histories[pid], size][-self.HISTORY :] if pid in self._histories else []
            for pid, size in sizes.items()
        }
        growths = [growth for history in self._histories.values() if (growth := self._growth(history))]
        # Workers do the same work, so a leak shows in more than one, and chance seldom does.
        if not growths or len(growths) < min(2, len(sizes)):
            return None
        return (
            f"The loader workers' private memory keeps growing: by {format_bytes(sum(growths))} so far. "
            "A worker copies each Python object of the dataset that it reads. Keep long lists of records in "
            "runner.loader.SharedList, which all workers share, and check that the dataset caches nothing."
        )

    def _growth(self, history: list[int]) -> int:
        if len(history) < self.PARTS:
            return 0
        edges = [len(history) * part // self.PARTS for part in range(self.PARTS + 1)]
        floors = [min(history[start:end]) for start, end in itertools.pairwise(edges)]
        rises = sorted(after - before for before, after in itertools.pairwise(floors))
        return sum(rises) if rises[0] >= self.LEAST_RISE and sum(rises[:-1]) >= self.LEAST_GROWTH else 0
