"""What a person sees of a run: its banner, its progress, its system figures and its line in `ls`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from runner.diagnostics.model import describe_model
from runner.diagnostics.sampler import Sampler
from runner.directory.names import SYSTEM
from runner.logger import format_values
from runner.loop.stack import Loop
from runner.observers.listener import Listener
from runner.observers.progress import Progress
from runner.observers.view import View
from runner.outputs.means import combine

log = logging.getLogger("runner")


class Display(Listener):
    def __init__(
        self,
        view: View,
        folder: Path,
        sample_every: float | None,
        report: Callable[..., None],
        lost: Callable[[], object],
    ) -> None:
        self._view, self._folder, self._sample_every, self._report = view, folder, sample_every, report
        self._lost = lost
        self._sampler: Sampler | None = None
        self._progress: Progress | None = None
        self._standing: dict[str, Any] = {}
        self._unit: str | None = None

    def enter(self, loop: Loop, new: list[str]) -> None:
        """A loop inside the first epoch changes what a step is. A run that is killed now must have said so."""
        if self._progress is not None and self._view.loops.unit != self._unit:
            self.report()

    def begin(self) -> None:
        """When a top-level loop begins, or a resume has arrived in one."""
        view = self._view
        if view.ranks.rank:
            return
        if self._sample_every is not None and self._sampler is None:
            self._banner()
            self._sampler = Sampler(self._folder / SYSTEM, self._counters, view.device, self._sample_every, self._lost)
            self._sampler.start()
        self._progress = Progress(view.loops, self._values, self.report)
        self.report()

    def end(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.close()
            self.report()

    def close(self) -> None:
        self.end()
        if self._sampler is not None:
            self._sampler.stop()

    def report(self) -> None:
        """Updates `run.json`. A loop that scores after the training does not take its place there."""
        view, loops = self._view, self._view.loops
        top, best, position = loops.open[:1], view.checkpoints.best, loops.summary()
        ended = loops.ended.get(top[0].key) if top else None
        if top and position and (ended is None or ended.trained or not self._standing):
            flat = top[0].total is not None and not top[0].outer_at and len(position) == 1
            total = loops.step - top[0].count + (top[0].total or 0) if flat else None
            standing = {"step": loops.step, "total": total, "unit": loops.unit, "position": position}
            if ended is not None:
                self._standing = standing | {"phases": top[0].key[0] + 1}
        else:
            standing = {"step": loops.step} | self._standing
        goal = {"monitor": view.policy.monitor, "mode": view.policy.mode}
        progress, self._unit = self._progress, loops.unit
        self._report(**standing, pace=progress and progress.pace, best={**goal, **best[0]} if best else None)

    def _banner(self) -> None:
        if workers := self._view.loaders.workers:
            log.info("workers  %s", format_values(workers))
        for name, value in self._view.state.registry.objects.items():
            if isinstance(value, nn.Module):
                log.info("%s", describe_model(name, value))

    def _counters(self) -> tuple[int, int, float]:
        usage = self._view.loaders.usage
        return self._view.loops.step, usage.samples, usage.waited

    def _values(self) -> str:
        state = self._view.state
        means = [state.means, *list(self._view.stepping.means.values())]
        shown = state.history.latest | combine([(each.recent(), {}) for each in means])
        return format_values({key: value for key, value in shown.items() if isinstance(value, float)})
