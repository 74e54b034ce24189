"""Moving a run's files to `.replaced` and back, so that a kill at any point loses none.

A marker there says that the files must outlive this process. Removing it is what gives the earlier run up.
"""

import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path

from runner.directory.lock import is_locked
from runner.directory.manifest import Manifest
from runner.directory.names import (
    CHECKPOINTS,
    EARLIER,
    KEPT,
    LASTING,
    LOADED,
    LOG,
    MANIFEST,
    MEDIA,
    OLD_CODE,
    ORIGIN,
    OURS,
    RECORD,
    REPLACED,
    TAGS,
    listing,
)
from runner.directory.store import RunStore
from runner.files import exists, remove, sync_directory

_MOVING = ".moving"
"""The earlier run lies partly here and partly in the folder, which holds nothing of a new one."""
_WHOLE = ".whole"
"""All of the earlier run lies here, and the folder's files are the new one's."""
RENAMED = ".aside"
"""Ends the names of the records, so that nothing which searches for runs takes `.replaced` for one."""


def run_files(store: RunStore, everything: bool, spare: Collection[str] = ()) -> list[str]:
    """What a new run must not find. Short of `everything`, the log and the artifacts are left out."""
    entries, folder = store.entries(), store.folder
    fixed = (*OURS, KEPT, LOADED)
    names = [name for name in listing(folder) if name in fixed or OLD_CODE.fullmatch(name)]
    names += [name for name in listing(folder) if name not in entries and store.is_ours(name, entries)]
    names += [*store.checkpoints(), f"{CHECKPOINTS}/{LASTING}", *store.unfinished(CHECKPOINTS)]
    for name in entries:
        top = name.partition("/")[0]
        if top not in names and (everything or top in (CHECKPOINTS, MEDIA)) and store.is_ours(name, entries):
            names.append(name)
    stays = {MANIFEST, TAGS, *spare, *(() if everything else (LOG,))}
    return [name for name in dict.fromkeys(names) if name not in stays and exists(folder / name)]


def set_aside(store: RunStore, names: list[str], lasting: bool) -> None:
    """Unless `lasting`, the next process to take the folder discards them."""
    folder, aside, entries = store.folder, store.folder / REPLACED, store.entries()
    aside.mkdir(exist_ok=True)  # NFS cannot delete a file that someone has open.
    if (folder / CHECKPOINTS).is_dir():  # It may be a link to another disk, which a rename cannot leave.
        (folder / CHECKPOINTS / REPLACED).mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            os.symlink(Path("..", CHECKPOINTS, REPLACED), aside / CHECKPOINTS)
    Manifest(aside / MANIFEST).write(entries)
    if lasting:
        (aside / _MOVING).touch()
        sync_directory(aside)
    for name in (name for name in names if exists(folder / name)):
        place = aside / (name + RENAMED if name in (RECORD, ORIGIN) else name)
        place.parent.mkdir(parents=True, exist_ok=True)
        os.rename(folder / name, place)
        with contextlib.suppress(OSError):
            for parent in (each for each in Path(name).parents[:-1] if str(each) != CHECKPOINTS):
                (folder / parent).rmdir()
    if lasting:
        os.rename(aside / _MOVING, aside / _WHOLE)
        sync_directory(aside)
    Manifest(folder / MANIFEST).write({k: v for k, v in entries.items() if k == TAGS or exists(folder / k)})


def is_pending(folder: Path) -> bool:
    """Whether an earlier run waits to be put back or given up."""
    return exists(folder / REPLACED / _WHOLE) or exists(folder / REPLACED / _MOVING)


def standing(folder: Path) -> Path:
    """Where a reader finds the run's files: aside, if an overwrite was killed before its loop."""
    return folder / REPLACED if exists(folder / REPLACED / _WHOLE) and not is_locked(folder) else folder


def put_back(store: RunStore) -> None:
    """Undoes `set_aside`. What has been made since must be gone, unless the files were `lasting`."""
    aside = store.folder / REPLACED
    if exists(aside / _WHOLE):
        store.delete_below(run_files(store, everything=True))
        os.rename(aside / _WHOLE, aside / _MOVING)
        sync_directory(aside)
    _move_back(store, "")
    discard(store.folder)


def _move_back(store: RunStore, below: str) -> None:
    for stored in listing(store.folder / REPLACED / below):
        source, name = store.folder / REPLACED / below / stored, below + stored
        name = name.removesuffix(RENAMED) if name in (RECORD + RENAMED, ORIGIN + RENAMED) else name
        if source.is_dir() and (store.folder / name).is_dir():
            _move_back(store, f"{name}/")
        elif name != _MOVING and not stored.startswith(".nfs"):
            if name != MANIFEST and exists(store.folder / name):  # The experiment has made it meanwhile.
                store.set_aside(name)
            os.rename(source, store.folder / name)


def discard(folder: Path) -> None:
    """Deletes what the earlier run's manifest lists. Anything else is kept, in a new `.earlier-<n>`."""
    aside = folder / REPLACED
    if is_pending(folder):
        for marker in (_WHOLE, _MOVING):
            (aside / marker).unlink(missing_ok=True)
        sync_directory(aside)
    if exists(aside):
        store = RunStore(aside, migrates=False)
        entries = store.entries()
        with contextlib.suppress(OSError):
            for name in (RECORD, ORIGIN):
                (aside / (name + RENAMED)).unlink(missing_ok=True) if name in entries else None
            listed = [name for name in entries if name.startswith(f"{CHECKPOINTS}/")]
            store.delete_below([*(name for name in listing(aside) if name != MANIFEST), *listed])
        for name in (MANIFEST, *[CHECKPOINTS] * (aside / CHECKPOINTS).is_symlink()):
            (aside / name).unlink(missing_ok=True)
    for place in (place for place in (folder / CHECKPOINTS, folder) if exists(place / REPLACED)):
        if any(not name.startswith(".nfs") for _, _, names in os.walk(place / REPLACED) for name in names):
            os.rename(place / REPLACED, unused_earlier(place))
        else:
            remove(place / REPLACED)


def unused_earlier(folder: Path) -> Path:
    return next(path for number in itertools.count(1) if not exists(path := folder / f"{EARLIER}{number}"))
