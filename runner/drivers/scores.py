"""Keeps the state of the best rows, by `checkpoint.monitor`."""

import logging
from typing import Any

from runner.checkpoint import layout
from runner.checkpoint.draft import Draft
from runner.checkpoint.monitor import is_misspelt
from runner.drivers.base import Driver
from runner.errors import MisuseError, RunnerError, suggest
from runner.state.settings import Built

log = logging.getLogger("runner")


class Scores:
    def __init__(self, driver: Driver, built: Built) -> None:
        self._driver, self._built, self._hinted = driver, built, False

    def enter(self, row: dict[str, Any]) -> None:
        driver, monitor = self._driver, self._driver.policy.monitor
        if monitor is not None and row.get(monitor) is not None:
            self._compete(monitor, row[monitor])
        elif monitor and monitor not in driver.history.names and not self._hinted and is_misspelt(monitor, row):
            self._hinted = True
            log.warning("checkpoint.monitor is %s, which is not logged so far. %s", monitor, suggest(monitor, row))

    def _compete(self, monitor: str, score: Any) -> None:
        if not isinstance(score, int | float):
            raise MisuseError(f"{monitor} is checkpoint.monitor, so it must be one number, not {score!r}.")
        driver, registry = self._driver, self._driver.state.registry
        about = {"id": driver.context.id, "step": driver.loops.step, "monitor": monitor, "score": float(score)}
        name = driver.checkpoints.rank(float(score), driver.loops.step, driver.history.rows, bool(registry.objects))

        def draft() -> Draft:
            tracked, shares, split = driver.state.capture(complete=False)
            differing = {"ranks": shares} if any(share["differences"] for share in shares) else {}
            built = {"code": driver.context.code, "settings": dict(self._built.settings), "phase": self._built.phase}
            return Draft.of(layout.assemble(tracked, **about, **built, **differing), split)

        if name is not None:
            driver.checkpoints.save_best(name, draft)

    def check_logged(self, needed: bool) -> None:
        monitor, names = self._driver.policy.monitor, self._driver.history.names
        if monitor and monitor not in names:
            message = f"checkpoint.monitor is {monitor}, which was never logged. {suggest(monitor, names)}"
            if needed or is_misspelt(monitor, names):
                raise RunnerError(message)
            log.warning("%s", message)
