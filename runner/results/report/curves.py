"""Histories as curves: merged over seeds, and thinned without losing a spike or a NaN."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.results.report.columns import LIMIT

MOST_POINTS = 2000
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
    """Some of the steps at which a run logged NaN or an infinity, the first and the last among them."""

    @classmethod
    def of(cls, line: np.ndarray) -> "Curve":
        steps, logged = _spread(line)
        is_finite, ones = np.isfinite(logged), np.ones(len(steps))
        values = np.where(is_finite, logged.clip(-LIMIT, LIMIT), np.nan)
        return cls(steps, steps, values, values, values, ones, ones, steps[~is_finite])

    def joined(self, later: "Curve") -> "Curve":
        *points, broken = (np.concatenate(pair) for pair in zip(self, later, strict=True))
        if later.first[0] < self.first[-1]:  # A logged axis need not rise.
            order = np.argsort(points[0], kind="stable")
            points, broken = [each[order] for each in points], np.sort(broken)
        if len(broken) > MOST_POINTS:
            broken = np.append(broken[_starts(broken, MOST_POINTS // 2)], broken[-1])
        return Curve._make([*points, broken])

    def thinned(self, points: int) -> "Curve":
        return self if len(self.first) <= points else self.in_stretches(_width([self], points))

    def in_stretches(self, width: float) -> "Curve":
        stretch = np.floor(self.first / width)
        starts = np.append(0, np.flatnonzero(stretch[1:] != stretch[:-1]) + 1)
        is_lost = np.isnan(self.mean)
        weights = np.where(is_lost, 0, self.rows)
        rows = np.add.reduceat(weights, starts)
        mean = np.add.reduceat(np.where(is_lost, 0, self.mean) * weights, starts) / np.where(rows, rows, np.nan)
        low, high = np.fmin.reduceat(self.low, starts), np.fmax.reduceat(self.high, starts)
        last, runs = np.maximum.reduceat(self.last, starts), np.minimum.reduceat(self.runs, starts)
        return Curve(self.first[starts], last, mean, low, high, rows, runs, self.broken)

    def crosses(self) -> np.ndarray:
        """Where to mark NaN. One cross is enough for a run that never comes back."""
        if not len(self.broken):
            return self.broken
        crosses, sound = self.broken[_starts(self.broken, _CROSSES)], self.first[~np.isnan(self.mean)]
        return crosses[: np.searchsorted(crosses, sound[-1] if len(sound) else -np.inf) + 1]


def _width(curves: Sequence[Curve], points: int) -> float:
    """A power of two, so that the stretches of any two runs, or of one run as it grows, lie within one another."""
    span = max(curve.first[-1] for curve in curves) - min(curve.first[0] for curve in curves)
    return float(2.0 ** math.ceil(math.log2(span / (points - 2) or 1)))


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


def merge(curves: Sequence[Curve]) -> Curve:
    """The mean, lowest and highest of the runs that reach each step.

    Where one is not finite there is no mean, nor after a run has ended so: the others alone would flatter the group.
    """
    places = [curve.first for curve in curves]
    if any(np.any(curve.first != curve.last) for curve in curves):
        width = _width(curves, MOST_POINTS)
        curves = [curve.in_stretches(width) for curve in curves]
        places = [np.floor(curve.first / width) for curve in curves]
    common = np.unique(np.concatenate(places))
    total, runs, rows = np.zeros((3, len(common)))
    (first, low), (last, high) = np.full((2, len(common)), np.inf), np.full((2, len(common)), -np.inf)
    for curve, own in zip(curves, places, strict=True):
        ends_broken = len(curve.broken) > 0 and curve.broken[-1] >= curve.last[-1]
        reached, at = (common >= own[0]) & (common <= own[-1]), np.searchsorted(common, own)
        mean, lowest, highest = (
            each if len(own) == len(common) else np.interp(common, own, each)
            for each in (curve.mean, curve.low, curve.high)
        )
        total += np.where(reached, mean, 0)
        np.minimum(low, lowest, out=low, where=reached)
        np.maximum(high, highest, out=high, where=reached)
        runs += reached
        if ends_broken:
            after = common > own[-1]
            total[after], low[after], high[after] = np.nan, np.nan, np.nan
        first[at], last[at] = np.minimum(first[at], curve.first), np.maximum(last[at], curve.last)
        rows[at] = np.maximum(rows[at], curve.rows)
    broken = np.unique(np.concatenate([curve.broken for curve in curves]))
    return Curve(first, last, total / np.maximum(runs, 1), low, high, rows, runs, broken).thinned(MOST_POINTS)


def is_counter(name: str, line: np.ndarray) -> bool:
    """Whether it only counts, as `epoch` and `tokens_seen` do. A score may rise too, but not in whole, even steps."""
    steps, values = line[:2]
    if not np.all(np.isfinite(values)) or (values[-1] % 1 and name != "epoch"):
        return False
    rises = np.diff(values)
    if np.any(rises < 0) or (np.any(values % 1) and name != "epoch"):
        return False
    if _COUNTED.search(name.lower()):
        return True
    strides = np.diff(steps)
    return bool(len(rises) >= 4 and rises[0] > 0 and np.array_equal(rises * strides[0], strides * rises[0]))
