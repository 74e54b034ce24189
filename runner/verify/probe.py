"""Watches one process of a verification, writes down what it sees, and kills it where told to."""

import os
import pickle
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from runner.loader.options import is_stream
from runner.loader.source import Parts
from runner.loop.stack import Loop
from runner.observers.view import View
from runner.position import Position, describe
from runner.seeding.generators import global_states
from runner.state import modules
from runner.state.digest import digest
from runner.state.graph.memory import has_values
from runner.state.views import spell

_EPOCHS, _STEPS, _INNER, _LONGEST_PASS, _BEYOND = 3, 12, 6, 60, 3


@dataclass(frozen=True)
class Limits:
    """How many iterations of each loop to run, or None for the default."""

    outer: int | None = None
    inner: int | None = None
    reach: dict[Position, int] = field(default_factory=dict)
    """For some loops, a count to which the default is raised."""


@dataclass
class Boundary:
    position: Position
    step: int
    restored: bool
    loops: list[dict[str, Any]]
    """Each open loop's `unit`, its `count`, and the `total` that it has when it is not cut short."""
    weights: dict[str, int]
    generators: dict[str, int]
    batches: list[tuple[str, int]]
    ignored: set[str]
    hints: list[str]
    """What may explain a difference."""
    streams: dict[str, bool]
    """For each stream that the iteration read, whether a pass of it ended."""
    microbatches: bool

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


def _stream_ends(boundaries: list[Boundary]) -> dict[tuple[Position, str], int | None]:
    """For each stream in a loop of steps or batches, the count by which a pass ended. Only of a loop's first run."""
    ends: dict[tuple[Position, str], int | None] = {}
    for each in boundaries:
        key, count = each.position[:-1], each.position[-1]
        if each.loops[-1]["unit"] != "epoch" and not any(key[1::2]):
            for name, ended in each.streams.items():
                ends[key, name] = ends.get((key, name)) or (count if ended else None)
    return ends


def to_find_ends(boundaries: list[Boundary], limits: Limits) -> Limits:
    """Only reading a stream tells where its pass ends. These limits go as far as an end is worth covering."""
    keys = [key for (key, _), end in _stream_ends(boundaries).items() if end is None]
    open_ = [key for key in keys if not (limits.inner if len(key) > 1 else limits.outer)]
    return Limits(limits.outer, limits.inner, dict.fromkeys(open_, _LONGEST_PASS))


def to_cross_ends(boundaries: list[Boundary], limits: Limits) -> Limits:
    reach: dict[Position, int] = {}
    for (key, _), end in _stream_ends(boundaries).items():
        if end is not None and end + _BEYOND > (_INNER if len(key) > 1 else _STEPS):
            reach[key] = max(reach.get(key, 0), end + _BEYOND)
    return Limits(limits.outer, limits.inner, reach)


class Probe:
    def __init__(self, trace: Path, limits: Limits, kills: bool) -> None:
        """One that `kills` does so at the first boundary that its process reaches by itself."""
        self._trace, self._limits, self._kills = trace, limits, kills
        self._batches: list[tuple[str, int]] = []
        self._streams: dict[str, bool] = {}
        self._view: View | None = None
        self._first = True

    def limit(self, view: View, loop: Loop) -> int:
        """By default a few epochs of a few batches, or enough steps to cross the end of a short pass."""
        self._view, reach = view, self._limits.reach.get(loop.key, 0)
        if loop.is_trainers:
            return (len(loop.key) == 1 and self._limits.outer) or 2 * self.longest_pass()
        if len(loop.key) > 1:
            return self._limits.inner or max(_INNER, reach)
        if self._limits.outer or loop.unit == "epoch":
            return self._limits.outer or _EPOCHS
        loaders = list(view.loaders.loaders.values())[:1] if loop.unit == "step" else []
        lengths = [len(loader) for loader in loaders if _has_length(loader.dataset)]
        return max([_STEPS, reach, *(length + _BEYOND for length in lengths if length <= _LONGEST_PASS)])

    def longest_pass(self) -> int:
        return self._limits.inner or _INNER

    def batch(self, loader: str, batch: Any) -> None:
        # Of a step's microbatches, rank 0 always has number 0. The others show in the state.
        self._batches.append((loader, digest(batch.own.get(0) if type(batch) is Parts else batch)))
        known = self._view.loaders.loaders.get(loader) if self._view else None
        if known is not None and is_stream(known.dataset):
            self._streams[loader] = self._streams.get(loader, False) or known.pass_ended

    def boundary(self, view: View, loop: Loop) -> bool:
        restored, self._first = self._first and view.resumed, False
        view.state.changes.look(view.loops.here)
        generators = {f"the global {name} generator": digest(s) for name, s in global_states(view.device).items()}
        loops = [{"unit": each.unit, "count": each.count, "total": each.feed.length()} for each in view.loops.open]
        if loops[-1]["total"] is None and not loop.feed.has(loop.count):  # A stream's pass has ended.
            loops[-1]["total"] = loop.count
        batches, self._batches = [] if restored else self._batches, []
        boundary = Boundary(
            loop.position,
            view.loops.step,
            restored,
            loops,
            _weights(view),
            generators,
            batches,
            view.state.registry.ignored.names,
            view.state.changes.hints(),
            streams=self._streams,
            microbatches=view.stepping.used,
        )
        self._streams = {}
        with open(self._trace, "ab") as file:
            pickle.dump(boundary, file)
        return self._kills and loop.count > 0 and not restored

    def kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


def _has_length(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and not is_stream(dataset)


def _weights(view: View) -> dict[str, int]:
    """Of every module and named tensor."""
    found: dict[str, Any] = {}
    for address, value in view.state.registry.originals.items():
        own = modules.clean_state(value) if isinstance(value, torch.nn.Module) else {"": value}
        found |= {f"{spell(address)}.{key}".rstrip("."): each for key, each in own.items()}
    return {name: digest(each) for name, each in found.items() if isinstance(each, torch.Tensor) and has_values(each)}


def read_trace(path: Path) -> list[Boundary]:
    boundaries = []
    if path.exists():
        with open(path, "rb") as file:
            while file.peek(1):
                boundaries.append(pickle.load(file))
    return boundaries
