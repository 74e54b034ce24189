"""Watches one process of a verification, writes down what it sees, and kills it where told to."""

import os
import pickle
import signal
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from runner.config.keys import leaves
from runner.loop.frames import LoopCode, local_variables
from runner.observers.view import View
from runner.seeding.generators import global_states
from runner.state.encoding import fingerprint, spell
from runner.verify.marks import Mark, attributes, mark

_EPOCHS, _STEPS, _LONGEST_PASS = 3, 12, 60


@dataclass
class Variable:
    mark: Mark
    owner: str = ""
    """The class that it is an attribute of. Empty for a variable of the function."""
    carried: bool = False


@dataclass
class Boundary:
    step: int
    restored: bool
    limit: int
    total: int
    unit: str
    place: str
    state: dict[str, int]
    batches: list[tuple[str, int]]
    variables: dict[str, Variable] = field(default_factory=dict)
    pass_ended: bool = False


class Probe:
    def __init__(self, trace: Path, limit: int | None, kill_at: int | None) -> None:
        self._trace, self._limit, self._kill_at = trace, limit, kill_at
        self._batches: list[tuple[str, int]] = []
        self._first = True
        self._code: LoopCode | None = None

    def limit(self, loop: View) -> int:
        """By default a few epochs, or enough steps to cross the end of a short pass."""
        if self._limit is None:
            self._limit = _EPOCHS if loop.loops.unit == "epoch" else _STEPS
            for loader in list(loop.loaders.loaders.values())[:1] if loop.loops.unit == "step" else ():
                sized = hasattr(loader.dataset, "__len__") and len(loader) <= _LONGEST_PASS
                self._limit = max(self._limit, len(loader) + 3) if sized else self._limit
        self._limit = min(self._limit, loop.loops.total or 0)
        return self._limit

    def batch(self, loader: str, batch: Any) -> None:
        self._batches.append((loader, fingerprint(batch)))

    def boundary(self, loop: View, frame: FrameType) -> bool:
        first, self._first = self._first, False
        captured = {name: entry["value"] for name, entry in loop.state.registry.capture().items()}
        state = {key: fingerprint(value) for key, value in leaves(captured)}
        state |= {
            f"the global {name} generator": fingerprint(each) for name, each in global_states(loop.device).items()
        }
        file = frame.f_globals.get("__file__", frame.f_code.co_filename)
        place = f"{os.path.relpath(file)}, in {frame.f_code.co_name}"
        restored, batches = first and loop.resumed, [] if first else self._batches
        boundary = Boundary(
            loop.loops.step,
            restored,
            self.limit(loop),
            loop.loops.total or 0,
            str(loop.loops.unit),
            place,
            state,
            batches,
        )
        boundary.variables = self._variables(loop, frame)
        boundary.pass_ended = any(loader.pass_ended for loader in list(loop.loaders.loaders.values())[:1])
        self._batches = []
        with open(self._trace, "ab") as file:
            pickle.dump(boundary, file)
        return loop.loops.step == self._kill_at and not first

    def kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _variables(self, loop: View, frame: FrameType) -> dict[str, Variable]:
        code = self._code = self._code or LoopCode(frame)
        tracked = {id(value) for value in loop.state.registry.originals.values()}
        found = {}
        for name, value in local_variables(frame).items():
            if code.may_read(name):
                found[name] = Variable(mark(value, tracked), carried=code.carries(name))
        for name, value in frame.f_globals.items():
            if not name.startswith("__") and not callable(value):
                found.setdefault(name, Variable(mark(value, tracked)))
        for address, value in loop.state.registry.originals.items():
            found |= {
                path: Variable(mark(item, tracked), owner) for path, owner, item in attributes(spell(address), value)
            }
        return found


def read_trace(path: Path) -> list[Boundary]:
    boundaries = []
    if path.exists():
        with open(path, "rb") as file:
            while file.peek(1):
                boundaries.append(pickle.load(file))
    return boundaries
