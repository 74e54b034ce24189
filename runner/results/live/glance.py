"""A run's latest metrics and the rough shape of its history, for a few reads however long that is."""

import math
from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from runner.directory.rows import Tail, parse_rows
from runner.results.scores import number

CURVE_CELLS = 12
_BARS, _NOT_FINITE = "▁▂▃▄▅▆▇█", "×"
_MOST_METRICS, _MOST_POINTS = 12, 512
_LARGEST_STEP = 2**63


class _Points(NamedTuple):
    steps: list[float]
    values: list[float]

    def means(self, cells: int) -> "_Points":
        """Over equal stretches of steps, or of rows if there are too few steps. An empty stretch is left out."""
        steps, values = self
        if len(steps) <= cells:
            return self
        places: Sequence[float] = steps if steps[-1] - steps[0] >= cells else range(len(steps))
        width = (places[-1] - places[0]) / cells
        starts = sorted({bisect_left(places, places[0] + width * cell) for cell in range(1, cells)} | {0, len(steps)})
        parts = list(pairwise(starts))
        return _Points([steps[a] for a, _ in parts], [sum(values[a:b]) / (b - a) for a, b in parts])


class Glance:
    def __init__(self, path: Path) -> None:
        self.tail, self.step = Tail(path), 0
        self.latest: dict[str, float] = {}
        self._points: dict[str, _Points] = {}

    def update(self, wanted: Container[str | None]) -> None:
        """It follows the `wanted` metrics and the first few others."""
        count = 0
        for block in self.tail.blocks():
            if block is None:
                self.latest, self._points, self.step, count = {}, {}, 0, 0
                continue
            self._take(block, wanted)
            if (count := count + 1) == 2 and (samples := self.tail.leap()):
                for sample in samples:
                    self._take(sample, wanted)
                self.latest = {}  # A later value may lie in what was passed over.

    def _take(self, block: bytes, wanted: Container[str | None]) -> None:
        points, latest = self._points, self.latest
        for row in parse_rows(block.split(b"\n")):
            if type(step := row.pop("step", None)) is not int or abs(step) > _LARGEST_STEP:
                continue
            self.step = step
            row.pop("time", None)
            for name, logged in row.items():
                if (value := logged if type(logged) is float else number(logged)) is None:
                    continue
                if (own := points.get(name)) is None:
                    if len(points) >= _MOST_METRICS and name not in wanted:
                        continue
                    own = points[name] = _Points([], [])
                latest[name] = logged
                own.steps.append(step)
                own.values.append(value)
        points |= {name: own.means(_MOST_POINTS // 4) for name, own in points.items() if len(own.steps) > _MOST_POINTS}

    def to_draw(self, preferred: str | None) -> str | None:
        """The preferred metric, unless it has few values yet and another has more. Else one that is no count."""
        names = [name for name, value in self.latest.items() if type(value) is float or name == preferred]
        return max(names, key=lambda n: (min(len(self._points[n].steps), CURVE_CELLS), n == preferred), default=None)

    def curve(self, name: str | None) -> str:
        values = self._points[name].means(CURVE_CELLS).values if name else []
        finite = [value / 2 for value in values if math.isfinite(value)] or [0]  # Halved, so that no span overflows.
        low, span = min(finite), max(finite) - min(finite) or 1
        top = len(_BARS) - 1
        return "".join(_BARS[round((v / 2 - low) / span * top)] if math.isfinite(v) else _NOT_FINITE for v in values)
