"""A run's folder while this process holds it. Until `commit`, every change can be undone."""

import contextlib
import functools
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.directory import replacing
from runner.directory.lock import Lock, is_locked
from runner.directory.names import (
    CHECKPOINTS,
    CODE,
    IMPORTS,
    INPUTS,
    LEASE,
    LOCK,
    LOG,
    MANIFEST,
    OLD_CODE,
    RECORD,
    REPLACED,
    listing,
)
from runner.directory.record import RunRecord, read_record
from runner.directory.store import RunStore
from runner.errors import LostError, RunnerError, RunningError
from runner.files import atomic_write, exists, patiently, write_json
from runner.migrations import FORMAT
from runner.spelling import KEY

log = logging.getLogger("runner")


def check_is_ours(path: Path) -> None:
    """Refuses a folder that holds something, but was not made by the runner."""
    if path.exists() and not path.is_dir():
        raise RunnerError(f"{path} is a file, and the run needs a folder there. Choose another name.")
    names = listing(path)
    if LOCK in names or read_record(path) is not None:
        return
    if any(not (path / name / LOCK).exists() for name in names):  # Other runs may lie in a named run's place.
        raise RunnerError(
            f"{path} holds files and is not a run, so the runner will not write or delete there.\n"
            f"  Move it away, or choose another name or {KEY}directory.root."
        )


def code_version(path: Path) -> int:
    return sum(bool(OLD_CODE.fullmatch(name)) for name in listing(path))


def recover(path: Path) -> None:
    """Puts back the run that an overwrite had set aside when it was killed, if there is one."""
    if replacing.is_pending(path) and not is_locked(path):
        try:
            Folder(path, []).release()
        except RunningError:
            pass
        except OSError as error:
            raise RunnerError(
                f"An overwrite of {path} was killed, and the earlier run cannot be put back: {error}\n"
                f"  It is whole in {path / REPLACED}. Allow writing there, and repeat the command."
            ) from None


class Folder:
    def __init__(self, path: Path, made: list[Path]) -> None:
        """`made` are the folders that were created for this run, innermost first."""
        self.path, self._made = path.absolute(), [each.absolute() for each in made]  # Experiments call chdir.
        self.replaces_work = False
        """Whether checkpoints or a result are set aside, and lost at `commit`."""
        self.outlasts_stop = False
        """Whether to commit before the function is called, and not wait for a loop."""
        self.is_committed = False
        self._lock, self.store = Lock(path), RunStore(self.path)
        self.ownership, self._as_found = self._lock.ownership, False
        self._writing = threading.RLock()
        self._undo: list[Callable[[], object]] | None = []
        self._began, self._seconds = time.monotonic(), 0.0
        self.record: RunRecord | None = None
        try:
            if replacing.is_pending(self.path):
                replacing.put_back(self.store)
                log.info("An overwrite of %s was killed before its loop. The earlier run is back in place.", path)
        except BaseException:
            self.release()
            raise

    def _on_undo(self, action: Callable[[], object]) -> None:
        assert self._undo is not None
        self._undo.append(action)

    def _move(self, source: str, destination: str) -> None:
        self.store.rename(source, destination)
        self._on_undo(lambda: self.store.rename(destination, source))
        self._on_undo(lambda: self.store.delete_below([source]))

    def open(self) -> None:
        """Before the first change."""
        self._keep(self.path / MANIFEST, appended=False)
        self.store.compact(always=True)

    def clear(self, everything: bool, spare: tuple[str, ...] = ()) -> None:
        """Sets aside what the runner made. Short of `everything`, the log and the artifacts stay."""
        replacing.discard(self.path)
        self._on_undo(lambda: replacing.put_back(self.store))
        replacing.set_aside(self.store, replacing.run_files(self.store, everything, spare), lasting=self.replaces_work)
        self._on_undo(lambda: self.store.delete_below(replacing.run_files(self.store, everything, spare)))

    def put_away(self, paths: list[Path]) -> Path:
        """Moves entries that are not the runner's to delete into a new folder."""
        place = replacing.unused_earlier(self.path)
        place.mkdir()
        self._on_undo(place.rmdir)
        for path in paths:
            os.rename(self.path / path.name, place / path.name)
            self._on_undo(functools.partial(self._bring_back, place / path.name))
        return place

    def _bring_back(self, path: Path) -> None:
        if exists(self.path / path.name) and (not (self.path / path.name).is_dir() or listing(self.path / path.name)):
            self.store.set_aside(path.name)
        os.rename(path, self.path / path.name)

    def retire_code(self) -> None:
        """Keeps the saved code as `code-<n>`, to make room for today's."""
        old = f"{CODE}-{code_version(self.path) + 1}"
        (self.path / CODE).mkdir(exist_ok=True)
        self._move(CODE, old)
        if exists(self.path / IMPORTS):
            self._move(IMPORTS, f"{old}/.{IMPORTS}")

    def replace(self, name: str, content: bytes) -> None:
        self._keep(self.path / name, appended=False)
        with atomic_write(self.path / name) as file:
            file.write(content)

    def begin(self, record: RunRecord, **fields: Any) -> None:
        """Marks the run as running here."""
        for name in (LOG, IMPORTS, INPUTS, RECORD):
            self._keep(self.path / name, appended=name != RECORD)
        self.record, self._seconds = record.but(format=FORMAT, migrated=[]), record.times.get("seconds") or 0.0
        fields |= {"pace": None, "card": None}  # Those of the attempt before.
        self.update(status="running", error=None, stopped_by=None, host=socket.gethostname(), pid=os.getpid(), **fields)

    def _keep(self, path: Path, appended: bool) -> None:
        if not path.exists():
            self._on_undo(lambda: path.unlink(missing_ok=True))
            return
        status, content = path.stat(), b"" if appended else patiently(Path.read_bytes, path)

        def put_back() -> None:
            if appended:
                os.truncate(path, status.st_size)
            else:
                with atomic_write(path) as file:
                    file.write(content)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

        self._on_undo(put_back)

    def update(self, **fields: Any) -> None:
        """Rewrites `run.json`. Only a change of status has to reach the disk."""
        with self._writing:
            if self.record is None:  # The start has been rolled back.
                return
            record, now = self.record.but(**fields), time.time()
            seconds = round(self._seconds + time.monotonic() - self._began, 3)
            times = {"updated": now, "finished": now if record.status == "finished" else None, "seconds": seconds}
            self.record = record = record.but(times={**record.times, **times})
            try:
                self.ownership.check()
                write_json(self.path / RECORD, record.stored(), sync="status" in fields)
            except (OSError, LostError):
                if "status" in fields:
                    raise

    def commit(self) -> None:
        with self._writing:
            if self._undo is not None:
                self.ownership.check()
                replacing.discard(self.path)
                self._undo, self.replaces_work, self.is_committed = None, False, True

    def roll_back(self) -> bool:
        """Leaves the folder as this process found it, if it still can."""
        with self._writing:
            if self._undo is None or self.ownership.loss():
                return False
            undo, self._undo, self._as_found = self._undo, None, True
            for action in reversed(undo):
                action()
        with contextlib.suppress(OSError):
            (self.path / CHECKPOINTS).rmdir()
        if self._made and all(name.startswith((LOCK, LEASE)) for name in listing(self.path)):
            self._lock.release()
            shutil.rmtree(self.path, ignore_errors=True)
            for parent in self._made[1:]:
                with contextlib.suppress(OSError):
                    parent.rmdir()
        return True

    def give_up(self) -> None:
        """For a process that is about to exit with its threads still running."""
        self._lock.give_up(self._as_found)

    def release(self) -> None:
        self._lock.release(self._as_found)
