"""Turns what one process opens into lines of the record, before the file is read. Each worker has its own."""

import contextlib
import dataclasses
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.config.secrets import Secrets
from runner.directory.ownership import Ownership
from runner.inputs import audit
from runner.inputs.digests import code_digest, entries_of, file_digest, folder_digest, stamp_of
from runner.inputs.packages import inherited, other_modules, release_of
from runner.inputs.places import Places, site_folders, upward
from runner.inputs.record import CODE, DESTINATION, FILE, NAMES, OUTPUT, PACKAGE, SIZES, InputRecord
from runner.snapshot import sources

MOST_FILES = 100_000
"""With a line of their own. Any more count by the names and sizes in their folders."""
_SMALL = 2**17
"""Hashing such a file at once costs less than handing it to the background."""
_SHORTEST_SECRET = 8
"""Data may hold a shorter one by chance."""


@dataclasses.dataclass(frozen=True)
class Scope:
    project: Path
    run: Path
    named: dict[str, str]
    """Each text of the config, by the absolute path that it would be."""
    secrets: Secrets
    ownership: Ownership
    rank: int
    began_ns: int


class Recorder:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.places = scope, Places(scope.project, scope.run)
        self.record = InputRecord(scope.run, scope.project)
        self.named = {
            path: self._name(path, text) for path, text in scope.named.items() if self.places.admit_named(path)
        }
        """The paths in the config that may be inputs, with their names in the record."""
        self._seen: set[tuple[str, str]] = set()
        declared = (text for text, mask in scope.secrets.masks.items() if mask.startswith("<secret:"))
        self._declared = [os.fsencode(text) for text in declared if len(text) >= _SHORTEST_SECRET]
        self._sites, self._pid = site_folders(), os.getpid()
        self._is_library = functools.cache(lambda file: file.startswith("<frozen") or self._is_installed(file))
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _listening, (self.scope,)

    @property
    def lock(self) -> threading.RLock:
        """One for each process, since a fork may copy it while it is held."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _is_installed(self, file: str) -> bool:
        return os.path.isabs(file) and not self.places.admits(file)

    def _name(self, path: str, typed: str = "/") -> str:
        """Relative to the project, if it lies there or was reached from there."""
        project = str(self.scope.project)
        if path.startswith(f"{project}/"):
            path = path[len(project) + 1 :]
        elif typed.startswith((project, "..")):
            path = os.path.relpath(path, project)
        return str(self.scope.secrets.hide(path))

    def add(self, kind: str, name: str, **fields: Any) -> None:
        with self.lock:
            if not self.scope.ownership.loss():
                self.record.append(kind, name, **fields)

    def _knows(self, kind: str, place: str) -> bool:
        if (kind, place) not in self.record.entries:
            with self.lock:
                self.record.refresh()  # Another process may have met it.
        return (kind, place) in self.record.entries

    @property
    def is_full(self) -> bool:
        return len(self.record.entries) >= MOST_FILES

    def _once(self, kind: str, typed: str, note: Callable[[str], None]) -> None:
        """Calls `note` the first time that the experiment reaches a path which may be an input."""
        path = os.path.abspath(typed)
        if (kind, path) in self._seen or not self.places.admits(path) or audit.is_bookkeeping(self._is_library):
            return
        if release_of(path) is None:
            note(path)
        if len(self._seen) < MOST_FILES:
            self._seen.add((kind, path))

    def read(self, typed: str, may_write: bool) -> None:
        self._once(FILE, typed, lambda path: self.add_file(path, typed, **({} if may_write else {"read": True})))

    def listed(self, typed: str) -> None:
        def note(path: str) -> None:
            if not self.places.is_broad(path) and path not in sys.path:
                self.add_folder(NAMES, path, typed, read=True)

        self._once(NAMES, typed, note)

    def _is_new(self, kind: str, path: str, how: dict[str, Any]) -> bool:
        """For one that is known, notes `how` it has been met this time."""
        if not self._knows(kind, path):
            return (OUTPUT, path) not in self.record.entries
        entry = self.record.entries[kind, path]
        if how.get("read") and not entry.read:
            self.add(kind, entry.name, read=True)
        return False

    def add_file(self, path: str, typed: str, **how: Any) -> None:
        if not self._is_new(FILE, path, how) or not stat.S_ISREG((status := os.stat(path)).st_mode):
            return
        if status.st_ctime_ns > self.scope.began_ns:  # Made by compiled code, or by a program that the run started.
            self.wrote(path)
        elif not self.is_full:
            if status.st_size <= _SMALL and self._holds_secret(path):
                return
            hashed, stamp = self.record.bytes_to_hash(status.st_size), stamp_of(status)
            if hashed:
                how |= {"digest": file_digest(path, hashed, stamp)} if hashed <= _SMALL else {"rank": self.scope.rank}
            self.add(FILE, self._name(path, typed), size=status.st_size, stamp=stamp, hashed=hashed, **how)
        elif not self.places.is_broad(folder := os.path.dirname(path)):
            self.add_folder(SIZES, folder, typed, **how)

    def _holds_secret(self, path: str) -> bool:
        """Such as `.env`. A digest of it would let anybody test guesses, and a new password is no new data."""
        content = Path(path).read_bytes() if self._declared else b""
        return any(secret in content for secret in self._declared)

    def add_folder(self, kind: str, path: str, typed: str, **how: Any) -> None:
        if self._is_new(kind, path, how):
            if os.stat(path).st_ctime_ns > self.scope.began_ns:
                self.wrote(path)
            else:
                self.add(kind, self._name(path, typed), digest=folder_digest(kind, entries_of(path)), **how)

    def wrote(self, typed: str, is_temporary: bool = False) -> None:
        path = os.path.abspath(typed)
        if (OUTPUT, path) in self.record.entries or not self.places.admits(path):
            return
        self.writes_below(path)
        folder = os.path.dirname(path)
        matters = self._knows(FILE, path) or any((kind, folder) in self.record.entries for kind in (NAMES, SIZES))
        if matters or not (is_temporary or self.is_full):
            self.add(OUTPUT, self._name(path, typed))

    def is_experiments(self, path: str) -> bool:
        """Whether the experiment itself is changing a file of its own. Forked workers do not count."""
        is_own = self.places.admits(path) or path.startswith(f"{self.scope.run.absolute()}/")
        keepers = ("runner.", "importlib.", "_frozen_importlib_external.")
        return is_own and os.getpid() == self._pid and not audit.is_bookkeeping(self._is_library, keepers)

    def made_folder(self, typed: str) -> None:
        if os.path.isdir(typed):
            self.writes_below(os.path.abspath(typed))
        else:
            self.wrote(typed, is_temporary=True)

    def writes_below(self, path: str) -> None:
        """The nearest path in the config at or above `path` is then a place for outputs."""
        named = next((place for place in upward(path) if place in self.named), None)
        if named and not self._knows(DESTINATION, named):
            self.add(DESTINATION, self.named[named])

    def imported(self, typed: str) -> None:
        path = os.path.abspath(typed)
        if path.startswith(f"{sources.PACKAGE}/"):
            return
        if release := release_of(path):
            self._add_release(*release)
        elif (self.places.admits(path) or path.startswith(self._sites)) and self._is_new(CODE, path, {}):
            status = os.stat(path)
            fields = {"size": status.st_size, "stamp": stamp_of(status)}
            self.add(CODE, self._name(path, typed), digest=code_digest(path, stamp_of(status)), **fields)

    def _add_release(self, name: str, version: str) -> None:
        if not self._knows(PACKAGE, name):
            self.add(PACKAGE, name, digest=version)

    def note_loaded_modules(self) -> None:
        """Those that were imported before the run was known. The project's own have a record of their own."""
        own = sources.Sources(self.scope.project)
        for release in dict.fromkeys(inherited.values()):
            with contextlib.suppress(OSError):
                self._add_release(*release)
        for _, file in other_modules():
            with contextlib.suppress(OSError):
                if not (file.startswith(str(own.project)) and own.relative(file)):
                    self.imported(file)


def _listening(scope: Scope) -> Recorder:
    """In a spawned process."""
    audit.listen(recorder := Recorder(scope))
    return recorder
