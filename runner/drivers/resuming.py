"""Takes a run from the top of its function back to its newest checkpoint."""

import functools
import itertools
import logging
import shlex
from collections.abc import Callable

from runner.checkpoint.contents import Checkpoint, CheckpointMeta
from runner.checkpoint.replay import Replay
from runner.directory.names import FINISHED
from runner.drivers.base import Driver
from runner.drivers.file_guard import FileGuard
from runner.drivers.verdict import goes_on, judge
from runner.drivers.witness import witnessed
from runner.errors import RunnerError
from runner.files import shown
from runner.inexact import inexact, is_marked
from runner.loop.stack import Exit, Loop
from runner.loop.wrappers import catch_up
from runner.outputs import own_files
from runner.position import describe
from runner.seeding import derive, seed_everything
from runner.spelling import KEY, PROGRAM
from runner.state.restoring import Outcome
from runner.state.settings import Built, NewSettings

log = logging.getLogger("runner")


def find_target(driver: Driver) -> Checkpoint | None:
    ranks, folder = driver.ranks, driver.setup.folder
    start = driver.context.parent_step  # The steps before it are the parent's, with the parent's settings.
    found = driver.checkpoints.find(lambda s: bool(s.position) and (driver.is_own(s) or s.step >= start))
    if found is None and start:
        raise RunnerError(
            f"{folder} began at its parent's step {start}, and has no checkpoint from there on.\n"
            f"  Put back a copy, or start again with {KEY}overwrite=true."
        )
    _agree(driver, found)
    if found and found.meta.doubts and driver.is_same_code(found.meta) and not goes_on(driver):
        found = _with_a_witness(driver, found)
    # A child run may have another number of ranks, and says that it is not exact.
    if (
        found
        and (saved := found.meta).id == driver.context.id
        and len(saved.ranks) != ranks.world_size
        and not saved.elastic
    ):
        count = len(saved.ranks)
        launcher = f"torchrun --nproc-per-node={ranks.world_size}" if ranks.world_size > 1 else "python"
        child = f"{launcher} {PROGRAM} {shlex.quote(f'{KEY}resume={shown(folder)}')}"
        raise RunnerError(
            f"{folder} was saved by {count} rank(s), and cannot go on exactly with {ranks.world_size}.\n"
            f"  Run it with {count}, or use {KEY}overwrite=true."
            + (f" To go on as a child run that is not exact:\n  {child}" if driver.context.id else "")
        )
    return found


def _with_a_witness(driver: Driver, newest: Checkpoint) -> Checkpoint:
    """Only a witness can tell whether what the save could not see into mattered."""
    known = witnessed(driver)
    if newest.meta.witness in known:
        return newest
    older = driver.checkpoints.find(lambda s: driver.is_same_code(s) and s.witness in known, passes_later=True)
    if older:
        log.info("Going back to a checkpoint that has a witness, since %s", newest.meta.doubts[0])
    return older or newest


def _agree(driver: Driver, found: Checkpoint | None) -> None:
    if len(set(driver.ranks.gather("a resume", found and found.meta.step))) > 1:
        raise RunnerError(
            f"The ranks see different checkpoints in {driver.setup.folder}. Put it on a shared filesystem."
        )


class Resuming:
    """`jumped` is told of each checkpoint that is restored, and `arrived` of the last and its hints."""

    def __init__(
        self,
        driver: Driver,
        built: Built,
        guard: FileGuard,
        target: Checkpoint,
        jumped: Callable[[CheckpointMeta], None],
        arrived: Callable[[CheckpointMeta, list[str]], None],
    ) -> None:
        self._driver, self._built, self._jumped, self._arrived = driver, built, jumped, arrived
        driver.prepare_for(target)
        self._replay = Replay(driver.checkpoints, target)
        self._guard, self._announced = guard, False
        self._hints: list[str] = []
        self._inherited = not driver.is_own(target.meta)
        """Whether this is a child run that has saved nothing itself."""

    def lost(self) -> RunnerError:
        if self._driver.loops.phases:
            return self._replay.lost()
        return RunnerError(
            f"{self._driver.setup.folder} has a checkpoint, but the experiment ran no loop to restore it into.\n"
            f"  Loop over run.epochs or run.steps, or start again with {KEY}overwrite=true."
        )

    def restores(self, loop: Loop) -> bool:
        """An inner loop that had ended may have no checkpoint."""
        return len(loop.key) == 1 or self._replay.is_open(loop.key)

    def begin(self) -> None:
        if self._driver.ranks.rank == 0:
            own_files.keep(self._driver.setup.folder)
        self._driver.ranks.most("a resume")

    def enter(self, loop: Loop) -> None:
        self._replay.enter(loop.key, loop.unit, None if loop.is_trainers else loop.total)
        if loop.key == (0,) and self._driver.ranks.rank == 0:
            self._driver.context.ownership.check()
            context = self._driver.context
            repeats_parent = self._replay.saved.id == context.repeats and context.code == "0"
            if not self._driver.is_same_code(self._replay.saved) and not repeats_parent:
                own_files.accept_changes(self._driver.setup.folder)
            else:
                self._guard.keeps_outside = True
            if self._replay.passes_earlier_work():
                own_files.keep(self._driver.setup.folder)
        if len(loop.key) == 1:
            self._driver.state.frozen_parameters.foresee(self._replay.target.tracked)
        if len(loop.key) == 1 and loop.unit != "batch" and not loop.is_trainers:
            self._compare_length(loop)
        if not self._announced and self._replay.is_open(loop.key):
            self._announce(loop)
        self.boundary(loop)

    def _compare_length(self, loop: Loop) -> None:
        """A child run, or edited code, may have made a top-level loop longer or shorter."""
        replay, context, key, total = self._replay, self._driver.context, loop.key, loop.total or 0
        length, ended = replay.length(key), replay.ended.get(key)
        if length is None:
            return
        inside = replay.is_open(key) and len(replay.position) > 2
        is_last = context.parent_phases is not None and key[0] + 1 >= context.parent_phases
        if total < length + inside or (total == length and self._inherited and is_last):
            raise RunnerError(
                f"The checkpoint is at {loop.unit} {length} and the loop ends at {total}, so the new settings\n"
                f"  would train nothing. Make the loop longer too, or leave out {KEY}resume= to train from the start."
            )
        # A loop that ended by `break` runs its last iteration again, and so decides anew whether to go on.
        if (ended and total > length and not ended.early) or (
            replay.position == (*key, total) and self._had_finished() and not loop.code.leaks_locals()
        ):
            replay.go_on_from_end(key)

    def _had_finished(self) -> bool:
        """With no launcher, nothing keeps a finished run from being entered again, as by running a cell twice."""
        saved, marker = self._replay.saved, self._driver.setup.folder / FINISHED
        return not self._driver.context.id and (saved.may_have_finished or marker.exists())

    def _announce(self, loop: Loop) -> None:
        saved, self._announced = self._replay.saved, True
        at_end = self._replay.position == (*loop.key, loop.total)
        if at_end and self._had_finished():
            folder = self._driver.setup.folder
            log.warning("%s is at the loop's end, so nothing is trained. To start anew, use a new folder.", folder)
            return
        first, *inner = saved.loops
        phase = f", in loop {loop.key[0] + 1}" if loop.key[0] else ""
        of_total = "" if loop.total is None else f" of {loop.total}"
        log.info("Resuming at %s%s%s%s", describe([first]), of_total, ", " * bool(inner) + describe(inner), phase)

    def boundary(self, loop: Loop) -> None:
        replay, here = self._replay, loop.position
        if here > replay.position:
            raise replay.lost()
        if self._restore(loop, replay.jump(here, skips=not loop.is_gathered)):
            return
        length = replay.length(loop.key)
        if length is None or loop.count < length or replay.is_open(loop.key):
            return
        if loop.is_trainers and loop.more and len(loop.key) == 1 and not self._driver.is_same_code(replay.saved):
            replay.go_on_from_end(loop.key)  # The trainer has a higher limit now.
            self._restore(loop, replay.target)
        else:
            loop.more = False  # What ended it the first time, such as a clock, may not do so now.

    def leave(self, loop: Loop, how: Exit) -> None:
        if how in (Exit.END, Exit.ERROR):
            return
        if how is Exit.BREAK:
            self._restore(loop, self._replay.skip_to_end(loop.position), goes_on=False)
        elif loop.position == self._replay.position:  # Code below the loop has run, and a restore would undo it.
            self._take_records(self._replay.saved)
            self._arrived(self._replay.saved, self._hints)

    def _restore(self, loop: Loop, checkpoint: Checkpoint | None, goes_on: bool = True) -> bool:
        """Says whether the run has arrived."""
        if checkpoint is None and not self._replay.passes(loop.key):
            return False
        _agree(self._driver, checkpoint)
        if checkpoint is None:
            return False
        driver, saved, tracked = self._driver, checkpoint.meta, self._driver.tracked_in(checkpoint)
        registry, final = driver.state.registry, checkpoint is self._replay.target
        members = driver.state.own_members(saved.ranks, merges=True, alike=driver.stepping.used)
        if final:
            registry.check_names(tracked)
        skipped, same_code = saved.position[-1] - loop.count, driver.is_same_code(saved)
        stuck = catch_up(loop.frame, loop.count, skipped) if loop.is_wrapped and skipped > 0 and goes_on else []
        restore = functools.partial(driver.state.restore, tracked, same_code, final=final)
        if same_code:
            outcome = restore()
        else:
            outcome = NewSettings(registry, self._built, saved.settings, tracked, not final).restore(tracked, restore)
        where = f"around the loop at line {loop.frame.f_lineno}"
        faults = [f"{name}() {where} cannot skip iterations. Keep its count in a variable" for name in stuck]
        if final or (len(loop.key) == 1 and not self._replay.is_open(loop.key)):  # A later one replaces any other.
            self._judge(saved, outcome, faults)
        else:
            self._judge(saved, Outcome(), faults)
        driver.state.restore_members(members)
        driver.loops.go_to(saved)
        self._take_records(saved)
        rank = 0 if driver.stepping.used else driver.ranks.rank
        if saved.seed != driver.setup.seed or rank >= len(saved.ranks):
            seed_everything(derive(driver.setup.seed, rank, saved.step) % 2**63)
        self._jumped(saved)
        if final:
            self._arrived(saved, self._hints)
        return final

    def _judge(self, saved: CheckpointMeta, outcome: Outcome, faults: list[str]) -> None:
        driver, self._hints = self._driver, outcome.hints
        is_alike = len(saved.ranks) == driver.ranks.world_size
        own = [*faults, *outcome.faults], outcome.differences * is_alike, is_marked()
        all_faults, differences, marked = zip(*driver.ranks.gather("a resume", own), strict=True)
        judge(driver, list(dict.fromkeys(itertools.chain(*all_faults))))
        judge(driver, list(dict.fromkeys(itertools.chain(*differences))), excuse="" if any(marked) else None)
        for problem in saved.unsaved:
            inexact(f"{problem}, in the release that saved the run.")

    def close(self) -> None:
        self._guard.keeps_outside = False
        if self._driver.ranks.rank == 0 and not self._driver.context.ownership.loss():
            own_files.put_back(self._driver.setup.folder)

    def _take_records(self, saved: CheckpointMeta) -> None:
        driver = self._driver
        driver.checkpoints.flush()
        driver.history.load_state_dict(saved.history)
        driver.checkpoints.best = driver.best_in(saved)
        if saved.best and not driver.checkpoints.best and saved.id == driver.context.id:
            inexact("Its best started afresh on a resume, as the monitor or its mode had changed.")
