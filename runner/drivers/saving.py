"""Saving a run that trains: whether a boundary calls for it, and what goes into the checkpoint."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any, NamedTuple

from runner.checkpoint.contents import Checkpoint, CheckpointMeta
from runner.checkpoint.draft import Draft, Hooks
from runner.checkpoint.policy import worth_an_anchor
from runner.diagnostics.formats import format_bytes
from runner.directory.names import FINISHED, UNFINISHED
from runner.drivers.base import Driver
from runner.drivers.rungs import Rungs
from runner.drivers.scores import Scores
from runner.drivers.witness import Witness
from runner.errors import SaveError
from runner.inexact import share_reasons
from runner.loop.stack import Exit, Loop
from runner.observers.divergence import Divergence
from runner.observers.listener import Listener
from runner.position import Position
from runner.state.entries import PATCH, Tracked
from runner.state.settings import Built
from runner.state.weights import learnt, weights_version
from runner.tensors import nbytes

log = logging.getLogger("runner")
_MOST_NAMES = 8


class Saved(NamedTuple):
    """The newest checkpoint on disk."""

    step: int
    loops: list[dict[str, Any]]
    time: float
    """When the run stood there, by `monotonic`."""
    new: bool
    """Whether this process wrote it."""
    elastic: bool
    """Whether any number of ranks can go on from it."""


class Saving(Listener):
    def __init__(
        self,
        driver: Driver,
        built: Built,
        scores: Scores,
        divergence: Divergence,
        check: Callable[[], None],
        witness: Witness,
        rungs: Rungs,
    ) -> None:
        """`check` runs before each save."""
        self.saved: Saved | None = None
        self.position: Position | None = None
        """Where the newest checkpoint lies, written yet or not."""
        self._driver, self._built, self._check, self._witness = driver, built, check, witness
        self._loops, self._registry, self._checkpoints = driver.loops, driver.state.registry, driver.checkpoints
        self._saved_at, self._scores, self._divergence = monotonic(), scores, divergence
        self._keep_every, self._rungs = driver.options.keep_every, rungs
        self._anchored_at: dict[Loop, float] = {}
        self.cost = self.last_stretch = 0.0
        """Seconds that the last capture and its witness took, and that lay between the last two boundaries."""
        self._seen_at, self._said = monotonic(), set[str]()
        self._has_listed = self._has_copied = self._is_cut_short = False
        self._weights: object = None
        """How the weights stood when the top-level loop began, if it may be one that only scores them."""

    @property
    def enabled(self) -> bool:
        return bool(self._driver.policy.keep_last)

    def trains(self) -> bool:
        return self._weights is None or self._weights != weights_version(self._registry)

    def enter(self, loop: Loop, new: list[str]) -> None:
        self._anchored_at = {each: self._anchored_at.get(each, monotonic()) for each in self._loops.open}
        self._seen_at = monotonic()
        if len(loop.key) == 1:
            self._weights = weights_version(self._registry) if loop.unit == "batch" else None

    def leave(self, loop: Loop, how: Exit) -> None:
        if len(loop.key) == 1 and not self._driver.replaying:
            self._is_cut_short = how is Exit.ERROR

    def _anchor_here(self) -> None:
        """The loops around this one have come a stretch that was worth a save, so no resume is to replay it."""
        self._anchored_at = dict.fromkeys(self._loops.open, -math.inf) | dict.fromkeys(
            self._loops.open[-1:], monotonic()
        )

    def jumped(self, saved: CheckpointMeta) -> None:
        self._anchor_here()
        self._weights = None if saved.trains else weights_version(self._registry)

    def arrived(self, saved: CheckpointMeta) -> None:
        self._seen_at = self._saved_at = monotonic()
        self.position = saved.position
        self.saved = Saved(saved.step, saved.loops, self._saved_at, new=False, elastic=saved.elastic)

    def is_due(self, loop: Loop) -> bool:
        now, cost = monotonic(), self._checkpoints.cost + self.cost
        self.last_stretch, self._seen_at = now - self._seen_at, now
        if self._driver.policy.due(self._loops.step, now - self._saved_at, cost) or (
            self._driver.wants_save or (self._keep_every and self._lasts())
        ):
            return self.enabled
        # A resume passes here on its way into the next iteration, or to run the last one again.
        is_last = loop.count + 1 == loop.total and not loop.is_trainers
        passed = is_last or (loop.outer_at and loop.more and loop.expects_loops)
        return bool(passed) and worth_an_anchor(now - self._anchored_at[loop], cost) and self.enabled

    def _lasts(self) -> bool:
        return self._keep_every is not None and self._loops.step > 0 and not self._loops.step % self._keep_every

    def rehearse(self) -> None:
        """At the first boundary, when the optimizer has its state, so that the first save is as quick as the others."""
        if self.enabled and not self._has_copied:
            self._has_copied = True
            self._check()
            began = monotonic()
            tracked, split = self._driver.state.objects()
            self.cost, self._driver.state.changes.saved_variables = monotonic() - began, None
            if self._driver.ranks.rank == 0 or split:
                self._checkpoints.writer.rehearse(Draft.of(Checkpoint(tracked, CheckpointMeta()), split))

    def _say(self, tracked: Tracked) -> None:
        """What is saved, at the first save, and what cannot be, as soon as that shows."""
        changes = self._driver.state.changes
        if not self._has_listed:
            sizes = {name: nbytes(entry["value"]) for name, entry in tracked.items()}
            rest = sizes.pop(PATCH, 0)
            others = [each for each in dict.fromkeys(changes.saved_variables or ()) if each not in sizes]
            named = [f"{name} ({format_bytes(size)})" if size else name for name, size in sizes.items()]
            more = [*others[:_MOST_NAMES], *[f"{len(others) - _MOST_NAMES} more"] * (len(others) > _MOST_NAMES)]
            self._has_listed = True
            if named or more:
                log.info(
                    "Saving %s%s", ", ".join(named + more), f", and {format_bytes(rest)} of other tensors" * bool(rest)
                )
        is_made_again = len(self._loops.open) > 1 or self._driver.births()
        if lost := [name for name in changes.lost + changes.unmakeable * (not is_made_again) if name not in self._said]:
            self._said.update(lost)
            log.warning(
                "%s changed in the loop and cannot be saved, so a resume would be refused.\n"
                "  Keep that state in plain objects, or track one with state_dict() and load_state_dict().\n"
                "  Take batches from run.loader. If it does not matter: run.ignore(%r)",
                *(", ".join(lost[:_MOST_NAMES]), lost[0]),
            )

    def save(self) -> None:
        """Copies the state, and has it written in the background."""
        driver, loops = self._driver, self._loops.place()
        began, self._has_copied, driver.wants_save = monotonic(), True, False
        self._check()
        driver.compilations.share()
        tracked, shares, split = driver.state.capture()
        self.cost = monotonic() - began
        self._say(tracked)
        self._witness.drop()
        token = self._witness.await_one() if self._loops.open and self._loops.open[-1].more else None
        share_reasons(functools.partial(driver.ranks.gather, "a save"))
        self._saved_at, self.position = monotonic(), loops["position"]
        self._anchor_here()
        if driver.ranks.rank and not split:
            return
        elastic = driver.stepping.used and not driver.agreement.state_differs(shares, driver.compilations)
        meta = CheckpointMeta(
            id=driver.context.id,
            code=driver.context.code,
            seed=driver.setup.seed,
            folder=str(driver.setup.folder),
            **loops,
            births=driver.births(),
            trains=self.trains(),
            witness=token or "",
            doubts=[] if self._witness.agreed or driver.verifying else driver.state.changes.hints(),
            monitor=[driver.policy.monitor, driver.policy.mode],
            rungs=self._rungs.stored(),
            since_best=asdict(self._scores.since_best) if self._scores.since_best else None,
            resets=asdict(self._scores.resets.seen),  # A copy: a record cannot hold one dict twice.
            history=driver.history.state_dict(),
            settings=dict(self._built.settings),
            ranks=shares,
            microbatches=driver.stepping.used,
            elastic=elastic,
        )
        unwritten: SaveError | None = None
        try:
            driver.history.flush()
        except SaveError as error:
            unwritten = error
        saved = Saved(meta.step, meta.loops, self._saved_at, new=True, elastic=elastic)

        def before() -> None:
            if unwritten:  # The checkpoint would count rows that are not there.
                raise unwritten
            driver.history.sync()
            if not elastic and self.saved and self.saved.elastic:
                driver.context.report(saved_by=None)

        def committed() -> None:
            self.saved = saved
            (driver.setup.folder / FINISHED).unlink(missing_ok=True)
            driver.context.report(
                saved_by={"ranks": driver.ranks.world_size, "elastic": elastic, "sharded": bool(split)}
            )

        found = functools.partial(self._divergence.found, saved.step)
        hooks = Hooks(found, lambda: not self._divergence.fatal, before, committed)
        self._checkpoints.save(
            Draft.of(Checkpoint(tracked, meta), split, learnt(self._registry)), driver.way(), self._lasts(), hooks
        )

    def save_now(self) -> None:
        """Returns once the state is on disk."""
        if not self.enabled:
            return
        writer, signals = self._checkpoints.writer, self._driver.context.signals
        signals.saving = True
        try:
            self.save()
            writer.wait()
            if self._driver.ranks.most("the end of a save", writer.error is not None)[0]:
                raise writer.failure("the last state")
            self._divergence.check()
        finally:
            signals.saving = False

    def save_if_cut_short(self) -> None:
        """When the experiment goes on after an exception has ended its loop."""
        if not self._is_cut_short or self._loops.open:
            return
        self._is_cut_short = False
        if self.enabled and self._driver.ranks.rank == 0:
            meta = CheckpointMeta(id=self._driver.context.id, step=self._loops.step)
            tracked, split = self._driver.state.objects()
            if split:  # The other ranks may not have met the exception.
                log.warning("An exception cut the loop's last iteration short, so its state is not saved.")
                return
            self._checkpoints.save_unfinished(Checkpoint(tracked, meta))
            log.warning(
                "An exception cut the loop's last iteration short, so its state is kept as %s,\n"
                "  and no run goes on from it. To end a loop on purpose, use `break`.",
                self._checkpoints.folder / UNFINISHED,
            )
