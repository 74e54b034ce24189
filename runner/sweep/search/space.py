"""What a search may choose, from overrides in Hydra's sweep syntax."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from runner.errors import RunnerError

_GRADES = 1000
"""A number keeps the digits that tell about so many values of its interval apart."""


@dataclass
class Choice:
    texts: Sequence[str]
    is_ordered: bool

    @property
    def size(self) -> int:
        return len(self.texts)

    def distribution(self) -> BaseDistribution:
        count = len(self.texts)
        return IntDistribution(0, count - 1) if self.is_ordered else CategoricalDistribution(range(count))

    def draw(self, generator: random.Random) -> Any:
        return generator.randrange(len(self.texts))

    def text(self, value: Any) -> str:
        return self.texts[value]


@dataclass
class Interval:
    low: float
    high: float
    log: bool

    @property
    def is_whole(self) -> bool:
        return type(self.low) is type(self.high) is int

    @property
    def size(self) -> int:
        return int(self.high - self.low) + 1 if self.is_whole else _GRADES

    def distribution(self) -> BaseDistribution:
        kind: Any = IntDistribution if self.is_whole else FloatDistribution
        return kind(self.low, self.high, log=self.log)  # type: ignore[no-any-return]

    def draw(self, generator: random.Random) -> Any:
        if self.is_whole:
            return generator.randint(int(self.low), int(self.high))
        share = generator.random()
        value = self.low * (self.high / self.low) ** share if self.log else self.low + (self.high - self.low) * share
        return min(value, self.high)

    def text(self, value: Any) -> str:
        if self.is_whole:
            return str(value)
        span = value * math.log(self.high / self.low) if self.log else self.high - self.low
        rounded = round(value, math.ceil(math.log10(_GRADES / span)))
        return repr(float(min(max(rounded, self.low), self.high)))


def _dimension(override: Override) -> Choice | Interval:
    sweep: Any = override.value()
    log, typed = "log" in getattr(sweep, "tags", ()), override.input_line
    if others := set(getattr(sweep, "tags", ())) - {"log"}:
        raise RunnerError(f"{typed}: a search knows only the tag log, and not {min(others)}.")
    if override.is_interval_sweep():
        if not -math.inf < sweep.start < sweep.end < math.inf or (log and sweep.start <= 0):
            raise RunnerError(f"{typed} needs finite ends, the lower one first{', both above 0' * log}.")
        return Interval(sweep.start, sweep.end, log)
    if log and override.is_range_sweep():
        key = override.get_key_element()
        raise RunnerError(f"{typed}: for whole numbers on a log scale, write '{key}=tag(log, int(interval(A, B)))'.")
    sweep.shuffle = False  # Hydra would shuffle with no seed.
    if not (texts := list(dict.fromkeys(override.sweep_string_iterator()))):
        raise RunnerError(f"{typed} has no value to choose.")
    are_numbers = all(type(each) in (int, float) for each in override.sweep_iterator())
    return Choice(sorted(texts, key=float) if are_numbers else texts, are_numbers)


class Space:
    def __init__(self, overrides: Sequence[Override]) -> None:
        """Of two overrides of one key, the later one counts."""
        self._overrides = list({each.get_key_element().lstrip("+~"): each for each in overrides}.values())
        swept = (each for each in self._overrides if each.is_sweep_override())
        self.dimensions = {each.get_key_element(): _dimension(each) for each in swept}
        self.size = math.prod(each.size for each in self.dimensions.values())

    def overrides(self, point: dict[str, Any]) -> tuple[str, ...]:
        """Of the trial that has these values, by dimension."""
        texts = {key: f"{key}={each.text(point[key])}" for key, each in self.dimensions.items()}
        return tuple(texts.get(each.get_key_element(), str(each.input_line)) for each in self._overrides)

    def draw(self, generator: random.Random) -> dict[str, Any]:
        return {key: each.draw(generator) for key, each in self.dimensions.items()}
