"""Brings a run's folder up to its mirror, unless that would overwrite something that only the folder has."""

import contextlib
import functools
import logging
import os
import shlex
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from runner.directory.folder import check_is_ours, recover
from runner.directory.lock import Lock, is_locked
from runner.directory.names import (
    CHECKPOINTS,
    INCOMING,
    LEASE,
    LOCK,
    LOG,
    MANIFEST,
    ORIGIN,
    RECORD,
    SYSTEM,
    checkpoint_of,
    is_checkpoint,
    listing,
)
from runner.directory.record import last_written
from runner.errors import PartedError, RunnerError, RunningError
from runner.files import duplicate, exists, point, remove, shown, sync_directory
from runner.mirror import agent, index
from runner.mirror.address import Address
from runner.mirror.copies import LINK, Copy, Want, read_copy, seals_of
from runner.mirror.receiving import damage_error, download, following
from runner.mirror.synced import ARRIVING, Synced, lasting_stamp, seal_now
from runner.spelling import KEY, PROGRAM

log = logging.getLogger("runner")
_WORTH_A_WORD = 2**24


def lacking_error(folder: Path, synced: Synced) -> RunnerError:
    return RunnerError(
        f"{shown(folder)} lacks files that were left in {synced.address}, and the run is not there.\n"
        f"  Give that mirror again or put it back. Or give the run up, with {KEY}overwrite=true or `rm`."
    )


def _parted(address: Address, entry: index.Entry, folder: Path) -> PartedError:
    here, there = last_written(folder), entry.record or {}
    return PartedError(
        f"{shown(folder)} and its mirror have parted, and neither has been changed.\n"
        f"  Here it is at step {here and here.step}, and there at step {there.get('step')}, from {there.get('host')}. "
        "Choose one, and repeat the command:\n"
        f"  to go on from the mirror  python {PROGRAM} rm {shlex.quote(shown(folder))}   (or move that folder away)\n"
        f"  to go on from the folder  python {PROGRAM} rm {shlex.quote(str(address))}"
    )


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[bool]:
    """Waits for another fetch. False if the run is running here, and so is ahead of any copy."""
    check_is_ours(folder)
    recover(folder)
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = Lock(folder)
            break
        except RunningError:
            if not exists(folder / INCOMING) and is_locked(folder):
                yield False
                return
            time.sleep(0.2)
    try:
        (folder / INCOMING).mkdir(exist_ok=True)
        yield True
        remove(folder / INCOMING)
    finally:
        with contextlib.suppress(OSError):
            (folder / INCOMING).rmdir()
        is_empty = all(name.startswith((LOCK, LEASE)) for name in listing(folder))
        lock.release(as_found=True)
        if is_empty:
            remove(folder)


def _outdated(address: Address, entry: index.Entry, copy: Copy, folder: Path, synced: Synced) -> set[str]:
    """What the mirror has changed or deleted since the two were the same."""
    seals = seals_of(copy)
    if synced.is_ahead(folder) and (seal_now(folder, RECORD) != seals.get(RECORD) or not _has_ended(entry)):
        raise _parted(address, entry, folder)
    moved = {name for name in {*seals, *synced.seals} if seals.get(name) != synced.seals.get(name)}
    own = {name for name in moved - {LOG, SYSTEM, MANIFEST} if synced.has_changed(folder, name)}
    if clashes := sorted(name for name in own if name in seals and seal_now(folder, name) != seals[name]):
        raise PartedError(
            f"{shown(folder)} and its mirror each have their own {', '.join(clashes[:5])}.\n"
            "  Neither has been changed. Rename or delete the folder's version, and repeat the command."
        )
    return moved - own


def _has_ended(entry: index.Entry) -> bool:
    return (entry.record or {}).get("status") != "running"


def _check_place(folder: Path, name: str) -> None:
    for above in (each for each in Path(name).parents[:-1] if str(each) != CHECKPOINTS):
        if (folder / above).is_symlink():
            raise RunnerError(f"{shown(folder / above)} is a link, and {name} is not fetched through it. Move it away.")


def _put_in_place(folder: Path, copy: Copy, names: Collection[str]) -> None:
    """Links follow their targets, and the records come last: until then the folder is no run."""
    for name in sorted(names, key=lambda name: (name in (ORIGIN, RECORD), copy[name].seal.startswith(LINK), name)):
        path, fetched, file = folder / name, folder / INCOMING / name, copy[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        if not file.seal.startswith(LINK):
            with open(fetched, "rb") as opened:
                os.fsync(opened.fileno())
            with contextlib.suppress(OSError):
                fetched.chmod(fetched.stat().st_mode & (0o444 if file.is_read_only else 0o666))
            duplicate(fetched, path)
            fetched.unlink()
            continue
        target = os.path.relpath(folder / file.seal.removeprefix(LINK), path.parent)
        if "/" in target or target in (".", ".."):
            path.symlink_to(target)
        else:
            point(path, path.with_name(target))
    for place in {(folder / name).parent for name in names}:
        sync_directory(place)


def _update(address: Address, folder: Path, want: Want, entry: index.Entry) -> None:
    synced, copy = Synced.of(folder), read_copy(address, entry)
    if not entry.copy:
        return
    if entry.copy in synced.copies:
        outdated, absent = set[str](), synced.absent(folder) & copy.keys()
    else:
        outdated = _outdated(address, entry, copy, folder, synced)
        absent = {name for name in copy if name in outdated or not exists(folder / name)}
    names = absent.intersection(want(seals_of(copy)))
    for name in names | outdated:
        _check_place(folder, name)
    if (size := sum(copy[name].size for name in names)) > _WORTH_A_WORD:
        log.info("Fetching %.0f MiB from %s", size / 2**20, address)
    for name in download(address, entry, copy, names, folder / INCOMING):
        if not name.startswith(f"{CHECKPOINTS}/") or not is_checkpoint(checkpoint_of(name)):
            raise damage_error(address, name)
        log.warning("%s is damaged in %s.", name, address)  # The empty file is passed over as any damaged one is.
    if entry.copy not in synced.copies:
        if RECORD in outdated and exists(folder / RECORD):
            more = f"\n  Its checkpoints and your own files are left there. {KEY}resume=RUN fetches them." * bool(
                absent - names
            )
            log.warning("%s has gone on elsewhere, and is brought up to its mirror.%s", shown(folder), more)
        Synced(*address, [], synced.seals | dict.fromkeys(outdated | names, ARRIVING), synced.stamps).write(folder)
        for name in sorted(outdated, key=lambda name: name not in (ORIGIN, RECORD)):
            (folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for above in Path(name).parents[:-1]:
                    (folder / above).rmdir()
        stamps = {name: stamp for name, stamp in synced.stamps.items() if name not in outdated}
        synced = Synced(*address, [entry.copy], seals_of(copy), stamps)
    _put_in_place(folder, copy, names)
    synced.stamps |= {name: lasting_stamp((folder / name).lstat()) for name in names}
    (synced.mirror, synced.name), synced.unfetched = address, sorted(absent - names)
    synced.write(folder)


def _lacks(folder: Path, synced: Synced, want: Want) -> bool:
    return ARRIVING in synced.seals.values() or bool(synced.absent(folder).intersection(want(synced.seals)))


def _pull(address: Address, folder: Path, want: Want, entry: index.Entry | None, cwd: Path) -> None:
    os.chdir(cwd)  # For the paths in messages.
    entry = entry or index.newest(address)
    if entry.copy:
        with _holding(folder) as is_ours:
            if is_ours:
                following(address, entry, functools.partial(_update, address, folder, want))
    elif _lacks(folder, synced := Synced.of(folder), want):
        raise lacking_error(folder, synced)


def pull(address: Address, folder: Path, want: Want, entry: index.Entry) -> bool:
    """Says whether there was anything to do."""
    synced = Synced.of(folder)
    if not entry.copy or (
        entry.copy in synced.copies and synced.address == address and not _lacks(folder, synced, want)
    ):
        return False
    agent.call(_pull, address, folder.absolute(), want, entry, Path.cwd())
    return True


def complete(folder: Path, want: Want) -> bool:
    """Fetches what a run lacks of these files, from the mirror that it came from. Says whether it lacked any."""
    if not (synced := Synced.of(folder)).mirror or not _lacks(folder, synced, want):
        return False
    agent.call(_pull, synced.address, folder.absolute(), want, None, Path.cwd())
    return True
