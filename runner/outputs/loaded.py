"""The versions of artifacts that `run.load` gave, so that a replay gets those and not what was saved over them."""

import hashlib
import shutil
from collections import Counter
from pathlib import Path

from runner.directory.names import LOADED, listing
from runner.directory.store import RunStore
from runner.files import PARTIAL, duplicate
from runner.position import Position


class Loaded:
    """Each is a hard link, named by the artifact and the place in the run where it was read."""

    def __init__(self, folder: Path) -> None:
        self.renewed: set[str] = set()
        """The artifacts that this process has saved, whose versions from an earlier attempt no longer count."""
        self._folder = folder / LOADED
        self._here: Position = ()
        self._counts = Counter[str]()

    def link(self, name: str, here: Position) -> Path:
        if here != self._here:
            self._here, self._counts = here, Counter()
        self._counts[name] += 1
        key = hashlib.sha256(name.encode()).hexdigest()[:12]
        return self._folder / f"{key}-{self._counts[name]}@{'-'.join(map(str, here))}"

    def keep(self, links: list[Path], path: Path) -> None:
        """For a file that is about to be written in place, which a hard link would not outlast."""
        RunStore(self._folder.parent).keep(LOADED)
        self._folder.mkdir(exist_ok=True)
        shutil.copyfile(path, draft := self._folder / PARTIAL)
        for link in links:
            duplicate(draft, link)
        draft.unlink()

    def note(self, link: Path, here: Position, path: Path) -> None:
        RunStore(self._folder.parent).keep(LOADED)
        self._folder.mkdir(exist_ok=True)
        duplicate(path, link)
        key = link.name.partition("@")[0]
        for other, _, place in (each.partition("@") for each in listing(self._folder)):
            # Of a loop's iterations, a resume runs the open one again, and seldom more than the one before.
            at = tuple(map(int, place.split("-"))) if other == key else ()
            if len(at) > 1 and len(here) > 1 and at[0] == here[0] and at[1] < here[1] - 1:
                (self._folder / f"{other}@{place}").unlink()
