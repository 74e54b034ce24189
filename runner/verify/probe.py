"""Watches one process of a verification, writes down what it sees, and kills it where told to."""

import os
import pickle
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.loader.options import is_stream
from runner.loader.source import Parts
from runner.loop.stack import Loop
from runner.observers.check.checker import Checker
from runner.observers.check.findings import Finding, Watched, is_clock_name, is_ignored
from runner.observers.check.snapshot import FEW, Route, Slot, item_name
from runner.observers.view import View
from runner.position import Position, describe
from runner.seeding.generators import global_states
from runner.state.kinds import Address, is_timestamp
from runner.state.marks import fingerprint, mark
from runner.state.registry import Registry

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
    state: dict[str, int]
    batches: list[tuple[str, int]]
    unsaved: dict[Route, int]
    """The marks of what has changed and no checkpoint holds."""
    differences: list[tuple[Watched, str]]
    """What a resume to here found otherwise than it was."""
    findings: list[Finding]
    """What no resume can get right, whether or not it has come to that."""
    excused: set[str]
    """The metrics that come from a clock, and the names given to `run.ignore`."""
    clocks: set[str]
    """The leaves of `state` that come from a clock."""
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
        if len(loop.key) > 1:
            return self._limits.inner or max(_INNER, reach)
        if self._limits.outer or loop.unit == "epoch":
            return self._limits.outer or _EPOCHS
        loaders = list(view.loaders.loaders.values())[:1] if loop.unit == "step" else []
        lengths = [len(loader) for loader in loaders if _has_length(loader.dataset)]
        return max([_STEPS, reach, *(length + _BEYOND for length in lengths if length <= _LONGEST_PASS)])

    def batch(self, loader: str, batch: Any) -> None:
        # Of a step's microbatches, rank 0 always has number 0. The others show in the state.
        self._batches.append((loader, fingerprint(batch.own.get(0) if type(batch) is Parts else batch)))
        known = self._view.loaders.loaders.get(loader) if self._view else None
        if known is not None and is_stream(known.dataset):
            self._streams[loader] = self._streams.get(loader, False) or known.pass_ended

    def boundary(self, view: View, loop: Loop, checker: Checker) -> bool:
        restored, self._first = self._first and view.resumed, False
        registry = view.state.registry
        slots, entries = checker.clocks(), registry.capture()
        found = [leaf for name, entry in entries.items() for leaf in _leaves(entry, name, registry, slots)]
        state = {path: check for path, check, _ in found}
        state |= {f"the global {name} generator": fingerprint(s) for name, s in global_states(view.device).items()}
        record = checker.at_save(thorough=True) if loop.count and not restored else {}
        findings = [*checker.foreseen.values(), *(Finding(*each) for each in record.get("lost", ()))]
        loops = [{"unit": each.unit, "count": each.count, "total": each.feed.length()} for each in view.loops.open]
        if loops[-1]["total"] is None and not loop.feed.has(loop.count):  # A stream's pass has ended.
            loops[-1]["total"] = loop.count
        batches, self._batches = [] if restored else self._batches, []
        boundary = Boundary(
            loop.position,
            view.loops.step,
            restored,
            loops,
            state,
            batches,
            unsaved={each[0]: each[1] for each in record.get("watched", ())},
            differences=checker.differences if restored else [],
            findings=[finding for finding in findings if not is_ignored(finding.path, checker.ignored)],
            excused=checker.timed_metrics | checker.ignored,
            clocks={path for path, _, timed in found if timed},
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


def _leaves(entry: dict[str, Any], name: str, registry: Registry, clocks: set[Slot]) -> Iterator[tuple[str, int, bool]]:
    """Each leaf of a tracked object: its path, its checksum, and whether it comes from a clock."""
    waiting: list[tuple[Address, str, Any]] = [((name,), name, entry["value"])]
    while waiting:
        address, path, value = waiting.pop()
        holder, live = (registry.originals.get(each) for each in (address[:-1], address))
        slots = [(id(live), ""), *((id(holder), key) for key in (f".{address[-1]}", item_name(address[-1])))]
        numbers = value if isinstance(value, list) and value else [value]
        timed = all(type(each) is float for each in numbers) and (
            is_clock_name(path.rpartition(")")[2]) or is_timestamp(numbers[-1])
        )
        if timed or not clocks.isdisjoint(slots):
            yield path, 0, True
            continue
        changes = entry["notes"].get(address, {}).get("changes", {})
        waiting += [((*address, (key,)), f"{path}.{key}", item) for key, item in changes.items()]
        if isinstance(value, dict) and value and entry["tags"].get(address, ("",))[0] != "packed":
            waiting += reversed([((*address, key), f"{path}.{key}", item) for key, item in value.items()])
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value[:1]) and len(value) <= FEW:
            waiting += reversed([((*address, index), f"{path}[{index}]", item) for index, item in enumerate(value)])
        elif entry["tags"].get(address, ("",))[0] in ("set", "frozenset"):
            yield path, sum(map(fingerprint, value)), False
        elif entry["tags"].get(address, ("",))[0] == "packed" and live is not None:
            yield path, mark(live), False  # How it is packed depends on what else refers to its items.
        else:
            yield path, fingerprint(value), False


def read_trace(path: Path) -> list[Boundary]:
    boundaries = []
    if path.exists():
        with open(path, "rb") as file:
            while file.peek(1):
                boundaries.append(pickle.load(file))
    return boundaries
