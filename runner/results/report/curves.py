"""Histories as curves: merged over seeds, and thinned without losing a spike or a NaN."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.results.report.columns import LIMIT

_CROSSES = 10
_COUNTED = re.compile(
    r"(?<![a-z])(epoch|step|iter|iteration|update|batch|token|sample|example|episode|frame)e?s?$|seen$"
)


class Curve(NamedTuple):
    """Each point stands for `rows` rows, from step `first` to step `last`."""

    first: np.ndarray
    last: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    rows: np.ndarray
    runs: np.ndarray
    """How many runs reach the point."""
    broken: np.ndarray
    """Some of the steps at which a run logged NaN or an infinity, the first among them."""

    def thinned(self, points: int) -> "Curve":
        if len(self.first) <= points:
            return self
        starts = _starts(self.first, points)
        weights = np.where(np.isnan(self.mean), 0, self.rows)
        rows = np.add.reduceat(weights, starts)
        with np.errstate(invalid="ignore"):
            mean = np.add.reduceat(np.nan_to_num(self.mean) * weights, starts) / rows
        last = self.last[np.append(starts[1:], len(self.last)) - 1]
        low, high = np.fmin.reduceat(self.low, starts), np.fmax.reduceat(self.high, starts)
        return Curve(
            self.first[starts], last, mean, low, high, rows, np.minimum.reduceat(self.runs, starts), self.broken
        )


def _starts(steps: np.ndarray, stretches: int) -> np.ndarray:
    """The index at which each of up to that many equal stretches begins."""
    if len(steps) <= stretches:
        return np.arange(len(steps))
    return np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], stretches, endpoint=False)))


def _spread(line: np.ndarray) -> np.ndarray:
    """Rows logged within one iteration are spread across it, so that each keeps a place of its own."""
    if np.all(np.diff(line[0]) > 0):
        return line
    line = line[:, np.argsort(line[0], kind="stable")]
    steps, first, counts = np.unique(line[0], return_index=True, return_counts=True)
    width = np.diff(steps).min(initial=1)  # Another axis than the step may have finer values.
    line[0] += width * (np.arange(line.shape[1]) - np.repeat(first, counts)) / np.repeat(counts, counts)
    return line


def merge(lines: Sequence[np.ndarray]) -> Curve:
    """The mean, lowest and highest of the runs that reach each step.

    Where one is not finite there is no mean, nor after a run has ended so: the others alone would flatter the group.
    """
    lines = [_spread(line) for line in lines]
    steps = lines[0][0]
    if not all(np.array_equal(line[0], steps) for line in lines[1:]):
        steps = np.unique(np.concatenate([line[0] for line in lines]))
    total, runs = np.zeros(len(steps)), np.zeros(len(steps))
    low, high = np.full(len(steps), np.inf), np.full(len(steps), -np.inf)
    for own_steps, logged in lines:
        values = np.where(np.isfinite(logged), logged.clip(-LIMIT, LIMIT), np.nan)
        reached = (steps >= own_steps[0]) & ((steps <= own_steps[-1]) | np.isnan(values[-1]))
        if len(own_steps) < len(steps):
            values = np.interp(steps, own_steps, values)
        total += np.where(reached, values, 0)
        runs += reached
        np.minimum(low, values, out=low, where=reached)
        np.maximum(high, values, out=high, where=reached)
    broken = np.unique(np.concatenate([line[0, ~np.isfinite(line[1])] for line in lines]))
    crosses = broken[_starts(broken, _CROSSES)]
    # One cross is enough for a run that never comes back.
    sound = steps[~np.isnan(total)]
    crosses = crosses[: np.searchsorted(crosses, sound[-1] if len(sound) else -np.inf) + 1]
    return Curve(steps, steps, total / runs, low, high, np.ones(len(steps)), runs, crosses)


def is_counter(name: str, line: np.ndarray) -> bool:
    """Whether it only counts, as `epoch` and `tokens_seen` do. A score may rise too, but not in whole, even steps."""
    steps, values = line
    if not np.all(np.isfinite(values)):
        return False
    rises = np.diff(values)
    if np.any(rises < 0) or (np.any(values % 1) and name != "epoch"):
        return False
    if _COUNTED.search(name.lower()):
        return True
    strides = np.diff(steps)
    return bool(len(rises) >= 4 and rises[0] > 0 and np.array_equal(rises * strides[0], strides * rises[0]))
