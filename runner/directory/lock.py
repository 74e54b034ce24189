"""One writer per run folder: a lock that ends with its process."""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.directory.lease import LEASE_SECONDS, Lease, describe_self, lease_file, leases, live_lease
from runner.directory.names import LOCK, LOG, METRICS, RECORD
from runner.directory.ownership import Ownership
from runner.errors import LostError, RunningError
from runner.files import atomic_write, flock, read_json, retried

log = logging.getLogger("runner")
_GLANCE_SECONDS = 0.2
"""`is_locked` holds the lock for an instant."""


def is_locked(folder: Path) -> bool:
    """Whether a live process holds the folder. Writes nothing."""
    try:
        with open(folder / LOCK, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return live_lease(folder) is not None


def running_error(folder: Path) -> RunningError:
    for _ in range(50):  # A process that has only just taken the lock is about to name itself.
        lease = live_lease(folder)
        holder = lease.holder if lease else read_json(folder / RECORD) or {}
        if (lease and holder) or holder.get("status") == "running":
            break
        time.sleep(0.02)
    return held_error(folder, holder, lease)


def held_error(place: object, holder: dict[str, Any], lease: Lease | None) -> RunningError:
    is_remote = lease is not None and lease.is_remote()
    return RunningError(
        f"{place} is already running on {holder.get('host', 'another host')}, pid {holder.get('pid', '?')}\n"
        "  Wait for it or stop it, or change a key (such as seed) to start another run."
        + (f"\n  If it has been killed, the run is free in {lease.seconds_left:.0f} s." if lease and is_remote else "")
    )


def outwait_remote_holder(folder: Path, interrupted: Callable[[], object]) -> None:
    """Returns once another host's process has either lost the folder or shown that it lives."""
    before = leases(folder)
    remote = next((lease for lease in before if lease.is_remote()), None)
    if remote is None or not is_locked(folder):
        return
    log.info(
        "%s is held on %s. Waiting up to %d s to see if that process lives.",
        *(folder, remote.holder.get("host"), LEASE_SECONDS),
    )
    deadline = time.monotonic() + LEASE_SECONDS + 1
    while time.monotonic() < deadline and not interrupted() and leases(folder) == before and is_locked(folder):
        time.sleep(0.5)


class Lock:
    """`flock` and a lease, both always: some shared filesystems grant `flock` to one process on each host."""

    def __init__(self, folder: Path, ownership: Ownership | None = None) -> None:
        self.ownership = ownership or Ownership()
        self._folder, self._pid = folder.absolute(), os.getpid()
        self._released = threading.Event()
        self._lease: Path | None = None
        self._stale: list[Lease] = []
        self._descriptor: int | None = retried(lambda: os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666))
        # A forked worker shares the lock, and would keep it after the run has died.
        os.register_at_fork(after_in_child=self._close)
        try:
            inode = os.fstat(self._descriptor).st_ino
            self._content = describe_self(inode)
            if not (flock(self._descriptor, _GLANCE_SECONDS) and self._take_lease(inode)):
                raise running_error(folder)
            if self._last_holder_may_live():
                _cut_off_open_files(self._folder)
        except BaseException:
            self.release(as_found=True)
            raise

    def _take_lease(self, inode: int) -> bool:
        before = leases(self._folder)
        if any(lease.is_live() for lease in before):
            return False
        # Leases are numbered, so that of two processes that find a stale one only one creates the next.
        number = max((lease.number for lease in before), default=0) + 1
        path = lease_file(self._folder, number)
        try:
            with open(path, "xb") as file:
                file.write(self._content)
        except FileExistsError:
            return False
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self._lease = path
        others = [lease for lease in leases(self._folder) if lease.number != number]
        if any(lease.is_live() for lease in others):  # Numbers start again once a folder has no lease.
            return False
        self._stale = others
        for lease in others:
            with contextlib.suppress(OSError):
                lease.path.unlink()
        self.ownership.bind(self._folder, number, self._content, inode)
        threading.Thread(target=self._renew, args=(path,), daemon=True, name="runner-lease").start()
        return True

    def _last_holder_may_live(self) -> bool:
        if self._stale:
            return any(lease.is_remote() or lease.runs_here() for lease in self._stale)
        return (read_json(self._folder / RECORD) or {}).get("status") == "running"

    def _renew(self, lease: Path) -> None:
        while not self._released.wait(LEASE_SECONDS / 10):
            try:
                self.ownership.check()
                os.utime(lease)
            except LostError as error:
                if not self._released.is_set():
                    log.warning("%s It ends at its next save.", str(error).partition("\n")[0])
                return
            except OSError:
                continue

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def give_up(self, as_found: bool = False) -> None:
        """Frees the folder for other hosts, and takes it from this process's threads: for one about to exit."""
        self._released.set()
        lease, self._lease = self._lease, None
        if lease is None or os.getpid() != self._pid:
            return
        with contextlib.suppress(OSError):
            if retried(lease.read_bytes) == self._content:  # A new run in this place has a lease of the same name.
                for stale in self._stale if as_found else ():
                    with contextlib.suppress(OSError):
                        stale.put_back()
                retried(lease.unlink)

    def release(self, as_found: bool = False) -> None:
        """`as_found` also puts back the stale leases."""
        self.ownership.unbind()
        self.give_up(as_found)
        self._close()


def _cut_off_open_files(folder: Path) -> None:
    """A holder appends to these without asking. With copies in their place, what it adds goes nowhere."""
    for path in (folder / METRICS, folder / LOG):
        with contextlib.suppress(OSError), open(path, "rb") as original:
            status = os.fstat(original.fileno())
            with atomic_write(path) as copy:
                shutil.copyfileobj(original, copy)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
