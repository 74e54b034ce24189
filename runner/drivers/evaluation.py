"""Drives the experiment's function past its training, on one checkpoint. Changes nothing that the run stored."""

from typing import Any

from runner.checkpoint import layout
from runner.checkpoint.initial import InitialWeights
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.errors import RunnerError
from runner.loop.frames import LoopCode
from runner.outputs.means import combine


class Evaluation(Driver):
    def __init__(self, setup: Setup, context: Context, wanted: str) -> None:
        """`wanted` is `best`, `latest` or a step."""
        super().__init__(setup, context, writes=False)
        self.resumed, self.initial = True, InitialWeights(None, optional=True)
        self.artifact_folders = [setup.folder / "eval", setup.folder]
        self.metrics: dict[str, Any] = {}
        self._wanted, self._payload, self._restored = wanted, self.checkpoints.choose(wanted), False
        self._from_training: dict[str, Any] = {}

    def enter(self, code: LoopCode) -> int:
        saved, tracked = self._payload["_runner"], layout.tracked_in(self._payload)
        self.state.registry.seal()
        members = self.state.own_share(tracked, saved["ranks"])
        self.state.registry.check_names(tracked)
        self.state.registry.restore(tracked)
        self.state.restore_members(members)
        self._from_training = combine([(members["means"], {})])
        self.loops.step, self._restored = saved["step"], True
        self.load_best()
        return self.loops.step

    def boundary(self) -> None:
        pass

    def leave(self, early: bool) -> None:
        pass

    def log(self, values: dict[str, Any]) -> dict[str, Any]:
        row = self._row(values)
        if self._restored:
            self.metrics |= dict(item for item in row.items() if item not in self._from_training.items())
        return row

    def load_best(self) -> None:
        saved = self._payload["_runner"]
        if self._restored and self._wanted == "best":
            same = saved["monitor"] == [self.policy.monitor, self.policy.mode]
            self._restore_best(saved["best"][0]["file"] if saved["best"] and same else None)

    def finish(self) -> None:
        if not self._restored:
            raise RunnerError(
                f"{self.setup.folder} has a checkpoint, but the experiment ran no loop to restore it into."
            )
        self.log({})
