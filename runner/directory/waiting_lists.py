"""The files in which a local sweep names the runs that it has yet to train, one in each folder that will hold some.

The first line names the launcher as a lease does, and the list counts while that lives. Each other line is a run.
"""

import contextlib
import functools
import json
import os
import time
import uuid
from collections import defaultdict
from pathlib import Path

from runner.directory.lease import LEASE_SECONDS, Lease, describe_self
from runner.directory.names import WAITING, listing
from runner.directory.record import RunRecord, Times
from runner.errors import UnreadableError
from runner.files import atomic_write, strict

_CANCELLED = ".cancelled"


def is_list(name: str) -> bool:
    return name.startswith(WAITING) and not name.endswith(_CANCELLED)


def _lists(home: Path) -> list[Path]:
    return [home / name for name in listing(home) if is_list(name)]


def _cancellations(path: Path) -> Path:
    return path.with_name(path.name + _CANCELLED)


def _cancelled(path: Path) -> set[str]:
    with contextlib.suppress(OSError):
        return set(_cancellations(path).read_text(errors="replace").split())
    return set()


def _lines(path: Path) -> list[bytes] | None:
    """None if the launcher has gone."""
    with open(path, "rb") as file:
        lease = Lease(path, 0, file.readline(), os.fstat(file.fileno()).st_mtime)
        return file.read().splitlines() if lease.holder_may_live() else None


def _remove(path: Path) -> None:
    for each in (path, _cancellations(path)):
        with contextlib.suppress(OSError):
            each.unlink()


@functools.lru_cache(maxsize=1 << 14)
def _entry(line: bytes) -> tuple[str, RunRecord] | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        name, stored = json.loads(line)
        record = RunRecord.of(stored)
        return (name, record) if Path(name).name == name != ".." and not record.wrong_field() else None
    return None


def waiting_runs(path: Path) -> dict[Path, RunRecord]:
    """By the folders that they will have. A run may have begun since the list was written."""
    with contextlib.suppress(OSError):
        entries, cancelled = filter(None, map(_entry, _lines(path) or ())), _cancelled(path)
        return {path.parent / name: record for name, record in entries if record.id not in cancelled}
    return {}


def cancel(runs: dict[Path, str]) -> None:
    """Has every sweep that waits to train one of these, given by folder and id, leave it out."""
    for home in {folder.parent for folder in runs}:
        ids = "".join(f"{each}\n" for folder, each in runs.items() if folder.parent == home)
        for path in filter(waiting_runs, _lists(home)):
            with open(_cancellations(path), "a") as file:
                file.write(ids)


def line_for(folder: Path, record: RunRecord) -> bytes:
    return json.dumps([folder.name, strict(record.but(times=Times(created=time.time())).stored())]).encode()


class WaitingLists:
    """One launcher's. A list that cannot be written is no reason to stop a sweep."""

    def __init__(self) -> None:
        self._name, self._holder = WAITING + uuid.uuid4().hex[:12], describe_self(None)
        self._written: dict[Path, tuple[list[bytes], float]] = {}
        self._made: list[Path] = []

    def write(self, runs: list[tuple[Path, bytes]]) -> None:
        """`runs` are folders, each with its `line_for`."""
        homes = defaultdict(list, {home: list[bytes]() for home in self._written})
        for folder, line in runs:
            homes[folder.parent].append(line)
        for home, lines in homes.items():
            before, when = self._written.get(home, (None, 0.0))
            if lines != before or time.monotonic() - when > LEASE_SECONDS / 10:
                self._written[home] = lines, time.monotonic()
                with contextlib.suppress(OSError, UnreadableError):
                    self._write(home, lines, is_first=before is None)

    def _write(self, home: Path, lines: list[bytes], is_first: bool) -> None:
        if is_first and not home.exists():
            home.mkdir(parents=True, exist_ok=True)
            self._made.append(home)
        with atomic_write(home / self._name, sync=False) as file:
            file.write(b"\n".join([self._holder, *lines, b""]))
        for path in _lists(home) if is_first else ():
            if _lines(path) is None:
                _remove(path)

    def cancelled(self) -> set[tuple[Path, str]]:
        """Each as its list's folder and the run's id."""
        return {(home, each) for home in self._written for each in _cancelled(home / self._name)}

    def close(self) -> None:
        for home in self._written:
            _remove(home / self._name)
        for home in self._made:
            with contextlib.suppress(OSError):
                home.rmdir()  # If no run has come of it.
