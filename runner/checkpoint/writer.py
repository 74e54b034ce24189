"""The thread that writes checkpoints while training goes on, from one reused copy of the state."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from runner.checkpoint.draft import Draft
from runner.checkpoint.staging import Staging
from runner.device.driver import spare_captures
from runner.directory.ownership import Ownership
from runner.errors import SaveError

log = logging.getLogger("runner")
Write = Callable[[Draft], None]


class Writer:
    def __init__(self, folder: Path, ownership: Ownership) -> None:
        self.error: BaseException | None = None
        """Why the latest write failed."""
        self.has_copy = False
        """Whether the buffers still hold the state that was written last."""
        self._folder, self._ownership = folder, ownership
        self._staging = Staging()
        self._thread: threading.Thread | None = None
        self._owed: Callable[[], None] | None = None

    def write(self, write: Write, draft: Draft, instead: str = "The next save takes its place.") -> None:
        """Writes the whole state. If that fails, the user is told what happens `instead`."""
        staged = self._staging.copy(draft, complete=True)
        self.has_copy = staged is not None
        if staged is None:
            self._attempt(lambda: write(draft), instead)
        else:
            self._start(lambda: self._attempt(lambda: write(staged), instead))

    def insist(self, write: Write, draft: Draft) -> bool:
        """Writes a state that will not come again, and holds it for `settle` until that works."""
        staged = self._staging.copy(draft, complete=False)
        self.has_copy = staged is not None
        if staged is None:
            return self._attempt(lambda: write(draft), "Memory is too short to hold it for a second try.")

        def owed() -> None:
            write(staged)
            self._owed = None

        self._owed = owed
        self._start(lambda: self._attempt(owed))
        return True

    def rehearse(self, draft: Draft) -> None:
        """Gets the buffers ready in the background, so that the first save is as quick as the others."""
        if self._owed is None and not (self._thread and self._thread.is_alive()):
            self.has_copy = False
            self._start(lambda: self._staging.copy(draft, complete=True, rehearsal=True))

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def settle(self, still_wanted: bool) -> bool:
        """Waits, and tries again what `insist` could not write. Says whether the buffers are free."""
        self.wait()
        if not still_wanted:
            self._owed = None
        return self._owed is None or self._attempt(self._owed)

    def failure(self, what: str) -> SaveError:
        return self._ownership.loss() or SaveError(
            f"Could not save {what} in {self._folder}: {self.error}\n"
            "  Earlier checkpoints are whole. Free some space or mend the cause, and repeat the command."
        )

    def _start(self, job: Callable[[], object]) -> None:
        def work() -> None:
            spare_captures()
            job()

        self._thread = threading.Thread(target=work, name="runner-checkpoint")
        self._thread.start()

    def _attempt(self, job: Callable[[], None], then: str = "It is tried again at the next save.") -> bool:
        try:
            job()
        except Exception as error:
            self.error = error.with_traceback(None)
            if not self._ownership.loss():
                log.warning("Could not save a checkpoint in %s: %s. %s", self._folder, error, then)
            return False
        self.error = None
        return True
