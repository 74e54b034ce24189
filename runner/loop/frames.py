"""What the bytecode of the experiment's function says about its loop."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def loop_frame() -> FrameType:
    """Called from a generator: the frame that iterates over it, through wrappers such as tqdm."""
    frame = sys._getframe(1)
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _current(frame: FrameType) -> dis.Instruction:
    return [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti][-1]


def left_on_purpose(frame: FrameType) -> bool:
    """Whether the frame is dropping its iterator for a `break` or `return`.

    A generator is closed in the same way by an exception, when its iteration is only half done. The
    frame then still points at the instruction that raised, and a pop never does.
    """
    return _current(frame).opname == "POP_TOP"


def _accesses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """("LOAD" or "STORE", name) for each local that an instruction touches, in order."""
    words = instruction.opname.split("_")
    if words[1:2] in (["FAST"], ["DEREF"]) and "CLEAR" not in words:
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        yield from zip(words[::2], names, strict=False)


def local_variables(frame: FrameType) -> dict[str, Any]:
    found = dict(frame.f_locals)
    if isinstance(frame.f_locals, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()  # Before Python 3.13 this is a copy, which would keep every value alive.
    return found


class LoopCode:
    """The `for` statement at which a frame stands."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._code = list(dis.get_instructions(frame.f_code))
        self._index = {instruction.offset: index for index, instruction in enumerate(self._code)}
        head = _current(frame)
        self._head = self._index[head.offset]
        self._exit = self._index[head.argval] if head.opname == "FOR_ITER" else self._head
        body = self._code[self._head : self._exit]
        self.assigned = {name for each in body for action, name in _accesses(each) if action == "STORE"}
        self._last_line = max((each.positions.end_lineno or 0 for each in body if each.positions), default=sys.maxsize)

    def was_left(self) -> bool:
        """Whether the frame has gone on below the loop. The loop's iterator cannot tell, if a variable holds it."""
        offset = self.frame.f_lasti
        if self._head == self._exit or self._code[self._head].offset <= offset < self._code[self._exit].offset:
            return False
        here = self._index[max(start for start in self._index if start <= offset)]
        if self._code[here].opname.startswith("RETURN"):
            return True
        # A handler inside the loop is compiled to the function's end, but leads back to the loop.
        return self.frame.f_lineno > self._last_line and self._head not in self._reach(here, lambda _: False)

    def _reach(self, start: int, ends: Callable[[dis.Instruction], bool]) -> set[int]:
        """The instructions that may follow one, not looking past those that `ends` picks."""
        seen, waiting = set(), [start]
        while waiting:
            index = waiting.pop()
            if index in seen or index >= len(self._code):
                continue
            seen.add(index)
            instruction = self._code[index]
            if ends(instruction):
                continue
            if instruction.opcode in dis.hasjrel:
                waiting.append(self._index[instruction.argval])
            if not instruction.opname.startswith(_NO_NEXT):
                waiting.append(index + 1)
        return seen

    def _first_uses(self, name: str, start: int) -> set[str]:
        """What is first done with `name` on the paths from an instruction: "LOAD", "STORE", both or neither."""

        def use(instruction: dis.Instruction) -> str | None:
            return next((action for action, other in _accesses(instruction) if other == name), None)

        found = {
            action for index in self._reach(start, lambda each: bool(use(each))) if (action := use(self._code[index]))
        }
        return found | {"LOAD"} if name in self.frame.f_code.co_cellvars else found  # An inner function may read it.

    def may_read(self, name: str) -> bool:
        """Whether a later iteration, or the code below the loop, may read the value that `name` has now."""
        return "LOAD" in self._first_uses(name, self._head)

    def carries(self, name: str) -> bool:
        """Whether the loop sets `name`, and never without having read it: a counter, or a best so far."""
        return name in self.assigned and self._first_uses(name, self._head + 1) == {"LOAD"}

    def leaks_locals(self) -> bool:
        """Whether the code below the loop reads a variable that the loop sets."""
        return any("LOAD" in self._first_uses(name, self._exit) for name in self.assigned)
