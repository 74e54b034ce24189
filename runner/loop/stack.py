"""The run's loop."""

import sys
from collections.abc import Iterator
from typing import Protocol

from runner.errors import MisuseError
from runner.loop import frames


class Driver(Protocol):
    def enter(self, code: frames.LoopCode) -> int:
        """May move the loop on. Gives the count at which it ends."""

    def boundary(self) -> None: ...

    def leave(self, early: bool) -> None: ...


class Stack:
    def __init__(self, driver: Driver) -> None:
        self.step = 0
        """The iteration under way, which is also the number completed."""
        self.clock = -1
        """Like `step`, but apart from it above the loop."""
        self.total: int | None = None
        self.unit: str | None = None
        self.code: frames.LoopCode | None = None
        self._driver, self._abandoned = driver, False
        self._late_error: Exception | None = None

    def iterate(self, total: int, unit: str) -> Iterator[int]:
        if self.unit is not None:
            raise MisuseError(
                "A run has one loop, and this is its second, which a resume could not re-enter.\n"
                "  Join them into one loop that switches on its counter, or use a plain range() for this one."
            )
        self.total, self.unit = total, unit
        return self._iterations()

    def _iterations(self) -> Iterator[int]:
        self.code = frames.LoopCode(frames.loop_frame())
        end = self._driver.enter(self.code)
        try:
            while self.step < end:
                self.clock = self.step
                yield self.step
                self.step += 1
                if self.step < end:
                    self._driver.boundary()
        except GeneratorExit:
            self._abandoned = self.code is not None
            try:  # Python would only print what a closing generator raises.
                if self._abandoned and frames.left_on_purpose(frames.loop_frame()):
                    self._leave(early=True)
            except Exception as error:
                self._late_error = error
            raise
        self._leave(early=False)

    def _leave(self, early: bool) -> None:
        self.step += early
        self._abandoned, self.clock = False, self.step
        try:
            self._driver.leave(early)
        finally:
            self.code = None

    def settle(self, returned: bool = False) -> None:
        """Ends a loop that was left unseen: by an exception that was caught, or while tqdm held its iterator."""
        if self._late_error is not None:
            raise self._late_error
        if self.code and (returned or ((self._abandoned or self.code.was_left()) and sys.exception() is None)):
            self._leave(early=True)
