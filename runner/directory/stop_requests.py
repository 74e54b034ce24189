"""How `stop` reaches a run on any host: by a file in its folder."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.directory.names import STOP
from runner.directory.tickets import read_ticket, this_job
from runner.errors import RunnerError
from runner.files import exists

_PAUSE = 1.0


def ask(folder: Path) -> None:
    (folder / STOP).touch()


def withdraw(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / STOP).unlink()


def _is_asked(folder: Path) -> bool:
    with contextlib.suppress(RunnerError):
        ticket = read_ticket(folder) if this_job() else None
        return exists(folder / STOP) or bool(ticket and ticket.is_cancelled and ticket.job == this_job())
    return False


@contextlib.contextmanager
def listening(folder: Path, stop: Callable[[], None]) -> Iterator[None]:
    """For the process that holds the folder."""
    ended = threading.Event()

    def listen() -> None:
        while not ended.wait(_PAUSE):
            if _is_asked(folder) and not ended.is_set():
                return stop()

    withdraw(folder)  # It was meant for an earlier attempt.
    threading.Thread(target=listen, daemon=True, name="runner-stop").start()
    try:
        yield
    finally:
        ended.set()
        withdraw(folder)
