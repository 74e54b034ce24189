"""Images and histograms, on their way from `run.log` into files."""

import contextlib
import os
from collections import deque
from pathlib import Path
from typing import Any

from runner.directory.hold import Hold
from runner.directory.media import media_files, new_pointer
from runner.files import atomic_write, sync_directory
from runner.outputs.histogram import Histogram
from runner.outputs.image import Image

_KINDS = (Image, Histogram)


class MediaFiles:
    def __init__(self, folder: Path, hold: Hold) -> None:
        self._folder, self._hold = folder, hold
        self._unwritten: deque[tuple[Path, bytes]] = deque()
        self._unsynced: deque[Path] = deque()

    def add(self, values: dict[str, Any], step: int, row: int, writes: bool, below: str = "") -> dict[str, Any]:
        """`values` with a pointer in the place of each image and histogram. `flush` then writes their files."""
        pointers = {}
        for name, value in values.items():
            if isinstance(value, _KINDS):
                kind = "image" if isinstance(value, Image) else "histogram"
                pointers[name] = new_pointer(kind, name, step, row, value.digest(), below)
                if writes:
                    self._unwritten.append((self._folder / pointers[name]["path"], value.encode()))
        return values | pointers if pointers else values

    def flush(self) -> None:
        while self._unwritten:
            path, content = self._unwritten[0]
            self._hold.check()
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, sync=False) as file:
                file.write(content)
            self._unwritten.popleft()
            self._unsynced.append(path)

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
        if stale := media_files(self._folder, after_row=rows):
            self._hold.check()
            for name in stale:
                (self._folder / name).unlink(missing_ok=True)
            for metric in {Path(name).parent for name in stale}:
                with contextlib.suppress(OSError):
                    (self._folder / metric).rmdir()
