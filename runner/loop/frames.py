"""What the bytecode of the experiment's function says about its loops."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from runner.state.liveness import NO_NEXT, accesses, live_at

_AT_A_YIELD = ("YIELD_VALUE", "RESUME", "SEND", "CLEANUP_THROW")
_GATHERING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_BY_HAND = ("next", "__next__", "send")
_PASSING = ("runner.loop.stack", "runner.loop.iterations", "collections.abc")


def loop_frame() -> FrameType:
    """Called from a generator: the frame that iterates over it, through wrappers such as tqdm."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_globals.get("__name__") in _PASSING
    ):
        frame = frame.f_back
    return frame


def frames_up_to(last: FrameType) -> Iterator[FrameType]:
    """Called from a generator: those that hand its items on, and the one that takes them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("runner.", "collections.abc")) or frame is last:
            yield frame
        frame = None if frame is last else frame.f_back


def left_on_purpose(frame: FrameType, code: "LoopCode") -> bool:
    """Called from a generator that is being closed: whether its iteration was complete.

    A `break` or `return` pops the iterator, and a wrapper such as `islice` drops it at the head of the loop.
    An exception closes it in the same way when the iteration is only half done, but its frame then still
    points at the instruction that raised.
    """
    closing = sys._getframe(1).f_back
    while closing is not None:
        name = dis.opname[closing.f_code.co_code[closing.f_lasti]]
        if name in ("POP_TOP", "END_FOR") or (closing is frame and code.is_at_head(frame)):
            return True
        closing = closing.f_back if name in _AT_A_YIELD else None  # A generator in between, closed in its turn.
    return False


def is_for_statement(frame: FrameType) -> bool:
    """Called from `__iter__`: whether nothing stands between the loop and its `for`."""
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    return not is_generator and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "GET_ITER"


def is_at_for(frame: FrameType) -> bool:
    """Whether a `for` statement waits for its next item there, and not a call such as `next`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (each or 0 for each in instruction.positions or (0, 0, 0, 0))
    return (line, column), (last_line, last_column)


class LoopCode:
    """The `for` statement at which a frame stands."""

    def __init__(self, frame: FrameType) -> None:
        self._function = frame.f_code
        self._code = list(dis.get_instructions(frame.f_code))
        self._index = {instruction.offset: index for index, instruction in enumerate(self._code)}
        head = [each for each in self._code if each.offset <= frame.f_lasti][-1]
        self._head = self._index[head.offset]
        self._exit = self._index[head.argval] if head.opname == "FOR_ITER" else self._head
        body = self._code[self._head : self._exit]
        self.assigned = {name for each in body for action, name in accesses(each) if action == "STORE"}
        self._last_line = max((each.positions.end_lineno or 0 for each in body if each.positions), default=sys.maxsize)
        self.gathers = self._is_comprehension(body) if body else self._is_consumer(head)
        """Whether the items go into a comprehension or a call such as `sum`, whose result so far is in no variable."""

    def _is_comprehension(self, body: list[dis.Instruction]) -> bool:
        """An instruction that gathers counts the iterators that lie above its container."""
        inner = [range(each.offset, each.argval) for each in body[1:] if each.opname == "FOR_ITER"]
        adding = (each for each in body if each.opname in _GATHERING)
        return any((each.arg or 0) > 1 + sum(each.offset in loop for loop in inner) for each in adding)

    def _is_consumer(self, head: dis.Instruction) -> bool:
        start, end = _span(head)
        inside = (each for each in self._code if start <= _span(each)[0] <= end)
        return head.opname not in _AT_A_YIELD and not any(each.argval in _BY_HAND for each in inside)

    def is_at_head(self, frame: FrameType) -> bool:
        return (
            self._head != self._exit
            and self._code[self._head].offset <= frame.f_lasti < self._code[self._head + 1].offset
        )

    def was_left(self, frame: FrameType) -> bool:
        """Whether the frame has gone on below the loop. The loop's iterator cannot tell, if a variable holds it."""
        offset = frame.f_lasti
        if self._head == self._exit or self._code[self._head].offset <= offset < self._code[self._exit].offset:
            return False
        here = self._index[max(start for start in self._index if start <= offset)]
        if self._code[here].opname.startswith("RETURN"):
            return True
        # A handler inside the loop is compiled to the function's end, but leads back to the loop.
        return frame.f_lineno > self._last_line and self._head not in self._reach(here)

    def _reach(self, start: int) -> set[int]:
        """The instructions that may follow one."""
        seen, waiting = set(), [start]
        while waiting:
            index = waiting.pop()
            if index in seen or index >= len(self._code):
                continue
            seen.add(index)
            instruction = self._code[index]
            if instruction.opcode in dis.hasjrel:
                waiting.append(self._index[instruction.argval])
            if not instruction.opname.startswith(NO_NEXT):
                waiting.append(index + 1)
        return seen

    def leaks_locals(self) -> bool:
        """Whether the code below the loop reads a variable that the loop sets."""
        first = self._code[self._exit]
        return not self.assigned.isdisjoint(
            {*live_at(self._function, first.offset), *(n for a, n in accesses(first) if a == "LOAD")}
        )


class LoopCodes:
    """Reads each `for` statement once, however often it is entered."""

    def __init__(self) -> None:
        self._known: dict[tuple[CodeType, int], LoopCode] = {}

    def at(self, frame: FrameType) -> LoopCode:
        place = frame.f_code, frame.f_lasti
        if place not in self._known:
            self._known[place] = LoopCode(frame)
        return self._known[place]
