"""Keeping the page small: each distinct string once, arrays as bytes, and curves thinned to fit."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.results.report.curves import MOST_POINTS, Curve
from runner.results.report.histories import Curves

_CURVE_BYTES = 2_500_000
_FEWEST_POINTS = 10


class StringTable:
    """Runs share most lines of their configs, and curves their steps."""

    def __init__(self) -> None:
        self.strings: dict[str, int] = {}

    def add(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))


def _array(values: np.ndarray, exact: bool = True) -> str:
    """The size of an item, then the items in base64. One item stands for a row of equal ones."""
    if len(values) and values[0] == values[-1] and (values == values[0]).all():
        values = values[:1]
    single = values.astype("<f4")
    fits = not len(values) or not (np.abs(single - values) > (0 if exact else 1e-7 * np.abs(values))).any()
    packed = single if fits else values.astype("<f8")
    return f"{packed.itemsize}{base64.b64encode(packed.tobytes()).decode()}"


def _curve(whole: Curve, points: int, scale: float) -> tuple[int, list[str]]:
    curve = whole.thinned(points)
    first = _array(curve.first)
    if curve.low is curve.mean:  # One run's rows as they were logged.
        last, values = first, [_array(curve.mean * scale)] * 3
    else:
        last, exact = _array(curve.last), bool(curve.rows.max() <= 1)
        values = [_array(each * scale, exact) for each in (curve.mean, curve.low, curve.high)]
    return len(curve.first), [first, last, *values, *map(_array, (curve.rows, curve.runs, whole.crosses()))]


def _packed(curves: Curves, points: int, table: StringTable) -> dict[str, Any]:
    if curves.packed is None or curves.packed[0] != points:
        with np.errstate(over="ignore", under="ignore"):
            members = {place: _curve(each, points, curves.scale) for place, each in curves.members.items()}
            mean = _curve(curves.mean, points, curves.scale) if len(members) > 1 else next(iter(members.values()))
        curves.packed = points, (mean, members)
    mean, members = curves.packed[1]

    def entered(length: int, arrays: list[str]) -> list[int]:
        return [length, *map(table.add, arrays)]

    return {"mean": entered(*mean), "members": {place: entered(*each) for place, each in members.items()}}


class Packer:
    """Starts from the number of points that has fitted the last time."""

    def __init__(self) -> None:
        self._points = MOST_POINTS

    def pack(self, everything: Sequence[Curves]) -> tuple[list[dict[str, Any]], StringTable]:
        """Each as indices into the strings, with as many points as the page has room for."""
        while True:
            table, points = StringTable(), self._points
            packed = [_packed(each, points, table) for each in everything]
            size = sum(map(len, table.strings))
            if size <= _CURVE_BYTES or points <= _FEWEST_POINTS:
                self._points = min(2 * points, MOST_POINTS) if size < _CURVE_BYTES / 4 else points
                return packed, table
            longest = min(points, max(len(each.mean.first) for each in everything))
            self._points = max(_FEWEST_POINTS, int(longest * 0.9 * _CURVE_BYTES / size))
