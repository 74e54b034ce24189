"""Histories as arrays: merged over seeds, and thinned without losing a spike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from runner.directory.rows import read_rows

BUCKETS = 300
"""About one for each pixel of a chart's width."""
LIMIT = 1e100
"""Larger values are drawn at this size: the arithmetic of an axis overflows on them."""


@dataclass
class Curve:
    """Each of the first three is a row of steps above a row of values."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    broken: np.ndarray
    """Some of the steps at which a seed logged NaN or an infinity."""

    @property
    def has_band(self) -> bool:
        return not np.array_equal(self.low, self.high)

    def thinned(self, buckets: int) -> "Curve":
        return Curve(
            _averages(self.mean, buckets),
            _extremes(self.low, buckets, np.argmin),
            _extremes(self.high, buckets, np.argmax),
            self.broken[_starts(self.broken, 10)],
        )


def _starts(steps: np.ndarray, buckets: int) -> np.ndarray:
    """The index at which each of up to `buckets` equal stretches begins."""
    if len(steps) <= buckets:
        return np.arange(len(steps))
    return np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], buckets, endpoint=False)))


def _averages(line: np.ndarray, buckets: int) -> np.ndarray:
    if line.shape[1] <= buckets:
        return line
    starts = _starts(line[0], buckets)
    return np.add.reduceat(line, starts, axis=1) / np.diff([*starts, line.shape[1]])


def _extremes(line: np.ndarray, buckets: int, pick: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Keeps both ends, and the lowest or highest point of each stretch, which an average would hide."""
    steps, values = line
    if len(steps) <= buckets:
        return line
    stretches = pairwise([*_starts(steps, buckets), len(steps)])
    kept = [start + pick(values[start:end]) for start, end in stretches]
    return line[:, np.unique([0, *kept, len(steps) - 1])]


def read_lines(path: Path, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Steps and values for each numeric column of a file of rows that is `wanted`."""
    columns: dict[str, list[float]] = defaultdict(list)
    for row in read_rows(path):
        step = row.pop("step", None)
        row.pop("time", None)
        if type(step) is not int or abs(step) > LIMIT:
            continue
        for key, value in row.items():
            if type(value) is float:
                columns[key] += step, value
            elif type(value) is int:
                columns[key] += step, min(max(value, -LIMIT), LIMIT)
    lines = {}
    for key, flat in columns.items():
        if wanted(key):
            line = np.array(flat, dtype=float).reshape(-1, 2).T
            line = line[:, np.argsort(line[0], kind="stable")]
            # Rows logged within one iteration are spread across it, so that each keeps a place of its own.
            _, first, counts = np.unique(line[0], return_index=True, return_counts=True)
            line[0] += (np.arange(line.shape[1]) - np.repeat(first, counts)) / np.repeat(counts, counts)
            lines[key] = line
    return lines


def merge(lines: Sequence[np.ndarray]) -> Curve:
    """The mean, lowest and highest of the seeds that reach each step."""
    broken = np.unique(np.concatenate([line[0, ~np.isfinite(line[1])] for line in lines]))
    sound = [line[:, np.isfinite(line[1])] for line in lines]
    steps = np.unique(np.concatenate([line[0] for line in sound]))
    total, present = np.zeros(len(steps)), np.zeros(len(steps))
    low, high = np.full(len(steps), np.nan), np.full(len(steps), np.nan)
    for own_steps, own_values in (line for line in sound if line.size):
        values = np.interp(steps, own_steps, own_values.clip(-LIMIT, LIMIT), left=np.nan, right=np.nan)
        total += np.nan_to_num(values)
        present += ~np.isnan(values)
        low, high = np.fmin(low, values), np.fmax(high, values)
    mean, low, high = (np.stack([steps, values]) for values in (total / present, low, high))
    return Curve(mean, low, high, broken).thinned(BUCKETS)


def read_curves(paths: Sequence[Path], wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Curve]:
    """A curve for each metric of one group's files."""
    lines = defaultdict(list)
    for path in paths:
        for key, line in read_lines(path, wanted).items():
            lines[key].append(line)
    return {key: merge(each) for key, each in lines.items()}
