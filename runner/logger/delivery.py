"""Gets each row of `metrics.jsonl` to each logger, however long one of them fails.

What a logger has not taken is owed to it, as spans of the file's bytes. The run's folder keeps that list, so a later
process pays what this one could not.
"""

import contextlib
import dataclasses
import itertools
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.directory.names import METRICS, UNSENT
from runner.directory.rows import parse_rows, read_rows
from runner.files import read_json, write_json
from runner.logger import Console, Logger, RunInfo

log = logging.getLogger("runner")
Spans = list[tuple[int, int]]
_PATIENCE = 10  # A failed call is followed by a pause this many times as long, so a dead service costs little.
_LAST_SECONDS = 2.0
# Such an error is likely about the row itself, so the rows after it do not wait. It is owed all the same.
_ABOUT_THE_ROW = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def unsent(folder: Path, uid: str) -> dict[str, Spans]:
    """By logger. One with no spans has every row, and has yet to close."""
    stored = read_json(folder / UNSENT) or {}
    try:
        found = stored["loggers"] if stored.get("uid") == uid else {}
        return {name: [(int(start), int(end)) for start, end in spans] for name, spans in found.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def named(loggers: Sequence[Logger]) -> dict[str, Logger]:
    """By names that the next process gives them too."""
    seen, found = Counter[str](), {}
    for logger in loggers:
        seen[kind := type(logger).__name__] += 1
        found[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = logger
    return found


def _lines(path: Path, start: int, end: int) -> Iterator[tuple[int, int, list[dict[str, Any]]]]:
    """Each whole line's span, and its row unless it is damaged."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(start)
        while start < end and (line := file.readline()).endswith(b"\n"):
            yield start, (start := start + len(line)), parse_rows([line])


def _add(spans: Spans, start: int, end: int) -> None:
    if spans and spans[-1][1] == start:
        start = spans.pop()[0]
    spans.append((start, end))


class _Channel:
    """The way to one logger."""

    def __init__(self, name: str, logger: Logger, run: RunInfo, owed: Spans) -> None:
        self._name, self._logger, self._path = name, logger, run.dir / METRICS
        self._run = dataclasses.replace(run, history=self._history)
        self._waiting, self._refused = owed, Spans()
        self._opened = self._warned = False
        self._retry, self._wasted = 0.0, 0.0

    @property
    def owed(self) -> Spans:
        return sorted(self._refused + self._waiting)

    def _history(self) -> Iterator[dict[str, Any]]:
        """Without the rows that are still to come through `log`."""
        if not (owed := self.owed):
            return read_rows(self._path)
        edges = [0, *itertools.chain(*owed), sys.maxsize]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        return (row for gap in gaps for _, _, rows in _lines(self._path, *gap) for row in rows)

    def _call(self, method: str, *arguments: Any) -> Exception | None:
        from runner.seeding.generators import Borrowed

        began = time.monotonic()
        try:
            with contextlib.nullcontext() if type(self._logger) is Console else Borrowed():
                getattr(self._logger, method)(*arguments)
        except Exception as error:
            spent = time.monotonic() - began
            self._retry, self._wasted = began + _PATIENCE * spent, self._wasted + spent
            if not self._warned:
                log.warning("Logger %s failed in %s: %r\n  Its rows are kept for it.", self._name, method, error)
            self._warned = True
            return error
        return None

    def _give(self, start: int, end: int, step: int, values: Mapping[str, Any], last: bool = False) -> bool:
        """Whether to go on with the next row."""
        if (error := self._call("log", step, values)) is None:
            return True
        is_its_own = isinstance(error, _ABOUT_THE_ROW) and not isinstance(error, OSError)
        if goes_on := self._wasted < _LAST_SECONDS if last else is_its_own:
            _add(self._refused, start, end)
        return goes_on

    def send(self, start: int, end: int, step: int, values: Mapping[str, Any]) -> bool:
        """Whether earlier rows have gone out as well."""
        is_behind = bool(self._waiting) or not self._opened
        if is_behind or not self._give(start, end, step, values):
            _add(self._waiting, start, end)
        return is_behind and time.monotonic() >= self._retry and self.catch_up()

    def catch_up(self, last: bool = False) -> bool:
        """Whether any row has gone out. The `last` try offers every row, while failures cost little time."""
        if last:
            self._waiting, self._refused, self._wasted = self.owed, [], 0.0
        self._opened = self._opened or self._call("open", self._run) is None
        before = self._waiting[:1]
        while self._opened and self._waiting and self._pay_first_span(last):
            del self._waiting[0]
        return before != self._waiting[:1]

    def _pay_first_span(self, last: bool) -> bool:
        first, limit = self._waiting[0]
        for start, end, rows in _lines(self._path, first, limit):
            for row in rows:
                row.pop("time", None)
                if not self._give(start, end, row.pop("step", 0), row, last):
                    return False
            self._waiting[0] = (first := end, limit)
        return first >= limit  # On a full disk the rest is not in the file yet.

    def close(self, status: str) -> bool:
        """Whether the logger has everything."""
        self.catch_up(last=True)
        return self._opened and self._call("close", status) is None and not self.owed


class Delivery:
    def __init__(self, loggers: Mapping[str, Logger], run: RunInfo, length: int) -> None:
        """`length` is how many bytes of `metrics.jsonl` stand."""
        self._run, self._lock = run, threading.Lock()
        self._noted = unsent(run.dir, run.uid)
        self._debts = {
            name: [(start, min(end, length)) for start, end in spans if start < length]
            for name, spans in self._noted.items()
        }
        """With those to loggers that this process does not have."""
        self._channels = {
            name: _Channel(name, each, run, list(self._debts.get(name, ()))) for name, each in loggers.items()
        }
        for channel in self._channels.values():
            channel.catch_up()
        self.count()
        self._try_to_note()

    def send(self, start: int, end: int, step: int, values: Mapping[str, Any]) -> None:
        """One row, and where it lies in the file."""
        if sum(channel.send(start, end, step, values) for channel in self._channels.values()):
            self.count()
            self._try_to_note()

    def count(self) -> None:
        """Takes stock of what is owed now."""
        with self._lock:
            self._debts |= {
                name: channel.owed for name, channel in self._channels.items() if channel.owed or name in self._debts
            }

    def note(self) -> None:
        """Stores the last count. That must precede a checkpoint, as a resume does not log its rows again."""
        with self._lock:
            if self._debts != self._noted:
                path = self._run.dir / UNSENT
                if self._debts:
                    write_json(path, {"uid": self._run.uid, "loggers": self._debts})
                else:
                    path.unlink(missing_ok=True)
                self._noted = dict(self._debts)

    def _try_to_note(self) -> None:
        with contextlib.suppress(OSError):
            self.note()

    def close(self, status: str) -> None:
        channels, self._channels = self._channels, {}
        for name, channel in channels.items():
            is_whole = channel.close(status)
            with self._lock:
                self._debts[name] = channel.owed
                if is_whole:
                    del self._debts[name]
            self._try_to_note()
            if not is_whole:
                log.warning("Logger %s lacks rows. Repeating the command sends them, also after the run's end.", name)
