"""Drives a run that trains: resumes it, and at each boundary goes on, saves or stops."""

import logging
import math
from time import monotonic
from typing import Any

import torch

from runner.checkpoint import layout
from runner.checkpoint.initial import InitialWeights
from runner.checkpoint.monitor import is_misspelt
from runner.checkpoint.storage import Payload
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError, SaveError, suggest
from runner.loop import frames
from runner.observers.watch import Watch
from runner.seeding import derive, seed_everything
from runner.state import modules, settings

log = logging.getLogger("runner")


class Training(Driver):
    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context, writes=context.ranks.rank == 0)
        self.folder, self.registry, self.artifact_folders = setup.folder, self.state.registry, [setup.folder]
        self._found = self._find()
        self.resumed = self._found is not None
        self.initial = InitialWeights(context.init_from, optional=self.resumed)
        self._settings: settings.Settings = {}
        self._watch: Watch | None = None
        self._ended = self._capped = self._hinted = False
        self._muted: list[dict[str, Any]] = []
        self._variables: list[str] = []

    def _find(self, before: float = math.inf) -> Payload | None:
        def usable(saved: dict[str, Any]) -> bool:
            return bool(saved["loop"] and saved["step"] < before and not (saved["provisional"] and self._is_own(saved)))

        found = self.checkpoints.find(usable)
        if len(set(self.ranks.gather("the start", found and found["_runner"]["step"]))) > 1:
            raise RunnerError(f"The ranks see different checkpoints in {self.folder}. Put it on a shared filesystem.")
        if found and len(found["_runner"]["ranks"]) != self.ranks.world_size:
            count = len(found["_runner"]["ranks"])
            raise RunnerError(
                f"{self.folder} was saved by {count} rank(s), and cannot go on exactly with {self.ranks.world_size}.\n"
                f"  Run it with {count}, start a new run from its weights with init_from=PATH, or use overwrite=true."
            )
        return found

    def _is_own(self, saved: dict[str, Any]) -> bool:
        """Whether this run wrote a checkpoint, rather than its parent."""
        return bool(saved["id"] == self.context.id)

    @property
    def _saves(self) -> bool:
        return bool(self.registry.objects and self.policy.keep_last)

    def enter(self, code: frames.LoopCode) -> int:
        loops, probe, total = self.loops, self.context.probe, self.loops.total or 0
        self._enter(total, code)
        self._saved_at, self._second = monotonic(), loops.step + 1
        end = min(total, probe.limit(self)) if probe else total
        self._capped, self._changed = end < total, not self.resumed or loops.step < end
        if probe:
            probe.boundary(self, code.frame)
        self.context.signals.deferred = self._saves or self.ranks.world_size > 1
        self._reseeds = self.device.type == "cuda" and modules.has_rnn_dropout(self.registry.originals.values())
        self._reseed_cudnn()
        return end

    def _reseed_cudnn(self) -> None:
        if self._reseeds:
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(self.device), self.device)

    def boundary(self) -> None:
        signals, step, saves = self.context.signals, self.loops.step, self._saves
        save = saves and self.policy.due(step, monotonic() - self._saved_at, self.checkpoints.cost)
        stop, save = self.ranks.most("the end of an iteration", signals.number, save and self.ranks.rank == 0)  # type: ignore[assignment]
        if stop:
            signals.number = stop
            self.save_now(provisional=False)
            signals.stop(stop)
        if save:
            self._save(provisional=False)
            self._saved_at = monotonic()
        elif saves and step == self._second:  # The optimizer has its state by now.
            self._check_variables()
            if self.ranks.rank == 0:
                self.checkpoints.writer.rehearse(self.registry.capture())
        self._probe()
        self._reseed_cudnn()

    def _probe(self) -> None:
        probe, code = self.context.probe, self.loops.code
        if probe and code and probe.boundary(self, code.frame):
            if not self._ended:
                self.save_now(provisional=False)
            probe.kill()

    def leave(self, early: bool) -> None:
        # Only running an iteration again repeats its `break`, or gives values to what the code below reads.
        code, signals, self._ended = self.loops.code, self.context.signals, True
        self.ranks.most("the end of the loop")
        if early or self._changed:
            self.save_now(provisional=early or bool(code and code.leaks_locals()))
        self._stop_watching()
        signals.deferred = self.ranks.world_size > 1
        if not early and self._changed:
            self._probe()
        if not early and (stop := self.ranks.most("the end of the loop", signals.number)[0]):
            signals.stop(stop)

    def _enter(self, total: int, code: frames.LoopCode) -> None:
        self.registry.seal()
        self.registry.capture()  # What a checkpoint cannot hold should stop the run now, not at its first save.
        self._settings = settings.read_settings(self.registry)
        variables = frames.local_variables(code.frame)
        held = [name for name, value in self.registry.objects.items() if variables.get(name) is value]
        self._variables = [name for name in held if name in code.assigned and code.may_read(name)]
        found, self._found = self._found, None
        saved = found["_runner"] if found else None
        at_end = saved and saved["step"] == total and self._is_own(saved)
        if at_end and code.leaks_locals():
            found = self._find(before=total)  # The code below the loop has been edited to read its variables.
            saved, self.resumed = found["_runner"] if found else None, found is not None
        if found and saved:
            self._restore(found, total)
        reseed = saved is not None and saved["seed"] != self.setup.seed
        if reseed or (saved is None and self.ranks.rank):  # Ranks build one model, and then draw apart.
            seed_everything(derive(self.setup.seed, self.ranks.rank, self.loops.step) % 2**63)
        self._open(saved)
        for row in () if saved else self._muted:
            self.log(row)
        if self.ranks.rank == 0:
            self._watch = Watch(
                self, self.folder, self.context.sample_every, self.ranks.world_size, variables, self.report
            )
            self.report()

    def _open(self, saved: dict[str, Any] | None) -> None:
        """Makes the folder what it was at a checkpoint, or at the very start."""
        if self.history.opened:
            return
        self.ranks.most("the start of the loop")
        self.context.commit()
        self.checkpoints.rewind(saved)
        info = {"name": self.context.name, "uid": self.context.uid, "config": self.setup.config}
        self.history.open(saved and saved["history"], dir=self.folder, step=self.loops.step, **info)

    def _restore(self, payload: Payload, total: int) -> None:
        saved, tracked = payload["_runner"], layout.tracked_in(payload)
        members = self.state.own_share(tracked, saved["ranks"])
        self.registry.check_names(tracked)
        self.loops.step = saved["step"]
        if self.loops.step > total or (self.loops.step == total and not self._is_own(saved)):
            raise RunnerError(
                f"The checkpoint is at {self.loops.unit} {self.loops.step} and the loop ends at {total}, so the new\n"
                "  settings would train nothing. Make the loop longer too, or leave out resume= to train from the start."
            )
        if saved["unit"] != self.loops.unit:
            raise RunnerError(
                f"The checkpoint counts {saved['unit']}s, and the loop now counts {self.loops.unit}s.\n"
                "  Start a new run from its weights with init_from=PATH."
            )
        if self._is_own(saved) and saved["code"] == self.context.code:
            self.registry.restore(tracked)
        else:
            settings.NewSettings(self.registry, saved["settings"], self._settings).restore(tracked)
        if saved["monitor"] != [self.policy.monitor, self.policy.mode]:
            saved["best"] = []
        self.state.restore_members(members)
        if self.loops.step == total and not self.context.id:  # With no launcher, nothing compares the settings.
            log.warning("%s is at the loop's end, so nothing is trained. To start anew, use a new folder.", self.folder)
        else:
            log.info("Resuming at %s %d of %d", self.loops.unit, self.loops.step, total)

    def _check_variables(self) -> None:
        if self.loops.code is None or not self._variables or self.context.probe:
            return
        variables = frames.local_variables(self.loops.code.frame)
        for name in self._variables:
            if variables.get(name, self.registry.objects[name]) is not self.registry.objects[name]:
                raise MisuseError(
                    f"{name} was bound to a new object inside the loop, and the checkpoint would hold the old one.\n"
                    "  Change it in place, or make and track both above the loop, or keep a tensor in run.state."
                )

    def _save(self, provisional: bool) -> None:
        self._check_variables()
        tracked, shares = self.state.capture()
        if self.ranks.rank:
            return
        payload = layout.assemble(
            tracked,
            id=self.context.id,
            code=self.context.code,
            seed=self.setup.seed,
            step=self.loops.step,
            unit=self.loops.unit,
            loop=self.loops.unit is not None,
            provisional=provisional,
            monitor=[self.policy.monitor, self.policy.mode],
            history=self.history.state_dict(),
            settings=self._settings,
            ranks=shares,
        )
        try:
            self.history.flush()
        except SaveError as error:  # The checkpoint would count rows that are not there.
            self.checkpoints.writer.wait()
            self.checkpoints.writer.error = error
            return
        self.checkpoints.save(payload, before=self.history.sync, last=self._ended)

    def save_now(self, provisional: bool) -> None:
        if not self._saves:
            return
        signals = self.context.signals
        signals.saving = True
        try:
            self._save(provisional)
            self.checkpoints.writer.wait()
            if self.ranks.most("the end of a save", self.checkpoints.writer.error is not None)[0]:
                raise self.checkpoints.writer.failure("the last state")
            self.report()
        finally:
            signals.saving = False

    def _settle(self) -> None:
        if self.context.signals.raised:
            self.context.signals.stop(self.context.signals.number)
        self.loops.settle()

    def log(self, values: dict[str, Any]) -> dict[str, Any]:
        """Writes one row, and keeps the state if the row is among the best."""
        self._settle()
        row = self._row(values)
        if not row or self._found is not None:  # On a resume, what is logged above the loop is already there.
            self._muted += [row] if row else []
            return row
        self._open(None)
        self.history.append(self.loops.step, row)
        monitor = self.policy.monitor
        if monitor in row and row[str(monitor)] is not None:
            self._compete(str(monitor), row[str(monitor)])
        elif monitor and monitor not in self.history.names and not self._hinted and is_misspelt(monitor, row):
            self._hinted = True
            log.warning("checkpoint.monitor is %s, which is not logged so far. %s", monitor, suggest(monitor, row))
        return row

    def _compete(self, monitor: str, score: Any) -> None:
        if not isinstance(score, int | float):
            raise MisuseError(f"{monitor} is checkpoint.monitor, so it must be one number, not {score!r}.")
        name = self.checkpoints.rank(float(score), self.loops.step, self.history.rows, keep=bool(self.registry.objects))
        if name is not None:
            tracked = self.registry.capture(gradients=False)
            self.checkpoints.save_best(
                name,
                layout.assemble(tracked, id=self.context.id, step=self.loops.step, monitor=monitor, score=float(score)),
            )

    def load_best(self) -> None:
        self._settle()
        if self._found is not None:
            return
        self.checkpoints.flush()
        self.ranks.most("run.load_best")
        name = self.checkpoints.best[0]["file"] if self.checkpoints.best else None
        if name is None:
            self._check_monitor(needed=True)
        self._restore_best(name)

    def _check_monitor(self, needed: bool) -> None:
        monitor, names = self.policy.monitor, self.history.names
        if monitor and monitor not in names and self._ended and not self._capped:
            message = f"checkpoint.monitor is {monitor}, which was never logged. {suggest(monitor, names)}"
            if needed or is_misspelt(monitor, names):
                raise RunnerError(message)
            log.warning("%s", message)

    def finish(self) -> None:
        """After the experiment's function has returned."""
        self._settle()
        self.loops.settle(returned=True)
        if self._found is not None:
            raise RunnerError(
                f"{self.folder} has a checkpoint, but the experiment ran no loop to restore it into.\n"
                "  Loop over run.epochs or run.steps, or start again with overwrite=true."
            )
        self._open(None)
        self.log({})
        if not self._ended:
            if self.registry.objects and self.history.rows > 2:
                log.warning("There was no run.epochs or run.steps loop, so a stop would have lost all progress.")
            self._ended, self.loops.unit = True, None
            self.save_now(provisional=True)
        self._check_monitor(needed=False)
        self.history.flush()
        self.history.sync()
        self.checkpoints.flush()
        self.report()

    def report(self) -> None:
        best = self.checkpoints.best
        goal = {"monitor": self.policy.monitor, "mode": self.policy.mode}
        self.context.report(
            step=self.loops.step, total=self.loops.total, unit=self.loops.unit, best=goal | best[0] if best else None
        )

    def close(self, status: str) -> None:
        self._stop_watching()
        super().close(status)

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
