"""A live run's files at one moment, as a kill would have left them. They stay readable after the run prunes them."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from runner.directory.names import CHECKPOINTS, MANIFEST, MEDIA, RECORD
from runner.directory.seals import stamp_of
from runner.errors import MirrorError
from runner.files import MISSING
from runner.mirror.synced import own_names, seal_now

_TRIES, _MOST_HELD = 200, 500


class Capture:
    def __init__(self, folder: Path, stamps: dict[str, list[int] | None]) -> None:
        """A file that still has its stamp is not opened."""
        self.links: dict[str, str] = {}
        self.files: dict[str, os.stat_result] = {}
        self._folder, self._stamps = folder, stamps
        self._held: dict[str, BinaryIO] = {}

    def _take(self, name: str, holds: bool) -> None:
        path = self._folder / name
        with contextlib.suppress(*MISSING):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode) and (seal := seal_now(self._folder, name)):
                self.links[name] = seal
            elif stat.S_ISREG(status.st_mode):
                if holds and stamp_of(status) != self._stamps.get(name):
                    self._held[name] = file = open(path, "rb", buffering=0)  # noqa: SIM115
                    status = os.fstat(file.fileno())
                self.files[name] = status

    def __enter__(self) -> Self:
        """The checkpoints are taken first, so the rest has at least what they count on, such as the history's rows."""
        try:
            for _ in range(_TRIES):
                checkpoints = own_names(self._folder, CHECKPOINTS)
                for name in (RECORD, *checkpoints, MANIFEST):
                    self._take(name, holds=True)
                if own_names(self._folder, CHECKPOINTS) == checkpoints:
                    break
                self.__exit__()
            else:
                raise MirrorError(f"The checkpoints of {self._folder} change faster than they can be listed.")
            most = len(self._held) + _MOST_HELD
            for name in own_names(self._folder):
                if name.partition("/")[0] not in (RECORD, CHECKPOINTS, MANIFEST):
                    self._take(name, holds=len(self._held) < most and not name.startswith(f"{MEDIA}/"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for file in self._held.values():
            file.close()
        self.links, self.files, self._held = {}, {}, {}

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[tuple[int, os.stat_result]]:
        """A descriptor, and how the file stood when it was opened."""
        if name in self._held:
            yield self._held[name].fileno(), self.files[name]
        else:
            with open(self._folder / name, "rb", buffering=0) as file:
                yield file.fileno(), os.fstat(file.fileno())
