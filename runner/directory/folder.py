"""A run's folder while this process holds it. Until `commit`, every change can be undone."""

import contextlib
import os
import re
import shutil
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.directory.lock import LEASE, LOCK, Lock
from runner.directory.names import (
    ARTIFACTS,
    CHECKPOINTS,
    CODE,
    CONFIG,
    FINISHED,
    IMPORTS,
    LOG,
    METRICS,
    REPLACED,
    SYSTEM,
    is_checkpoint,
    listing,
)
from runner.directory.record import ORIGIN, RECORD, read_record
from runner.errors import RunnerError
from runner.files import OWNED, PARTIAL, atomic_write, remove, write_json

_OLD_CODE = re.compile(r"code-\d+")
_OURS = (RECORD, ORIGIN, CONFIG, METRICS, SYSTEM, IMPORTS, CODE, LOG)


def is_reserved(name: str) -> bool:
    hidden = (ARTIFACTS, FINISHED, LOCK, LEASE, REPLACED)
    return name in (*_OURS, CHECKPOINTS) or name.startswith(hidden) or bool(_OLD_CODE.fullmatch(name))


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
    return sum(bool(_OLD_CODE.fullmatch(name)) for name in listing(path))


class Folder:
    def __init__(self, path: Path, made: list[Path]) -> None:
        """`made` are the folders that were created for this run, innermost first."""
        self.path, self._made = path.absolute(), [each.absolute() for each in made]  # Experiments call chdir.
        self.replaces_work = False
        """Whether checkpoints or a result are set aside, and lost at `commit`."""
        self._lock = Lock(path)
        self._writing = threading.RLock()
        self._undo: list[Callable[[], object]] | None = []
        self._began, self._seconds = time.monotonic(), 0.0
        self.record: dict[str, Any] = {}

    def _own_files(self, everything: bool) -> list[Path]:
        path = self.path
        names = [name for name in _OURS if everything or name != LOG]
        names += [name for name in listing(path) if _OLD_CODE.fullmatch(name) or name.endswith(PARTIAL)]
        names += [name for name in listing(path) if os.path.exists(path / name / OWNED)]
        if everything and (path / ARTIFACTS).exists():
            saved = dict.fromkeys((path / ARTIFACTS).read_text("utf-8", "replace").splitlines())
            names += [name for name in saved if path.resolve() in (path / name).parent.joinpath("_").resolve().parents]
            names.append(ARTIFACTS)
        names += [f"{CHECKPOINTS}/{name}" for name in listing(path / CHECKPOINTS) if is_checkpoint(name)]
        return [path / name for name in names if os.path.lexists(path / name)]

    def _on_undo(self, action: Callable[[], object]) -> None:
        assert self._undo is not None
        self._undo.append(action)

    def _move(self, source: Path, destination: Path) -> None:
        os.rename(source, destination)
        self._on_undo(lambda: os.rename(destination, source))
        self._on_undo(lambda: remove(source))

    def clear(self, everything: bool, spare: tuple[str, ...] = ()) -> None:
        """Sets aside what the runner made. Short of `everything`, the log and the artifacts stay."""
        self._discard()
        (self.path / REPLACED).mkdir(exist_ok=True)
        for number, path in enumerate(self._own_files(everything)):
            if path.name not in spare:
                # `checkpoints` may be a link to another disk.
                aside = (path.parent if path.parent == self.path / CHECKPOINTS else self.path) / REPLACED
                aside.mkdir(exist_ok=True)
                self._move(path, aside / str(number))

        def remove_new() -> None:
            for path in self._own_files(everything):
                if path.name not in spare:
                    remove(path)

        self._on_undo(remove_new)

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
        self.update(status="running", error=None, host=socket.gethostname(), pid=os.getpid(), **fields)

    def _keep(self, path: Path, appended: bool) -> None:
        if not path.exists():
            self._on_undo(lambda: path.unlink(missing_ok=True))
            return
        status, content = path.stat(), b"" if appended else path.read_bytes()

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
                write_json(self.path / RECORD, self.record, sync="status" in fields)
            except OSError:
                if "status" in fields:
                    raise

    def _discard(self) -> None:
        for place in (self.path / CHECKPOINTS, self.path):
            shutil.rmtree(place / REPLACED, ignore_errors=True)

    def commit(self) -> None:
        if self._undo is not None:
            self._undo, self.replaces_work = None, False
            self._discard()

    def roll_back(self) -> bool:
        """Leaves the folder as this process found it, if it still can."""
        if self._undo is None:
            return False
        undo, self._undo = self._undo, None
        for action in reversed(undo):
            action()
        if undo:
            self._discard()
        with contextlib.suppress(OSError):
            (self.path / CHECKPOINTS).rmdir()
        if self._made and all(name.startswith((LOCK, LEASE)) for name in listing(self.path)):
            self._lock.release()
            shutil.rmtree(self.path, ignore_errors=True)
            for parent in self._made[1:]:
                with contextlib.suppress(OSError):
                    parent.rmdir()
        return True

    def release(self) -> None:
        self._lock.release()
