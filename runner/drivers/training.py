"""Drives a run that trains: at each boundary it goes on, saves or stops."""

import functools
import logging
import time
from time import monotonic
from typing import Any

from runner.checkpoint.initial import InitialWeights
from runner.directory.names import FINISHED, LOG, METRICS
from runner.directory.store import RunStore
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.drivers.file_guard import FileGuard
from runner.drivers.resuming import Resuming, find_target
from runner.drivers.saving import Saving
from runner.drivers.scores import Scores
from runner.drivers.verdict import goes_on, judge
from runner.drivers.witness import Witness
from runner.errors import RunnerError
from runner.inexact import inexact, is_marked
from runner.inputs import audit
from runner.loop.stack import Exit, Loop
from runner.observers.display import Display
from runner.observers.divergence import Divergence
from runner.observers.mistakes import Mistakes
from runner.observers.replicas import Replicas
from runner.observers.watchdog import Watchdog
from runner.outputs import own_files
from runner.process.signals import ASKED, TIMED
from runner.seeding import derive, seed_everything
from runner.state import modules
from runner.state.entries import Tracked
from runner.state.registry import NAMESPACE
from runner.state.settings import Built, NewSettings

log = logging.getLogger("runner")
_PROOF_SECONDS = 2


class Training(Driver):
    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context, writes=context.ranks.rank == 0)
        self.artifact_folders, self._signals = [setup.folder], context.signals
        self._built, self._mistakes = Built(self.state.registry), Mistakes()
        self._replicas = Replicas(self)
        self._scores = Scores(self, self._built)
        self._witness, self._guard = Witness(self), FileGuard(self)
        self.state.changes.on_cut = self._gradient_is_cut
        self._divergence = Divergence(self, setup.folder, context.stops_on_nan, context.report)
        self.saving = Saving(self, self._built, self._scores, self._divergence, self._replicas.compare, self._witness)
        self._display = Display(self, setup.folder, context.sample_every, context.report, context.hold.loss)
        target = find_target(self)
        if target:
            self.prepare_for(target)
        self._resuming = (
            Resuming(self, self._built, self._guard, target, self._jumped, self._arrived) if target else None
        )
        self.resumed = target is not None
        self._on_trial: tuple[Resuming, dict[str, Any]] | None = None
        """A resume that has arrived, and writes nothing until its witness agrees."""
        self._excuse: str | None = None
        """Why it may disagree."""
        self._hints: list[str] = []
        self._stopping = 0
        """The signal for which the run has saved. It does one more iteration, for the witness."""
        self.initial = InitialWeights(context.init_from, optional=self.resumed, storage=setup.storage, ranks=self.ranks)
        self.live_since: float | None = None
        """When this process began to do new work."""
        self._stop_asked_in: list[Loop] | None = None
        """The innermost loop when `run.stop` was called, if there was one."""
        self._inherited_step = target["_runner"]["step"] if target and not self.is_own(target["_runner"]) else None
        """For a child run that has trained nothing yet, where its parent was."""
        self._reseeds = self._cut_short = self._rehearsed = self._timed_out = False
        limit, self._first_step = getattr(self.policy, "stop_after_seconds", None), 0
        self._deadline = None if limit is None or context.probe else monotonic() + limit - (time.time() - context.began)
        watches = context.hang_seconds is not None or context.sample_every is not None
        self._watchdog = Watchdog(self, setup.folder / LOG, context.hang_seconds, self._signals) if watches else None

    @property
    def repeating(self) -> bool:
        return (self._resuming or self._on_trial) is not None and self.loops.phases > 0

    def begin(self) -> None:
        audit.guard = self._guard if self.saves else None
        if self.policy.monitor is not None and self.policy.keep_best and self.ranks.rank == 0:
            self._scores.resets.watch()
        if self._resuming:
            self._resuming.begin()

    def before_artifact(self, name: str) -> None:
        if self._resuming or self._on_trial:
            own_files.keep_artifact(self.setup.folder, name)

    @property
    def saves(self) -> bool:
        return self.saving.enabled

    def _gradient_is_cut(self, name: str) -> None:
        judge(
            self, [f"{name} was saved with an autograd graph, which no checkpoint holds, and a gradient flows into it"]
        )

    def enter(self, loop: Loop) -> None:
        registry, probe = self.state.registry, self.context.probe
        if self.stepping.open is not None:
            self.stepping.refuse("A loop of the run began")
        if len(loop.key) == 1 and loop.key[0]:
            self._built.end_phase()
        if new := self._enter_state(loop):
            self._built.note(new, copies=self._resuming is not None)
            self._scores.notice_new_model()
            self._reseeds = self.device.type == "cuda" and modules.has_rnn_dropout(registry.originals.values())
        if probe:
            loop.limit = probe.limit(self, loop)
            loop.measure()
        if len(loop.key) == 1:
            self.state.frozen.enter(hints=self.saves)
        self._scores.enter_loop(loop)
        if loop.key == (0,) and self.ranks.rank and not self.stepping.used:  # They build one model, and draw apart.
            seed_everything(derive(self.setup.seed, self.ranks.rank, 0) % 2**63)
        self.saving.enter(loop)
        self._mistakes.enter(loop)
        self._replicas.enter(loop, replaying=self._resuming is not None)
        if len(loop.key) == 1 and (self.saves or self._resuming):
            self.state.changes.begin()
        if self._resuming:
            self._resuming.enter(loop)
        elif len(loop.key) == 1:
            self._go_live(None)
        self._defer_signals()
        self._stand(loop)

    def _stand(self, loop: Loop) -> None:
        """After a loop has begun, or a resume may have moved it."""
        if self.ranks.world_size > 1:
            self._agree(loop, save=False)
        if self.context.probe and not self._resuming:
            self.context.probe.boundary(self, loop)
        if self._reseeds:
            modules.reseed_cudnn(self.device)

    def _defer_signals(self, leaving: bool = False) -> None:
        """One rank alone stops at once where there is nothing to save."""
        signals = self._signals
        signals.saves = not leaving and self.saving.enabled and not self._resuming
        signals.deferred = signals.saves or self.ranks.world_size > 1 or signals.raised

    def _jumped(self, saved: dict[str, Any]) -> None:
        self.saving.jumped(saved)
        self._scores.jumped(saved)

    def _arrived(self, saved: dict[str, Any]) -> None:
        assert self._resuming is not None
        self._on_trial, self._hints = (self._resuming, saved), self._resuming.hints
        self._resuming, self._signals.deferred = None, True
        self.saving.arrived(saved)
        self._witness.expect(saved)
        is_own, doubts = saved["id"] == self.context.id, saved.get("doubts") and self._hints
        if self._witness.expected:
            self._excuse = self._excuse_for(saved)
        elif self.ranks.most("a resume", bool(doubts))[0]:
            hint = next(each for own in self.ranks.gather("a resume", self._hints) for each in own)
            judge(self, [f"The checkpoint has no witness, and {hint}"], excuse=self._excuse_for(saved))
        elif is_own and (self.loops.open[-1].more or len(self.loops.open) > 1):
            log.info("That checkpoint has no witness, so this resume is not proved")
        if self._witness.expected and self._excuse is None and not goes_on(self):
            self.history.held = []
            self._display.begin() if self.ranks.rank == 0 else None
        else:
            self._end_trial()
        self._defer_signals()

    def _excuse_for(self, saved: dict[str, Any]) -> str | None:
        if not self.is_same_code(saved):
            return ", under code or settings that may have changed"
        if self._witness.expected and self._witness.has_other_threads:
            return ", on another number of threads"
        return "" if self.ranks.most("a resume", is_marked())[0] else None

    def _end_trial(self) -> None:
        if self._on_trial:
            (resuming, saved), self._on_trial, held = self._on_trial, None, self.history.held or []
            resuming.close()
            self._go_live(saved)
            for step, row in held:
                self._divergence.row(step, row)

    def _hear_witness(self) -> None:
        """One iteration after a save, or after a resume has arrived."""
        witness, step, began = self._witness, self._witness.step, monotonic()
        if step is None or self.loops.step <= step:
            return
        if witness.expected is None:
            witness.record()
            self.saving.cost += monotonic() - began
        elif other := witness.differences():
            fault = f"Step {step} was repeated, and gave another result in {', '.join(other[:4])}"
            judge(self, [fault], self._hints, self._excuse if self._excuse is not None else "" if is_marked() else None)
        else:
            log.info("The resume is proved: step %d was repeated, and gave the same bits", step)
        self._end_trial()
        if self._stopping:
            self._signals.stop(self._stopping)

    def _save_and_stop(self, number: int) -> None:
        self._signals.number = number
        is_slow = self.saving.last_stretch >= _PROOF_SECONDS
        self.saving.save_now()
        if self.ranks.most("a stop", is_slow or self._witness.step is None)[0]:
            self._signals.stop(number)
        self._stopping, self._signals.saved = number, True
        if self.ranks.world_size == 1:  # What a write or a removal has done might not bear being done again.
            self._guard.interrupt = lambda: None if self._signals.raised else self._signals.stop(number)

    def _go_live(self, saved: dict[str, Any] | None) -> None:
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
            self.live_since, self._first_step = monotonic(), saved["step"] if saved else self.loops.step
            self._divergence.arrive(saved)
            self._divergence.check()
        if self.loops.open and self.ranks.rank == 0:
            self._display.begin()

    def _check_iteration(self) -> None:
        """At its end."""
        if self.stepping.open is not None:
            self.stepping.refuse("An iteration ended")
        self._divergence.check()
        is_late = self._deadline is not None and monotonic() > self._deadline and not self._resuming
        if is_late and self.loops.step > self._first_step and self.ranks.rank == 0:
            self._timed_out = True

    def _own_stop(self, loop: Loop) -> int:
        return ASKED if self._is_asked(loop) else TIMED * self._timed_out

    def boundary(self, loop: Loop) -> None:
        if self._witness.step is not None:
            self._hear_witness()
        if self.stepping.open is not None or self._divergence.fatal or self._deadline is not None:
            self._check_iteration()
        if loop.outer_at or loop.count == 1 or self.state.registry.born_inside or self.loaders.born_inside:
            self._end_iteration(loop)
        save = not self._resuming and self.saving.is_due(loop)
        if self.ranks.world_size > 1:
            stop, save = self._agree(loop, save)
            if not self._resuming:
                self._replicas.boundary()
        else:
            stop = self._signals.number or (
                (self._stop_asked_in is not None or self._timed_out) and self._own_stop(loop)
            )
        if self._resuming:
            if stop:
                self._signals.stop(stop)
            self._resuming.boundary(loop)
            self._stand(loop)
        elif loop.more:
            if stop:
                self._save_and_stop(stop)
                save, self._rehearsed = False, True
            if save:
                self.saving.save()
            elif not self._rehearsed:  # The optimizer has its state by now.
                self.saving.rehearse()
            self._rehearsed = True
            if self.context.probe:
                self._probe(loop)
            if self._reseeds:
                modules.reseed_cudnn(self.device)

    def _end_iteration(self, loop: Loop) -> None:
        registry = self.state.registry
        born = registry.born_in(loop.key)
        self._mistakes.end_iteration(loop, born)
        if born:
            registry.let_go(set(born).intersection(*self.ranks.gather("an iteration's end", registry.abandoned(born))))
        if self.loaders.born_inside:
            self.loaders.end_iteration(loop.position, loop.clock)
        if loop.inner and loop.more:
            self.loops.forget_all_but(self.saving.way())

    def _is_asked(self, loop: Loop) -> bool:
        asked = self._stop_asked_in
        return asked is not None and all(each is loop or each not in self.loops.open for each in asked)

    def _agree(self, loop: Loop, save: bool) -> tuple[int, bool]:
        """One decision for all ranks: the signal to stop for, and whether to save. A loop goes on for the longest."""
        own = loop.more and loop.feed.has(loop.count)
        flags = self._signals.number, self._own_stop(loop), save and self.ranks.rank == 0, own, not own
        number, asked, saves, more, idle = self.ranks.most(f"a boundary of loop {loop.key}", *flags)
        loop.more, loop.everywhere = bool(more), min(loop.everywhere, loop.count) if idle else loop.everywhere
        return number or asked, bool(saves)

    def leave(self, loop: Loop, how: Exit) -> None:
        top = len(loop.key) == 1
        try:
            if how is Exit.ERROR:
                self._witness.drop()
            elif self._witness.step is not None:
                self._hear_witness()
            if self._resuming:
                self._resuming.leave(loop, how)
                if self.context.probe and not self._resuming:
                    self.context.probe.boundary(self, loop)
            trained = not top or how is Exit.ERROR or self.saving.trains()
            self.loops.note_end(loop, how, trained)
            if how is not Exit.ERROR:
                self._scores.leave_loop(loop)
            if top and not self._resuming:
                self._cut_short = how is Exit.ERROR
                if trained and self.loops.step != self._inherited_step:
                    self._inherited_step = None
            if how is not Exit.ERROR and not (self._resuming or self._on_trial or self._stopping):
                self._save_at_end(loop, how)
            if how is not Exit.ERROR:
                self._scores.below_loop(loop)
        finally:
            self.state.changes.leave()
            if top:
                self._display.end()
                self._defer_signals(leaving=True)

    def _save_at_end(self, loop: Loop, how: Exit) -> None:
        """A top-level loop's end is always saved. An inner one's is a boundary like any other."""
        top, loop.more = len(loop.key) == 1, False
        self._check_iteration()
        flags = self._signals.number, self._own_stop(loop), self.ranks.rank == 0 and self.saving.is_due(loop)
        number, asked, due = self.ranks.most(f"the end of loop {loop.key}", *flags)
        # The checkpoint of a loop with no iteration would take the name of the one before it.
        moved = loop.position != self.saving.position and (loop.count > 0 or loop.key == (0,))
        if top and not self.saving.enabled:  # A save compares them.
            self._replicas.compare()
        if moved and (top or number or asked):
            self.saving.save_now()
        elif moved and due:
            self.saving.save()
        if moved and how is not Exit.UNSEEN:
            self._probe(loop)
        if (number or asked) and (top or loop.count):
            self._signals.stop(number or asked)

    def _probe(self, loop: Loop) -> None:
        probe = self.context.probe
        if probe and probe.boundary(self, loop):
            self.saving.save_now()
            probe.kill()

    def stop(self) -> None:
        self._settle()
        if not self._resuming and self._stop_asked_in is None:  # A replay has stopped for this call before.
            self._stop_asked_in = self.loops.open[-1:]

    def _settle(self, returned: bool = False) -> None:
        if self._signals.raised:
            self._signals.stop(self._signals.number)
        self.loops.settle(returned)
        if self._witness.step is None:  # The experiment has caught an exception that ended the iteration.
            self._end_trial()
            self._signals.stop(self._stopping) if self._stopping else None
        if self._cut_short and not self.loops.open:
            self._cut_short = False
            self.saving.save_unfinished()

    def log(self, values: dict[str, Any]) -> dict[str, Any]:
        """Writes one row, and keeps the state if the row is among the best. A replay's rows are there already."""
        self._settle()
        if (row := self._row(values)) and not self._stopping:
            is_live = not self._resuming and not self._on_trial
            if is_live and not self.history.opened:
                self._go_live(None)
            if self.policy.monitor in row:
                self.state.changes.look(self.loops.here, thorough=False)
                self._scores.notice_new_model()
            row = self.history.append(self.loops.step, row)
            if is_live:
                self._divergence.row(self.loops.step, row)
                self._divergence.check()
            self._scores.enter(row)
        return row

    def load_best(self) -> None:
        self._settle()
        if self._stopping:  # The best may be a row that was not written.
            self._signals.stop(self._stopping)
        self.checkpoints.flush()
        self.ranks.most("run.load_best")
        name = self.checkpoints.best_file
        if name is not None:
            with self._scores.loading_best():
                self._restore_best(name)
        elif self.policy.keep_best and not self._resuming and not self.verifying:
            self._scores.refuse_lack_of_best()

    def _check_best(self, name: str, best: Tracked) -> None:
        self._scores.check_is_of_this_model(name, best)
        self._scores.check_is_since_reset(name)

    def _restore_objects(self, saved: Tracked, names: list[str], about: dict[str, Any]) -> None:
        """A best state from before the settings were changed must not bring the old ones back."""
        if about.get("settings") and not self.is_same_code(about):
            built, own = self._built.in_phase(about["phase"]), [n for n in names if not n.startswith(NAMESPACE)]
            settings = NewSettings(self.state.registry, built, about["settings"], own, quiet=True)
            settings.restore(saved, functools.partial(self.state.restore_best, saved, own))
        else:
            super()._restore_objects(saved, names, about)

    def finish(self) -> None:
        self._settle(returned=True)
        if self._resuming:
            raise self._resuming.lost()
        if self._inherited_step is not None:
            raise RunnerError(
                "The parent had done all of its training, so the new settings would train nothing.\n"
                "  Make a loop longer too, or leave out resume= to train from the start."
            )
        self._go_live(None)
        self.context.commit()
        self.log({})
        for name in self.state.changes.never_written():
            inexact(f"The code above the loop gave {name} other values on a resume.")
        if not self.loops.phases:
            if self.state.registry.objects and self.history.rows > 2:
                log.warning("There was no run.epochs or run.steps loop, so a stop would have lost all progress.")
            self.saving.save_now() if self.state.registry.objects else None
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
        audit.guard = None
        if self._watchdog is not None:
            self._watchdog.close()
        self._scores.resets.close()
        self._display.close()
        if resuming := self._resuming or (self._on_trial and self._on_trial[0]):
            resuming.close()
        super().close(status)
