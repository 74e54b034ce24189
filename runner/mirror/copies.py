"""A whole copy of a run: the list of its files, and where their bytes are."""

import functools
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from runner.directory.names import (
    CHECKPOINTS,
    JOURNAL,
    LASTING,
    MANIFEST,
    MEDIA,
    OF_THIS_DISK,
    OLD_CODE,
    OURS,
    TAGS,
    UID,
    UNSENT,
    checkpoint_of,
)
from runner.errors import DamagedError
from runner.mirror.address import Address, is_inside
from runner.mirror.bucket import open_bucket
from runner.mirror.index import Entry, part_key

LINK = "-> "


class Piece(NamedTuple):
    part: str
    """An object that is written once. It has a large file, what a file has gained, or many small ones."""
    start: int
    length: int


class File(NamedTuple):
    seal: str
    """Its size and CRC, or `LINK` and its target's path in the run's folder."""
    pieces: tuple[Piece, ...] = ()
    is_read_only: bool = False

    @property
    def size(self) -> int:
        return sum(piece.length for piece in self.pieces)


Copy = dict[str, File]
"""By the path in the run's folder."""
Want = Callable[[Mapping[str, str]], Iterable[str]]
"""Chooses among the files of a copy, which it is given with their seals."""


def everything(seals: Mapping[str, str]) -> Iterable[str]:
    return seals


def records(seals: Mapping[str, str]) -> Iterable[str]:
    """What tells of a run: its config, code, history and logs."""
    tops = ((name, name.partition("/")[0]) for name in seals)
    others = (MANIFEST, TAGS, UID, UNSENT, JOURNAL, f"{CHECKPOINTS}/{LASTING}")
    return [name for name, top in tops if top in OURS or name in others or OLD_CODE.fullmatch(top)]


def records_and_media(seals: Mapping[str, str]) -> Iterable[str]:
    return [*records(seals), *(name for name in seals if name.startswith(f"{MEDIA}/"))]


def first_of(choices: Iterable[str], seals: Mapping[str, str]) -> Iterable[str]:
    """The records, and the first of these files or folders that the copy has. A checkpoint comes with its shards."""
    found: list[str] = []
    for choice in choices:
        found = found or [name for name in seals if f"{name}/".startswith(f"{choice}/")]
    found += [seals[name].removeprefix(LINK) for name in found if seals[name].startswith(LINK)]
    ours = {name: checkpoint_of(name) for name in seals if name.startswith(f"{CHECKPOINTS}/")}
    whole = {ours[name] for name in found if name in ours}
    return [*records(seals), *(name for name in seals if name in found or ours.get(name) in whole)]


def checkpoint(*names: str) -> Want:
    """The first of these in `checkpoints/` that the copy has."""
    return functools.partial(first_of, [f"{CHECKPOINTS}/{name}" for name in names])


def seals_of(copy: Copy) -> dict[str, str]:
    return {name: file.seal for name, file in copy.items()}


def parts_of(copy: Copy) -> set[str]:
    return {piece.part for file in copy.values() for piece in file.pieces}


def packed(copy: Copy) -> bytes:
    return gzip.compress(json.dumps(copy).encode(), 1)


def _is_safe(name: str, copy: Copy) -> bool:
    file = copy[name]
    return (
        is_inside(name)
        and not name.startswith(OF_THIS_DISK)
        and not any(str(above) in copy for above in PurePosixPath(name).parents)
        and (not file.seal.startswith(LINK) or is_inside(file.seal.removeprefix(LINK)))
        and all(re.fullmatch(r"\w[\w.-]*", piece.part) and piece.start >= 0 < piece.length for piece in file.pieces)
    )


def read_copy(address: Address, entry: Entry) -> Copy:
    if entry.copy is None:
        return {}
    remedy = f"Nothing is taken from it. To give that copy up: python -m runner rm {address}"
    try:
        stored = json.loads(gzip.decompress(open_bucket(address.mirror).read(part_key(address, entry.copy))))
        copy = {name: File(seal, tuple(Piece(*p) for p in pieces), ro) for name, (seal, pieces, ro) in stored.items()}
        unsafe = [name for name in copy if not _is_safe(name, copy)]
    except (ValueError, TypeError, AttributeError, EOFError, gzip.BadGzipFile, zlib.error):
        raise DamagedError(f"The list of the files of {address} is damaged.\n  {remedy}") from None
    if unsafe:
        raise DamagedError(f"{address} lists {unsafe[0]!r}, which cannot be a file in a run's folder.\n  {remedy}")
    return copy
