"""Reading that gives the loop no batch, as when a resume reads a stream up to where it was. The run is still moving."""

import contextlib
import itertools
import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

from runner.inexact import inexact

log = logging.getLogger("runner")
_LINE_SECONDS = 10.0
T = TypeVar("T")
_count = 0
_clocks: list[int] = []
"""Of the CPU time of each thread that seeks."""


def progress() -> int:
    """Changes while this process reads so."""
    return _count + sum(map(time.clock_gettime_ns, tuple(_clocks)))


def note_progress() -> None:
    global _count
    _count += 1


def counted(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        note_progress()
        yield item


@contextlib.contextmanager
def seeking() -> Iterator[None]:
    """A stream may seek by reading past rows that it never shows, so it moves while its thread does any work."""
    own = [time.pthread_getcpuclockid(threading.get_ident())] if sys.platform == "linux" else []
    _clocks.extend(own)
    try:
        yield
    finally:
        for clock in own:
            _clocks.remove(clock)


class Replay:
    """Shows how far a stream has been read again, once that takes long enough to notice."""

    def __init__(self, name: str, total: int) -> None:
        self._text, self._total, self.done = f"Loader {name!r} reads its stream again up to where it was", total, 0
        self._printed = time.monotonic() - _LINE_SECONDS + 1
        self._bar: Any = None

    def add(self, batches: int) -> None:
        note_progress()
        self.done += batches
        if self._bar is not None:
            self._bar.update(batches)
        elif time.monotonic() > self._printed + _LINE_SECONDS:
            self._printed = time.monotonic()
            if sys.stderr.isatty():
                self._bar = tqdm(desc=self._text, total=self._total, initial=self.done, unit="batch", leave=False)
            else:
                log.info("%s: batch %d of %d", self._text, self.done, self._total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def mark_as_changed(name: str) -> None:
    inexact(
        f"The stream of loader {name!r} gave other rows when it was read again, so some may be repeated or lost",
        "Keep its files as they were, and draw from random, np.random or torch. If a pass depends on the one before,\n"
        "  give it state_dict() and load_state_dict().",
    )


def skip(name: str, batches: Iterator[Any], total: int) -> int:
    """Reads past `total` of a loader's batches, and says how many there were."""
    with contextlib.closing(Replay(name, total)) as replay:
        for _ in itertools.islice(batches, total):
            replay.add(1)
    return replay.done
