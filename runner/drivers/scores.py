"""Keeps the state of the best rows, by `checkpoint.monitor`."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from runner.checkpoint.contents import Checkpoint, CheckpointMeta, Score
from runner.checkpoint.draft import Draft
from runner.checkpoint.monitor import is_misspelt
from runner.drivers.base import Driver
from runner.drivers.lineage import Lineage
from runner.drivers.resets import Resets, Seen
from runner.drivers.since_best import SinceBest, digests
from runner.errors import MisuseError, RunnerError, suggest
from runner.inexact import inexact
from runner.loop.stack import Exit, Loop
from runner.observers.listener import Listener
from runner.spelling import KEY
from runner.state.entries import Tracked
from runner.state.modules import clean_state
from runner.state.settings import Built

log = logging.getLogger("runner")

_ONE_BEST = "It was saved while an earlier model's scores still counted for the best."


def _row_of(file: str) -> int:
    return int(file.removesuffix(".pt").rpartition("-")[2])


class Scores(Listener):
    def __init__(self, driver: Driver, built: Built, afresh: Callable[[float], None]) -> None:
        """`afresh` is given the best score when that no longer counts."""
        self._afresh = afresh
        self._driver, self._built, self._hinted = driver, built, False
        self._trained, self._seen = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        """The parameters that have been in an optimizer, and those that could have been."""
        self._has_trained, self._born = False, dict(driver.state.registry.born)
        self._newest_from = self._best_from = 0
        """The rows that had been logged when the newest model began to train, and when the best started afresh."""
        self._lineage = Lineage(driver.state.registry)
        self._phase_from: int | None = None
        """The rows before this top-level loop, until it is known whether it trains the same model."""
        self.since_best: SinceBest | None = None
        self.resets = Resets(driver)
        self._had_one_best = False

    def watch(self) -> None:
        driver = self._driver
        if driver.policy.monitor is not None and driver.policy.keep_best and driver.ranks.rank == 0:
            self.resets.watch()

    def close(self) -> None:
        self.resets.close()

    def enter(self, loop: Loop, new: list[str]) -> None:
        driver, depth = self._driver, len(loop.position) // 2
        if depth == 1 and loop.key[0]:
            self._built.end_phase()
        if new:
            self._built.note(new, copies=driver.replaying)
            self._notice_new_model()
        if self.since_best and depth == self.since_best.depth + 1:
            self.since_best.enter(driver.state.registry)
        if depth == 1 and driver.policy.monitor is not None:
            self._lineage.enter()
            self._phase_from = driver.history.rows if driver.checkpoints.best else None

    def leave(self, loop: Loop, how: Exit) -> None:
        driver, depth = self._driver, len(loop.position) // 2
        if how is Exit.ERROR:
            return
        if self.since_best and depth == self.since_best.depth + 1:
            self.since_best.leave(driver.state.registry, driver.ranks)
        if depth == 1 and driver.policy.monitor is not None:
            self._phase_from = None
            self._lineage.leave()

    def below_loop(self, loop: Loop) -> None:
        """Here the best of all rounds is meant. The loop's end is saved first, for a child that has more of them."""
        depth = len(loop.position) // 2
        if self.since_best and depth <= self.since_best.depth:
            self.since_best = None
        if depth == 1:
            self.resets.seen.in_loop = 0

    def load_best(self) -> None:
        driver, registry, depth = self._driver, self._driver.state.registry, len(self._driver.loops.open)
        driver.checkpoints.flush()
        driver.ranks.most("run.load_best")
        if (file := driver.checkpoints.best_file) is None:
            if driver.policy.keep_best and not driver.replaying and not driver.verifying:
                self._refuse_lack_of_best()
            return

        def check(best: Tracked) -> None:
            self._check_is_of_this_model(file, best)
            self._check_is_since_reset(file)

        before = digests(registry)
        driver.checkpoints.share(file)
        driver.restore_best(file, check, self._built)
        self.since_best = SinceBest(depth, before + digests(registry))
        self.resets.note(is_best=True, is_loaded=True)
        if not depth:
            self._lineage.restored()

    def _notice_new_round(self) -> None:
        """The best also starts afresh once a loop has trained other weights than `load_best` gave."""
        if since := self.since_best:
            since.look(self._driver.state.registry, self._driver.ranks)
            self.since_best = since if since.is_new is None else None
            if since.is_new and self._driver.checkpoints.best:
                self._set_best([])
                if self._had_one_best:
                    inexact(_ONE_BEST)

    def _notice_new_weights(self) -> bool:
        """The best also starts afresh in a phase that trains none of what the earlier ones left, as after a reset."""
        driver, start = self._driver, self._phase_from
        if start is None:
            return False
        has_trained, moved, continues = driver.ranks.most("run.log", self._lineage.has_trained, *self._lineage.moved())
        continues = continues or not has_trained
        self._phase_from = None if continues else start
        if not moved or continues:
            return False
        self._newest_from = self._best_from = max(start, self._best_from)
        self._phase_from = None
        best = [each for each in driver.checkpoints.best if each["file"] and _row_of(each["file"]) > start]
        is_stale = best != driver.checkpoints.best and bool(driver.policy.keep_best)
        if is_stale:
            self._set_best(best)
        return is_stale

    def _notice_new_model(self) -> None:
        """The best starts afresh when all that can train is new, as in the next fold."""
        driver, registry = self._driver, self._driver.state.registry
        if registry.born == self._born or driver.policy.monitor is None:
            return
        self._born, tracked = dict(registry.born), list(registry.originals.values())
        groups = [group for each in tracked if isinstance(each, Optimizer) for group in each.param_groups]
        held = [list(each.parameters()) for each in tracked if isinstance(each, nn.Module)]
        free = [p for own in held for p in own if p.requires_grad]
        training = [p for group in groups for p in group["params"]] or free
        fresh = {id(p) for p in training if p not in self._seen}
        new_models = [own for own in held if any(id(p) in fresh for p in own)]
        if self._has_trained and new_models and not any(p in self._trained for own in new_models for p in own):
            self._newest_from = driver.history.rows
            theirs = {id(p) for own in new_models for p in own}
            if all(id(p) in theirs or p not in self._seen for p in (*free, *training)):
                self._best_from = self._newest_from
                self._set_best([])
        self._trained.update(dict.fromkeys(training))
        self._seen.update(dict.fromkeys((*free, *training)))
        self._has_trained |= bool(training)

    def _set_best(self, best: list[Score]) -> None:
        if self._driver.checkpoints.best and not self._driver.repeating and self._driver.ranks.rank == 0:
            log.info("The best starts afresh, as other weights train now.")
        if (before := self._driver.checkpoints.best) and before[0] not in best and not self._driver.replaying:
            self._afresh(before[0]["score"])
        self._driver.checkpoints.writer.wait()  # The writer reads the list.
        self._driver.checkpoints.best = best

    def jumped(self, saved: CheckpointMeta) -> None:
        since, self._had_one_best = saved.since_best, saved.has_one_best
        is_resharded = saved.shards and len(saved.ranks) != self._driver.ranks.world_size
        self.since_best = SinceBest(**since) if since and not is_resharded else None
        self.resets.seen = Seen(**saved.resets)
        is_stale, kept = self._had_one_best and self._notice_new_weights(), self._driver.checkpoints.best
        best = [each for each in kept if not each["file"] or _row_of(each["file"]) > self._best_from]
        if best != kept:
            self._set_best(best)
        if self._had_one_best and (is_stale or best != kept):
            inexact(_ONE_BEST)

    def _check_is_since_reset(self, file: str) -> None:
        driver, reset = self._driver, max(self.resets.seen.in_loop, self.resets.seen.between_loops)
        is_older = driver.ranks.rank == 0 and not driver.repeating and _row_of(file) <= reset
        if driver.ranks.most("run.load_best", is_older)[0]:
            raise MisuseError(
                f"The best state, {file}, is from before the model was reset, so it may be an earlier fold's.\n"
                "  For each fold to have its own best, make a new model in each and give it to run.track.\n"
                "  For the best of all rounds, make them a run.epochs loop and call run.load_best below it."
            )

    def _check_is_of_this_model(self, file: str, best: Tracked) -> None:
        """A best state from before the newest model is of use only if another module has trained on, as a federation's
        global model does."""
        registry = self._driver.state.registry
        if _row_of(file) > self._newest_from:
            return
        modules = {name: each for name, each in registry.objects.items() if isinstance(each, nn.Module)}
        lasting = (name for name in modules if name in best and best[name]["born"] == registry.born[name])
        pairs = ((best[n]["value"].get(key), now) for n in lasting for key, now in clean_state(modules[n]).items())
        if all(torch.equal(then, now.cpu()) for then, now in pairs if type(then) is type(now) is torch.Tensor):
            raise MisuseError(
                f"The best state, {file}, is from before the model that trains now was made.\n"
                "  For the best to start afresh with each model, track that under one name, and freeze the tracked\n"
                "  modules that stay with requires_grad_(False)."
            )

    def before_row(self, row: dict[str, Any]) -> None:
        if self._driver.policy.monitor in row:
            self._driver.state.changes.look(self._driver.loops.here, thorough=False)
            self._notice_new_model()

    def after_row(self, row: dict[str, Any]) -> None:
        driver, monitor = self._driver, self._driver.policy.monitor
        if monitor is not None and row.get(monitor) is not None:
            self._notice_new_weights()
            self._notice_new_round()
            self._compete(monitor, row[monitor])
            file = driver.checkpoints.best_file
            self.resets.note(is_best=file is not None and _row_of(file) == driver.history.rows)
        elif monitor and monitor not in driver.history.names and not self._hinted and is_misspelt(monitor, row):
            self._hinted = True
            log.warning(
                f"{KEY}checkpoint.monitor is %s, which is not logged so far. %s", monitor, suggest(monitor, row)
            )

    def _compete(self, monitor: str, score: Any) -> None:
        if not isinstance(score, int | float):
            raise MisuseError(f"{monitor} is {KEY}checkpoint.monitor, so it must be one number, not {score!r}.")
        driver, registry = self._driver, self._driver.state.registry
        name = driver.checkpoints.rank(float(score), driver.loops.step, driver.history.rows, bool(registry.objects))

        def draft() -> Draft:
            tracked, shares, split = driver.state.capture(complete=False)
            meta = CheckpointMeta(
                id=driver.context.id,
                step=driver.loops.step,
                code=driver.context.code,
                settings=dict(self._built.settings),
                monitor=monitor,
                ranks=shares if any(share["differences"] for share in shares) else [],
                score=float(score),
                phase=self._built.phase,
            )
            return Draft.of(Checkpoint(tracked, meta), split)

        if name is not None:
            driver.checkpoints.save_best(name, draft)

    def check_logged(self) -> None:
        monitor, names = self._driver.policy.monitor, self._driver.history.names
        if monitor and monitor not in names:
            message = f"{KEY}checkpoint.monitor is {monitor}, which was never logged. {suggest(monitor, names)}"
            if is_misspelt(monitor, names):
                raise RunnerError(message)
            log.warning("%s", message)

    def _refuse_lack_of_best(self) -> None:
        monitor, names = self._driver.policy.monitor, self._driver.history.names
        cause, remedy = f"this model has logged no finite {monitor}", "Log one before the call"
        if monitor is None:
            cause, remedy = f"{KEY}checkpoint.monitor is not set", "Set it to a metric that you log"
        elif monitor not in names:
            raise RunnerError(
                f"{KEY}checkpoint.monitor is {monitor}, which was never logged. {suggest(monitor, names)}"
            )
        elif not self._driver.state.registry.objects:
            cause, remedy = "no variable leads to a model", "Give what is to be kept to run.track"
        raise RunnerError(
            f"run.load_best has no best state to load, as {cause}.\n"
            f"  {remedy}, or go on with the last weights by adding {KEY}checkpoint.keep_best=0."
        )
