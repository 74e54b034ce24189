"""One checkpoint file: written whole or not at all, and checked before it is believed.

torch.load checks none of the CRCs that torch.save writes, and they leave out the archive's index, where
a flipped bit can load as uninitialised memory. So the archive's comment holds a CRC of the whole file.
"""

import contextlib
import errno
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from runner.checkpoint import numpy_scalars
from runner.errors import DamagedError, RunnerError
from runner.files import MISSING, atomic_write, is_passing

_NO_COMMENT = b"\0\0"  # An archive ends with the length of its comment.
_BAD_OFFSET = (errno.EINVAL, errno.EOVERFLOW)  # What a damaged index leads to.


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
        with atomic_write(path, read_only=True) as file:  # Or a write to `latest.pt` would go through the link.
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
        try:
            return _load(file)
        except pickle.UnpicklingError as error:
            if "numpy" not in str(error):
                raise
        with numpy_scalars.allowed():
            return _load(file)


def read_lazily(path: Path) -> Any:
    """Checks a checkpoint, and leaves its tensors on disk until they are used."""
    with _opened(path) as file, numpy_scalars.allowed():
        _check(file)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _load(file: BinaryIO) -> Any:
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def mapped(path: Path) -> Any:
    """Loads a file that has been checked, reading each tensor only when it is used."""
    with _opened(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def check(path: Path) -> None:
    with _opened(path) as file:
        _check(file)


class _Watched:
    """A file that keeps the system's errors, which zipfile and torch report as bad content or pass over."""

    def __init__(self, file: BinaryIO, errors: list[OSError]) -> None:
        self._file, self._errors = file, errors

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._file, name)

        def call(*arguments: Any) -> Any:
            try:
                return member(*arguments)
            except OSError as error:
                if error.errno and not (name == "seek" and error.errno in _BAD_OFFSET):
                    self._errors.append(error)
                raise

        return call if callable(member) else member


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Raises `DamagedError` for what is wrong with the content, and `OSError` for what kept it from being read."""
    errors: list[OSError] = []
    try:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "rb"))
            except OSError as error:
                errors += [] if isinstance(error, (*MISSING, IsADirectoryError)) else [error]
                raise
            yield _Watched(file, errors)
    except (RunnerError, MemoryError):
        raise
    except Exception as error:
        if errors:
            raise errors[0] from None
        if is_passing(error) or "allocate memory" in str(error):
            raise
        cause = "it holds pickled objects" if "weights_only" in str(error) else str(error) or type(error).__name__
        raise DamagedError(f"{path} is damaged ({cause.splitlines()[0][:120]})") from error
    if errors:
        raise errors[0]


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
