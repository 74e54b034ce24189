"""When to save, and what to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runner.checkpoint.catalog import Entry, lying_in
from runner.direction import unclear_mode, usual_mode
from runner.errors import RunnerError, require_choice, require_integer, require_number
from runner.position import Way
from runner.spelling import KEY


class Checkpoints(Protocol):
    """It may also have the members of `Options`."""

    monitor: str | None
    mode: str | None
    keep_last: int
    keep_best: int
    grace_seconds: float

    def due(self, step: int, seconds: float, cost: float) -> bool:
        """Whether to save after `step` iterations, `seconds` after a save that took `cost` seconds."""


class Options(NamedTuple):
    """What a policy need not say."""

    keep_every: int | None = None
    stop_after_seconds: float | None = None
    frozen: str = "save"
    on_inexact: str = "refuse"

    @classmethod
    def of(cls, policy: Checkpoints) -> "Options":
        return cls._make(getattr(policy, name, default) for name, default in cls._field_defaults.items())


@dataclass
class BestAndLatest:
    monitor: str | None = None
    mode: str | None = None
    """None: as the monitor's name says."""
    keep_last: int = 2
    keep_best: int = 1
    every_steps: int | None = None
    every_seconds: float | None = None
    grace_seconds: float = 20
    keep_every: int | None = None
    stop_after_seconds: float | None = None
    frozen: str = "save"
    on_inexact: str = "refuse"

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str | None):
            raise RunnerError(f"{KEY}checkpoint.monitor must be the name of a metric, not {self.monitor!r}")
        if self.mode is None:
            self.mode = usual_mode(self.monitor) if self.monitor else "min"
        if self.mode is None:
            raise unclear_mode(str(self.monitor))
        require_choice(f"{KEY}checkpoint.mode", self.mode, ("min", "max"))
        require_integer(f"{KEY}checkpoint.keep_last", self.keep_last, 1)
        require_integer(f"{KEY}checkpoint.keep_best", self.keep_best, 0)
        require_number(f"{KEY}checkpoint.grace_seconds", self.grace_seconds, 0)
        if self.every_steps is not None:
            require_integer(f"{KEY}checkpoint.every_steps", self.every_steps, 1)
        if self.keep_every is not None:
            require_integer(f"{KEY}checkpoint.keep_every", self.keep_every, 1)
        if self.stop_after_seconds is not None:
            require_number(f"{KEY}checkpoint.stop_after_seconds", self.stop_after_seconds, 0)
        require_choice(f"{KEY}checkpoint.frozen", self.frozen, ("save", "skip"))
        require_choice(f"{KEY}checkpoint.on_inexact", self.on_inexact, ("refuse", "continue"))
        if self.every_seconds is not None:
            require_number(f"{KEY}checkpoint.every_seconds", self.every_seconds, 0)

    def due(self, step: int, seconds: float, cost: float) -> bool:
        if self.every_steps is None and self.every_seconds is None:
            return seconds >= 5 and seconds >= min(cost / 0.005, 600)
        if self.every_steps is not None and step % self.every_steps == 0:
            return True
        return self.every_seconds is not None and seconds >= self.every_seconds


class Latest(BestAndLatest):
    """Records the best score, but keeps no file for it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep_best = 0


class Nothing(BestAndLatest):
    """Saves nothing, so a stopped run starts again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep_last = self.keep_best = 0


def worth_an_anchor(seconds: float, cost: float) -> bool:
    """Whether to save where a resume would otherwise replay `seconds`, when a save takes `cost` seconds."""
    return seconds >= 2 and seconds >= min(20 * cost, 600)


def anchors(catalog: Mapping[int, Entry], way: Way) -> list[int]:
    """The newest checkpoint at or before each stop of a way."""
    found = (lying_in(catalog, loop, 0, count)[:1] for loop, counts in way.items() for count in counts)
    return sorted({step for steps in found for step in steps})


def kept(catalog: Mapping[int, Entry], keep_last: int, resumable: bool = True) -> dict[int, Entry]:
    """The newest and the lasting checkpoints, with their anchors. A finished run needs fewer of those."""
    newest = sorted(catalog)[-keep_last:] if keep_last else []
    steps = {anchor for step in newest for anchor in catalog[step].anchors if anchor in catalog}
    if newest and not resumable:
        last = catalog[newest[-1]]
        steps = {step for step in steps & set(last.anchors) if catalog[step].position[:1] < last.position[:1]}
    steps |= {each for step, entry in catalog.items() if entry.lasting for each in (step, *entry.anchors)}
    return {step: catalog[step] for step in sorted(steps.union(newest)) if step in catalog}
