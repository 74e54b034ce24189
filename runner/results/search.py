"""Finding runs in a tree of folders, and finding one by its path or hash."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runner.directory.names import ORIGIN, RECORD, TICKET
from runner.directory.record import RunRecord, read_record
from runner.directory.tickets import standing_tickets, unkept
from runner.errors import RunnerError, suggest
from runner.files import exists, retried
from runner.mirror.address import is_mirrored, normalised
from runner.mirror.copies import Want, records_and_media
from runner.results.mirrored import mirrored_runs
from runner.results.stored_run import StoredRun
from runner.results.tables import printable, printable_lines
from runner.spelling import PROGRAM

_NOTES = 10
_OWN_FOLDER = re.compile(r"checkpoints|code(-\d+)?")


def _open(folder: Path) -> StoredRun:
    """Checks the record's shape once, so that no reader has to."""
    record = read_record(folder)
    if record is None:
        raise RunnerError(f"{folder / RECORD} is damaged, or another program wrote it")
    if wrong := record.wrong_field():
        raise RunnerError(f'{folder / RECORD} is damaged: its "{wrong}" has the wrong type')
    return StoredRun(folder, record)


def _has_record(folder: str | Path) -> bool:
    return os.access(folder, os.X_OK) and any(exists(Path(folder, name)) for name in (RECORD, ORIGIN))


def _entries(folder: str) -> dict[str, os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return {entry.name: entry for entry in listing if entry.name[0] != "." or entry.name == TICKET}


def _walk(folder: str, real: str, seen: set[str], notes: list[str], submitted: list[Path]) -> Iterator[StoredRun]:
    if real in seen:  # A link to a run, or back up the tree.
        return
    seen.add(real)
    try:
        entries = retried(lambda: _entries(folder))
        folders = sorted((entry.is_symlink(), name) for name, entry in entries.items() if _is_folder(entry))
        is_run = RECORD in entries or ORIGIN in entries
    except OSError as error:
        notes.append(f"{folder}: {error.strerror}")
        return
    if entries.pop(TICKET, None):
        submitted.append(Path(folder))
    if is_run:
        try:
            yield _open(Path(folder))
        except (RunnerError, OSError) as error:
            notes.append(f"{folder}: {' '.join(str(error).split())}")
    found, before = is_run, len(notes)
    for is_link, name in folders:
        path = entries[name].path
        # `directory=named` makes a run of the very folder that holds the hashed runs of that name.
        if is_run and (_OWN_FOLDER.fullmatch(name) or not (_has_record(path) or os.path.exists(f"{path}/{TICKET}"))):
            continue
        below = os.path.realpath(path) if is_link else os.path.join(real, name)
        for run in _walk(path, below, seen, notes, submitted):
            found = True
            yield run
    if not found and all(note.endswith(": not a run") for note in notes[before:]):
        linked = any(is_link for is_link, _ in folders)
        if len(notes) > before or (len(entries) > len(folders) and not linked):
            notes[before:] = [f"{folder}: not a run"]  # One note for a whole foreign tree.


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _with_queued(runs: list[StoredRun], submitted: list[Path]) -> list[StoredRun]:
    """A submission that has come to nothing counts as a failed run, unless the folder has an earlier one."""
    found, standing = {run.dir: run for run in runs}, standing_tickets(submitted)
    for folder in submitted:
        if ticket := standing.get(folder):
            record = found[folder].record if folder in found else RunRecord.of(ticket.record)
            if record.status != "running":
                found[folder] = StoredRun(folder, record.but(status="queued", job=ticket.job))
        elif (ticket := unkept(folder)) and folder in found:
            text = f"{folder} is as it was before its last submission: {ticket.cause}"
            logging.getLogger("runner").warning("%s", printable_lines(text))
        elif ticket:
            error = {"type": "Not begun", "message": ticket.cause}
            found[folder] = StoredRun(folder, RunRecord.of(ticket.record).but(status="failed", error=error))
    return list(found.values())


def _scan(path: Path, notes: list[str], queued: bool = False) -> list[StoredRun]:
    submitted: list[Path] = []
    runs = list(_walk(str(path), os.path.realpath(path), set(), notes, submitted))
    return _with_queued(runs, submitted) if queued else runs


def _missing(path: Path) -> RunnerError:
    while not os.path.exists(path.parent):
        path = path.parent
    try:
        names = [str(path.parent / name) for name in os.listdir(path.parent) if not name.startswith(".")]
    except OSError:
        names = []
    return RunnerError(printable(f"{path} does not exist. {suggest(str(path), names)}"))


def _listing(runs: list[StoredRun]) -> str:
    lines = [f"\n  {run.id[:8]}  {printable(run.place)}" for run in runs[:_NOTES]]
    return "".join(lines) + (f"\n  and {len(runs) - _NOTES} more" if len(runs) > _NOTES else "")


def _oldest_first(runs: list[StoredRun]) -> list[StoredRun]:
    return sorted(runs, key=lambda run: run.record.times.get("created") or 0)


def find_runs(
    path: str | os.PathLike[str] = "runs", *, want: Want | None = records_and_media, queued: bool = False
) -> list[StoredRun]:
    """Every run at or below `path`, oldest first. Damaged and foreign folders are skipped with a warning.

    `want` is what to fetch of a mirror's runs. With `queued`, Slurm is asked which runs wait for it.
    """
    if is_mirrored(path):
        return _oldest_first(mirrored_runs(path, want))
    root = Path(os.path.expanduser(path))
    if not os.path.exists(root):
        if root == Path("runs"):
            return []  # A project that has not run yet.
        raise _missing(root)
    if not root.is_dir():
        return [load_run(root)]
    notes: list[str] = []
    runs = _scan(root, notes, queued)
    for note in notes[:_NOTES]:
        logging.getLogger("runner").warning("Skipped %s", printable(note))
    if len(notes) > _NOTES:
        logging.getLogger("runner").warning("Skipped %d more folders", len(notes) - _NOTES)
    return _oldest_first(runs)


def _run_holding(path: Path) -> StoredRun | None:
    for folder in (path, *path.parents):
        if _has_record(folder):
            return _open(folder)
        if folder.name == ".." or re.search(r"-[0-9a-f]{8}$", folder.name):
            break  # A run that lost its record must not pass for the named run above it.
    return None


def _mirrored_run(url: str, want: Want | None) -> StoredRun:
    runs = mirrored_runs(url, want, only_top=True)
    if len(runs) == 1 and runs[0].place == normalised(url):
        return runs[0]
    if runs:
        raise RunnerError(f"{printable(url)} is not a run. Name one of those in it:{_listing(runs)}")
    raise RunnerError(f"There is no run at {printable(url)}. `python {PROGRAM} ls MIRROR` lists a mirror's runs.")


def load_run(
    path: str | os.PathLike[str],
    root: str | os.PathLike[str] = "runs",
    *,
    want: Want | None = records_and_media,
    queued: bool = False,
) -> StoredRun:
    """The run named by its folder, by a file in it, or by a unique prefix of its hash in `root`."""
    text, home = os.fspath(path), os.fspath(root)
    root = Path(os.path.expanduser(root))
    if not text:
        raise RunnerError("The run's name is empty. Give its folder, or the start of its hash.")
    if is_mirrored(text):
        return _mirrored_run(text, want)
    place = Path(os.path.expanduser(text))
    found = os.path.exists(place)
    if queued and found and (known := _with_queued([_open(place)] if _has_record(place) else [], [place])):
        return known[0]
    if found and (run := _run_holding(place)):
        return run
    if re.fullmatch(r"[0-9a-fA-F]{1,64}", text):
        runs = mirrored_runs(home, None) if is_mirrored(home) else _scan(root, [], queued)
        matches = [run for run in runs if run.id.startswith(text.lower())]
        if len(matches) == 1:
            return _mirrored_run(matches[0].place, want) if matches[0].view else matches[0]
        if matches:
            raise RunnerError(
                f"{len(matches)} runs have a hash that starts with {text}. "
                f"Give more of it, or the folder:{_listing(matches)}"
            )
        if not found:
            hint = suggest(text, {run.id[:8] for run in runs})
            raise RunnerError(f"No run in {home} has a hash that starts with {text}. {hint}")
    if not found:
        if os.path.exists(root / place):
            raise RunnerError(printable(f"{place} does not exist. Did you mean {root / place}?"))
        raise _missing(place)
    inside = _scan(place, []) if place.is_dir() else []
    if inside:
        raise RunnerError(f"{printable(text)} is not a run. Name one of those in it:{_listing(inside)}")
    raise RunnerError(f"{printable(text)} is not a run: it has no {RECORD}. `python {PROGRAM} ls` lists the runs.")
