"""How fast a number grows, also if it does so in rare jumps."""

import time
from collections import deque


class Rate:
    def __init__(self, value: float, changes: int) -> None:
        """It goes by the last so many `changes`."""
        self._seen = deque([(time.monotonic(), value)], changes + 1)

    def per_second(self, value: float) -> float | None:
        """The time since the last change counts only once the next is overdue."""
        now, seen = time.monotonic(), self._seen
        if value != seen[-1][1]:
            seen.append((now, value))
        (began, first), (changed, last) = seen[0], seen[-1]
        if last <= first or changed == began:
            return None
        return (last - first) / (max(changed, now - (changed - began) / (len(seen) - 1)) - began)
