"""Rows as plain lines, for a pipe or a log."""

import time
from collections.abc import Container, Hashable
from typing import Any, NamedTuple

from runner.results.live.board import Row

_SHORTEST_PAUSE, _LONGEST_PAUSE = 10.0, 300.0


def describe(row: Row) -> str:
    """All but the run and its settings."""
    facts = [row.status, row.progress, row.speed, row.left and f"{row.left} left", row.card, row.metrics]
    return ", ".join(filter(None, facts))


class _Printed(NamedTuple):
    row: Row
    at: float
    since: float


class Lines:
    """A run gets a line for a new status and for its first metrics. The rest come more seldom the longer it runs."""

    def __init__(self) -> None:
        self._printed: dict[Hashable, _Printed] = {}

    def is_due(self, key: Hashable, row: Row) -> bool:
        now, last = time.monotonic(), self._printed.get(key)
        is_news = last is None or row.status != last.row.status or bool(row.metrics and not last.row.metrics)
        if last and not is_news:
            pause = min(max(_SHORTEST_PAUSE, (now - last.since) / 10), _LONGEST_PAUSE)
            if now - last.at < pause or (row.progress, row.metrics) == (last.row.progress, last.row.metrics):
                return False
        self._printed[key] = _Printed(row, now, last.since if last and not is_news else now)
        return True

    def gone(self, keys: Container[Any]) -> list[Row]:
        """Forgets all but these, and gives the last rows of the others."""
        return [self._printed.pop(key).row for key in list(self._printed) if key not in keys]
