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


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The file's rows, oldest first. A torn line is left out, and a missing file has no rows."""
    for block in read_blocks(path):
        yield from parse_rows(block.split(b"\n"))


def read_blocks(path: Path) -> Iterator[bytes]:
    """The file's lines, many at a time, without the last one's newline."""
    with contextlib.suppress(*MISSING, IsADirectoryError), contextlib.closing(_File(path)) as file:
        start = 0
        while block := file.read(start, lambda opened: opened.read(_BLOCK) + opened.readline()):
            yield block.removesuffix(b"\n")
            if not block.endswith(b"\n"):
                return  # What a live run appends next is the other half of this line.
            start += len(block)


def read_rows_backward(path: Path) -> Iterator[dict[str, Any]]:
    """The same rows, newest first, so that the last value of a long history costs one block."""
    with contextlib.suppress(*MISSING, IsADirectoryError), contextlib.closing(_File(path)) as file:
        end, rest = file.read(0, lambda opened: opened.seek(0, os.SEEK_END)), b""
        while end:
            start = max(0, end - max(_BLOCK, len(rest)))
            lines = (file.read(start, methodcaller("read", end - start)) + rest).split(b"\n")
            end, rest = start, lines.pop(0) if start else b""
            yield from reversed(parse_rows([line for line in lines if line]))
