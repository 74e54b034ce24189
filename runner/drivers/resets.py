"""Notices that a model was reset in place, where no loop of the run shows it.

It compares the largest weights at a monitored row with what they are at the next step of an optimizer. Whether they are
unrelated is a guess from a few numbers, so this can only refuse `load_best`. It has no say in what is kept.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from runner.drivers.base import Driver
from runner.state import sharded
from runner.state.digest import device_digest
from runner.state.weights import has_values, named_weights, optimised

_WEIGHTS, _NUMBERS = 16, 64
_RELATED = 0.7
"""The cosine below which a weight has little left of what it was."""

Sample = tuple[int, list[float]]
"""A weight's digest, or 0 if the numbers alone tell it from the untrained one, and a few of its numbers."""


@dataclass
class Seen:
    """A resume skips rounds, so a checkpoint holds this."""

    untrained: dict[str, Sample] = field(default_factory=dict)
    best: dict[str, Sample] = field(default_factory=dict)
    scored: dict[str, Sample] | None = field(default_factory=dict)
    """None once an optimizer has stepped since."""
    scored_at: tuple[int, int] = (0, 0)
    """The rows and the phase of `scored`."""
    between_loops: int = 0
    in_loop: int = 0
    """How many rows there were at the last reset between top-level loops, and inside the open one."""


def _sample(weight: torch.Tensor, untrained: Sample | None = None) -> Sample:
    part = sharded.local(weight).detach()
    numbers = part.flatten()[:: part.numel() // _NUMBERS + 1].tolist() if has_values(part) else []
    return device_digest(part) if numbers and (untrained is None or numbers == untrained[1]) else 0, numbers


def _is_unrelated(one: list[float], other: list[float]) -> bool:
    return sum(map(operator.mul, one, other)) < _RELATED * math.hypot(*one) * math.hypot(*other)


class Resets:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.seen = driver, Seen()
        self._hook: RemovableHandle | None = None

    def watch(self) -> None:
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    @property
    def _phase(self) -> int:
        """The number of the open top-level loop, or 0."""
        return self._driver.loops.phases if self._driver.loops.open else 0

    def _weights(self) -> dict[str, torch.Tensor]:
        names = {p: name for name, p in reversed(named_weights(self._driver.state.registry).items())}
        usable = ((n, p) for p, n in names.items() if p.layout == torch.strided and not nn.parameter.is_lazy(p))
        return {f"{name} {tuple(sharded.local(p).shape)}": p for name, p in usable if p.is_floating_point()}

    def note(self, is_best: bool, is_loaded: bool = False) -> None:
        """At a monitored row, and after `load_best`. A score of weights that have not trained since hides no reset."""
        seen, is_trained = self.seen, not self.seen.scored
        if self._hook and (is_trained or is_best):
            now = {n: _sample(p, seen.untrained[n]) for n, p in self._weights().items() if n in seen.untrained}
            seen.best = now if is_best else seen.best
            if is_trained or is_loaded:
                seen.scored, seen.scored_at = now, (self._driver.history.rows, self._phase)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.seen.scored is not None:  # A compiled step breaks its graph here in any case.
            torch.compiler.disable(self._compare)(optimizer)

    def _compare(self, optimizer: Optimizer) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        seen, weights = self.seen, self._weights()
        scored, seen.scored = seen.scored or {}, None
        lost = kept = 0
        for name in scored.keys() & weights.keys():
            now, then = _sample(weights[name], seen.untrained[name]), scored[name]
            is_new = now != then and all(_is_unrelated(now[1], each[1]) for each in (then, seen.best.get(name, then)))
            if is_new or then != now == seen.untrained[name]:
                lost += weights[name].numel()
            elif then != seen.untrained[name]:
                kept += weights[name].numel()
        rows, phase = seen.scored_at
        if lost > kept and phase and phase == self._phase:
            seen.in_loop = rows
        elif lost > kept:
            seen.between_loops = rows
        own = {id(p) for p in optimised(optimizer) if p.requires_grad}
        training = [name for name, p in weights.items() if id(p) in own]
        largest = sorted(training, key=lambda name: -weights[name].numel())[:_WEIGHTS]
        seen.untrained = seen.untrained | {n: _sample(weights[n]) for n in largest if n not in seen.untrained}

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
