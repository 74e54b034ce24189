"""Stopping on a signal: at the next boundary if one comes in time, and otherwise at once."""

import contextlib
import ctypes
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from runner.spelling import KEY

log = logging.getLogger("runner")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
ASKED, TIMED, HUNG, PAUSED, TOLD, OUSTED = 127, 126, 125, 124, 123, 122
OWN_CAUSES = {
    ASKED: "run.stop()",
    TIMED: "checkpoint.stop_after_seconds",
    HUNG: "diagnostics.hang_seconds",
    PAUSED: "a search",
    TOLD: "the command `stop`",
    OUSTED: "the loss of its mirror",
}
"""The numbers that stand for a signal's when a run stops by itself."""
_ECHO_SECONDS = 0.2  # `timeout` and process managers deliver one signal twice: to the process and to its group.
_FROM_HANDLER = 0x80
_PR_SET_PDEATHSIG = 1


class Stopped(BaseException):
    """Unwinds the experiment. Not an `Exception`, so that the experiment's own handlers let it through."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """On Linux, has the kernel signal this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


def catchable() -> list[signal.Signals]:
    """The stop signals, less a SIGHUP that nohup has switched off."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


class Signals:
    """Catches the stop signals while entered.

    Python runs a handler only between bytecodes of the main thread, which may be stuck in a kernel or a
    collective. So a thread, woken by the interpreter's C handler, speaks and keeps the time.
    """

    def __init__(
        self,
        grace_seconds: float = 20,
        abandon: Callable[[int], int] = lambda number: 128 + number,
        relayed: bool = False,
    ) -> None:
        """`abandon` is told when the process leaves at once, and gives its exit status."""
        self.number = 0
        """The first signal that came."""
        self.overheard = 0
        """A request to end, which a handler of the experiment's has taken."""
        self.deferred = False
        """Whether a boundary will look at `number`. If not, a signal raises `Stopped` where it lands."""
        self.raised = False
        """Whether `Stopped` is on its way. If the experiment swallows it, the run has still not finished."""
        self.saves = False
        """Whether that boundary will save."""
        self.saved = False
        """Whether the run has saved for the signal already."""
        self.saving = False
        """The grace period is for reaching a boundary, and does not cut the save short."""
        self.since = 0.0
        """When the first came, by `monotonic`."""
        self.grace_seconds, self._cause = grace_seconds, 0
        self._abandon, self._relayed = abandon, relayed
        self._previous: dict[int, Any] = {}
        self._active = False

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        reader, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        self._wakeup = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        self._active = True
        self._thread = threading.Thread(target=self._watch, args=(reader,), daemon=True, name="runner-signals")
        self._thread.start()
        os.register_at_fork(after_in_child=self._uninstall)
        for number in catchable():
            self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        if self._active:
            self.deferred = True
            os.write(self._pipe, b"\0")
            self._thread.join()
            self._uninstall()

    def _uninstall(self) -> None:
        if self._active:
            self._active = False
            signal.set_wakeup_fd(self._wakeup)
            for number, handler in self._previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            os.close(self._pipe)

    def request(self, cause: int) -> None:
        """From any thread. It acts as SIGTERM does, but under one of the runner's own numbers."""
        if self._active and not self.number and not self._cause:
            self._cause = cause
            os.kill(os.getpid(), signal.SIGTERM)

    def _handle(self, number: int, frame: object) -> None:
        if self.number:
            return
        self.number = self._cause or number
        os.write(self._pipe, bytes([number | _FROM_HANDLER]))  # In case the experiment took the wakeup file.
        if not self.deferred:
            self.stop(self.number)

    def stop(self, number: int) -> NoReturn:
        self.number, self.deferred, self.raised = number, True, True
        raise Stopped(number)

    def _watch(self, reader: int) -> None:
        first = 0
        with open(reader, "rb", buffering=0) as pipe:
            while True:
                if not select.select([pipe], [], [], 0.1 if first else None)[0]:
                    if time.monotonic() - self.since > self.grace_seconds and not self.saving:
                        self.leave(
                            first, f"No boundary came within {self.grace_seconds:g} s ({KEY}checkpoint.grace_seconds)"
                        )
                    continue
                byte = (pipe.read(1) or b"\0")[0]
                number = byte & ~_FROM_HANDLER
                if not byte:
                    return
                if number not in STOP_SIGNALS or signal.getsignal(number) != self._handle:
                    if number in (signal.SIGTERM, signal.SIGINT):
                        self.overheard = self._cause or number
                    continue
                if not first:
                    first, self.since = number, time.monotonic()
                    log.warning(
                        "%s: stopping%s. A second signal leaves at once.",
                        f"Asked by {OWN_CAUSES[self._cause]}" if self._cause else signal.Signals(number).name,
                        ", with a save at the end of this iteration" if self.saves else "",
                    )
                elif byte == number and self._is_second(number, first, time.monotonic() - self.since):
                    self.leave(first, "A second signal came")

    def _is_second(self, number: int, first: int, seconds: float) -> bool:
        # Slurm, torchrun and a sweep each pass on a signal that may have come directly too.
        if self._relayed and number != signal.SIGINT:
            return False
        return seconds > _ECHO_SECONDS or (number != first and not self._relayed)

    def leave(self, number: int, why: str) -> None:
        number = self._cause or number
        status = 128 + number
        try:
            log.warning("%s. Leaving%s.", why, "" if self.saved else " without a new checkpoint")
            status = self._abandon(number)
            if status == 128 + number:
                self.pass_on(number)
        except SystemExit as leaving:  # Its status is how submitit's local executor learns to requeue.
            if isinstance(leaving.code, int):
                os._exit(leaving.code)
        finally:
            os._exit(status)

    def pass_on(self, number: int) -> None:
        """Calls the handler that was there before, which is how submitit requeues a job."""
        handler = self._previous.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
