"""Ordinary mistakes in how an experiment uses its loops, named before they cost anything."""

import logging
from collections import Counter
from typing import Any

from runner.errors import MisuseError
from runner.loop.frames import LoopCode, local_variables
from runner.loop.stack import Loop
from runner.observers.view import View

log = logging.getLogger("runner")
_MOST_PHASES = 10


class Mistakes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._entered = Counter[LoopCode]()
        self._rebindable: dict[LoopCode, list[str]] = {}
        self._said: set[str] = set()

    def _warn(self, text: str, *arguments: Any) -> None:
        if (message := text % arguments) not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def enter(self, loop: Loop) -> None:
        view, code, top = self._view, loop.code, len(loop.key) == 1
        self._entered[code] += top
        if self._entered[code] > _MOST_PHASES:
            self._warn(
                "The loop at line %d of %s stands inside a plain loop, so a resume has to pass every one\n"
                "  of its rounds, and a checkpoint may be kept for each. Make the outer loop run.epochs(n).",
                *(loop.frame.f_lineno, loop.frame.f_code.co_name),
            )
        if code in self._rebindable and not top:
            return
        variables = local_variables(loop.frame)
        held = [name for name, value in view.state.registry.objects.items() if variables.get(name) is value]
        self._rebindable[code] = [name for name in held if name in code.assigned and code.may_read(name)]

    def end_iteration(self, loop: Loop, born: list[str]) -> None:
        """`born` are the names that were tracked inside the loop."""
        if not self._view.state.registry.objects and self._view.loops.phases == 1:
            self._warn("Nothing is tracked, so nothing is saved, and a stopped run starts from 0. See run.track.")
        if born and not loop.outer_at:
            raise MisuseError(
                f"{born[0]} was tracked inside the innermost loop, whose iterations a resume skips.\n"
                "  Call run.track and run.state above the loop, or loop over the batches with run.enumerate."
            )

    def check_variables(self) -> None:
        objects = self._view.state.registry.objects
        for loop in self._view.loops.open:
            names = [name for name in self._rebindable.get(loop.code, ()) if name in objects]
            variables = local_variables(loop.frame) if names and not self._view.verifying else {}
            for name in (name for name in names if variables.get(name, objects[name]) is not objects[name]):
                raise MisuseError(
                    f"{name} was bound to a new object inside the loop, and the checkpoint would hold the old one.\n"
                    "  Change it in place, or track it again outside the innermost loop, or keep a tensor in run.state."
                )
