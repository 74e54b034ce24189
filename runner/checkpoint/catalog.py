"""What a `checkpoints/` folder holds. Imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import STEP_FILE, listing
from runner.position import Position


class Entry(NamedTuple):
    position: Position
    best: list[str]
    """The best files that stood when it was saved."""
    anchors: list[int]
    """The steps that a resume jumps to on its way here."""


Catalog = dict[int, Entry]
"""By step. Each checkpoint carries the entries of those that were kept with it."""


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.pt"


def saved_steps(folder: Path) -> list[int]:
    """Newest first."""
    return sorted((int(match[1]) for match in map(STEP_FILE.fullmatch, listing(folder)) if match), reverse=True)


def lying_in(catalog: Mapping[int, Entry], loop: Position, first: int, last: int) -> list[int]:
    """The steps directly in `loop` with a count from `first` to `last`, newest first."""
    found = (step for step, (at, _, _) in catalog.items() if at[:-1] == loop and first <= at[-1] <= last)
    return sorted(found, reverse=True)
