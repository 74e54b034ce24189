"""Setting a run's files aside under `.replaced`, and putting them back, so that a kill at any point loses none.

A marker there says that the files must outlive this process. Removing it is what gives the earlier run up.
"""

import contextlib
import os
import shutil
from pathlib import Path

from runner.directory.lock import is_locked
from runner.directory.media import media_files
from runner.directory.names import (
    ARTIFACTS,
    CHECKPOINTS,
    KEPT,
    LOADED,
    LOG,
    OLD_CODE,
    ORIGIN,
    OURS,
    RECORD,
    REPLACED,
    is_checkpoint,
    listing,
)
from runner.files import OWNED, PARTIAL, exists, patiently, remove, sync_directory

_MOVING = ".moving"
"""The earlier run lies partly here and partly in the folder, which holds nothing of a new one."""
_WHOLE = ".whole"
"""All of the earlier run lies here, and the folder's files are the new one's."""
RENAMED = ".aside"
"""Ends the names of the records, so that nothing which searches for runs takes `.replaced` for one."""


def own_files(folder: Path, everything: bool) -> list[Path]:
    """What the runner made. Short of `everything`, the log and the artifacts are left out."""
    names = [name for name in OURS if everything or name != LOG]
    names += [KEPT, LOADED, *(name for name in listing(folder) if OLD_CODE.fullmatch(name) or name.endswith(PARTIAL))]
    names += [name for name in listing(folder) if os.path.exists(folder / name / OWNED)]
    names += media_files(folder)
    if everything and exists(folder / ARTIFACTS):
        saved = dict.fromkeys(patiently(Path.read_bytes, folder / ARTIFACTS).decode(errors="replace").splitlines())
        names += [name for name in saved if folder.resolve() in (folder / name).parent.joinpath("_").resolve().parents]
        names.append(ARTIFACTS)
    names += [f"{CHECKPOINTS}/{name}" for name in listing(folder / CHECKPOINTS) if is_checkpoint(name)]
    return [folder / name for name in names if exists(folder / name)]


def set_aside(folder: Path, files: list[Path], lasting: bool) -> None:
    """Unless `lasting`, the next process to take the folder discards them."""
    aside = folder / REPLACED
    aside.mkdir(exist_ok=True)  # NFS cannot delete a file that someone has open.
    if (folder / CHECKPOINTS).is_dir():  # It may be a link to another disk, which a rename cannot leave.
        (folder / CHECKPOINTS / REPLACED).mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            os.symlink(Path("..", CHECKPOINTS, REPLACED), aside / CHECKPOINTS)
    if lasting:
        (aside / _MOVING).touch()
        sync_directory(aside)
    for path in files:
        if exists(path):  # Not so for an artifact in a folder that has been moved.
            name = str(path.relative_to(folder))
            place = aside / (name + RENAMED if name in (RECORD, ORIGIN) else name)
            place.parent.mkdir(parents=True, exist_ok=True)
            os.rename(path, place)
    if lasting:
        os.rename(aside / _MOVING, aside / _WHOLE)
        sync_directory(aside)


def is_pending(folder: Path) -> bool:
    """Whether an earlier run waits to be put back or given up."""
    return exists(folder / REPLACED / _WHOLE) or exists(folder / REPLACED / _MOVING)


def standing(folder: Path) -> Path:
    """Where a reader finds the run's files: aside, if an overwrite was killed before its loop."""
    return folder / REPLACED if exists(folder / REPLACED / _WHOLE) and not is_locked(folder) else folder


def put_back(folder: Path) -> None:
    """Undoes `set_aside`. What has been made since must be gone, unless the files were `lasting`."""
    aside = folder / REPLACED
    if exists(aside / _WHOLE):
        for path in own_files(folder, everything=True):
            remove(path)
        os.rename(aside / _WHOLE, aside / _MOVING)
        sync_directory(aside)
    _move_into(aside, folder)
    discard(folder)


def _move_into(source: Path, destination: Path) -> None:
    for name in listing(source):
        if (source / name).is_dir() and (destination / name).is_dir():
            _move_into(source / name, destination / name)
        elif name != _MOVING and not name.startswith(".nfs"):
            os.rename(source / name, destination / name.removesuffix(RENAMED))


def discard(folder: Path) -> None:
    if is_pending(folder):
        for marker in (_WHOLE, _MOVING):
            (folder / REPLACED / marker).unlink(missing_ok=True)
        sync_directory(folder / REPLACED)
    for place in (folder / CHECKPOINTS, folder):
        shutil.rmtree(place / REPLACED, ignore_errors=True)
