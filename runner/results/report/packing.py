"""Keeping the page small: each distinct string once, arrays as bytes, and curves thinned to fit."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.results.report.curves import Curve
from runner.results.report.histories import MOST_POINTS, Curves

_CURVE_BYTES = 2_500_000
_FEWEST_POINTS = 10


class StringTable:
    """Runs share most lines of their configs, and curves their steps."""

    def __init__(self) -> None:
        self.strings: dict[str, int] = {}

    def add(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))


def _array(values: np.ndarray, table: StringTable, exact: bool = True) -> int:
    """The size of an item, then the items in base64. One item stands for a row of equal ones."""
    if len(values) and np.all(values == values[0]):
        values = values[:1]
    with np.errstate(over="ignore", under="ignore"):
        single = values.astype("<f4")
    fits = not np.any(np.abs(single - values) > (0 if exact else 1e-7 * np.abs(values)))
    packed = single if fits else values.astype("<f8")
    return table.add(f"{packed.itemsize}{base64.b64encode(packed.tobytes()).decode()}")


def _curve(curve: Curve, table: StringTable) -> list[int]:
    exact = bool(np.all(curve.rows <= 1))
    arrays = [
        _array(each, table, exact or name not in ("mean", "low", "high")) for name, each in curve._asdict().items()
    ]
    return [len(curve.first), *arrays]


def pack_curves(everything: Sequence[Curves]) -> tuple[list[dict[str, Any]], list[str]]:
    """Each as indices into the strings, with as many points as the page has room for."""
    points = min(MOST_POINTS, max((len(each.mean.first) for each in everything), default=0))
    while True:
        table = StringTable()
        packed = [
            {"mean": _curve(thin.mean, table), "members": {n: _curve(each, table) for n, each in thin.members.items()}}
            for thin in (each.thinned(points) for each in everything)
        ]
        size = sum(map(len, table.strings))
        if size <= _CURVE_BYTES or points <= _FEWEST_POINTS:
            return packed, list(table.strings)
        points = max(_FEWEST_POINTS, int(points * 0.95 * _CURVE_BYTES / size))
