"""Sends files between ranks that share no disk, a piece at a time."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from runner.files import atomic_write
from runner.process.ranks import Ranks

_CHUNK = 2**23


def _chunks(files: Mapping[str, Path]) -> Iterator[tuple[str, bytes]]:
    """An empty one ends each file."""
    for name, path in files.items():
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                yield name, chunk
        yield name, b""


def carry(ranks: Ranks, files: Mapping[str, Path], to: Collection[int], folder: Path) -> None:
    """On all ranks. Each sends its `files`, which arrive whole under their names in the receivers' `folder`."""
    chunks, failure = _chunks(files), None
    writing: dict[str, tuple[contextlib.ExitStack, BinaryIO]] = {}
    with contextlib.ExitStack() as unfinished:
        while True:
            try:
                chunk = next(chunks, None)
            except OSError as error:
                chunk, failure = None, error
            goes_on, has_failed = ranks.most("the sending of files", chunk is not None, failure is not None)
            if has_failed:
                raise failure or OSError("A rank could not send or receive a file")
            if not goes_on:
                return
            for name, content in ranks.hand_over(dict.fromkeys(to, chunk) if chunk else {}).values():
                try:
                    if name not in writing:
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        stack = unfinished.enter_context(contextlib.ExitStack())
                        writing[name] = stack, stack.enter_context(atomic_write(folder / name, read_only=True))
                    writing[name][1].write(content) if content else writing.pop(name)[0].close()
                except OSError as error:
                    failure = error
