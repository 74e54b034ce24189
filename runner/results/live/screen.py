"""`watch` on a terminal: as many rows as fit, and keys to scroll."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.control import Control
from rich.segment import Segment, SegmentLines

from runner.results.live import layout
from runner.results.live.board import UNDER_WAY, Board, tally
from runner.results.live.following import Following
from runner.results.stored_run import StoredRun

_KEY = re.compile(rb"\x1b[\[O][\d;]*.|.", re.DOTALL)
_ROWS = {b"j": 1, b"k": -1, b"[B": 1, b"[A": -1, b"OB": 1, b"OA": -1}
_PAGES = {b" ": 1, b"b": -1, b"[6~": 1, b"[5~": -1}
_MOST_NOTES = 2


def _place(run: StoredRun) -> tuple[int, float]:
    """Running runs come first, then the queued ones, and then the others from the one that has ended last."""
    times = run.record.times
    return [*UNDER_WAY, run.status].index(run.status), 0 if run.status in UNDER_WAY else -(times.get("updated") or 0)


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """What to read keys from, as they are pressed."""
    if not sys.stdin or not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have gone.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


class Screen:
    def __init__(self, following: Following, board: Board, when_empty: str) -> None:
        self._following, self._board, self._when_empty = following, board, when_empty
        self._console, self._first, self._page = Console(), 0, 1

    def run(self) -> None:
        """Until `q` is pressed."""
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the terminal is put back.
        with _keyboard() as keyboard, self._console.screen():
            self._draw()
            while True:
                size = self._console.size
                if select.select(keyboard, [], [], min(self._following.seconds_to_wait, 0.5))[0]:
                    keys = [key.lstrip(b"\x1b") for key in _KEY.findall(os.read(0, 1024))]
                    if not keys or b"q" in keys:
                        return
                    self._first += sum(_ROWS.get(key, 0) + self._page * _PAGES.get(key, 0) for key in keys)
                    self._draw()
                elif not self._following.seconds_to_wait:
                    with self._following.looking():
                        self._draw()
                elif self._console.size != size:
                    self._draw()

    def _draw(self) -> None:
        (width, height), runs = self._console.size, sorted(self._following.runs, key=_place)
        notes = [layout.text_line(note, width, "yellow") for note in self._following.notes[-_MOST_NOTES:]]
        room = max(height - 2 - len(notes), 2)
        self._first = first = max(min(self._first, len(runs) - self._page), 0)
        heading, *rows = layout.table(self._board.labelled(runs[first : first + room], self._following.runs), width)
        self._page = max(room // max(len(heading), 1) - 1, 1)
        rows, rest = rows[: self._page], runs[first + self._page :]
        hidden = [f"Above: {tally(runs[:first])}."] * bool(first) + [f"Below: {tally(rest)}."] * bool(rest)
        lines = [
            layout.text_line(f"{time.strftime('%H:%M:%S')}  {tally(runs) or self._when_empty}", width, "bold"),
            *heading,
            *(line for row in rows for line in row),
            *notes,
            layout.text_line(" ".join([*hidden, *["↑ and ↓ scroll."] * bool(hidden), "q quits."]), width, "dim"),
        ]
        with self._console:  # One write, so that nothing flickers.
            self._console.control(Control.home())
            filled = Segment.set_shape(lines[:height], width, height)
            broken = [[*line, Segment.line()] for line in filled[:-1]]
            self._console.print(SegmentLines([*broken, filled[-1]]), end="", crop=False)
