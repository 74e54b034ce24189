"""A run's monitored score at the rungs of a search, and whether it is to pause at one."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from runner.directory.record import RUNGS, Rung
from runner.drivers.base import Driver
from runner.files import strict
from runner.loop.stack import Loop
from runner.observers.divergence import is_loss
from runner.observers.listener import Listener
from runner.state.weights import weights_version

_ROUNDING = 1e-9
_GROWTH = 3


@dataclass
class _Saved:
    passed: list[Rung] = field(default_factory=list)
    earlier_bests: list[float] = field(default_factory=list)
    """Of the models before the one that trains now, as in the folds of a cross-validation."""
    has_diverged: bool = False


class Rungs(Listener):
    """Every run notes them, so a search can also use one that was trained by its own command."""

    def __init__(self, driver: Driver) -> None:
        self.pauses = False
        self._driver, self._now, self._untrained = driver, _Saved(), list[int]()

    def _digests(self) -> list[int]:
        return [digest for _, digest in weights_version(self._driver.state.registry) or ()]

    def enter(self, loop: Loop, new: list[str]) -> None:
        if loop.key == (0,) and self._driver.policy.monitor is not None and (loop.total or math.inf) <= RUNGS[0]:
            self._untrained = self._digests()

    def _has_trained(self) -> bool:
        """A score from the top of the first iteration says nothing about the settings."""
        return (
            self._driver.loops.open[0].position != (0, 0) or not self._untrained or self._untrained != self._digests()
        )

    def _reached(self) -> tuple[float, int]:
        """The share of the top-level loop, of which the first inner loop counts in part, and the run's steps.

        The iteration under way is taken as done, unless its loops are yet to begin.
        """
        loops, step = self._driver.loops.open, self._driver.loops.step
        if not loops or not loops[0].total:
            return 0.0, step
        is_done = loops[-1].under_way and bool(loops[-1].inner or not loops[-1].expects_loops)
        part = float(is_done or len(loops) > 1)
        if len(loops) > 1 and loops[1].key[-1] == 0:
            part = (loops[1].count + loops[1].under_way) / loops[1].total if loops[1].total else 0.0
        return (loops[0].count + part) / loops[0].total, step + (is_done and step == loops[-1].began_at)

    def row(self, row: dict[str, Any]) -> None:
        """A rung lies at the first score from its share of the loop on, and from three times the last one's steps."""
        now, monitor = self._now, self._driver.policy.monitor
        if monitor is None or len(now.passed) == len(RUNGS):
            return
        if losses := [value for name, value in row.items() if type(value) is float and is_loss(name)]:
            now.has_diverged = not all(map(math.isfinite, losses))
        if not isinstance(score := row.get(monitor), int | float):
            return
        share, step = self._reached()
        is_due = 1 / RUNGS[len(now.passed)] - _ROUNDING <= share < 1 - _ROUNDING
        if is_due and step >= _GROWTH * (now.passed[-1]["step"] if now.passed else 0) and self._has_trained():
            best = self._driver.checkpoints.best
            is_sound = best and math.isfinite(score) and not now.has_diverged
            mean = statistics.fmean([*now.earlier_bests, best[0]["score"]]) if is_sound else math.nan
            now.passed.append(Rung(step=step, score=strict(mean)))
            self._report()

    def best_starts_afresh(self, earlier: float) -> None:
        self._now.earlier_bests.append(earlier)
        self._report()

    def _report(self) -> None:
        context, now = self._driver.context, self._now
        self.pauses = context.rung is not None and context.rung < len(now.passed)
        context.report(rungs=list(now.passed), earlier_bests=strict(now.earlier_bests))

    def stored(self) -> dict[str, Any]:
        return asdict(self._now)

    def arrived(self, stored: dict[str, Any]) -> None:
        self._now = _Saved(**stored)
        self._report()
