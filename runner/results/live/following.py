"""The chosen runs, looked at again and again at a pace that a shared login node can bear."""

import contextlib
import logging
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence

from runner.errors import RunnerError
from runner.mirror.address import is_mirrored
from runner.results.scanner import Scanner
from runner.results.selection import chosen
from runner.results.shown import Showing
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

_SHARE_OF_A_CORE = 0.04
_LONGEST_PAUSE, _MIRROR_PAUSE = 60.0, 15.0


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


class Following:
    def __init__(self, paths: Sequence[str], tests: Sequence[str], pause: float) -> None:
        """`pause` is the least time between two looks."""
        self._paths, self._tests = paths, tests
        self._pause = _MIRROR_PAUSE if any(map(is_mirrored, paths)) else pause
        self._scanner, self._show = Scanner(queued=True, follows=True), Showing()
        self._costs, self._due = deque([0.0, 0.0], 3), 0.0
        self.runs: list[StoredRun] = []
        self.notes: list[str] = []
        """What the last look has skipped, or why it has failed."""

    @property
    def seconds_to_wait(self) -> float:
        return max(self._due - time.monotonic(), 0)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Brings `runs` up to date. The block's work counts toward the next pause.

        A folder may be yet to come. Any other error ends only the first look, as a filesystem may answer again.
        """
        began, is_first = time.process_time(), not self._due
        logging.getLogger("runner").addHandler(notes := _Notes())
        try:
            try:
                self.runs = self._show(chosen(self._paths, self._tests, None, self._scanner))
            except RunnerError as error:
                if is_first and all(is_mirrored(p) or os.path.exists(os.path.expanduser(p)) for p in self._paths):
                    raise
                state = "Not up to date" if self.runs else "Waiting"
                notes.texts.append(printable(f"{state}: {' '.join(str(error).split())}"))
            self.notes = notes.texts
            yield
        finally:
            logging.getLogger("runner").removeHandler(notes)
            self._costs.append(time.process_time() - began)
            fair = min(statistics.median(self._costs) / _SHARE_OF_A_CORE, _LONGEST_PAUSE)
            self._due = time.monotonic() + max(self._pause, fair)
