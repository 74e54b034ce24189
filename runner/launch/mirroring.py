"""Keeps a run's mirror up to date while this process holds the run, and waits for its last upload."""

import dataclasses
import json
import logging
import math
import threading
import time
from collections.abc import Callable

from runner.directory.folder import Folder
from runner.directory.lease import describe_self
from runner.errors import DeniedError, LostError, RunnerError
from runner.files import shown
from runner.launch.spec import Outcome
from runner.launch.stopping import TRY_AGAIN, exit_status
from runner.mirror import agent, uploader
from runner.mirror.address import Address
from runner.process.signals import Signals
from runner.spelling import KEY

log = logging.getLogger("runner")
_PAUSE, _PAUSE_AFTER_FAILURE, _QUIET_SECONDS = 0.25, 2.0, 2.0
_LEAST_SECONDS = 2.0
"""The last upload gets so long even when the grace is over."""


class Mirroring:
    def __init__(
        self, address: Address, folder: Folder, replaces: bool, trains: bool, on_loss: Callable[[], None]
    ) -> None:
        """Takes the run's lease there."""
        self.address = address
        self._folder, self._on_loss = folder, on_loss
        holder = json.loads(describe_self(None))
        self._job = uploader.Job(address, folder.path, holder, folder.ownership, replaces, trains)
        agent.call(uploader.begin, self._job)
        self._agent, self._ending, self._has_arrived = agent.take_shared(), threading.Event(), False
        self._failure: Exception | None = None
        self._agent.halts, self._gives_up = lambda: self._gives_up, False
        self._thread = threading.Thread(target=self._work, daemon=True, name="runner-mirror")
        self._thread.start()

    @property
    def sends(self) -> bool:
        """Until the folder is committed, the run may still be refused and the earlier one be put back."""
        return self._folder.is_committed or not self._job.trains

    def _work(self) -> None:
        while not self._has_arrived and not self._gives_up:
            time.sleep(_PAUSE_AFTER_FAILURE if self._failure else 0)
            is_last = self._ending.wait(_PAUSE)
            try:
                self._agent.call(uploader.step, self._job, self.sends, is_last)
            except LostError as error:
                self._failure = error
                if not is_last and not self._folder.ownership.loss():
                    log.error("%s", error)
                    self._on_loss()
                return
            except Exception as error:
                if self._gives_up:
                    return
                if not self._failure:
                    log.warning("%s\n  The run is safe in its folder, and the upload is tried again.", error)
                self._failure = error
                if is_last and (isinstance(error, DeniedError) or not isinstance(error, RunnerError)):
                    return  # Waiting would not mend it.
            else:
                if self._failure:
                    log.info("The mirror answers again.")
                self._failure, self._has_arrived = None, is_last

    def _wait(self, is_late: Callable[[], bool]) -> None:
        self._ending.set()
        began = time.monotonic()
        while self._thread.is_alive() and not is_late():
            self._thread.join(0.05)
            if began and time.monotonic() > began + _QUIET_SECONDS and self.sends:
                log.info("Waiting for the upload to %s", self.address)
                began = 0
        self._gives_up = True
        self._agent.close()

    def end(self, outcome: Outcome, signals: Signals, at_once: bool) -> Outcome:
        """Sends what is left, and gives the lease back. A result waits for that until a signal comes."""
        has_result, began = outcome.status in ("finished", "paused"), time.monotonic()

        def is_late() -> bool:
            since = signals.since or (math.inf if has_result else began)
            end = max(began + _LEAST_SECONDS, 0 if at_once else since + signals.grace_seconds)
            return time.monotonic() > end

        self._wait(is_late)
        if not self.sends:
            return outcome
        if self._has_arrived:
            log.info("Mirrored to %s", self.address)
            return outcome
        cause = str(self._failure).partition("\n")[0] if self._failure else f"{KEY}checkpoint.grace_seconds ran out."
        message = (
            f"The run's last state has not arrived in {self.address}\n  {cause}\n"
            f"  It is whole in {shown(self._folder.path)}. Repeat the command with that folder to send it."
        )
        log.error("%s", message)
        if not has_result:
            return dataclasses.replace(outcome, warnings=[*outcome.warnings, message])
        code = exit_status(signals.number) if signals.number else TRY_AGAIN
        return dataclasses.replace(outcome, status="not mirrored", code=code, message=message, skipped=False)
