"""Rows as an array for each metric, read quickly enough for millions of them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from runner.directory.media import Pointer, pointer_in
from runner.directory.rows import parse_rows
from runner.files import NON_FINITE

LIMIT = 1e100
"""Larger values are drawn at this size: the arithmetic of an axis overflows on them."""
_MOST_OTHER = 200
_Row = dict[str, Any]


def against(line: np.ndarray, axis: np.ndarray | None) -> np.ndarray:
    """A line with the values of `axis` for its steps: from the nearest row of the same step, or else interpolated.

    A point before the first of those or after the last is left out.
    """
    if axis is None:
        return np.empty((2, 0))
    (steps, values, own), (known, counts, theirs) = line, axis
    found: Any = np.interp(steps, known, counts, left=np.nan, right=np.nan)
    after, distance = np.searchsorted(theirs, own), np.full(len(own), np.inf)
    for near in (np.maximum(after - 1, 0), np.minimum(after, len(theirs) - 1)):
        away = np.where(known[near] == steps, np.abs(theirs[near] - own), np.inf)
        found, distance = np.where(away < distance, counts[near], found), np.minimum(away, distance)
    return np.array([found, values])[:, np.isfinite(found)]


def _floats(numbers: list[Any]) -> np.ndarray:
    return np.fromiter(numbers, float, len(numbers))


def _parse(block: bytes) -> tuple[list[_Row], np.ndarray]:
    """The rows that have a step, and their steps."""
    try:
        rows = orjson.loads(b"[" + block.replace(b"\n", b",") + b"]")
        steps = list(map(itemgetter("step"), rows))
        if set(map(type, steps)) == {int}:
            return rows, _floats(steps)
    except (ValueError, KeyError, TypeError):
        pass
    rows = [row for row in parse_rows(block.split(b"\n")) if type(row.get("step")) is int and abs(row["step"]) < LIMIT]
    return rows, _floats([row["step"] for row in rows])


def _number(value: Any) -> float | None:
    if type(value) is int:
        return min(max(value, -LIMIT), LIMIT)
    return value if type(value) is float else NON_FINITE.get(value) if type(value) is str else None


def _column(rows: list[_Row], steps: np.ndarray, name: str) -> tuple[np.ndarray, list[Any]]:
    try:
        return steps, list(map(itemgetter(name), rows))
    except KeyError:
        rows = [row for row in rows if name in row]
        return _floats(list(map(itemgetter("step"), rows))), list(map(itemgetter(name), rows))


def _line(steps: np.ndarray, values: list[Any]) -> np.ndarray:
    try:
        if set(map(type, values)) <= {float, int}:
            return np.array([steps, _floats(values)])
    except OverflowError:
        pass
    pairs = [
        (step, number) for step, value in zip(steps, values, strict=True) if (number := _number(value)) is not None
    ]
    return np.array(pairs, float).reshape(-1, 2).T


class Columns:
    """Holds the `wanted` numbers, the first `others` and `x`, and the media."""

    def __init__(self, wanted: Collection[str], others: int, x: str | None) -> None:
        self.wanted, self._others, self.x = set(wanted), others, x
        self.media: dict[str, list[tuple[int, Pointer]]] = {}
        self.names: dict[str, None] = {}
        """Of all the numbers, held or not."""
        self.followed: dict[str, None] = {}
        self.rows = 0
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._seen, self._counts = {"step", "time"}, Counter[bool]()

    def add(self, block: bytes) -> None:
        rows, steps = _parse(block)
        present = set().union(*rows)
        if new := present - self._seen:
            self._meet(rows, new)
        for name in (name for name in self.followed if name in present):
            own_steps, values = _column(rows, steps, name)
            if (line := _line(own_steps, values)).size:
                self.names.setdefault(name)
                if self.x is not None:
                    places = [n for n, row in enumerate(rows, self.rows) if _number(row.get(name)) is not None]
                    line = np.vstack([line, _floats(places)])
                self._parts[name].append(line)
            if line.shape[1] < len(values):
                for step, pointer in zip(own_steps, map(pointer_in, values), strict=True):
                    if pointer:
                        self.media.setdefault(name, []).append((int(step), pointer))
        self.rows += len(rows)

    def _meet(self, rows: list[_Row], new: set[str]) -> None:
        self._seen |= new
        firsts = dict(chain.from_iterable(row.items() for row in reversed(rows) if not new.isdisjoint(row)))
        for name in (name for name in dict.fromkeys(chain.from_iterable(rows)) if name in new):
            if is_number := _number(firsts[name]) is not None:  # The rest may be media, or begin with None.
                self.names[name] = None
            self._counts[is_number] += 1
            most = self._others if is_number else _MOST_OTHER
            if name in self.wanted or name == self.x or self._counts[is_number] <= most:
                self.followed[name] = None

    def lines(self) -> dict[str, np.ndarray]:
        """A row of steps above a row of values, in the order of the file. With `x`, the rows' numbers are below."""
        for parts in self._parts.values():
            parts[:] = [np.concatenate(parts, axis=1)] if len(parts) > 1 else parts
        return {name: parts[0] for name, parts in self._parts.items() if parts[0].size}

    def take_settled(self) -> dict[str, np.ndarray]:
        """Gives up the points that no later row can move: all before the last step, or the last value of `x`."""
        lines = self.lines()
        if not lines or (self.x is not None and self.x not in lines):
            return {}
        if self.x is None:
            bound = max(line[0, -1] for line in lines.values())
        else:
            steps, counts, _ = lines[self.x]
            bound = steps[np.flatnonzero(counts != counts[-1]).max(initial=-1) + 1 :].min(initial=steps[-1])
        settled = {}
        for name, line in lines.items():
            stays = line[0] >= bound
            settled[name] = line[:, ~stays]
            if name == self.x:
                stays[max(int(stays.argmax()) - 1, 0)] = True  # To interpolate from.
            self._parts[name] = [line[:, stays]]
        return {name: line for name, line in settled.items() if line.size}
