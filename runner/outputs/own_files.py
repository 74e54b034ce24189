"""Keeps code that a resume runs again from writing old versions over the experiment's own files."""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil

from runner.directory import foreign, journal
from runner.directory.names import KEPT
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import PARTIAL

log = logging.getLogger("runner")
_OUTSIDE = f"{KEPT}-outside"
"""Among the copies, the folder for those of files elsewhere, under their absolute paths."""


def _live(folder: Path, name: str) -> Path:
    """The file that a copy is of."""
    return Path(name.removeprefix(_OUTSIDE)) if name.startswith(f"{_OUTSIDE}/") else folder / name


def _copy(folder: Path, names: Iterable[str], place: Path) -> None:
    for name in (name for name in names if _live(folder, name).is_file() and not _live(folder, name).is_symlink()):
        draft = folder / f"{KEPT}{PARTIAL}-file"
        try:
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(_live(folder, name), draft)
            draft.rename(place / name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise RunnerError(
                f"A resume runs code again that may write over your own files in {folder}, and they cannot be\n"
                f"  copied first: {error.strerror}. Make room, or move the largest out of the folder."
            ) from None


def _trainers(folder: Path) -> tuple[str, ...]:
    """The checkpoints of an attached trainer, each with a slash. They are large, so each is copied only if need be."""
    return tuple(f"{name}/" for name in journal.read(folder)["written"])


def keep(folder: Path) -> None:
    """Copies them aside, unless a replay that did not arrive has done so."""
    draft = folder / f"{KEPT}{PARTIAL}"
    if not (folder / KEPT).exists():
        shutil.rmtree(draft, ignore_errors=True)
        try:
            later = _trainers(folder)
            _copy(folder, (name for name in foreign.files(folder) if not f"{name}/".startswith(later)), draft)
            if draft.exists():
                draft.rename(folder / KEPT)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def keep_artifact(folder: Path, name: str) -> None:
    if not (folder / KEPT / name).exists():
        _copy(folder, [name], folder / KEPT)


def keep_files(folder: Path, paths: Iterable[str], inside: bool) -> None:
    """Anywhere, by their absolute paths. One in the folder counts only with `inside`, or if `keep` has left it."""
    later = _trainers(folder)
    for path in paths:
        if not Path(path).is_relative_to(folder.absolute()):
            keep_artifact(folder, _OUTSIDE + path)
        elif inside or f"{os.path.relpath(path, folder)}/".startswith(later):
            keep_artifact(folder, os.path.relpath(path, folder))


def _changed(folder: Path) -> list[str]:
    kept = folder / KEPT
    names = (str(Path(place, name).relative_to(kept)) for place, _, names in os.walk(kept) for name in names)
    files = ((name, _live(folder, name)) for name in names)
    return [name for name, path in files if not path.is_file() or not filecmp.cmp(path, kept / name)]


def _has_grown(path: Path, copy: Path) -> bool:
    with open(path, "rb") as now, open(copy, "rb") as then:
        return all(now.read(len(chunk)) == chunk for chunk in iter(lambda: then.read(2**22), b""))


def _let_stand(store: RunStore, name: str) -> None:
    """Today's version stays, and the earlier one is set aside unless today's begins with it."""
    path, copy = store.folder / name, store.folder / KEPT / name
    if _has_grown(path, copy):
        copy.unlink()
    else:
        place = shutil.move(copy, store.unused(name))
        log.warning("The resume has written %s anew. Its earlier version is kept as %s", path, Path(place).name)


def accept_changes(folder: Path) -> None:
    """For what edited code or new settings have written above the first loop, which the loop may need."""
    for name in (name for name in _changed(folder) if (folder / name).is_file()):
        _let_stand(RunStore(folder), name)
        _copy(folder, [name], folder / KEPT)


def put_back(folder: Path) -> None:
    """A file that the experiment holds open, such as a log, cannot be exchanged."""
    names, store = _changed(folder), RunStore(folder)
    held = {each.path for each in psutil.Process().open_files()} if names else set()
    for name in names:
        if os.path.realpath(path := _live(folder, name)) not in held:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / KEPT / name, path)  # It may be on another disk.
            store.seal(*{name}.intersection(store.artifacts()), note=store.note(name))
        elif path == folder / name:
            _let_stand(store, name)
    shutil.rmtree(folder / KEPT, ignore_errors=True)
