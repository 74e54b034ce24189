"""What a `checkpoints/` folder holds. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import LASTING, STEP_FILE, listing
from runner.files import read_json, write_json
from runner.position import Position


class Entry(NamedTuple):
    position: Position
    best: list[str]
    """The best files that stood when it was saved."""
    anchors: list[int]
    """The steps that a resume jumps to on its way here."""
    lasting: bool = False
    """Whether it is kept for good."""


Catalog = dict[int, Entry]
"""By step. Each checkpoint carries the entries of those that were kept with it."""


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.pt"


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    return sorted((int(match[1]) for match in map(STEP_FILE.fullmatch, listing(folder)) if match), reverse=True)


def lying_in(catalog: Mapping[int, Entry], loop: Position, first: int, last: int) -> list[int]:
    """The steps directly in `loop` with a count from `first` to `last`, newest first."""
    found = (step for step, (at, *_) in catalog.items() if at[:-1] == loop and first <= at[-1] <= last)
    return sorted(found, reverse=True)


def read_lasting(folder: Path) -> dict[int, list[str]]:
    """The steps that are kept for good, each with the names of the files that a run from there needs."""
    return {int(step): names for step, names in (read_json(folder / LASTING) or {}).items()}


def write_lasting(folder: Path, catalog: Catalog) -> None:
    lasting = {
        step: [*(step_file(folder, each).name for each in sorted({step, *entry.anchors})), *entry.best]
        for step, entry in catalog.items()
        if entry.lasting
    }
    if lasting != read_lasting(folder):
        write_json(folder / LASTING, lasting)
