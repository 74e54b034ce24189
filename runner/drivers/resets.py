"""Notices that a model was reset in place, where no loop of the run shows it.

It compares a few numbers of the largest weights at a monitored row and at the next step of an optimizer. That is a
guess, so it can only refuse `load_best`: it has no say in what is kept.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from runner.state import sharded
from runner.state.registry import Registry
from runner.state.weights import has_values, named_weights, optimised

_WEIGHTS, _NUMBERS = 16, 64
_RELATED = 0.7
"""The cosine below which a weight has little left of what it was."""

Samples = dict[str, list[float]]


@dataclass
class Seen:
    """A resume skips rounds, so a checkpoint holds this."""

    untrained: Samples = field(default_factory=dict)
    scored: Samples | None = field(default_factory=dict)
    """None once an optimizer has stepped since."""
    reset_after: int = 0
    """How many rows there were at the last reset."""


def _sample(weight: torch.Tensor) -> list[float]:
    part = sharded.local(weight).detach()
    return part.flatten()[:: part.numel() // _NUMBERS + 1].tolist() if has_values(part) else []


def _is_unrelated(one: list[float], other: list[float]) -> bool:
    return sum(map(operator.mul, one, other)) < _RELATED * math.hypot(*one) * math.hypot(*other)


class Resets:
    def __init__(self, registry: Registry, rows: Callable[[], int]) -> None:
        self._registry, self._rows, self.seen = registry, rows, Seen()
        self._hook: RemovableHandle | None = None

    def watch(self) -> None:
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def _weights(self) -> dict[str, torch.Tensor]:
        dense = {name: p for name, p in named_weights(self._registry).items() if p.layout == torch.strided}
        usable = {name: p for name, p in dense.items() if p.is_floating_point() and not nn.parameter.is_lazy(p)}
        return {f"{name} {tuple(sharded.local(p).shape)}": p for name, p in usable.items()}

    def note(self) -> None:
        """At a monitored row, and after `load_best`."""
        if self._hook:
            self.seen.scored = {name: _sample(p) for name, p in self._weights().items() if name in self.seen.untrained}

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or self.seen.scored is None:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        seen, weights = self.seen, self._weights()
        scored, seen.scored = self.seen.scored, None
        lost = kept = 0
        for name in scored.keys() & weights.keys():
            untrained, then, now = seen.untrained[name], scored[name], _sample(weights[name])
            if now != then and (now == untrained or _is_unrelated(now, then)):
                lost += weights[name].numel()
            elif then != untrained:
                kept += weights[name].numel()
        if lost > kept:
            seen.reset_after = self._rows()
        own = {id(p) for p in optimised(optimizer) if p.requires_grad}
        training = [name for name, p in weights.items() if id(p) in own]
        for name in sorted(training, key=lambda name: -weights[name].numel())[:_WEIGHTS]:
            if name not in seen.untrained:
                seen.untrained[name] = _sample(weights[name])

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
