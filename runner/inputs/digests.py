"""What a file or a folder holds today, in the terms of the record."""

import functools
import hashlib
import os
from pathlib import Path

from runner.inputs.record import CODE, FILE, SIZES, Input
from runner.snapshot.imports import syntax_of

_CHUNK = 2**23  # Large, since a thread has to win the interpreter back after each.


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


@functools.lru_cache(maxsize=2**17)
def file_digest(path: str, length: int, stamp: str) -> str:
    """Of the first `length` bytes. The `stamp` lets the jobs of a sweep share one reading."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while length > 0 and (chunk := file.read(min(length, _CHUNK))):
            digest.update(chunk)
            length -= len(chunk)
    return digest.hexdigest()


@functools.lru_cache(maxsize=2**13)
def code_digest(path: str, stamp: str) -> str:
    return syntax_of(Path(path).read_bytes())


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if entry.name != "__pycache__"), key=lambda entry: entry.name)


def folder_digest(kind: str, entries: list[os.DirEntry[str]]) -> str:
    found = [(each.name, each.stat().st_size if kind == SIZES and each.is_file() else None) for each in entries]
    return hashlib.sha256(ascii(found).encode()).hexdigest()


def differs(path: str, entry: Input) -> bool:
    """Raises `OSError` if it is gone. A file that was touched before it could be hashed may differ, so it does."""
    if entry.kind not in (FILE, CODE):
        return folder_digest(entry.kind, entries_of(path)) != entry.digest
    status = os.stat(path)
    if (status.st_size, stamp := stamp_of(status)) == (entry.size, entry.stamp):
        return False
    if entry.kind == CODE:
        return code_digest(path, stamp) != entry.digest
    return status.st_size != entry.size or (entry.hashed > 0 and file_digest(path, entry.hashed, stamp) != entry.digest)
