"""A run's monitored score at the rungs of a search, and whether it is to pause at one."""

import math
from typing import Any

from runner.directory.record import RUNGS, Rung
from runner.drivers.base import Driver
from runner.files import strict

_ROUNDING = 1e-9


class Rungs:
    """Every run notes them, so a search can also use one that was trained by its own command."""

    def __init__(self, driver: Driver) -> None:
        self.passed: list[Rung] = []
        self.pauses = False
        self._driver = driver

    def _share(self) -> float:
        """Of the top-level loop, once the iteration under way has ended. Its first inner loop counts in part."""
        loops = self._driver.loops.open
        if not loops or not loops[0].total:
            return 0.0
        part = float(loops[0].under_way)
        if len(loops) > 1 and loops[1].key[-1] == 0:
            part = (loops[1].count + loops[1].under_way) / loops[1].total if loops[1].total else 0.0
        return min((loops[0].count + part) / loops[0].total, 1.0)

    def row(self, row: dict[str, Any]) -> None:
        """A rung lies at the first score that is logged at its share of the loop, or later. It has the best so far."""
        score = row.get(self._driver.policy.monitor or "")
        if len(self.passed) < len(RUNGS) and isinstance(score, int | float):
            share, best = self._share(), self._driver.checkpoints.best
            score = best[0]["score"] if best and math.isfinite(score) else score
            rung = Rung(share=share, step=self._driver.loops.step, score=strict(float(score)))
            if new := [rung for each in RUNGS[len(self.passed) :] if share + _ROUNDING >= 1 / each]:
                self.take([*self.passed, *new])

    def take(self, passed: list[Rung]) -> None:
        context, self.passed = self._driver.context, passed
        self.pauses = context.rung is not None and context.rung < len(passed) and passed[context.rung]["share"] < 1
        context.report(rungs=passed)

    def stored(self) -> list[Rung]:
        """Copies, since a checkpoint's record cannot hold one dict twice."""
        return [each.copy() for each in self.passed]
