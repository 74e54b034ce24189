"""Which processes have claimed which card, kept by the kernel as locks on a folder.

A claim is a one-byte read lock on the folder itself, at an offset that spells out the card and the pid.
Anyone who can open the folder can take and list such locks. So there is no file whose owner or mode could
keep another user out, none to swap for a symlink, none for a cleaner to delete, and none stale after a crash.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from runner.errors import RunnerError
from runner.files import flock

FOLDER_VARIABLE = "RUNNER_CLAIMS_DIR"
DEFAULT_FOLDER = "/tmp"  # Not TMPDIR, which differs between users.
TURN_SECONDS = 5

# An offset holds 30 bits of the key's hash, 22 of the pid (Linux's limit), and 10 of a serial number.
# Every release on a machine must agree on this.
_SERIALS = 2**10
_SPAN = 2**22 * _SERIALS
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid


def _base(key: str) -> int:
    return (int.from_bytes(hashlib.sha256(key.encode()).digest()[:4]) >> 2) * _SPAN


def _open(folder: Path) -> int:
    flags = os.O_RDONLY | os.O_DIRECTORY
    for part in (*reversed(folder.parents), folder):
        if not part.exists():
            part.mkdir(exist_ok=True)
            made = os.open(part, flags | os.O_NOFOLLOW)
            try:
                with contextlib.suppress(PermissionError):  # Another user made it at the same moment.
                    os.fchmod(made, 0o755)  # Whatever the umask, other users must be able to open it.
            finally:
                os.close(made)
    return os.open(folder, flags)


class Claims:
    """A view of everyone else's claims, and the owner of those that it adds until it is closed."""

    def __init__(self) -> None:
        chosen = os.environ.get(FOLDER_VARIABLE)
        self._descriptor: int | None = None
        try:
            self._descriptor = _open(Path(chosen or DEFAULT_FOLDER))
            self._lock_within(0, 1)
        except (OSError, AttributeError) as error:  # Only Linux has F_OFD_GETLK.
            self.close()
            if chosen:
                raise RunnerError(
                    f"GPU claims cannot be kept in {FOLDER_VARIABLE}={chosen}: {error}\n"
                    "  Name a local folder that every user can read, or unset the variable."
                ) from None
            logging.getLogger("runner").warning(
                "GPU claims cannot be kept in %s (%s), so runs that start together may take the same card. "
                "Set %s to a local folder that every user can read.",
                DEFAULT_FOLDER,
                error,
                FOLDER_VARIABLE,
            )
        # A forked worker shares the locks, and would keep them after the run has died.
        os.register_at_fork(after_in_child=self.close)

    @property
    def working(self) -> bool:
        return self._descriptor is not None

    def _lock_within(self, start: int, end: int) -> tuple[int, int] | None:
        """The start and length of any one lock in the range. Takes none, so it disturbs nobody."""
        if self._descriptor is None or start >= end:
            return None
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, offset, length, _ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, query))
        return None if kind == fcntl.F_UNLCK else (offset, length)

    def pids(self, key: str) -> list[int]:
        """A pid for each claim on `key`, as its own container numbers it."""
        base = _base(key)
        pids, ranges = [], [(base, base + _SPAN)]
        while ranges:
            start, end = ranges.pop()
            lock = self._lock_within(start, end)
            if lock is not None and lock[1] == 1:  # A longer lock is some other program's.
                pids.append((lock[0] - base) // _SERIALS)
                ranges += [(start, lock[0]), (lock[0] + 1, end)]
        return sorted(pids)

    def add(self, key: str) -> None:
        if self._descriptor is None:
            return
        first = _base(key) + os.getpid() * _SERIALS
        # One process can claim a card twice, and containers repeat pids.
        unused = (at for at in range(first, first + _SERIALS) if self._lock_within(at, at + 1) is None)
        lock = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, next(unused, first), 1, 0)
        # Unlike a classic POSIX lock, this kind survives the closing of the process's other descriptors.
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, lock)

    def drop(self, key: str) -> None:
        if self._descriptor is not None:
            fcntl.fcntl(
                self._descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, _base(key), _SPAN, 0)
            )

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lets one process at a time count and claim. Goes ahead when the one in front seems suspended."""
        if self._descriptor is None:
            yield
            return
        flock(self._descriptor, TURN_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
