"""The progress bar, or plain lines, drawn by a thread so that the loop pays nothing for it."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from tqdm import tqdm

log = logging.getLogger("runner")
_LINE_SECONDS = 10.0
_REPORT_SECONDS = 3.0


class _Terminal:
    """Unbuffered, so that a worker forked in the middle of a redraw inherits no held lock."""

    encoding = getattr(sys.__stderr__, "encoding", "ascii")

    def write(self, text: str) -> None:
        os.write(2, text.encode(self.encoding, "replace"))

    def flush(self) -> None:
        pass


class Progress:
    """`look` gives the completed iterations and the text to show beside them."""

    def __init__(
        self, unit: str, start: int, total: int, look: Callable[[], tuple[int, str]], report: Callable[[], None]
    ) -> None:
        self._unit, self._start, self._total, self._look, self._report = unit, start, total, look, report
        self._began = time.monotonic()
        self._terminal = _Terminal() if sys.stderr.isatty() and os.isatty(2) else None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="runner-progress")
        self._thread.start()

    def _meter(self) -> str:
        step, text = self._look()
        layout = "{percentage:3.0f}%|{bar}| " if self._terminal else ""
        return str(
            tqdm.format_meter(
                step,
                self._total,
                time.monotonic() - self._began,
                ncols=(os.get_terminal_size(2).columns or 80) - 1 if self._terminal else None,
                ascii="utf" not in _Terminal.encoding.lower(),
                unit=self._unit,
                initial=self._start,  # The rate and the ETA count only what this process has done.
                postfix=text,
                bar_format=layout + "{unit} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
            )
        )

    def _draw(self, end: str = "") -> None:
        if self._terminal:
            self._terminal.write(f"\r{self._meter()}\x1b[K{end}")

    def _run(self) -> None:
        reported = printed = self._began
        while not self._done.wait(0.25 if self._terminal else 1):
            now = time.monotonic()
            with contextlib.suppress(OSError, RuntimeError):  # A closed terminal, or the loop's own CUDA error.
                if now - reported >= _REPORT_SECONDS:
                    reported = now
                    self._report()
                self._draw()
                if not self._terminal and now - printed >= min(max(_LINE_SECONDS, (now - self._began) / 10), 300):
                    printed = now
                    log.info("%s", self._meter())

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(OSError, RuntimeError):
            self._draw("\n")
