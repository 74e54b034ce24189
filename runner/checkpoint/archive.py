"""One checkpoint file: written whole or not at all, and checked before it is believed.

torch.load checks none of the CRCs that torch.save writes, and they leave out the archive's index, where
a flipped bit can load as uninitialised memory. So the archive's comment holds a CRC of the whole file.
"""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from runner.errors import DamagedError, RunnerError
from runner.files import atomic_write

_NO_COMMENT = b"\0\0"  # An archive ends with the length of its comment.


def _ending(crc: int) -> bytes:
    comment = f"crc32={crc:08x}".encode()
    return len(comment).to_bytes(2, "little") + comment


class _Summing:
    """Passes an archive on to a file, all but its last two bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._held = file, b""
        self.crc = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        parts: list[Any] = [self._held, view] if len(view) >= 2 else [self._held + bytes(view)]
        for part in (*parts[:-1], parts[-1][:-2]):
            self._file.write(part)
            self.crc = zlib.crc32(part, self.crc)
        self._held = bytes(parts[-1][-2:])
        return len(view)

    def flush(self) -> None:
        pass


def write(path: Path, payload: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            summing: Any = _Summing(file)
            torch.save(payload, summing)
            file.write(_ending(summing.crc))
    except RuntimeError as error:
        # torch answers a failed write with a complaint about its position, which hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read(path: Path, foreign: bool = False) -> Any:
    """Loads a checkpoint onto the CPU without running pickled code. A `foreign` file need not be ours."""
    with _opened(path) as file:
        if not foreign or zipfile.is_zipfile(file):
            _check(file)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)


def check(path: Path) -> None:
    with _opened(path) as file:
        _check(file)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except (RunnerError, MemoryError):
        raise
    except PermissionError as error:
        raise RunnerError(f"{path} cannot be read: {error.strerror}") from error
    except Exception as error:
        if "allocate memory" in str(error):
            raise
        cause = "it holds pickled objects" if "weights_only" in str(error) else str(error) or type(error).__name__
        raise DamagedError(f"{path} is damaged ({cause.splitlines()[0][:120]})") from error


def _check(file: BinaryIO) -> None:
    archive = zipfile.ZipFile(file)
    size = file.seek(-2, os.SEEK_END) + 2
    if file.read() == _NO_COMMENT:  # Saved by a plain torch.save.
        if bad := archive.testzip():
            raise ValueError(f"bad CRC in {bad}")
        return
    file.seek(0)
    crc, left = 0, size - len(_ending(0))
    while left > 0 and (chunk := file.read(min(left, 2**22))):
        crc, left = zlib.crc32(chunk, crc), left - len(chunk)
    if file.read() != _ending(crc):
        raise ValueError("its CRC does not match")
