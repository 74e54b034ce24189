"""Deleting a run, or some of its files, without harm to a live process or to another run."""

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.directory.lock import Lock, is_locked, running_error
from runner.directory.names import CHECKPOINTS, CODE, LEASE, LOCK, MANIFEST, OLD_CODE, ORIGIN, RECORD, listing


def _holds_a_run(path: Path) -> bool:
    if path.is_symlink():
        return os.path.exists(path / ORIGIN)
    if path.name == CODE or OLD_CODE.fullmatch(path.name):
        return False
    return any(LOCK in names or {RECORD, ORIGIN} <= {*names} for _, _, names in os.walk(path))


def run_contents(folder: Path) -> list[Path]:
    """All in a run's folder but its lock and other runs, in an order that is safe to cut short.

    Once `run.json` has gone, `origin.json` lists the run as died: it is no longer taken for finished, and can be
    deleted again. The checkpoints go next, so that no resume meets a history with parts missing.
    """
    order = {RECORD: 0, CHECKPOINTS: 1, MANIFEST: 3, ORIGIN: 4}
    names = sorted(listing(folder), key=lambda name: (order.get(name, 2), name))
    return [folder / name for name in names if not name.startswith((LOCK, LEASE)) and not _holds_a_run(folder / name)]


def bytes_freed(paths: Iterable[Path]) -> int:
    """A file that keeps a hard link elsewhere, as in a child run, frees nothing."""
    total, links = 0, Counter[tuple[int, int]]()
    for path in paths:
        walk = () if path.is_symlink() else os.walk(path)
        for file in (str(path), *(os.path.join(place, name) for place, _, names in walk for name in names)):
            with contextlib.suppress(OSError):
                status = os.lstat(file)
                links[status.st_dev, status.st_ino] += 1
                total += status.st_blocks * 512 * (links[status.st_dev, status.st_ino] == status.st_nlink)
    return total


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keeps any run from starting in the folder, and removes the folder if it is left empty."""
    lock = None
    try:
        lock = Lock(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk has no room for a lease, and needs us most.
            raise
        if is_locked(folder):
            raise running_error(folder) from None
    try:
        yield
        if not {RECORD, ORIGIN} & {*listing(folder)}:
            (folder / LOCK).unlink(missing_ok=True)
    finally:
        if lock:
            lock.release(as_found=(folder / ORIGIN).exists())
    with contextlib.suppress(OSError):
        folder.resolve().rmdir()
