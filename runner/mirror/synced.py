"""What a run's folder remembers of its mirror: the copy that it was last the same as."""

import os
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from runner.directory.names import RECORD, REPLACED, SYNCED, is_reserved
from runner.directory.seals import spelt_seal, stamp_of
from runner.directory.store import RunStore, whole_of
from runner.files import MISSING, exists, read_json, write_json
from runner.mirror.address import Address, is_inside
from runner.mirror.copies import LINK

ARRIVING = "arriving"
"""The seal of a file that a fetch is replacing."""
_TICK_SECONDS, _SMALL = 2, 2**26


def lasting_stamp(status: os.stat_result) -> list[int] | None:
    """None for a file that could be written again within one tick of the filesystem's clock, and keep its stamp."""
    is_fresh = status.st_size < _SMALL and abs(time.time() - status.st_ctime) < _TICK_SECONDS
    return None if is_fresh else stamp_of(status)


def checksum(descriptor: int, start: int, end: int, crc: int = 0) -> int:
    while start < end and (chunk := os.pread(descriptor, min(end - start, 2**22), start)):
        start, crc = start + len(chunk), zlib.crc32(chunk, crc)
    return crc


def own_names(folder: Path, below: str = "") -> list[str]:
    """All that belongs in a copy: no unfinished write, and nothing that an overwrite has set aside."""
    return [name for name in RunStore(folder).files(below) if REPLACED not in name.split("/") and not whole_of(name)]


def seal_now(folder: Path, name: str) -> str | None:
    """None for what cannot be copied: a link that leads out of the folder, a pipe, a socket."""
    path = folder / name
    try:
        if path.is_symlink():
            target = os.readlink(path)
            places = (os.path.relpath(each / name / ".." / target, each) for each in (folder, folder.resolve()))
            return next((LINK + place for place in places if is_inside(place)), None)
        if not path.is_file():
            return None
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return spelt_seal(size, checksum(file.fileno(), 0, size))
    except (*MISSING, IsADirectoryError):
        return None


@dataclass
class Synced:
    mirror: str = ""
    name: str = ""
    copies: list[str] = field(default_factory=list)
    """That copy, and then those that it has begun to commit since."""
    seals: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    """How each file stood when it had its seal."""
    unfetched: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> "Synced":
        try:
            return cls(**read_json(folder / SYNCED) or {})
        except TypeError:
            return cls()

    def write(self, folder: Path) -> None:
        write_json(folder / SYNCED, vars(self))

    @property
    def address(self) -> Address:
        return Address(self.mirror, self.name)

    def has_changed(self, folder: Path, name: str) -> bool:
        """Whether the folder has a version of its own."""
        if self.seals.get(name) == ARRIVING or not exists(path := folder / name):
            return False
        return stamp_of(path.lstat()) != self.stamps.get(name) and seal_now(folder, name) != self.seals.get(name)

    def is_ahead(self, folder: Path) -> bool:
        """Whether the run has gone on here. Every attempt begins by rewriting the record."""
        return len(self.copies) > 1 or self.has_changed(folder, RECORD)

    def owes(self, folder: Path, address: Address) -> bool:
        if self.address != address or not self.copies or self.is_ahead(folder):
            return True
        theirs = (name for name in own_names(folder) if not is_reserved(name.partition("/")[0]))
        return any(self.has_changed(folder, name) for name in theirs)

    def absent(self, folder: Path) -> set[str]:
        """The files that only the mirror has, although the run has not deleted them."""
        missing = {name for name in self.seals if not exists(folder / name)}
        return missing and missing & {*self.unfetched, *RunStore(folder, migrates=False).entries(), RECORD}
