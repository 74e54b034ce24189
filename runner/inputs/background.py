"""The slow part of recording, in a thread: walking the config's folders, hashing, and noticing unheard writes."""

import contextlib
import os
import threading
import time

from runner.directory import names
from runner.errors import RunnerError
from runner.inputs import audit
from runner.inputs.digests import differs, entries_of, file_digest, stamp_of
from runner.inputs.record import CODE, DESTINATION, FILE, NAMES, PACKAGE
from runner.inputs.recorder import Recorder

_PAUSE = 0.25
_SHARE = 0.01
"""Of the time, spent on looking for writes."""


class Background:
    def __init__(self, recorder: Recorder, world_size: int) -> None:
        self._recorder, self._record, self._ranks = recorder, recorder.record, world_size
        self._leads = recorder.scope.rank == 0
        self._vacant = [path for path in recorder.named if self._leads and _is_vacant(path)]
        self._wake, self._caught_up = threading.Event(), threading.Condition()
        self._asked = self._answered = 0
        self._is_last = self._is_dropped = False
        self._thread = threading.Thread(target=self._work, name="runner-inputs", daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None) -> None:
        """Until all that has been opened so far is hashed."""
        with self._caught_up:
            self._asked = asked = self._asked + 1
            self._wake.set()
            self._caught_up.wait_for(lambda: self._answered >= asked, seconds)

    def close(self, seconds: float | None) -> None:
        self._is_last = True
        self._wake.set()
        try:
            self._thread.join(seconds)
        finally:
            with self._recorder.lock:
                self._is_dropped = True

    def _work(self) -> None:
        with audit.unheard():
            try:
                for path, name in self._recorder.named.items() if self._leads else ():
                    if path not in self._vacant:
                        self._walk(path, name, set())
                self._follow()
            finally:
                self._answer(2**63)

    def _answer(self, asked: int) -> None:
        with self._caught_up:
            self._answered = asked
            self._caught_up.notify_all()

    def _follow(self) -> None:
        next_look = 0.0
        while not self._is_dropped:
            self._wake.clear()
            asked, is_last = self._asked, self._is_last
            with contextlib.suppress(OSError, RunnerError):  # The next round tries again.
                with self._recorder.lock:
                    self._record.refresh()
                if self._leads and (is_last or time.monotonic() > next_look):
                    began = time.monotonic()
                    self._notice_writes()
                    next_look = began + (time.monotonic() - began) / _SHARE
                self._hash()
            self._answer(asked)
            if is_last:
                return
            self._wake.wait(_PAUSE)

    def _walk(self, path: str, root: str, visited: set[str]) -> None:
        recorder = self._recorder
        if self._is_dropped or (DESTINATION, self._record.locate(root)) in self._record.entries:
            return
        with contextlib.suppress(OSError, RunnerError):
            if not os.path.isdir(path):
                if not self._is_saved_code(path):
                    recorder.add_file(path, root, under=root)
                return
            real, entries = os.path.realpath(path), entries_of(path)
            is_run = any(entry.name == names.LOCK for entry in entries)  # Its log, tags and checkpoints come and go.
            if real in visited or is_run or recorder.places.is_broad(real):
                return
            visited.add(real)
            if not self._is_saved_code(path):
                recorder.add_folder(NAMES, path, root, under=root)
            for entry in entries:
                if entry.path not in recorder.named and recorder.places.admits(entry.path):
                    self._walk(entry.path, root, visited)

    def _is_saved_code(self, path: str) -> bool:
        """A word in the config may happen to be the name of one of the project's packages."""
        project, run = self._recorder.scope.project, self._recorder.scope.run
        return path.startswith(f"{project}/") and os.path.exists(path.replace(str(project), f"{run}/{names.CODE}", 1))

    def _hash(self) -> None:
        for path, entry in list(self._record.unhashed.items()):
            if self._is_dropped:
                return
            if entry.rank % self._ranks != self._recorder.scope.rank:
                continue
            with contextlib.suppress(OSError):
                if self._record.counts(path, entry) and stamp_of(os.stat(path)) == entry.stamp:
                    digest = file_digest(path, entry.hashed, entry.stamp)
                    with self._recorder.lock:
                        if stamp_of(os.stat(path)) == entry.stamp and not self._is_dropped:
                            self._recorder.add(FILE, entry.name, digest=digest)
            self._record.unhashed.pop(path, None)

    def _notice_writes(self) -> None:
        """Compiled code and other programs write unheard. What changes, and was never seen read, is their work."""
        for path in [path for path in self._vacant if not _is_vacant(path)]:
            self._recorder.writes_below(path)
            self._vacant.remove(path)
        for path, entry in self._record.inputs():
            if self._is_dropped:
                return
            with contextlib.suppress(OSError):
                if not entry.read and entry.kind not in (CODE, PACKAGE) and differs(path, entry):
                    self._recorder.wrote(path)


def _is_vacant(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except (OSError, ValueError):
        return not os.path.isfile(path)
