"""Finding runs in a tree of folders, and finding one by its path or hash."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runner.directory.names import ORIGIN, RECORD
from runner.directory.record import read_record
from runner.errors import RunnerError, suggest
from runner.files import exists, retried
from runner.results.stored_run import StoredRun
from runner.results.tables import printable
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
        return {entry.name: entry for entry in listing if not entry.name.startswith(".")}


def _walk(folder: str, real: str, seen: set[str], notes: list[str]) -> Iterator[StoredRun]:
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
    if is_run:
        try:
            yield _open(Path(folder))
        except (RunnerError, OSError) as error:
            notes.append(f"{folder}: {' '.join(str(error).split())}")
    found, before = is_run, len(notes)
    for is_link, name in folders:
        path = entries[name].path
        # `directory=named` makes a run of the very folder that holds the hashed runs of that name.
        if is_run and (_OWN_FOLDER.fullmatch(name) or not _has_record(path)):
            continue
        for run in _walk(path, os.path.realpath(path) if is_link else os.path.join(real, name), seen, notes):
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


def _scan(path: Path, notes: list[str]) -> list[StoredRun]:
    return list(_walk(str(path), os.path.realpath(path), set(), notes))


def _missing(path: Path) -> RunnerError:
    while not os.path.exists(path.parent):
        path = path.parent
    try:
        names = [str(path.parent / name) for name in os.listdir(path.parent) if not name.startswith(".")]
    except OSError:
        names = []
    return RunnerError(printable(f"{path} does not exist. {suggest(str(path), names)}"))


def _listing(runs: list[StoredRun]) -> str:
    lines = [f"\n  {run.id[:8]}  {printable(str(run.dir))}" for run in runs[:_NOTES]]
    return "".join(lines) + (f"\n  and {len(runs) - _NOTES} more" if len(runs) > _NOTES else "")


def find_runs(path: str | os.PathLike[str] = "runs") -> list[StoredRun]:
    """Every run at or below `path`, oldest first. Damaged and foreign folders are skipped with a warning."""
    root = Path(os.path.expanduser(path))
    if not os.path.exists(root):
        if root == Path("runs"):
            return []  # A project that has not run yet.
        raise _missing(root)
    if not root.is_dir():
        return [load_run(root)]
    notes: list[str] = []
    runs = _scan(root, notes)
    for note in notes[:_NOTES]:
        logging.getLogger("runner").warning("Skipped %s", printable(note))
    if len(notes) > _NOTES:
        logging.getLogger("runner").warning("Skipped %d more folders", len(notes) - _NOTES)
    return sorted(runs, key=lambda run: run.record.times.get("created") or 0)


def _run_holding(path: Path) -> StoredRun | None:
    for folder in (path, *path.parents):
        if _has_record(folder):
            return _open(folder)
        if folder.name == ".." or re.search(r"-[0-9a-f]{8}$", folder.name):
            break  # A run that lost its record must not pass for the named run above it.
    return None


def load_run(path: str | os.PathLike[str], root: str | os.PathLike[str] = "runs") -> StoredRun:
    """The run named by its folder, by a file in it, or by a unique prefix of its hash in `root`."""
    text, root = os.fspath(path), Path(os.path.expanduser(root))
    if not text:
        raise RunnerError("The run's name is empty. Give its folder, or the start of its hash.")
    place = Path(os.path.expanduser(text))
    found = os.path.exists(place)
    if found and (run := _run_holding(place)):
        return run
    if re.fullmatch(r"[0-9a-fA-F]{1,64}", text):
        runs = _scan(root, [])
        matches = [run for run in runs if run.id.startswith(text.lower())]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise RunnerError(
                f"{len(matches)} runs have a hash that starts with {text}. "
                f"Give more of it, or the folder:{_listing(matches)}"
            )
        if not found:
            hint = suggest(text, {run.id[:8] for run in runs})
            raise RunnerError(f"No run in {root} has a hash that starts with {text}. {hint}")
    if not found:
        if os.path.exists(root / place):
            raise RunnerError(printable(f"{place} does not exist. Did you mean {root / place}?"))
        raise _missing(place)
    inside = _scan(place, []) if place.is_dir() else []
    if inside:
        raise RunnerError(f"{printable(text)} is not a run. Name one of those in it:{_listing(inside)}")
    raise RunnerError(f"{printable(text)} is not a run: it has no {RECORD}. `python {PROGRAM} ls` lists the runs.")
