"""Ordinary mistakes in how an experiment uses its loops, named before they cost anything."""

import logging
from collections import Counter
from typing import Any

from runner.errors import MisuseError
from runner.loop.frames import LoopCode
from runner.loop.stack import Loop

log = logging.getLogger("runner")
_MOST_PHASES = 10


class Mistakes:
    def __init__(self) -> None:
        self._entered = Counter[LoopCode]()
        self._said: set[str] = set()

    def _warn(self, text: str, *arguments: Any) -> None:
        if (message := text % arguments) not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def enter(self, loop: Loop) -> None:
        code, top = loop.code, len(loop.key) == 1
        self._entered[code] += top
        if loop.is_gathered and loop.unit != "batch":
            self._warn(
                "The loop at line %d of %s feeds a comprehension or a call such as list(), whose result so far\n"
                "  cannot be saved. A resume has to run it again from its start. Make it a `for` statement.",
                *(loop.frame.f_lineno, loop.frame.f_code.co_name),
            )
        if self._entered[code] > _MOST_PHASES:
            self._warn(
                "The loop at line %d of %s stands inside a plain loop, so a resume has to pass every one\n"
                "  of its rounds, and a checkpoint may be kept for each. Make the outer loop run.epochs(n).",
                *(loop.frame.f_lineno, loop.frame.f_code.co_name),
            )

    def end_iteration(self, loop: Loop, born: list[str]) -> None:
        """`born` are the names that were tracked inside the loop."""
        if not loop.outer_at:
            raise MisuseError(
                f"{born[0]} was tracked inside the innermost loop, whose iterations a resume skips.\n"
                "  Leave the call out, since it is saved without one, or make it above the loop."
            )
