"""A run's folder while this process holds it. Until `commit`, every change can be undone."""

import contextlib
import itertools
import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.directory import aside
from runner.directory.lock import Lock, is_locked
from runner.directory.names import (
    ARTIFACTS,
    CHECKPOINTS,
    CODE,
    FINISHED,
    IMPORTS,
    KEPT,
    LEASE,
    LOADED,
    LOCK,
    LOG,
    OLD_CODE,
    OURS,
    RECORD,
    REPLACED,
    UID,
    listing,
)
from runner.directory.record import read_record
from runner.errors import LostError, RunnerError, RunningError
from runner.files import atomic_write, patiently, remove, write_json

log = logging.getLogger("runner")


def is_reserved(name: str) -> bool:
    hidden = (ARTIFACTS, LOADED, KEPT, FINISHED, UID, LOCK, LEASE, REPLACED)
    return name in (*OURS, CHECKPOINTS) or name.startswith(hidden) or bool(OLD_CODE.fullmatch(name))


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
            "  Move it away, or choose another name or directory.root."
        )


def code_version(path: Path) -> int:
    return sum(bool(OLD_CODE.fullmatch(name)) for name in listing(path))


def recover(path: Path) -> None:
    """Puts back the run that an overwrite had set aside when it was killed, if there is one."""
    if aside.is_pending(path) and not is_locked(path):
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
        self._lock = Lock(path)
        self.hold, self._as_found = self._lock.hold, False
        self._writing = threading.RLock()
        self._undo: list[Callable[[], object]] | None = []
        self._began, self._seconds = time.monotonic(), 0.0
        self.record: dict[str, Any] = {}
        try:
            if aside.is_pending(self.path):
                aside.put_back(self.path)
                log.info("An overwrite of %s was killed before its loop. The earlier run is back in place.", path)
        except BaseException:
            self.release()
            raise

    def _on_undo(self, action: Callable[[], object]) -> None:
        assert self._undo is not None
        self._undo.append(action)

    def _move(self, source: Path, destination: Path) -> None:
        os.rename(source, destination)
        self._on_undo(lambda: os.rename(destination, source))
        self._on_undo(lambda: remove(source))

    def clear(self, everything: bool, spare: tuple[str, ...] = ()) -> None:
        """Sets aside what the runner made. Short of `everything`, the log and the artifacts stay."""

        def made() -> list[Path]:
            return [path for path in aside.own_files(self.path, everything) if path.name not in spare]

        def remove_new() -> None:
            for path in made():
                remove(path)

        aside.discard(self.path)
        self._on_undo(lambda: aside.put_back(self.path))
        aside.set_aside(self.path, made(), lasting=self.replaces_work)
        self._on_undo(remove_new)

    def put_away(self, paths: list[Path], start: str) -> Path:
        """Moves files that are not the runner's to delete into a new folder, whose name begins with `start`."""
        place = next(path for n in itertools.count(1) if not (path := self.path / f"{start}{n}").exists())
        place.mkdir()
        self._on_undo(place.rmdir)
        for path in paths:
            self._move(self.path / path.name, place / path.name)
        return place

    def retire_code(self) -> None:
        """Keeps the saved code as `code-<n>`, to make room for today's."""
        old = self.path / f"{CODE}-{code_version(self.path) + 1}"
        (self.path / CODE).mkdir(exist_ok=True)
        self._move(self.path / CODE, old)
        self._move(self.path / IMPORTS, old / f".{IMPORTS}")

    def begin(self, record: dict[str, Any], **fields: Any) -> None:
        """Marks the run as running here."""
        for name in (LOG, IMPORTS, RECORD):
            self._keep(self.path / name, appended=name != RECORD)
        self.record, self._seconds = record, record["times"].get("seconds") or 0.0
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
            now = time.time()
            self.record.update(fields)
            self.record["times"].update(
                updated=now,
                finished=now if self.record["status"] == "finished" else None,
                seconds=round(self._seconds + time.monotonic() - self._began, 3),
            )
            try:
                self.hold.check()
                write_json(self.path / RECORD, self.record, sync="status" in fields)
            except (OSError, LostError):
                if "status" in fields:
                    raise

    def commit(self) -> None:
        with self._writing:
            if self._undo is not None:
                self.hold.check()
                aside.discard(self.path)
                self._undo, self.replaces_work = None, False

    def roll_back(self) -> bool:
        """Leaves the folder as this process found it, if it still can."""
        with self._writing:
            if self._undo is None or self.hold.loss():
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
