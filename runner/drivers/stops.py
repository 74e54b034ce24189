"""Whether a run is to stop: for a signal, for `run.stop`, for a search, or because its time is up."""

import time

from runner.drivers.base import Driver
from runner.drivers.rungs import Rungs
from runner.loop.stack import Loop
from runner.process.signals import ASKED, PAUSED, TIMED


class Stops:
    """A stop goes by the number of its signal, or by one of the runner's own."""

    def __init__(self, driver: Driver, rungs: Rungs) -> None:
        self._rungs = rungs
        self._loops, self._ranks, self._signals = driver.loops, driver.ranks, driver.context.signals
        self._asked_in: list[Loop] | None = None
        """The innermost loop when `run.stop` was called, if there was one."""
        self._limit = None if driver.verifying else driver.options.stop_after_seconds
        self._began = time.monotonic() - (time.time() - driver.context.began)
        self.first_step: int | None = None
        """Where this process began to do new work. It does an iteration, however late it is."""

    def ask(self) -> None:
        self._asked_in = self._loops.open[-1:] if self._asked_in is None else self._asked_in

    def _own(self, loop: Loop) -> int:
        asked = self._asked_in
        if asked is not None and all(each is loop or each not in self._loops.open for each in asked):
            return ASKED
        if self._rungs.pauses and self._ranks.rank == 0:
            return PAUSED
        if self._limit is None or self.first_step is None or self._loops.step <= self.first_step or self._ranks.rank:
            return 0
        return TIMED * (time.monotonic() > self._began + self._limit)

    def at_boundary(self, loop: Loop, save: bool) -> tuple[int, bool]:
        """One decision for all ranks: the stop, if any, and whether to save. A loop goes on for the longest."""
        if self._ranks.world_size == 1:
            return self._signals.number or self._own(loop), save
        own = loop.more and loop.feed.has(loop.count)
        flags = self._signals.number, self._own(loop), save and self._ranks.rank == 0, own, not own
        number, asked, saves, more, idle = self._ranks.most(f"a boundary of loop {loop.key}", *flags)
        loop.more, loop.everywhere = bool(more), min(loop.everywhere, loop.count) if idle else loop.everywhere
        return number or asked, bool(saves)

    def at_end(self, loop: Loop, save: bool) -> tuple[int, bool]:
        flags = self._signals.number, self._own(loop), save
        number, asked, saves = self._ranks.most(f"the end of loop {loop.key}", *flags)
        return number or asked, bool(saves)

    def defer(self, saves: bool) -> None:
        """Has signals wait for a boundary. One rank alone stops at once where it `saves` nothing."""
        self._signals.saves = saves
        self._signals.deferred = saves or self._ranks.world_size > 1 or self._signals.raised
