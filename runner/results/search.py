"""Finding the runs below a path, and finding one by its path or hash."""

import logging
import os
import re
from pathlib import Path

from runner.directory.names import RECORD
from runner.errors import RunnerError, suggest
from runner.mirror.address import is_mirrored, normalised
from runner.mirror.copies import Want, records_and_media
from runner.results.mirrored import mirrored_runs
from runner.results.scanner import Scanner, has_record, open_run
from runner.results.stored_run import StoredRun
from runner.results.tables import printable
from runner.spelling import PROGRAM

_NOTES = 10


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
    path: str | os.PathLike[str] = "runs", *, want: Want | None = records_and_media, scanner: Scanner | None = None
) -> list[StoredRun]:
    """Every run at or below `path`, oldest first. Damaged and foreign folders are skipped with a warning.

    `want` is what to fetch of a mirror's runs.
    """
    if is_mirrored(path):
        return _oldest_first(mirrored_runs(path, want))
    root = Path(os.path.expanduser(path))
    if not os.path.exists(root):
        if root == Path("runs"):
            return []  # A project that has not run yet.
        if scanner and (queued := scanner.queued_at(root)):
            return [queued]
        raise _missing(root)
    if not root.is_dir():
        return [load_run(root)]
    runs, notes = (scanner or Scanner()).scan(root)
    for note in notes[:_NOTES]:
        logging.getLogger("runner").warning("Skipped %s", printable(note))
    if len(notes) > _NOTES:
        logging.getLogger("runner").warning("Skipped %d more folders", len(notes) - _NOTES)
    return _oldest_first(runs)


def _run_holding(path: Path) -> StoredRun | None:
    for folder in (path, *path.parents):
        if has_record(folder):
            return open_run(folder)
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
    scanner: Scanner | None = None,
) -> StoredRun:
    """The run named by its folder, by a file in it, or by a unique prefix of its hash in `root`."""
    text, home = os.fspath(path), os.fspath(root)
    root = Path(os.path.expanduser(root))
    if not text:
        raise RunnerError("The run's name is empty. Give its folder, or the start of its hash.")
    if is_mirrored(text):
        return _mirrored_run(text, want)
    place = Path(os.path.expanduser(text))
    found, scanner = os.path.exists(place), scanner or Scanner()
    if queued := scanner.queued_at(place):
        return queued
    if found and (run := _run_holding(place)):
        return run
    if re.fullmatch(r"[0-9a-fA-F]{1,64}", text):
        runs = mirrored_runs(home, None) if is_mirrored(home) else scanner.scan(root)[0]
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
    inside = scanner.scan(place)[0] if place.is_dir() else []
    if inside:
        raise RunnerError(f"{printable(text)} is not a run. Name one of those in it:{_listing(inside)}")
    raise RunnerError(f"{printable(text)} is not a run: it has no {RECORD}. `python {PROGRAM} ls` lists the runs.")
