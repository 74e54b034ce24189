"""The variables of the experiment's open frames: reading the live ones, and binding them anew."""

import contextlib
import ctypes
import gc
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from runner.state import liveness
from runner.state.graph import code, outside, project
from runner.state.graph.kinds import Globals

_LAUNCHERS = ("runner.launch.", "runner.front_ends.", "runner.cli.")


def local_variables(frame: FrameType) -> dict[str, Any]:
    found = dict(frame.f_locals)
    if isinstance(frame.f_locals, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()  # Before Python 3.13 this is a copy, which would keep every value alive.
    return found


def _bind(frame: FrameType, values: Mapping[str, Any]) -> None:
    table = frame.f_locals
    for name, value in values.items():
        table[name] = value
    if isinstance(table, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        table.clear()


class Variables:
    """Each is called `module:function:name`."""

    def __init__(self, maker: CodeType | None) -> None:
        """`maker` is the function that made the `Run`. Its callers are no part of the experiment."""
        self.heads: list[tuple[FrameType, int]] = []
        """Where each open loop begins. After a `break`, a longer run may go on from there."""
        self._maker = maker
        self._lent: dict[str, Any] = {}
        self._keys: dict[int, tuple[str | None, CodeType]] = {}
        self._known: dict[tuple[int, ...], tuple[frozenset[str], CodeType]] = {}
        """The live variables at places in some code. Both tables go by its id, since hashing code is slow."""

    def frames(self) -> dict[str, FrameType]:
        """Outermost first."""
        found: list[tuple[str, FrameType]] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (key := (self._keys.get(id(frame.f_code)) or self._key(frame))[0]) is not None:
            if key:
                found.append((key, frame))
            frame = None if frame.f_code is self._maker else frame.f_back
        named: dict[str, FrameType] = {}
        for key, frame in reversed(found):
            while key in named:
                key += "'"
            named[key] = frame
        return named

    def _key(self, frame: FrameType) -> tuple[str | None, CodeType]:
        """Empty for a frame that is not the project's, and None for the launcher's, where the experiment ends."""
        module = str(frame.f_globals.get("__name__"))
        key = f"{module}:{frame.f_code.co_qualname}" * project.owns(frame.f_globals)
        return self._keys.setdefault(id(frame.f_code), (None if module.startswith(_LAUNCHERS) else key, frame.f_code))

    def enter(self, frame: FrameType) -> None:
        """When a loop begins in that frame."""
        if not self.heads:
            if not outside.is_outside_module(frame.f_globals.get("__name__")):
                project.include(frame.f_globals)
            self._keys.clear()
        self.heads.append((frame, frame.f_lasti))

    @contextlib.contextmanager
    def lending(self, values: Mapping[str, Any]) -> Iterator[None]:
        """For a loop that is not in the project's code: these count as its variables, and are never bound anew."""
        before, self._lent = self._lent, self._lent | {f"trainer:{name}": each for name, each in values.items()}
        try:
            yield
        finally:
            self._lent = before

    def _live(self, frame: FrameType) -> frozenset[str]:
        key = id(frame.f_code), frame.f_lasti, *[offset for each, offset in self.heads if each is frame]
        if key not in self._known:
            live = frozenset[str]().union(*(liveness.live_at(frame.f_code, offset) for offset in key[1:]))
            if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A script's functions read its variables too.
                names = frame.f_globals
                own = (each.__code__ for each in code.functions_in(names) if each.__globals__ is names)
                read = {name for each in own for inner in liveness.codes_in(each) for name in inner.co_names}
                live |= read & liveness.assigned(frame.f_code)
            self._known[key] = live, frame.f_code
        return self._known[key][0]

    def read(self) -> dict[str, Any]:
        """Those that may be read again."""
        found = dict(self._lent)
        for key, frame in self.frames().items():
            if live := self._live(frame):
                found.update({f"{key}:{name}": each for name, each in local_variables(frame).items() if name in live})
        return found

    def rounds(self) -> dict[str, int]:
        """How far the plain loops around this place have counted."""
        found = {}
        for key, frame in self.frames().items():
            if names := liveness.counted_around(frame.f_code, frame.f_lasti):
                own = local_variables(frame)
                found.update({f"{key}:{name}": own[name] for name in names if type(own.get(name)) is int})
        return found

    def names(self) -> set[str]:
        """Of all that the open functions set, live or not."""
        return set[str]().union(*(liveness.assigned(each.f_code) for each in self.frames().values()))

    def modules(self) -> list[Globals]:
        """The globals of the open frames, less those that are the variables of a script's own frame."""
        found = {id(frame.f_globals): Globals(frame.f_globals) for frame in self.frames().values()}
        for frame in self.frames().values():
            if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                found[id(frame.f_globals)].hidden = liveness.assigned(frame.f_code)
        return list(found.values())

    def find(self, variable: str) -> FrameType | None:
        """Its frame, if that is open."""
        frames, (key, _, name) = self.frames(), variable.rpartition(":")
        found = [each for each in ([frames[key]] if key in frames else ()) if name in liveness.assigned(each.f_code)]
        return found[0] if found else None

    def bind(self, values: Mapping[str, Any]) -> None:
        for variable, value in values.items():
            if (frame := self.find(variable)) is not None:
                _bind(frame, {variable.rpartition(":")[2]: value})

    def variable_of(self, cell: types.CellType) -> str | None:
        """The variable that a closure shares with an open frame. Python does not tell, so this tries the cell out."""
        if not (held := gc.get_referents(cell)):
            return None
        frames = {key: each for key, each in self.frames().items() if each.f_code.co_cellvars}
        cell.cell_contents = probe = object()
        try:
            found = (
                f"{key}:{n}" for key, each in frames.items() for n, v in local_variables(each).items() if v is probe
            )
            return next(found, None)
        finally:
            cell.cell_contents = held[0]

    def cell_of(self, variable: str) -> types.CellType | None:
        if (frame := self.find(variable)) is None:
            return None
        name, probe = variable.rpartition(":")[2], object()
        before = local_variables(frame).get(name)
        _bind(frame, {name: probe})
        cell = next((each for each in gc.get_referrers(probe) if type(each) is types.CellType), None)
        _bind(frame, {name: before})
        return cell
