"""A run's speed and time left, as `watch` shows them."""

import time
from collections import deque

from runner.directory.record import Pace

_CHANGES_FOR_SPEED, _CHANGES_FOR_TIME_LEFT = 60, 3600
_IDLE_SECONDS, _IDLE_STEPS = 15, 3


class _Rate:
    """How fast a number has grown over its last so many changes, which may be rare."""

    def __init__(self, value: float, changes: int) -> None:
        self._seen = deque([(time.monotonic(), value)], changes + 1)

    def note(self, value: float) -> None:
        if value > self._seen[-1][1]:
            self._seen.append((time.monotonic(), value))

    @property
    def value(self) -> float:
        return self._seen[-1][1]

    @property
    def still_for(self) -> float:
        return time.monotonic() - self._seen[-1][0]

    @property
    def per_second(self) -> float | None:
        (began, first), (changed, last) = self._seen[0], self._seen[-1]
        return (last - first) / (changed - began) if changed > began else None


class Pacer:
    """Is told at least once a second how far a top-level loop is, with the part of its open iteration."""

    def __init__(self, step: int, far: float) -> None:
        self._steps, self._whole = _Rate(step, _CHANGES_FOR_SPEED), _Rate(far, _CHANGES_FOR_TIME_LEFT)
        self._start, self._far = (time.monotonic(), far), far

    def note(self, step: int, count: int, far: float) -> None:
        self._steps.note(step)
        self._whole.note(count)
        self._far = far

    def _seconds_left(self, total: int) -> float | None:
        """By whole iterations once there is one, as only they take in a validation, which makes no steps."""
        whole, (began, first) = self._whole, self._start
        if not (per_second := whole.per_second):
            done = self._far - first
            return round((total - self._far) / done * (time.monotonic() - began), 1) if done > 0 else None
        if whole.still_for > max(_IDLE_SECONDS, _IDLE_STEPS / per_second):
            return None
        return round(max((total - whole.value) / per_second - min(whole.still_for, 1 / per_second), 0), 1)

    def pace(self, total: int | None) -> Pace:
        speed, still = self._steps.per_second, self._steps.still_for
        is_idle = still > max(_IDLE_SECONDS, _IDLE_STEPS / speed if speed else 0)
        return Pace(
            share=round(min(self._far / total, 1), 4) if total else None,
            steps_per_second=float(f"{speed:.4g}") if speed and not is_idle else None,
            seconds_idle=round(still) if is_idle else None,
            seconds_left=self._seconds_left(total) if total else None,
        )
