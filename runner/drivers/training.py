"""Drives a run that trains: at each boundary it goes on, saves or stops."""

import enum
import logging
from time import monotonic
from typing import Any

from runner.checkpoint.contents import CheckpointMeta
from runner.checkpoint.initial import InitialWeights
from runner.directory.names import FINISHED, LOG, METRICS
from runner.directory.store import RunStore
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.drivers.file_guard import FileGuard
from runner.drivers.listeners import Births, Inheritance, Reseeding
from runner.drivers.proof import Proof
from runner.drivers.resuming import Resuming, find_target
from runner.drivers.rungs import Rungs
from runner.drivers.saving import Saving
from runner.drivers.scores import Scores
from runner.drivers.stops import Stops
from runner.drivers.verdict import judge
from runner.drivers.witness import Witness
from runner.inexact import inexact
from runner.loop.stack import Exit, Loop
from runner.observers.display import Display
from runner.observers.divergence import Divergence
from runner.observers.listener import Listener
from runner.observers.replicas import Replicas
from runner.observers.watchdog import Watchdog
from runner.outputs import own_files
from runner.process.signals import PAUSED
from runner.state.settings import Built

log = logging.getLogger("runner")
_PROOF_SECONDS = 2


class Phase(enum.Enum):
    REPLAYING = enum.auto()
    """From the top of the function to the checkpoint. Nothing is written."""
    PROVING = enum.auto()
    """The iteration after it. Nothing is written until the witness agrees."""
    TRAINING = enum.auto()
    STOPPING = enum.auto()
    """The run has saved, and does one more iteration for the witness."""


class Training(Driver):
    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context, writes=context.ranks.rank == 0)
        self.artifact_folders, self._signals = [setup.folder], context.signals
        self.state.changes.on_cut = self._gradient_is_cut
        built, replicas = Built(self.state.registry), Replicas(self)
        self._rungs = rungs = Rungs(self)
        self._stops, self._witness, self._guard = Stops(self, rungs), Witness(self), FileGuard(self)
        self._scores = Scores(self, built, rungs.best_starts_afresh)
        self._divergence = Divergence(self, setup.folder, context.stops_on_nan, context.report)
        self._display = Display(self, setup.folder, context.sample_every, context.report, context.ownership.loss)
        self.saving = Saving(self, built, self._scores, self._divergence, replicas.compare, self._witness, rungs)
        self.live_since: float | None = None
        """When this process began to do new work."""

        target = find_target(self)
        self.resumed, self.phase = target is not None, Phase.REPLAYING if target else Phase.TRAINING
        self._resuming = Resuming(self, built, self._guard, target, self._jumped, self._arrived) if target else None
        self._proof: Proof | None = None
        self.initial = InitialWeights(context.init_from, optional=self.resumed, storage=setup.storage, ranks=self.ranks)

        self._listeners: list[Listener] = [self._scores, Reseeding(self), self.saving, Births(self), self._display]
        self._listeners.append(rungs)
        if target and not self.is_own(target.meta):
            self._listeners.append(Inheritance(self, target.meta.step))
        if self.ranks.world_size > 1:
            self._listeners.append(replicas)
        if context.hang_seconds is not None or context.sample_every is not None:
            self._listeners.append(Watchdog(self, setup.folder / LOG, context.hang_seconds, self._signals))

    # The main path: a loop begins, passes a boundary after each iteration, and ends.

    def enter(self, loop: Loop) -> None:
        self.stepping.check_is_closed("A loop of the run began")
        new, is_top = self._enter_state(loop), len(loop.key) == 1
        if self.context.probe:
            loop.limit = self.context.probe.limit(self, loop)
            loop.measure()
        if is_top:
            self.state.frozen_parameters.enter(hints=self.saves)
        for listener in self._listeners:
            listener.enter(loop, new)
        if is_top and (self.saves or self.replaying):
            self.state.changes.begin()
        if self._resuming and self.replaying:
            self._resuming.enter(loop)
        elif is_top:
            self._go_live(None)
        self._stops.defer(self.saves and not self.replaying)
        self._stand(loop, was_moved=True)

    def boundary(self, loop: Loop) -> None:
        self.write_posted()
        self._end_iteration()
        for listener in self._listeners:
            listener.iterated(loop)
        replaying = self.replaying
        stop, save = self._stops.at_boundary(loop, not replaying and self.saving.is_due(loop))
        if stop and (replaying or loop.more):
            self._stop(stop)
        elif self._resuming and replaying:
            self._resuming.boundary(loop)
        elif loop.more:
            self.saving.save() if save else self.saving.rehearse()
        if replaying or loop.more:
            self._stand(loop, was_moved=replaying)

    def leave(self, loop: Loop, how: Exit) -> None:
        is_top, is_whole = len(loop.key) == 1, how is not Exit.ERROR
        try:
            if is_whole:
                self.write_posted()
            self._hear_witness() if is_whole else self._witness.drop()
            if self._resuming and self.replaying:
                self._resuming.leave(loop, how)
                self._probe(loop, may_kill=False)
            self.loops.note_end(loop, how, trained=not is_top or not is_whole or self.saving.trains())
            for listener in self._listeners:
                listener.leave(loop, how)
            if is_whole and self.phase is Phase.TRAINING:
                self._save_at_end(loop, how)
            if is_whole:
                self._scores.below_loop(loop)
        finally:
            self.state.changes.leave()
            if is_top:
                self._display.end()
                self._stops.defer(saves=False)

    def _end_iteration(self) -> None:
        self._hear_witness()
        self.stepping.check_is_closed("An iteration ended")
        self._divergence.check()

    def _stand(self, loop: Loop, was_moved: bool) -> None:
        if was_moved and self.ranks.world_size > 1:
            self._stops.at_boundary(loop, save=False)
        self._probe(loop, may_kill=not was_moved)
        for listener in self._listeners:
            listener.stand(loop, was_moved)

    def _save_at_end(self, loop: Loop, how: Exit) -> None:
        """A top-level loop's end is always saved. An inner one's is a boundary like any other."""
        is_top, loop.more = len(loop.key) == 1, False
        self._end_iteration()
        stop, is_due = self._stops.at_end(loop, self.ranks.rank == 0 and self.saving.is_due(loop))
        # The checkpoint of a loop with no iteration would take the name of the one before it.
        if loop.position != self.saving.position and (loop.count > 0 or loop.key == (0,)):
            if is_top or stop:
                self.saving.save_now()
            elif is_due:
                self.saving.save()
            if how is not Exit.UNSEEN:
                self._probe(loop, may_kill=True)
        if stop and (is_top or loop.count):
            self._signals.stop(stop)

    def _probe(self, loop: Loop, may_kill: bool) -> None:
        probe = self.context.probe
        if probe and not self.replaying and probe.boundary(self, loop) and may_kill:
            self.saving.save_now()
            probe.kill()

    # From one phase to the next.

    def _jumped(self, saved: CheckpointMeta) -> None:
        self.saving.jumped(saved)
        self._scores.jumped(saved)

    def _arrived(self, saved: CheckpointMeta, hints: list[str]) -> None:
        self.phase, self._signals.deferred = Phase.PROVING, True
        self.saving.arrived(saved)
        self._rungs.arrived(saved.rungs if self.is_own(saved) else {})
        if self._rungs.pauses:  # It was killed while it paused, perhaps before it had linked the checkpoint.
            self._go_live(saved)
            self._signals.stop(PAUSED)
        self._proof = Proof(self, self._witness, saved, hints)
        if self._proof.may_refuse:
            self.history.held = []
            self._display.begin()
        else:
            self._end_proof()
        self._stops.defer(self.saves)

    def _hear_witness(self) -> None:
        """One iteration after a save, or after a resume has arrived."""
        if self._witness.step is None or self.loops.step <= self._witness.step:
            return
        if self._proof and self._witness.expected:
            self._proof.decide()
        else:
            self.saving.cost += self._witness.record()
        self._after_witness()

    def _after_witness(self) -> None:
        if self.phase is Phase.PROVING:
            self._end_proof()
        elif self.phase is Phase.STOPPING:
            self._signals.stop(self._signals.number)

    def _end_proof(self) -> None:
        assert self._resuming and self._proof
        self.phase, held = Phase.TRAINING, self.history.held or []
        self._resuming.close()
        self._go_live(self._proof.saved)
        for step, row in held:
            self._divergence.row(step, row)

    def _go_live(self, saved: CheckpointMeta | None) -> None:
        """From here on the run writes."""
        if not self.history.opened:
            self.ranks.most("the start of the loop")
        if self.loops.phases:  # What `overwrite=true` replaces stays whole until a loop begins.
            self.context.commit()
        if not self.history.opened:
            self.checkpoints.rewind(saved)
            if self.ranks.rank == 0:
                store = RunStore(self.setup.folder)
                if saved is None:
                    store.make_room(METRICS)
                store.keep(METRICS)
            info = {"name": self.context.name, "uid": self.context.uid, "config": self.setup.config}
            self.history.open(dir=self.setup.folder, step=self.loops.step, **info)
            self.live_since, self._stops.first_step = monotonic(), saved.step if saved else self.loops.step
            self._divergence.arrive(saved)
            self._divergence.check()
        if self.loops.open:
            self._display.begin()

    def _stop(self, number: int) -> None:
        if self.phase is not Phase.TRAINING:  # All that it has done is saved.
            self._signals.stop(number)
        self._signals.number = number
        is_slow = self.saving.last_stretch >= _PROOF_SECONDS
        self.saving.save_now()
        if self.ranks.most("a stop", is_slow or self._witness.step is None)[0]:
            self._signals.stop(number)
        self.phase, self._signals.saved = Phase.STOPPING, True
        if self.ranks.world_size == 1:  # What a write or a removal has done might not bear being done again.
            self._guard.interrupt = lambda: None if self._signals.raised else self._signals.stop(number)

    # What the experiment and the launcher call.

    @property
    def replaying(self) -> bool:
        return self.phase is Phase.REPLAYING

    @property
    def passing(self) -> bool:
        loops = self.loops.open
        return bool(self._resuming and self.replaying and loops and self._resuming.restores(loops[-1]))

    @property
    def _is_resuming(self) -> bool:
        return self.phase in (Phase.REPLAYING, Phase.PROVING)

    @property
    def repeating(self) -> bool:
        return self._is_resuming and self.loops.phases > 0

    @property
    def saves(self) -> bool:
        return self.saving.enabled

    def _gradient_is_cut(self, name: str) -> None:
        fault = f"{name} was saved with an autograd graph, which no checkpoint holds, and a gradient flows into it"
        judge(self, [fault])

    def begin(self) -> None:
        self._guard.watch(self.saves)
        self._scores.watch()
        if self._resuming:
            self._resuming.begin()

    def before_artifact(self, name: str) -> bool:
        if self._is_resuming:
            own_files.keep_artifact(self.setup.folder, name)
        return self._is_resuming

    def _settle(self, returned: bool = False) -> None:
        if self._signals.raised:
            self._signals.stop(self._signals.number)
        self.loops.settle(returned)
        if self._witness.step is None:  # The experiment has caught an exception that ended the iteration.
            self._after_witness()
        self.saving.save_if_cut_short()

    def settle(self) -> None:
        self._settle()
        self.write_posted()

    def stop(self) -> None:
        self._settle()
        if not self.replaying:  # A replay has stopped for this call before.
            self._stops.ask()

    def write_row(self, values: dict[str, Any]) -> dict[str, Any]:
        """Keeps the state too, if the row is among the best. A replay's rows are there already."""
        if (row := self._row(values)) and self.phase is not Phase.STOPPING:
            if self.phase is Phase.TRAINING and not self.history.opened:
                self._go_live(None)
            self._scores.before_row(row)
            row = self.history.append(self.loops.step, row)
            if self.phase is Phase.TRAINING:
                self._divergence.row(self.loops.step, row)
                self._divergence.check()
            self._scores.after_row(row)
            if not self.replaying:
                self._rungs.row(row)
        return row

    def load_best(self) -> None:
        self.settle()
        if self.phase is Phase.STOPPING:  # The best may be a row that was not written.
            self._signals.stop(self._signals.number)
        self._scores.load_best()

    def finish(self) -> None:
        self._settle(returned=True)
        if self._resuming and self.replaying:
            raise self._resuming.lost()
        for listener in self._listeners:
            listener.finish()
        self._go_live(None)
        self.context.commit()
        self.log({})
        for name in self.state.changes.never_written():
            inexact(f"The code above the loop gave {name} other values on a resume.")
        if not self.loops.phases and self.state.registry.objects:
            if self.history.rows > 2:
                log.warning("There was no run.epochs or run.steps loop, so a stop would have lost all progress.")
            self.saving.save_now()
        if not self.verifying:  # It cuts the loops short.
            self._scores.check_logged()
        self.history.flush()
        self.history.sync()
        self.checkpoints.flush(last=True)
        self._display.report()

    def tidy(self) -> None:
        scoring = {key[0] for key, ended in self.loops.ended.items() if len(key) == 1 and not ended.trained}
        self.checkpoints.finish(scoring, resumable=not self.context.id)
        self._witness.forget()
        if not self.context.id and self.loops.phases:
            (self.setup.folder / FINISHED).touch()

    def close(self, status: str) -> None:
        self._guard.watch(False)
        for listener in reversed(self._listeners):
            listener.close()
        if self._resuming and self._is_resuming:
            self._resuming.close()
        super().close(status)
