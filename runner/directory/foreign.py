"""What someone else's trainer, or a function with no loop of ours, keeps in a run's folder."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.directory.names import CHECKPOINTS, EARLIER, METRICS, is_reserved
from runner.directory.store import RunStore

_SUFFIXES = (".ckpt", ".pt", ".pth", ".tar", ".bin", ".safetensors", ".distcp")


def files(folder: Path) -> list[str]:
    tops = ((name, name.partition("/")[0]) for name in RunStore(folder).foreign())
    return [
        name
        for name, top in tops
        if (top in (CHECKPOINTS, METRICS) or not is_reserved(top)) and f"/{EARLIER}" not in f"/{name}"
    ]


def entries(folder: Path) -> list[Path]:
    """Those at the top of the folder that are, or hold, such files."""
    return [folder / top for top in dict.fromkeys(name.partition("/")[0] for name in files(folder))]


def checkpoints(folder: Path) -> list[Path]:
    """The entries that look like weights, or hold some."""
    tops = (name.partition("/")[0] for name in files(folder) if name.endswith(_SUFFIXES))
    return [folder / top for top in dict.fromkeys(tops)]


@contextlib.contextmanager
def reads(folder: Path, names: list[str]) -> Iterator[list[str]]:
    """Gives a list, which fills with those of `names` that this process opens for reading before it writes them."""
    waiting = {os.path.realpath(folder / name): name for name in names}
    found: list[str] = []

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if waiting and event == "open" and not isinstance(arguments[0], int):
            name, flags = waiting.pop(os.path.realpath(os.fsdecode(arguments[0])), None), arguments[2]
            if name and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND) and _stamp(folder / name) == stamps[name]:
                found.append(name)

    stamps = {name: _stamp(folder / name) for name in names}
    if waiting:
        sys.addaudithook(hear)
    try:
        yield found
    finally:
        waiting.clear()  # A hook cannot be removed.


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
