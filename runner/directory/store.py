"""The owner of a run's folder. It deletes only what its manifest lists, and only while that is as it was written.

Whatever else stands where it has to write is set aside.
"""

import contextlib
import itertools
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from runner.directory.manifest import ANY, BEGUN, HYDRAS, UNKNOWN, Entries, Listed, Manifest
from runner.directory.media import row_of
from runner.directory.migrations import first_manifest
from runner.directory.names import (
    ASIDE,
    CHECKPOINTS,
    LOCK,
    MANIFEST,
    OF_THIS_DISK,
    TAGS,
    checkpoint_names,
    is_reserved,
    listing,
)
from runner.directory.seals import seal, seal_of_bytes, stamp_of, stated_seal
from runner.files import OWNED, PARTIAL, atomic_write, delete, exists, point

log = logging.getLogger("runner")
_UNFINISHED = re.compile(rf"\.(.+)\.\d+-\d+{re.escape(PARTIAL)}")


def is_below(name: str, place: str) -> bool:
    return name == place or name.startswith(f"{place}/")


def whole_of(name: str) -> str | None:
    """The file that an unfinished write was to become."""
    begun = _UNFINISHED.fullmatch(Path(name).name)
    return str(Path(name).with_name(begun[1])) if begun else None


class RunStore:
    """Names are paths relative to the folder. Any number of these may be open on one folder."""

    def __init__(self, folder: Path, migrates: bool = True) -> None:
        self.folder, self._manifest, self._migrates = folder, Manifest(folder / MANIFEST), migrates
        self._first: Entries | None = None
        self._seals: dict[str, tuple[list[int], str | None]] = {}
        self._lock = threading.RLock()

    def entries(self) -> Entries:
        with self._lock:
            if (entries := self._manifest.read()) is not None:
                self._first = None
                return dict(entries)
            if self._first is None:
                self._first = first_manifest(self.folder) if self._migrates else {}
            return dict(self._first)

    def note(self, name: str) -> str:
        """Quicker than `entries`, for a look at each of many runs."""
        return (Manifest(self._manifest.path, only=name).read() or {}).get(name, Listed("")).note

    def _change(self, changes: Mapping[str, Listed | None], sync: bool = False) -> None:
        with self._lock:
            entries = self.entries()
            if changes := {name: entry for name, entry in changes.items() if entries.get(name) != entry}:
                if self._first is not None:
                    self.folder.mkdir(exist_ok=True)
                    self._manifest.write(entries)
                self._manifest.append(changes, sync)

    def _try_change(self, changes: Mapping[str, Listed | None]) -> None:
        """For a change whose loss, as on a full disk, only leaves a file undeleted."""
        with contextlib.suppress(OSError):
            self._change(changes)

    def compact(self, always: bool = False) -> None:
        """Drops what has gone and left no part from the manifest. For the process that holds the run."""
        with self._lock:
            entries = self.entries()
            if always or self._manifest.lines > 2 * len(entries) + 1000:
                kept = {TAGS, *map(whole_of, self.unfinished("")), *(k for k, v in entries.items() if v.seal == ANY)}
                self._manifest.write({k: v for k, v in entries.items() if k in kept or exists(self.folder / k)})

    def _seal(self, name: str) -> str | None:
        path = self.folder / name
        if not path.is_file():
            return seal(path)
        status = path.stat()
        stamp = stamp_of(status)
        if status.st_size < 2**20 or self._seals.get(name, [None])[0] != stamp:  # A large file is read once.
            self._seals[name] = stamp, seal(path)
        return self._seals[name][1]

    def is_ours(self, name: str, entries: Entries | None = None) -> bool:
        """Whether a file is listed and unchanged, or lies in a folder that is wholly the runner's."""
        entries, path = self.entries() if entries is None else entries, self.folder / name
        if (entry := entries.get(name)) is not None:
            if entry.seal == BEGUN:
                return path.is_symlink() or stated_seal(path) is not None
            return entry.seal == ANY or (entry.seal != UNKNOWN and entry.seal == self._seal(name))
        if (whole := whole_of(name)) == MANIFEST or whole in entries:
            return True
        top = name.partition("/")[0]
        return name == MANIFEST or entries.get(top, Listed("")).seal == ANY or exists(self.folder / top / OWNED)

    def checkpoints(self) -> list[str]:
        """The files of checkpoints that the runner may have written, sound or not, and none of anybody else's."""
        entries = self.entries()
        return [name for name in checkpoint_names(self.folder) if name in entries or stated_seal(self.folder / name)]

    def artifacts(self) -> list[str]:
        """What `run.save` has written."""
        names = (name for name, entry in self.entries().items() if entry.note != HYDRAS and name != TAGS)
        return [name for name in names if not row_of(name) and not is_reserved(name.partition("/")[0])]

    def files(self, below: str = "") -> Iterator[str]:
        """All that is no folder, but for the lock and for other runs. Only `checkpoints` is followed as a link."""
        path = self.folder / below
        if below and (not path.is_dir() or (path.is_symlink() and below != CHECKPOINTS)):
            yield from [below] * exists(path)
        elif not below or not exists(path / LOCK):
            for name in sorted(
                name for name in listing(path) if below or not name.startswith((OF_THIS_DISK, f".{OF_THIS_DISK}"))
            ):
                yield from self.files(f"{below}/{name}" if below else name)

    def foreign(self) -> list[str]:
        """The files that the runner has not made, or that have been changed since."""
        entries = self.entries()
        return [name for name in self.files() if not self._belongs(name, entries)]

    def _belongs(self, name: str, entries: Entries) -> bool:
        holders = (str(each) for each in Path(name).parents if str(each) in entries)  # A storage may write folders.
        return self.is_ours(next(holders, name), entries)

    def keep(self, *names: str, note: str = "") -> None:
        """Lists files or folders that the runner goes on changing."""
        self._change(dict.fromkeys(names, Listed(ANY, note)))

    def make_room(self, name: str) -> None:
        if exists(self.folder / name) and not self.is_ours(name):
            place = self.set_aside(name)
            log.warning("%s is not as the runner wrote it, so it is kept as %s", self.folder / name, place.name)

    def begin(self, *names: str, sync: bool = False) -> None:
        """Before files are written, so that a kill leaves none that is not listed."""
        entries = self.entries()
        self._change({name: Listed(BEGUN) for name in names if not self.is_ours(name, entries)}, sync)

    def seal(self, *names: str, note: str = "") -> None:
        """Takes the files as they are now for the runner's."""
        self._try_change({name: Listed(found, note) for name in names if (found := self._seal(name))})

    def annotate(self, names: Iterable[str], note: str) -> None:
        entries = self.entries()
        self._change({name: entries[name]._replace(note=note) for name in names if name in entries})

    def write(self, contents: Mapping[str, bytes], sync: bool = False) -> None:
        """Leaves a file alone that has its content already."""
        seals = {name: seal_of_bytes(content) for name, content in contents.items()}
        changed = [name for name in contents if self._seal(name) != seals[name]]
        for name in changed:
            self.make_room(name)
        self._change({name: Listed(found) for name, found in seals.items()})
        for name in changed:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.folder / name, sync) as file:
                file.write(contents[name])

    def point(self, link: str, target: str) -> None:
        """Makes `link` open `target`, which lies beside it."""
        path = self.folder / link
        if not path.is_symlink():
            self.make_room(link)
        self._change({link: Listed(BEGUN)})
        if not path.is_symlink() or os.readlink(path) != Path(target).name:
            point(path, self.folder / target)
        if not path.is_symlink():
            self.seal(link)

    def rename(self, old: str, new: str) -> None:
        moved = {name: entry for name, entry in self.entries().items() if is_below(name, old)}
        self._try_change({new + name.removeprefix(old): entry for name, entry in moved.items()})
        os.rename(self.folder / old, self.folder / new)
        self._try_change(dict.fromkeys(moved))

    def unused(self, name: str, ending: str = ASIDE) -> Path:
        names = (name + ending + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        return next(self.folder / each for each in names if not exists(self.folder / each))

    def set_aside(self, name: str, ending: str = ASIDE) -> Path:
        place = self.unused(name, ending)
        self.rename(name, place.relative_to(self.folder).as_posix())
        return place

    def delete(self, names: Iterable[str], how: Callable[[Path], None] = delete) -> list[str]:
        """Deletes those that are the runner's, and any folder that this leaves empty. Gives those that it has left."""
        entries, names, left = self.entries(), list(names), []
        for name in (name for name in names if exists(self.folder / name)):
            if not self.is_ours(name, entries):
                left.append(name)
                continue
            how(self.folder / name)
            self._seals.pop(name, None)
            with contextlib.suppress(OSError):
                for parent in (each for each in Path(name).parents[:-1] if str(each) != CHECKPOINTS):
                    (self.folder / parent).rmdir()
        if self._first is None or len(left) < len(names):
            self._try_change(dict.fromkeys(names))
        return left

    def unfinished(self, below: str) -> list[str]:
        """What a kill has left of the runner's writes."""
        entries = self.entries()
        return [name for name in self.files(below) if whole_of(name) and self.is_ours(name, entries)]

    def delete_below(self, places: Iterable[str]) -> None:
        """Deletes all that is the runner's at or below `places`."""
        entries, places = self.entries(), list(places)
        whole = [place for place in places if self.is_ours(place, entries)]
        parts = [name for place in places if place not in whole for name in self.files(place)]
        self.delete([*whole, *(name for name in parts if self.is_ours(name, entries))])
