"""Which checkpoints a finished run can do without."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from runner.checkpoint.catalog import Entry, read_lasting, saved_steps, step_file
from runner.checkpoint.policy import kept
from runner.directory.names import (
    BEST,
    BEST_FILE,
    DAMAGED,
    LATEST,
    SHARDS,
    STEP_FILE,
    UNFINISHED,
    is_checkpoint,
    listing,
)
from runner.errors import RunnerError
from runner.files import MISSING, PARTIAL, patiently

_LEFTOVER = re.compile(rf"\.(?P<begun>.+)\.\d+-\d+{PARTIAL}|(?P<damaged>.+){DAMAGED}")


def unneeded(ours: Collection[str], best: Collection[str], latest: Collection[str], only_best: bool) -> list[str]:
    """The names below `checkpoints/` that may go, each file before its shards.

    `best` and `latest` are the names that those two, and the lasting steps with the latest, need.
    A run that has no best keeps its latest in any case.
    """
    needed = {*best, *(() if only_best and best else latest)}
    files = [name for name in ours if name not in needed]
    return [each for name in files for each in (name, re.sub(r"\.pt(?=(\.damaged)?$)", SHARDS, name))]


def _is_ours(path: Path) -> bool:
    """Another trainer may use our names, but does not end its files with our checksum."""
    if (match := _LEFTOVER.fullmatch(path.name)) and is_checkpoint(match["begun"] or match["damaged"]):
        return True
    if not (
        path.name in (LATEST, BEST, UNFINISHED) or STEP_FILE.fullmatch(path.name) or BEST_FILE.fullmatch(path.name)
    ):
        return False

    def ending(path: Path) -> bytes:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
            return file.read()

    try:
        return patiently(ending, path).startswith(b"\x0e\0crc32=")
    except (*MISSING, IsADirectoryError):
        return False


def _with_target(folder: Path, link: str, otherwise: str | None) -> list[str]:
    """A link and the file that it stands for, which is a copy where the filesystem has no links."""
    return [link, os.readlink(folder / link) if (folder / link).is_symlink() else otherwise or link]


def spare_files(folder: Path, best_file: str | None, only_best: bool) -> list[Path]:
    """Raises `RunnerError` if what would stay is damaged, as an older checkpoint may then be the only sound one."""
    names = listing(folder)
    ours = sorted(name for name in names if _is_ours(folder / name))
    newest = next((step_file(folder, step).name for step in saved_steps(folder)), None)
    best = _with_target(folder, BEST, best_file) if BEST in ours else []
    latest = _with_target(folder, LATEST, newest)
    latest += [name for needed in read_lasting(folder).values() for name in needed]
    if not unneeded(ours, best, latest, only_best):
        return []

    from runner.checkpoint import archive, layout

    if BEST in names:
        archive.check(folder / BEST)
    if not (only_best and best):
        if LATEST not in ours:
            raise RunnerError(f"{folder / LATEST} is missing or damaged, or the runner did not write it")
        payload = archive.read_lazily(folder / LATEST)
        layout.upgrade(payload)
        # `eval` and a child run pass through the end of each earlier loop, with the best that stood there.
        catalog = {step: Entry(*entry) for step, entry in payload["_runner"]["catalog"].items()}
        for step, entry in kept(catalog, keep_last=1, resumable=False).items():
            latest += [step_file(folder, step).name, *entry.best[:1]]
    going = dict.fromkeys(unneeded(ours, best, latest, only_best))
    return [folder / name for name in going if name in names]
