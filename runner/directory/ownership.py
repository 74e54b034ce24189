"""Whether a process still has the folder that it locked. Whatever writes there by path asks first."""

import contextlib
import os
from functools import partial
from pathlib import Path

from runner.directory.lease import lease_file
from runner.directory.names import LOCK
from runner.errors import LostError
from runner.files import MISSING, retried


class Ownership:
    """Permits everything until a `Lock` binds it. It can be pickled, for workers and other ranks."""

    def __init__(self) -> None:
        self._bound: tuple[Path, int, bytes, int] | None = None
        self._loss: str | None = None

    def bind(self, folder: Path, lease_number: int, lease_content: bytes, lock_inode: int) -> None:
        self._bound = folder, lease_number, lease_content, lock_inode

    def unbind(self) -> None:
        self._bound = None

    def is_of(self, folder: Path) -> bool:
        """Whether that path leads to the locked folder, on this host too."""
        with contextlib.suppress(OSError):
            return self._bound is not None and lease_file(folder, self._bound[1]).read_bytes() == self._bound[2]
        return False

    def check(self) -> None:
        """Raises `LostError` from the loss on, and `OSError` when the filesystem gives no answer."""
        bound = self._bound
        if self._loss is None and bound and (cause := retried(partial(_cause_of_loss, *bound))):
            self._loss = (
                f"This process has lost {bound[0]}: {cause}.\n"
                "  It writes nothing more there, and its work since the last checkpoint is not saved.\n"
                "  Unless another process has the run now, repeat the command. Stop a run before moving or deleting it."
            )
        if self._loss is not None:
            raise LostError(self._loss)

    def loss(self) -> LostError | None:
        """What `check` would raise, if the folder is known to be lost."""
        try:
            self.check()
        except LostError as error:
            return error
        except OSError:
            pass
        return None


def _cause_of_loss(folder: Path, number: int, content: bytes, lock_inode: int) -> str | None:
    try:
        if os.stat(folder / LOCK).st_ino != lock_inode:
            return "the folder or its lock file has been replaced"
    except MISSING:
        return "the folder or its lock file has been deleted or moved"
    try:
        if lease_file(folder, number).read_bytes() == content and not lease_file(folder, number + 1).exists():
            return None
    except MISSING:
        pass
    return "its lease has been taken over or deleted"
