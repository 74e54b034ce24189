"""Reading `metrics.jsonl` and `system.jsonl`, which a live run may be writing or cutting back."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from runner.files import MISSING, patiently, revive

_BLOCK = 1 << 16
_OVERLAP = 256
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 12
T = TypeVar("T")


def parse_rows(lines: list[bytes]) -> list[dict[str, Any]]:
    """The sound rows among whole lines."""
    text = b"[" + b",".join(lines) + b"]"
    try:
        rows = json.loads(text)  # One call for a block costs a fraction of one call a line.
    except ValueError:
        return [row for line in lines for row in parse_rows([line])] if len(lines) > 1 else []
    if b'"NaN"' in text or b'Infinity"' in text:
        rows = revive(rows)
    return [row for row in rows if isinstance(row, dict)]


class _File:
    """Read by position, and opened anew after an error: a stale handle stays stale."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self, start: int, action: Callable[[BinaryIO], T]) -> T:
        def attempt(path: Path) -> T:
            try:
                self._file = self._file or open(path, "rb")  # noqa: SIM115
                self._file.seek(start)
                return action(self._file)
            except OSError:
                self.close()
                raise

        return patiently(attempt, self._path)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class Tail:
    """A reader that keeps its place. Each read takes in the bytes before that place too, to see that they stand."""

    def __init__(self, path: Path) -> None:
        self.path, self.place, self._before = path, 0, b""

    def _read(self, file: _File) -> bytes:
        start, size = self.place - len(self._before), len(self._before) + _BLOCK
        try:
            return file.read(start, lambda opened: opened.read(size) + opened.readline())
        except (*MISSING, IsADirectoryError):
            return b""

    def blocks(self) -> Iterator[bytes | None]:
        """The new lines, many at a time, without the last one's newline.

        None says that the file was cut back or replaced, and that what follows is from its start.
        """
        with contextlib.closing(_File(self.path)) as file:
            while True:
                if not (read := self._read(file)).startswith(self._before):
                    self.place, self._before = 0, b""
                    yield None
                    continue
                block = read[len(self._before) :]
                is_last, whole = len(block) < _BLOCK, block.rfind(b"\n") + 1
                if whole < len(block) and not parse_rows([block[whole:]]):
                    block, is_last = block[:whole], True  # What a live run appends next is the other half of that line.
                if block:
                    self.place, self._before = self.place + len(block), (self._before + block)[-_OVERLAP:]
                    yield block.removesuffix(b"\n")
                if is_last:
                    return

    def leap(self) -> list[bytes]:
        """Moves near the file's end, if that is far. Gives a few lines from each of several places on the way."""

        def some_lines(opened: BinaryIO) -> tuple[bytes, int]:
            opened.readline()
            return opened.read(_SAMPLE_BYTES) + opened.readline(), opened.tell()

        samples = []
        with contextlib.suppress(*MISSING), contextlib.closing(_File(self.path)) as file:
            start = self.place
            way = file.read(0, lambda opened: opened.seek(0, os.SEEK_END)) - 2 * _BLOCK - start
            for number in range(1, _SAMPLES + 1) if way > 4 * _BLOCK else ():
                lines, end = file.read(start + way * number // _SAMPLES, some_lines)
                if lines.endswith(b"\n") and end > self.place:
                    self.place, self._before = end, lines[-_OVERLAP:]
                    samples.append(lines[:-1])
        return samples


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The file's rows, oldest first. A torn line is left out, and a missing file has no rows."""
    for block in Tail(path).blocks():
        if block is None:
            return
        yield from parse_rows(block.split(b"\n"))


def read_rows_backward(path: Path) -> Iterator[dict[str, Any]]:
    """The same rows, newest first, so that the last value of a long history costs one block."""
    with contextlib.suppress(*MISSING, IsADirectoryError), contextlib.closing(_File(path)) as file:
        end, rest = file.read(0, lambda opened: opened.seek(0, os.SEEK_END)), b""
        while end:
            start = max(0, end - max(_BLOCK, len(rest)))
            lines = (file.read(start, methodcaller("read", end - start)) + rest).split(b"\n")
            end, rest = start, lines.pop(0) if start else b""
            yield from reversed(parse_rows([line for line in lines if line]))
