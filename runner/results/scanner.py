"""Going through a tree of folders for runs. A scanner that follows them reads again only what has changed."""

import functools
import logging
import os
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from runner.directory import tickets
from runner.directory.lock import is_locked
from runner.directory.names import ORIGIN, RECORD, TICKET, listing
from runner.directory.record import RunRecord, read_record
from runner.directory.seals import stamp_of
from runner.directory.waiting_lists import is_list, waiting_runs
from runner.errors import RunnerError
from runner.files import exists, retried
from runner.results.stored_run import StoredRun
from runner.results.tables import printable_lines

_OWN_FOLDER = re.compile(r"checkpoints|code(-\d+)?")
_SLURM_SECONDS = 30
"""Each question loads the cluster's controller."""
_TICK_SECONDS = 2
"""A filesystem's clock may be that coarse, so a stamp does not show a change that soon after the one before."""


def open_run(folder: Path) -> StoredRun:
    """Checks the record's shape once, so that no reader has to."""
    record = read_record(folder)
    if record is None:
        raise RunnerError(f"{folder / RECORD} is damaged, or another program wrote it")
    if wrong := record.wrong_field():
        raise RunnerError(f'{folder / RECORD} is damaged: its "{wrong}" has the wrong type')
    return StoredRun(folder, record)


def has_record(folder: str | Path) -> bool:
    return os.access(folder, os.X_OK) and any(exists(Path(folder, name)) for name in (RECORD, ORIGIN))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


def _stamp(folder: str) -> list[int]:
    descriptor = os.open(folder, os.O_RDONLY)  # Opening makes an NFS client ask the server.
    try:
        return stamp_of(os.fstat(descriptor))
    finally:
        os.close(descriptor)


class _Folder:
    """One reading of a folder."""

    def __init__(self, path: str) -> None:
        entries = retried(lambda: _entries(path))
        names, visible = {entry.name for entry in entries}, [entry for entry in entries if entry.name[0] != "."]
        self.is_run, self.has_ticket = RECORD in names or ORIGIN in names, TICKET in names
        self.lists = [Path(path, name) for name in names if is_list(name)]
        below = sorted((entry.is_symlink(), entry.name) for entry in visible if _is_folder(entry))
        self.is_foreign = len(visible) > len(below) and not any(is_link for is_link, _ in below)
        self.below = [each for each in below if not (self.is_run and _OWN_FOLDER.fullmatch(each[1]))]
        self.run, self.fault = None, ""
        try:
            self.run = open_run(Path(path)) if self.is_run else None
        except (RunnerError, OSError) as error:
            self.fault = " ".join(str(error).split())

    def stands(self) -> bool:
        """If no entry has changed. A process that is killed changes none."""
        return not self.fault and (self.run is None or self.run.status != "running" or is_locked(self.run.dir))


@dataclass
class _Findings:
    seen: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    submitted: list[Path] = field(default_factory=list)
    lists: list[Path] = field(default_factory=list)


class Scanner:
    def __init__(self, queued: bool = False, follows: bool = False) -> None:
        """With `queued`, it also gives the runs that wait for Slurm or in a local sweep.

        One that `follows` gives the same object for a run for as long as that has not changed.
        """
        self._queued, self._follows = queued, follows
        self._folders: dict[str, tuple[list[int], float, _Folder]] = {}
        """Each with its stamp, and when to read it once more."""
        self._made: dict[Path, StoredRun] = {}
        self._owners = functools.lru_cache(1)(lambda jobs, _: tickets.owners(jobs))

    def scan(self, path: Path) -> tuple[list[StoredRun], list[str]]:
        """The runs, and why some folders were skipped."""
        found = _Findings()
        runs = list(self._walk(str(path), os.path.realpath(path), found))
        if self._queued:
            runs = self._with_queued(runs, found.submitted, found.lists)
            if runs and runs[0].dir == path:  # The list that names it lies in the folder above.
                runs[0] = self._with_queued(runs[:1], [], self._lists_beside(path))[0]
        return runs, found.notes

    def queued_at(self, folder: Path) -> StoredRun | None:
        """The run that has, or is going to have, this very folder."""
        if not self._queued:
            return None
        runs = [open_run(folder)] if has_record(folder) else []
        known = self._with_queued(runs, [folder] * folder.is_dir(), self._lists_beside(folder))
        return next((run for run in known if run.dir == folder), None)

    def _lists_beside(self, folder: Path) -> list[Path]:
        names = listing(folder.parent) if os.access(folder.parent, os.R_OK) else []
        return [folder.parent / name for name in names if is_list(name)]

    def _read(self, path: str) -> _Folder:
        if not self._follows:
            return _Folder(path)
        stamp, now = retried(lambda: _stamp(path)), time.monotonic()
        before, due, folder = self._folders.get(path, (None, now, None))
        if folder is None or stamp != before:
            due, folder = now + _TICK_SECONDS, _Folder(path)
        elif now >= due or not folder.stands():
            due, folder = float("inf") if now >= due else due, _Folder(path)
        self._folders[path] = stamp, due, folder
        return folder

    def _walk(self, path: str, real: str, found: _Findings) -> Iterator[StoredRun]:
        if real in found.seen:  # A link to a run, or back up the tree.
            return
        found.seen.add(real)
        notes = found.notes
        try:
            folder = self._read(path)
        except OSError as error:
            notes.append(f"{path}: {error.strerror}")
            return
        found.submitted += [Path(path)] if folder.has_ticket else []
        found.lists += folder.lists
        notes += [f"{path}: {folder.fault}"] if folder.fault else []
        yield from filter(None, [folder.run])
        has_runs, before = folder.is_run, len(notes)
        for is_link, name in folder.below:
            below = os.path.join(path, name)
            # `directory=named` makes a run of the very folder that holds the hashed runs of that name.
            if folder.is_run and not (has_record(below) or os.path.exists(f"{below}/{TICKET}")):
                continue
            for run in self._walk(below, os.path.realpath(below) if is_link else os.path.join(real, name), found):
                has_runs = True
                yield run
        is_all_foreign = all(note.endswith(": not a run") for note in notes[before:])
        if not has_runs and is_all_foreign and (len(notes) > before or folder.is_foreign):
            notes[before:] = [f"{path}: not a run"]  # One note for a whole foreign tree.

    def _ask_slurm(self, jobs: Collection[str]) -> dict[str, int] | None:
        if not self._follows:
            return tickets.owners(jobs)
        return self._owners(frozenset(jobs), time.monotonic() // _SLURM_SECONDS)

    def _make(self, folder: Path, record: RunRecord) -> StoredRun:
        if folder not in self._made or self._made[folder].record != record:
            self._made[folder] = StoredRun(folder, record)
        return self._made[folder]

    def _with_queued(self, runs: list[StoredRun], submitted: list[Path], lists: list[Path]) -> list[StoredRun]:
        """A submission that has come to nothing counts as a failed run, unless the folder has an earlier one."""
        if not submitted and not lists:
            return runs
        found, standing = {run.dir: run for run in runs}, tickets.standing_tickets(submitted, self._ask_slurm)
        # By id, since a timestamped run gets its folder's name only when it begins.
        updated = {(run.dir.parent, run.id): _last_word(run) for run in sorted(runs, key=_last_word)} if lists else {}
        for folder, planned in (each for path in lists for each in waiting_runs(path).items()):
            if updated.get((folder.parent, planned.id), 0) < planned.times.get("created", 0):
                record = found[folder].record if folder in found else planned
                if record.status not in ("running", "queued") or folder not in found:
                    found[folder] = self._make(folder, record.but(status="queued", job=None))
        for folder in submitted:
            if ticket := standing.get(folder):
                record = found[folder].record if folder in found else RunRecord.of(ticket.record)
                if record.status != "running":
                    found[folder] = self._make(folder, record.but(status="queued", job=ticket.job))
            elif (ticket := tickets.unkept(folder)) and folder in found:
                text = f"{folder} is as it was before its last submission: {ticket.cause}"
                logging.getLogger("runner").warning("%s", printable_lines(text))
            elif ticket:
                error = {"type": "Not begun", "message": ticket.cause}
                found[folder] = self._make(folder, RunRecord.of(ticket.record).but(status="failed", error=error))
        return list(found.values())


def _last_word(run: StoredRun) -> float:
    return float("inf") if run.status == "running" else run.record.times.get("updated") or 0
