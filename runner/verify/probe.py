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
from runner.loop.stack import Loop
from runner.observers.view import View
from runner.position import Position, describe
from runner.seeding.generators import global_states
from runner.state.kinds import spell
from runner.state.marks import fingerprint
from runner.verify.marks import Mark, attributes, mark

_EPOCHS, _STEPS, _INNER, _LONGEST_PASS = 3, 12, 6, 60


@dataclass
class Variable:
    mark: Mark
    owner: str = ""
    """The class that it is an attribute of. Empty for a variable of the function."""
    carried: bool = False


@dataclass(frozen=True)
class Limits:
    """How many iterations of each loop to run, or None for the default."""

    outer: int | None = None
    inner: int | None = None


@dataclass
class Boundary:
    position: Position
    step: int
    restored: bool
    loops: list[dict[str, Any]]
    """Each open loop's `unit`, its `count`, and the `total` that it has when it is not cut short."""
    place: str
    state: dict[str, int]
    batches: list[tuple[str, int]]
    variables: dict[str, Variable] = field(default_factory=dict)

    @property
    def where(self) -> str:
        return describe(self.loops) + (f" of loop {self.position[0] + 1}" if self.position[0] else "")

    @property
    def after(self) -> str:
        """What ran last."""
        *outer, last = self.loops
        if last["count"]:
            return describe([*outer, last | {"count": last["count"] - 1}])
        return "the code above the loop" + (f" in {describe(outer)}" if outer else "")


class Probe:
    def __init__(self, trace: Path, limits: Limits, kills: bool) -> None:
        """One that `kills` does so at the first boundary that its process reaches by itself."""
        self._trace, self._limits, self._kills = trace, limits, kills
        self._batches: list[tuple[str, int]] = []
        self._first = True

    def limit(self, view: View, loop: Loop) -> int:
        """By default a few epochs of a few batches, or enough steps to cross the end of a short pass."""
        if len(loop.key) > 1:
            return self._limits.inner or _INNER
        if self._limits.outer or loop.unit == "epoch":
            return self._limits.outer or _EPOCHS
        loaders = list(view.loaders.loaders.values())[:1] if loop.unit == "step" else []
        lengths = [len(loader) for loader in loaders if hasattr(loader.dataset, "__len__")]
        return max([_STEPS, *(length + 3 for length in lengths if length <= _LONGEST_PASS)])

    def batch(self, loader: str, batch: Any) -> None:
        self._batches.append((loader, fingerprint(batch)))

    def boundary(self, view: View, loop: Loop) -> bool:
        restored, self._first = self._first and view.resumed, False
        captured = {name: entry["value"] for name, entry in view.state.registry.capture().items()}
        state = {key: fingerprint(value) for key, value in leaves(captured)}
        state |= {f"the global {name} generator": fingerprint(s) for name, s in global_states(view.device).items()}
        frame = loop.frame
        file = frame.f_globals.get("__file__", frame.f_code.co_filename)
        place = f"{os.path.relpath(file)}, in {frame.f_code.co_name}"
        loops = [{"unit": each.unit, "count": each.count, "total": each.feed.length()} for each in view.loops.open]
        batches, self._batches = [] if restored else self._batches, []
        boundary = Boundary(loop.position, view.loops.step, restored, loops, place, state, batches)
        boundary.variables = self._variables(view, frame, loop.code)
        with open(self._trace, "ab") as file:
            pickle.dump(boundary, file)
        return self._kills and loop.count > 0 and not restored

    def kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _variables(self, loop: View, frame: FrameType, code: LoopCode) -> dict[str, Variable]:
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
