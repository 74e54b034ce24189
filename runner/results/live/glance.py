"""A run's latest metrics and the rough shape of its history, for a few reads however long that is."""

import math
from collections.abc import Container
from pathlib import Path

from runner.directory.rows import Tail, parse_rows
from runner.results.scores import number

CURVE_CELLS = 12
_BARS, _NOT_FINITE = "▁▂▃▄▅▆▇█", "×"
_MOST_METRICS, _MOST_POINTS = 12, 256
_Points = list[tuple[float, float]]


def _means(points: _Points, cells: int) -> _Points:
    """Over equal stretches of steps, or of rows if those have too few steps. A stretch with no row is left out."""
    first, last = min(step for step, _ in points), max(step for step, _ in points)
    parts: dict[int, _Points] = {}
    for place, point in enumerate(points):
        share = (point[0] - first) / (last - first) if last - first >= cells else place / len(points)
        parts.setdefault(min(int(share * cells), cells - 1), []).append(point)
    return [(part[0][0], sum(value / len(part) for _, value in part)) for _, part in sorted(parts.items())]


class Glance:
    def __init__(self, path: Path) -> None:
        self.tail = Tail(path)
        self.latest: dict[str, float] = {}
        self._points: dict[str, _Points] = {}

    def update(self, wanted: Container[str | None]) -> None:
        """It follows the `wanted` metrics and the first few others."""
        count = 0
        for block in self.tail.blocks():
            if block is None:
                self.latest, self._points, count = {}, {}, 0
                continue
            self._take(block, wanted)
            if (count := count + 1) == 2 and (samples := self.tail.leap()):
                for sample in samples:
                    self._take(sample, wanted)
                self.latest = {}  # A later value may lie in what was passed over.

    def _take(self, block: bytes, wanted: Container[str | None]) -> None:
        points, latest = self._points, self.latest
        for row in parse_rows(block.split(b"\n")):
            if (step := number(row.pop("step", None))) is None or not math.isfinite(step):
                continue
            row.pop("time", None)
            for name, logged in row.items():
                has_room = name in points or len(points) < _MOST_METRICS or name in wanted
                if has_room and (value := logged if type(logged) is float else number(logged)) is not None:
                    latest[name] = logged
                    points.setdefault(name, []).append((step, value))
        points |= {name: _means(each, _MOST_POINTS // 4) for name, each in points.items() if len(each) > _MOST_POINTS}

    def to_draw(self, preferred: str | None) -> str | None:
        """The preferred metric, unless it has few values yet and another has more. Else one that is no count."""
        names = [name for name, value in self.latest.items() if type(value) is float or name == preferred]
        return max(names, key=lambda n: (min(len(self._points[n]), CURVE_CELLS), n == preferred), default=None)

    def curve(self, name: str | None) -> str:
        points = self._points.get(name or "", [])
        values = [value for _, value in (_means(points, CURVE_CELLS) if len(points) > CURVE_CELLS else points)]
        finite = [value / 2 for value in values if math.isfinite(value)] or [0]  # Halved, so that no span overflows.
        low, span = min(finite), max(finite) - min(finite) or 1
        top = len(_BARS) - 1
        return "".join(_BARS[round((v / 2 - low) / span * top)] if math.isfinite(v) else _NOT_FINITE for v in values)
