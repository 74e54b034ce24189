"""What tells a file as the runner wrote it from any other of the same name. A copy or a `touch` keeps it."""

import os
import zlib
from pathlib import Path

from runner.files import MISSING, patiently

_COMMENT = b"\x0e\0crc32="
_ENDING = len(_COMMENT) + 8


def spelt_seal(size: int, crc: int) -> str:
    return f"{size}:{crc:08x}"


def stamp_of(status: os.stat_result) -> list[int]:
    """While this stays the same, a seal need not be taken again."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def seal_of_bytes(content: bytes) -> str:
    return spelt_seal(len(content), zlib.crc32(content))


def _stated(path: Path) -> str | None:
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _ENDING))
        ending = file.read()
    return f"{size}:{ending[-8:].decode('latin-1')}" if ending.startswith(_COMMENT) else None


def stated_seal(path: Path) -> str | None:
    """That of a checkpoint of the runner's, which ends in its own checksum. None for anything else."""
    try:
        return patiently(_stated, path)
    except (*MISSING, IsADirectoryError):
        return None


def _computed(path: Path) -> str:
    if path.is_dir():
        parts = sorted(f"{each.relative_to(path)} {seal(each)}" for each in path.rglob("*") if not each.is_dir())
        return seal_of_bytes(os.fsencode("\n".join(parts)))
    crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(2**22):
            crc = zlib.crc32(chunk, crc)
        return spelt_seal(file.tell(), crc)


def seal(path: Path) -> str | None:
    """The size and checksum of a file or a folder. None if there is neither."""
    try:
        return stated_seal(path) or patiently(_computed, path)
    except MISSING:
        return None
