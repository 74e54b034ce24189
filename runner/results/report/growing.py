"""A file of rows as curves that grow with it. Memory stays the same however long the file gets."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

import numpy as np

from runner.directory.rows import Tail
from runner.results.report.columns import Columns, against
from runner.results.report.curves import MOST_POINTS, Curve, is_counter

_HELD_ROWS, _HELD_IN_BULK = 500, 50_000


class Growing:
    def __init__(self, path: Path, wanted: Collection[str], others: int, x: str | None = None) -> None:
        self.path, self._others, self._x = path, others, x
        self._start(wanted)

    def _start(self, wanted: Collection[str], tail: Tail | None = None) -> None:
        self.tail, self.columns = tail or Tail(self.path), Columns(wanted, self._others, self._x)
        self.curves: dict[str, Curve] = {}
        """A curve is the same object for as long as it has not grown."""
        self.counters: dict[str, bool] = {}
        self._settled: dict[str, Curve] = {}
        self._settled_rows, self._sizes = 0, dict[str, int]()

    def want(self, names: Collection[str]) -> None:
        columns = self.columns
        columns.wanted.update(names)
        if any(name in columns.names and name not in columns.followed for name in names):
            self._start(columns.wanted)

    def update(self) -> Self:
        has_grown = False
        for block in self.tail.blocks():
            if block is None:
                self._start(self.columns.wanted, self.tail)
                continue
            has_grown = True
            self.columns.add(block)
            self._settle(_HELD_IN_BULK)
        if has_grown:
            self._settle(_HELD_ROWS)
            self._draw()
        return self

    def _with_settled(self, name: str, line: np.ndarray, axis: np.ndarray | None) -> Curve | None:
        drawn, before = line if self._x is None else against(line, axis), self._settled.get(name)
        if not drawn.size:
            return before
        return (before.joined(Curve.of(drawn)) if before else Curve.of(drawn)).thinned(MOST_POINTS)

    def _settle(self, most: int) -> None:
        if self.columns.rows - self._settled_rows <= most:
            return
        lines, self._settled_rows = self.columns.lines(), self.columns.rows
        for name, line in self.columns.take_settled().items():
            self.counters[name] = self._counts(name, lines[name])
            if curve := self._with_settled(name, line, lines.get(self._x or "")):
                self._settled[name] = self.curves[name] = curve
            self._sizes.pop(name, None)

    def _counts(self, name: str, line: np.ndarray) -> bool:
        return (name not in self._settled or self.counters[name]) and is_counter(name, line)

    def _draw(self) -> None:
        lines = self.columns.lines()
        for name, line in lines.items():
            if self._x is None and self._sizes.get(name) == line.size:
                continue
            self._sizes[name] = line.size
            if name not in self._settled:
                self.counters[name] = is_counter(name, line)
            if curve := self._with_settled(name, line, lines.get(self._x or "")):
                self.curves[name] = curve
