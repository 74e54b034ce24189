"""Hears what the experiment does to files of its own, so that code which runs twice finds them as it did at first."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from runner.drivers.base import Driver
from runner.inputs import audit
from runner.outputs import own_files


class FileGuard:
    def __init__(self, driver: Driver) -> None:
        self.keeps_outside = False
        """Whether a resume is under way that puts back the files which it replaces outside the run's folder."""
        self.interrupt: Callable[[], None] | None = None
        """Called in place of the next change."""
        self._driver, self._folder = driver, driver.setup.folder
        self._replaced: set[str] = set()
        self._read: dict[str, list[Path]] = {}
        """The files that were read between two loops, with where each version belongs once it is written over."""

    def watch(self, is_on: bool) -> None:
        audit.guard = self if is_on else None

    def hears(self, path: str, is_change: bool) -> bool:
        if is_change:
            return self.keeps_outside or self.interrupt is not None or path in self._read
        loops = self._driver.loops
        return loops.phases > 0 and not loops.open and self._driver.ranks.world_size == 1

    def before_change(self, path: str, only_adds: bool, with_contents: bool) -> None:
        """`with_contents` is for a folder that is removed."""
        if self.interrupt is not None:
            self.interrupt()
        if not only_adds and (links := self._read.pop(path, None)) and os.path.isfile(path):
            self._driver.context.ownership.check()
            self._driver.loaded.keep(links, Path(path))
        if self.keeps_outside and not only_adds and path not in self._replaced:  # Other runs may add to a file too.
            tree = os.walk(path) if with_contents and not os.path.islink(path) else ()
            contents = (os.path.join(place, name) for place, _, names in tree for name in names)
            own_files.keep_files(self._folder, [path, *contents], inside=False)
        self._replaced.add(path)

    def before_read(self, path: str) -> None:
        name = os.path.relpath(path, self._folder)
        link = self._driver.loaded.link(f"file {name}", self._driver.loops.here)
        if link.exists() and self._driver.repeating:
            own_files.keep_files(self._folder, [path], inside=True)
            shutil.copyfile(link, path)
        else:
            link.unlink(missing_ok=True)
            self._read.setdefault(path, []).append(link)
