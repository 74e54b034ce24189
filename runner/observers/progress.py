"""A progress bar for each open loop, or plain lines, drawn by a thread so that the loop pays nothing for it."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

from tqdm import tqdm

from runner.diagnostics.stacks import is_paused
from runner.directory.record import Pace
from runner.loop.stack import Loop, Stack
from runner.observers.pace import Pacer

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
    """Lasts for one top-level loop. `values` gives the text to show beside the innermost bar."""

    def __init__(self, loops: Stack, values: Callable[[], str], report: Callable[[], None]) -> None:
        self._loops, self._values, self._report = loops, values, report
        self._began = time.monotonic()
        self._firsts: dict[Loop, tuple[float, float]] = {}
        """When each loop was first seen, and how far it was. The rate counts only what this process has done."""
        self._furthest: dict[Loop, float] = {}
        self._top = loops.open[0]
        self._pacer = Pacer(loops.step, self._far())
        self._terminal = _Terminal() if sys.stderr.isatty() and os.isatty(2) else None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="runner-progress")
        self._thread.start()

    def _look(self) -> dict[Loop, float]:
        """How far each open loop is, with the part of its iteration that the loops inside it have done."""
        reached: dict[Loop, float] = {}
        part = 0.0
        for loop in reversed(self._loops.open[:] or [self._top]):
            if loop.span > 1 and loop.under_way:  # The iteration before has shown how many steps one takes.
                part = (self._loops.step - loop.began_at) / loop.span
            reached[loop] = max(loop.count + min(part, 0.999) * loop.under_way, self._furthest.get(loop, 0))
            part = reached[loop] / loop.total if loop.total else 0.0
        self._furthest = dict(reversed(reached.items()))
        self._firsts = {loop: self._firsts.get(loop, (time.monotonic(), far)) for loop, far in reached.items()}
        return self._furthest

    def _far(self) -> float:
        return self._look().get(self._top, self._top.count)

    @property
    def pace(self) -> Pace:
        return self._pacer.pace(self._top.total)

    def _meters(self) -> list[str]:
        reached = self._look()
        return [self._meter(loop, far, loop is next(reversed(reached))) for loop, far in reached.items()]

    def _meter(self, loop: Loop, far: float, innermost: bool) -> str:
        began, first = self._firsts[loop]
        if loop.total is None:
            layout = f"{{unit}} {loop.count} [{{elapsed}}"
        else:
            layout = "{percentage:3.0f}%|{bar}| " if self._terminal else ""
            layout += f"{{unit}} {loop.count}/{loop.total} [{{elapsed}}<{{remaining}}"
        return str(
            tqdm.format_meter(
                min(far, loop.total or far),
                loop.total or 0,
                time.monotonic() - began,
                ncols=(os.get_terminal_size(2).columns or 80) - 1 if self._terminal else None,
                ascii="utf" not in _Terminal.encoding.lower(),
                unit=loop.unit,
                initial=first,
                postfix=self._values() if innermost else "",
                bar_format=layout + ", {rate_fmt}{postfix}]",
            )
        )

    def _draw(self, last: bool = False) -> None:
        """Leaves the cursor on the first bar, where other output clears them all."""
        if self._terminal:
            meters = self._meters()
            end = "\n" if last else f"\x1b[{len(meters) - 1}A" * (len(meters) > 1)
            self._terminal.write("\r" + "\x1b[K\n".join(meters) + f"\x1b[J{end}")

    def _run(self) -> None:
        printed, reported = self._began, self._began - _REPORT_SECONDS + 0.9  # The first report comes early.
        while not self._done.wait(0.25 if self._terminal else 1):
            now = time.monotonic()
            if is_paused():
                continue
            with contextlib.suppress(OSError, RuntimeError):  # A closed terminal, or a dict that the loop is changing.
                self._pacer.note(self._loops.step, self._top.count, self._far())
                if now - reported >= _REPORT_SECONDS:
                    reported = now
                    self._report()
                self._values()  # Asking keeps those on a device fresh for the next line.
                self._draw()
                if not self._terminal and now - printed >= min(max(_LINE_SECONDS, (now - self._began) / 10), 300):
                    printed = now
                    log.info("%s", "  ".join(self._meters()))

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(OSError, RuntimeError):
            self._draw(last=True)
