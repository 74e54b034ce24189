"""What a `checkpoints/` folder holds. Imports no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import CHECKPOINTS, LASTING, SHARDS, STEP_FILE, listing
from runner.directory.store import RunStore
from runner.errors import DamagedError
from runner.files import exists, read_json
from runner.position import Position

AHEAD, AHEAD_FOR_GOOD = "ahead", "ahead, for good"
"""The manifest's notes on sound checkpoints that a run has gone back past. They stay, but no resume takes them."""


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


def with_shards(checkpoint: Path) -> dict[str, Path]:
    """Its files, by their paths from its folder. A storage may write a checkpoint as a folder."""
    places = checkpoint, checkpoint.resolve().with_suffix(SHARDS)
    files = ((place, file) for place in places for file in (place, *place.rglob("*")) if file.is_file())
    return {str(file.relative_to(place.parent)): file for place, file in files}


def saved_steps(folder: Path) -> list[int]:
    """Newest first. Somebody else's files of such names are left out, and so are steps that the run went back past."""
    if not any(map(STEP_FILE.fullmatch, listing(folder))):
        return []
    store = RunStore(folder.parent)
    ahead = {name for name, entry in store.entries().items() if entry.note in (AHEAD, AHEAD_FOR_GOOD)}
    names = (name.removeprefix(f"{CHECKPOINTS}/") for name in store.checkpoints() if name not in ahead)
    return sorted((int(match[1]) for match in map(STEP_FILE.fullmatch, names) if match), reverse=True)


def lying_in(catalog: Mapping[int, Entry], loop: Position, first: int, last: int) -> list[int]:
    """The steps directly in `loop` with a count from `first` to `last`, newest first."""
    found = (step for step, (at, *_) in catalog.items() if at[:-1] == loop and first <= at[-1] <= last)
    return sorted(found, reverse=True)


def read_lasting(folder: Path) -> dict[int, list[str]]:
    """The steps that are kept for good, each with the names of the files that a run from there needs."""
    stored = read_json(folder / LASTING) if exists(folder / LASTING) else {}
    if stored is None or not all(step.isdecimal() and isinstance(names, list) for step, names in stored.items()):
        raise DamagedError(
            f"{folder / LASTING} is damaged, so the steps that are kept for good are not known.\n"
            "  Put back a copy, or delete it: the latest checkpoint lists them too."
        )
    return {int(step): list(map(str, names)) for step, names in stored.items()}


def write_lasting(store: RunStore, catalog: Catalog) -> None:
    folder = store.folder / CHECKPOINTS
    lasting = {
        step: [*(step_file(folder, each).name for each in sorted({step, *entry.anchors})), *entry.best]
        for step, entry in catalog.items()
        if entry.lasting
    }
    if lasting or f"{CHECKPOINTS}/{LASTING}" in store.entries():
        store.write({f"{CHECKPOINTS}/{LASTING}": json.dumps(lasting, indent=2).encode() + b"\n"}, sync=True)
