"""Drives a run that trains: at each boundary it goes on, saves or stops."""

import logging
import time
from collections.abc import Sequence
from time import monotonic
from typing import Any

from runner.checkpoint.initial import InitialWeights
from runner.directory.names import FINISHED, LOG, METRICS
from runner.directory.store import RunStore
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.drivers.resuming import Resuming, find_target
from runner.drivers.saving import Saving
from runner.drivers.scores import Scores
from runner.errors import RunnerError
from runner.loop.stack import Exit, Loop
from runner.observers.check.checker import Checker
from runner.observers.check.exactness import Exactness
from runner.observers.display import Display
from runner.observers.divergence import Divergence
from runner.observers.mistakes import Mistakes
from runner.observers.replicas import Replicas
from runner.observers.watchdog import Watchdog
from runner.outputs import own_files
from runner.process.signals import ASKED, TIMED
from runner.seeding import derive, seed_everything
from runner.state import modules
from runner.state.rank_differences import Tracked
from runner.state.settings import Built, NewSettings

log = logging.getLogger("runner")


class Training(Driver):
    def __init__(self, setup: Setup, context: Context) -> None:
        super().__init__(setup, context, writes=context.ranks.rank == 0)
        self.artifact_folders, self._signals = [setup.folder], context.signals
        self._built, self._mistakes = Built(self.state.registry), Mistakes(self)
        self._replicas = Replicas(self)
        self._scores = Scores(self, self._built)
        self._checker = Checker(self, setup.maker, enabled=self.ranks.rank == 0 and self.policy.keep_last > 0)
        self._exactness = Exactness(self._checker)
        self.state.registry.on_cut = self._exactness.cut
        self._divergence = Divergence(self, setup.folder, context.stops_on_nan, context.report)
        self.saving = Saving(
            self, self._built, self._scores, self._divergence, self._check_state, self._checker.at_save
        )
        self._display = Display(self, setup.folder, context.sample_every, context.report, context.hold.loss)
        target = find_target(self)
        if target:
            self.prepare_for(target)
        self._resuming = Resuming(self, self._built, target, self._jumped, self._arrived) if target else None
        self.resumed = target is not None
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
        return self._resuming is not None and self.loops.phases > 0

    def begin(self) -> None:
        if self.policy.monitor is not None and self.policy.keep_best and self.ranks.rank == 0:
            self._scores.resets.watch()
        if self._resuming:
            self._resuming.begin()

    def before_artifact(self, name: str) -> None:
        if self._resuming:
            own_files.keep_artifact(self.setup.folder, name)

    @property
    def saves(self) -> bool:
        return self.saving.enabled

    def _check_state(self) -> None:
        """Before it is saved."""
        self._mistakes.check_variables()
        self._replicas.compare()

    def ignore(self, names: Sequence[str]) -> None:
        super().ignore(names)
        self._checker.ignored.update(names)

    def enter(self, loop: Loop) -> None:
        registry, probe = self.state.registry, self.context.probe
        if self.stepping.open is not None:
            self.stepping.refuse("A loop of the run began")
        if len(loop.key) == 1 and loop.key[0]:
            self._built.end_phase()
        if new := registry.enter():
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
        self._checker.enter(loop)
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
            self.context.probe.boundary(self, loop, self._checker)
        if self._reseeds:
            modules.reseed_cudnn(self.device)

    def _defer_signals(self, leaving: bool = False) -> None:
        """One rank alone stops at once where there is nothing to save."""
        signals = self._signals
        signals.saves = not leaving and self.saving.enabled and not self._resuming
        signals.deferred = signals.saves or self.ranks.world_size > 1 or signals.raised

    def _jumped(self, saved: dict[str, Any], lasts: bool) -> None:
        self.saving.jumped(saved)
        self._scores.jumped(saved)
        if lasts:
            self._exactness.jump(saved, self.is_same_code(saved) and len(saved["ranks"]) == self.ranks.world_size)

    def _arrived(self, saved: dict[str, Any]) -> None:
        self._resuming, self._signals.deferred = None, True
        self.saving.arrived(saved)
        self._exactness.arrive(saved, self.setup.folder / METRICS if self.is_same_code(saved) else None)
        self._go_live(saved)
        self._defer_signals()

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
            self.live_since, self._first_step = monotonic(), self.loops.step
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
                self._signals.number = stop
                self.saving.save_now()
                self._signals.stop(stop)
            if not save and (loop.inner or not loop.count & (loop.count - 1)):
                self._checker.boundary(loop)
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
            if self._resuming:
                self._resuming.leave(loop, how)
                if self.context.probe and not self._resuming:
                    self.context.probe.boundary(self, loop, self._checker)
            trained = not top or how is Exit.ERROR or self.saving.trains()
            self.loops.note_end(loop, how, trained)
            if how is not Exit.ERROR:
                self._scores.leave_loop(loop)
            if top and not self._resuming:
                self._cut_short = how is Exit.ERROR
                if trained and self.loops.step != self._inherited_step:
                    self._inherited_step = None
            if how is not Exit.ERROR and not self._resuming:
                self._save_at_end(loop, how)
            if how is not Exit.ERROR:
                self._scores.below_loop(loop)
        finally:
            self.state.registry.leave()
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
        if probe and probe.boundary(self, loop, self._checker):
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
        if self._cut_short and not self.loops.open:
            self._cut_short = False
            self.saving.save_unfinished()

    def log(self, values: dict[str, Any]) -> dict[str, Any]:
        """Writes one row, and keeps the state if the row is among the best. A replay's rows are there already."""
        self._settle()
        if row := self._row(values):
            if not self._resuming and not self.history.opened:
                self._go_live(None)
            if self.policy.monitor in row:
                self._scores.notice_new_model()
            row = self.history.append(self.loops.step, row)
            if not self._resuming:
                self._divergence.row(self.loops.step, row)
                self._divergence.check()
            self._scores.enter(row)
            self._exactness.compare(self.loops.step, row)
        return row

    def load_best(self) -> None:
        self._settle()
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

    def _restore_objects(self, best: Tracked, about: dict[str, Any]) -> None:
        """A best state from before the settings were changed must not bring the old ones back."""
        if about.get("settings") and not self.is_same_code(about):
            built = self._built.in_phase(about["phase"])
            NewSettings(self.state.registry, built, about["settings"], best, quiet=True).restore(best, complete=False)
        else:
            super()._restore_objects(best, about)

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
        if not self.loops.phases:
            if self.state.registry.objects and self.history.rows > 2:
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
        if not self.context.id and self.loops.phases:
            (self.setup.folder / FINISHED).touch()

    def close(self, status: str) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
        self._scores.resets.close()
        self._display.close()
        if self._resuming:
            self._resuming.close()
        super().close(status)
