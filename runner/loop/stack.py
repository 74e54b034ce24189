"""The stack of open loops."""

import enum
import itertools
import math
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from runner.errors import MisuseError
from runner.loop.feeds import Feed, Turns
from runner.loop.frames import LoopCode, LoopCodes, frames_up_to, left_on_purpose, loop_frame
from runner.position import Ended, Position, Way, plural


class Exit(enum.Enum):
    END = enum.auto()
    BREAK = enum.auto()
    UNSEEN = enum.auto()
    """A variable held the iterator, so code below the loop has run already."""
    ERROR = enum.auto()
    """An exception cut an iteration short."""


@dataclass(eq=False)
class Loop:
    key: Position
    unit: str
    feed: Feed
    frame: FrameType
    code: LoopCode
    count: int = 0
    """The iteration under way, which is also the number completed."""
    total: int | None = None
    under_way: bool = False
    more: bool = True
    """Whether another iteration follows, on any rank."""
    limit: float = math.inf
    """The count at which a driver ends it."""
    everywhere: float = math.inf
    """The count from which some rank had nothing left."""
    inner: int = 0
    """How many loops this iteration has begun."""
    outer_at: list[int] = field(default_factory=list)
    """The last two iterations that held loops."""
    began_at: int = 0
    """The run's step when this iteration began."""
    span: int = 0
    """The steps that the iteration before took, if this process ran it."""
    clock: int = 0
    is_ending: bool = False
    is_wrapped: bool = False
    """Whether something such as `enumerate` may stand between it and its `for`."""
    is_gathered: bool = False
    """Whether its items go into a comprehension or the like. A resume can then skip none of them."""

    @property
    def position(self) -> Position:
        return (*self.key, self.count)

    @property
    def is_trainers(self) -> bool:
        return isinstance(self.feed, Turns)

    @property
    def expects_loops(self) -> bool:
        """Whether the next iteration is likely to hold loops: an epoch does, and so does every 500th step."""
        seen = self.outer_at
        return bool(seen) and self.count in (seen[-1] + 1, 2 * seen[-1] - seen[0])

    def measure(self) -> None:
        length = self.feed.length()
        self.total, self.more = None if length is None else int(min(length, self.limit)), self.has_more()

    def has_more(self) -> bool:
        return self.count < self.limit and self.feed.has(self.count)


class Driver(Protocol):
    """`enter` and `boundary` may move the loop on, change its `more`, or raise to stop the run."""

    def enter(self, loop: Loop) -> None: ...

    def boundary(self, loop: Loop) -> None:
        """After each iteration that ran to its end, the last included."""

    def leave(self, loop: Loop, how: Exit) -> None:
        """The loop is among the `ended`, and still open."""


class Place(Protocol):
    """What `Stack.place` gave."""

    position: Position
    step: int
    unit: str | None
    outer_at: list[int]
    ended: dict[Position, Ended]


class Stack:
    def __init__(self, driver: Driver) -> None:
        self.open: list[Loop] = []
        self.ended: dict[Position, Ended] = {}
        self.step = 0
        """Innermost iterations completed."""
        self.unit: str | None = None
        """What `step` counts: `epoch` while every innermost iteration has been one, and else `step`."""
        self.clock = 0
        """Tells the innermost open iteration from every other. Those that began later have a higher one."""
        self.phases = 0
        """How many top-level loops have begun."""
        self._driver, self._codes, self._serials = driver, LoopCodes(), itertools.count(1)
        self._late_error: BaseException | None = None

    @property
    def here(self) -> Position:
        """The code that is running, named by the loop that would begin next."""
        return (*self.open[-1].position, self.open[-1].inner) if self.open else (self.phases,)

    def iterations(
        self, unit: str, feed: Feed, left: Callable[[int], None], is_wrapped: bool
    ) -> Generator[Any, None, None]:
        """`left` is told the count at which the loop ends."""
        self.settle()
        loop, boundary, serials = self._begin(unit, feed), self._driver.boundary, self._serials
        loop.is_wrapped |= is_wrapped
        try:
            self._driver.enter(loop)
            while loop.more:
                loop.began_at, loop.inner, loop.under_way = self.step, 0, True
                self.clock = loop.clock = next(serials)
                if feed.has(loop.count):  # If not, another rank has a batch more.
                    yield feed.take(loop.count)
                if not self.open or self.open[-1] is not loop:
                    self._come_back_to(loop)
                if self._late_error is not None:
                    self._raise_late_error()
                self._count(loop)
                if loop.count == 1:  # Only reading tells the length of a pass whose data has grown.
                    loop.measure()
                loop.more = loop.has_more()
                boundary(loop)
            self._leave(loop, Exit.END)
        except GeneratorExit:
            if loop in self.open and not loop.is_ending:
                try:
                    self._leave(loop, Exit.BREAK if left_on_purpose(loop.frame, loop.code) else Exit.ERROR)
                except BaseException as error:  # Python would only print what a closing generator raises.
                    self._late_error = error
            raise
        except BaseException:
            if loop in self.open:
                self._leave(loop, Exit.ERROR)
            raise
        finally:
            left(loop.count)

    def _begin(self, unit: str, feed: Feed) -> Loop:
        frame = loop_frame()
        loop = Loop(self.here, unit, feed, frame, self._codes.at(frame), began_at=self.step)
        gathering = [self._codes.at(each).gathers for each in frames_up_to(frame)]
        loop.is_gathered, loop.is_wrapped = any(gathering), len(gathering) > 1
        feed.open()
        loop.measure()
        if not self.open:
            self.phases += 1
        elif not self.open[-1].inner:
            self.open[-1].outer_at = [*self.open[-1].outer_at[-1:], self.open[-1].count]
        if self.open:
            self.open[-1].inner += 1
        self.unit = "epoch" if unit == "epoch" and (self.step == 0 or self.unit == "epoch") else "step"
        self.open.append(loop)
        return loop

    def _count(self, loop: Loop) -> None:
        loop.count, loop.under_way = loop.count + 1, False
        if self.step == loop.began_at:
            self.step += 1
        loop.span = self.step - loop.began_at

    def _come_back_to(self, loop: Loop) -> None:
        if loop not in self.open:
            raise MisuseError(
                f"A loop over {plural(loop.unit)} was advanced after the code had left it, and a resume could not\n"
                "  put it back. Nest the run's loops with `for`, and take batches beside them with loader.next()."
            )
        self._leave(self.open[self.open.index(loop) + 1], Exit.UNSEEN)

    def _leave(self, loop: Loop, how: Exit) -> None:
        while self.open[-1] is not loop:
            self._leave(self.open[-1], how if how is Exit.ERROR else Exit.UNSEEN)
        loop.is_ending = True  # The save may drop the last reference to its iterator.
        if loop.under_way:
            self._count(loop)
        self.note_end(loop, how)
        try:
            self._driver.leave(loop, how)
        finally:
            self.open.pop()
            loop.feed.close()
            del loop.frame  # It would keep a helper's variables alive for as long as anything remembers the loop.
            self.clock = self.open[-1].clock if self.open else 0

    def note_end(self, loop: Loop, how: Exit, trained: bool = True) -> None:
        last = loop.count if loop.is_trainers else int(min(loop.count, loop.everywhere)) - 1
        self.ended[loop.key] = Ended(loop.unit, loop.count, last, how is not Exit.END, trained)

    def settle(self, returned: bool = False) -> None:
        """Ends the loops that were left unseen. Raises what went wrong when one was left by `break`."""
        if self._late_error is not None:
            self._raise_late_error()
        while self.open and (returned or self.open[-1].code.was_left(self.open[-1].frame)):
            self._leave(self.open[-1], Exit.UNSEEN if sys.exception() is None else Exit.ERROR)

    def _raise_late_error(self) -> None:
        assert self._late_error is not None
        raise self._late_error

    def abandon(self) -> None:
        """The run is over. An iterator that something still holds must not save when it is dropped."""
        self.open.clear()

    def forget_all_but(self, way: Way) -> None:
        """Drops the ended loops that no resume will pass, so that nothing grows with the number of epochs."""
        self.ended = {key: ended for key, ended in self.ended.items() if key in way}

    def summary(self) -> list[dict[str, Any]]:
        return [{"unit": each.unit, "count": each.count, "total": each.total} for each in self.open]

    def place(self) -> dict[str, Any]:
        return {
            "position": self.open[-1].position if self.open else (),
            "step": self.step,
            "unit": self.unit,
            "loops": self.summary(),
            "outer_at": list(self.open[-1].outer_at) if self.open else [],
            "ended": dict(self.ended),
        }

    def go_to(self, saved: Place) -> None:
        """Moves the innermost loop to a checkpoint that lies directly in it."""
        loop = self.open[-1]
        self.step, self.unit, loop.outer_at = saved.step, saved.unit, list(saved.outer_at)
        self.ended = {key: ended for key, ended in saved.ended.items() if key != loop.key}
        loop.count, loop.began_at, loop.span = loop.feed.seek(saved.position[-1]), self.step, 0
        loop.measure()
