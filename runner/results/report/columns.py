"""A file of rows as an array for each metric, read quickly enough for millions of rows."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from runner.directory.media import Pointer, pointer_in
from runner.directory.rows import parse_rows, read_blocks
from runner.files import NON_FINITE

LIMIT = 1e100
"""Larger values are drawn at this size: the arithmetic of an axis overflows on them."""
_MOST_OTHER = 200
_Row = dict[str, Any]


@dataclass
class Columns:
    lines: dict[str, np.ndarray] = field(default_factory=dict)
    """A row of steps above a row of values, in the order of the file."""
    media: dict[str, list[tuple[int, Pointer]]] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)
    """Of all the numbers, read or not."""
    places: dict[str, np.ndarray] = field(default_factory=dict)
    """The numbers of each line's rows in the file, if they were asked for."""

    def against(self, name: str, x: str) -> np.ndarray:
        """A line with the values of `x` for its steps: from the nearest row of the same step, or else interpolated.

        A point before the first `x` or after the last is left out.
        """
        if x not in self.lines:
            return np.empty((2, 0))
        (steps, values), (known, counts), own, theirs = (
            self.lines[name],
            self.lines[x],
            self.places[name],
            self.places[x],
        )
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


def read_columns(path: Path, wanted: Container[Any], others: int, x: str | None = None) -> Columns:
    """The `wanted` numbers, the first `others` and `x`, and the media."""
    places, count = defaultdict[str, list[int]](list), 0
    found, parts = Columns(), defaultdict(list)
    seen, followed, counts = {"step", "time"}, dict[str, None](), Counter[bool]()
    for block in read_blocks(path):
        rows, steps = _parse(block)
        present = set().union(*rows)
        if new := present - seen:
            seen |= new
            firsts = dict(chain.from_iterable(row.items() for row in reversed(rows) if not new.isdisjoint(row)))
            for name in (name for name in dict.fromkeys(chain.from_iterable(rows)) if name in new):
                if is_number := _number(firsts[name]) is not None:  # The rest may be media, or begin with None.
                    found.names[name] = None
                counts[is_number] += 1
                if name in wanted or name == x or counts[is_number] <= (others if is_number else _MOST_OTHER):
                    followed[name] = None
        for name in (name for name in followed if name in present):
            own_steps, values = _column(rows, steps, name)
            if (line := _line(own_steps, values)).size:
                parts[name].append(line)
                found.names.setdefault(name)
                if x is not None:
                    places[name] += [n for n, row in enumerate(rows, count) if _number(row.get(name)) is not None]
            if line.shape[1] < len(values):
                for step, pointer in zip(own_steps, map(pointer_in, values), strict=True):
                    if pointer:
                        found.media.setdefault(name, []).append((int(step), pointer))
        count += len(rows)
    found.places = {name: _floats(each) for name, each in places.items()}
    found.lines = {name: np.concatenate(each, axis=1) for name, each in parts.items()}
    return found
