"""The first NaN or infinity in a logged loss or in the saved weights, and the way back from it."""

import logging
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.contents import CheckpointMeta
from runner.errors import DivergedError
from runner.files import shown
from runner.observers.view import View
from runner.spelling import KEY, PROGRAM

log = logging.getLogger("runner")
_ROWS_UNDER_A_SCALER = 3


def is_loss(name: str) -> bool:
    return "loss" in name.lower() and "scale" not in name.lower()


class Divergence:
    def __init__(self, view: View, folder: Path, stops: bool, report: Callable[..., None]) -> None:
        self.first: dict[str, Any] | None = None
        """Its `step` and its `name`."""
        self.fatal = False
        self._view, self._folder, self._stops, self._report = view, folder, stops, report
        self._streaks: dict[str, list[int]] = {}
        self._text = ""

    def arrive(self, saved: CheckpointMeta | None) -> None:
        self.first = saved.nonfinite if saved else None
        self._report(nonfinite=self.first)
        if self.first is not None and self._stops:
            lasting = [step for step, entry in self._view.checkpoints.catalog.items() if entry.lasting]
            self._say(max((step for step in lasting if step <= self.first["step"]), default=None))

    def row(self, step: int, row: dict[str, Any]) -> None:
        """A gradient scaler skips a step whose loss overflowed, so under one a single such row is no alarm."""
        for name, value in row.items():
            if type(value) is not float or self.first is not None:
                continue
            if math.isfinite(value):
                self._streaks.pop(name, None)
            elif is_loss(name):
                (streak := self._streaks.setdefault(name, [])).append(step)
                if len(streak) >= (_ROWS_UNDER_A_SCALER if self._has_scaler() else 1):
                    self._view.checkpoints.writer.wait()
                    self.found(streak[0], name)

    def _has_scaler(self) -> bool:
        tracked = self._view.state.registry.originals.values()
        return any(isinstance(each, torch.GradScaler) and each.is_enabled() for each in tracked)

    def found(self, step: int, name: str | None) -> dict[str, Any] | None:
        """From the thread that may write checkpoints at the moment. Gives the first."""
        if name is not None and self.first is None:
            self.first = {"step": step, "name": name}
            self._report(nonfinite=self.first)
            self._say(self._view.checkpoints.keep_newest())
        return self.first

    def _say(self, finite: int | None) -> None:
        assert self.first is not None
        way = f"No checkpoint is from before that. {KEY}checkpoint.keep_every=N keeps one every N steps."
        if finite is not None:
            command = f"python {PROGRAM} {shlex.quote(f'{KEY}resume={shown(self._folder)}@{finite}')}"
            way = f"The last finite checkpoint is kept. To go back to it: {command}"
            way += "\n  That repeats the same steps. Add an override, such as a lower learning rate, to go another way."
        self._text = f"{self.first['name']} is NaN or infinite at step {self.first['step']}.\n  {way}"
        self.fatal = self._stops
        if not self._stops:
            log.warning("%s", self._text)

    def check(self) -> None:
        if self.fatal:
            raise DivergedError(self._text)
