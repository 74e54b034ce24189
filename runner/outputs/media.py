"""Images and histograms, on their way from `run.log` into files."""

import contextlib
import os
from collections import deque
from pathlib import Path
from typing import Any

from runner.directory.media import new_pointer, row_of
from runner.directory.names import MEDIA
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.files import sync_directory
from runner.outputs.histogram import Histogram
from runner.outputs.image import Image

_KINDS = (Image, Histogram)


class MediaFiles:
    def __init__(self, folder: Path, ownership: Ownership) -> None:
        self._folder, self._ownership, self._store = folder, ownership, RunStore(folder)
        self._unwritten: deque[tuple[str, bytes]] = deque()
        self._unsynced: deque[Path] = deque()

    def add(self, values: dict[str, Any], step: int, row: int, writes: bool, below: str = "") -> dict[str, Any]:
        """`values` with a pointer in the place of each image and histogram. `flush` then writes their files.

        `below` leads from the run's folder to this one.
        """
        pointers = {}
        for name, value in values.items():
            if isinstance(value, _KINDS):
                kind = "image" if isinstance(value, Image) else "histogram"
                pointers[name] = new_pointer(kind, name, step, row, value.digest(), below)
                if writes:
                    self._unwritten.append((pointers[name]["path"].removeprefix(below), value.encode()))
        return values | pointers if pointers else values

    def flush(self) -> None:
        while self._unwritten:
            name, content = self._unwritten[0]
            self._ownership.check()
            self._store.write({name: content})
            self._unwritten.popleft()
            self._unsynced.append(self._folder / name)

    def sync(self) -> None:
        """For the thread that writes a checkpoint, so that a step never waits for the disk."""
        folders: set[Path] = set()
        while self._unsynced:
            path = self._unsynced.popleft()
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                os.fsync(file.fileno())
            folders.update(path.parents[:3])
        for folder in folders:
            sync_directory(folder)

    def rewind(self, rows: int) -> None:
        """Removes the files of later rows, and those whose row a kill kept from being written."""
        self._ownership.check()
        self._store.delete([*self._store.unfinished(MEDIA), *(n for n in self._store.entries() if row_of(n) > rows)])
