"""What a child run takes from its parent."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.config import identity
from runner.directory.media import row_of
from runner.directory.names import (
    BEST_FILE,
    CHECKPOINTS,
    CODE,
    IMPORTS,
    INPUTS,
    LOADED,
    METRICS,
    STEP_FILE,
    checkpoint_of,
    step_of,
)
from runner.directory.record import read_record
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import duplicate, retried, revive
from runner.launch.plan import Plan, Record, parent_step

log = logging.getLogger("runner")


def _link(plan: Plan, parent: Path, before: Record, earlier: Record) -> Record:
    """The child's `parent` record. `earlier` is the one that it had, if it starts again."""
    branch = plan.branch
    went_back = earlier.get("went_back", plan.job.step is not None)
    link = {
        "id": before["id"],
        "dir": os.path.relpath(parent.resolve(), plan.folder.resolve()),
        "step": branch.step if branch else earlier["step"] if went_back else parent_step(parent),
        # A release of format 1 had one loop. An unfinished parent may have had more than it reached.
        "phases": before.get("phases", 1) if before["status"] == "finished" or before["format"] == 1 else None,
    }
    if ranks := branch.ranks if branch else earlier.get("ranks"):
        link["ranks"] = ranks
    is_same = branch.is_same if branch else earlier.get("same", False)
    return link | ({"went_back": True, "phases": None} if went_back else {}) | ({"same": True} if is_same else {})


def inherit(plan: Plan, parent: Path, record: Record, earlier: Record) -> None:
    """Gives a child its own copy of all that it needs, so that the parent can change or go."""
    before, path = read_record(parent), plan.folder
    if before is None:
        raise RunnerError(f"{path} began from {parent}, which is gone, so it cannot start again.")
    record["parent"] = link = _link(plan, parent, before, earlier)
    plan.check_code(parent, before)
    step, lines = link["step"], identity.difference(revive(before["params"]), record["params"])
    log.info(
        "Going on from %s at %s %d, as a new run%s",
        parent,
        before["unit"] or "step",
        step,
        "\n".join([":" if lines else ".", *lines]),
    )
    record.update(versions=before["versions"], hardware=before["hardware"], step=step, saved_by=before.get("saved_by"))
    record.update({key: before[key] for key in ("inexact", "init_digest") if before.get(key)})
    if "ranks" in link:
        record["saved_by"] = {"ranks": link["ranks"]}
    (path / CHECKPOINTS).mkdir(exist_ok=True)
    theirs, store = RunStore(parent), RunStore(path)
    entries, steps = theirs.entries(), saved_steps(parent / CHECKPOINTS)

    def is_inherited(name: str) -> bool:
        checkpoint = checkpoint_of(name)
        is_taken = step_of(checkpoint) in steps if STEP_FILE.fullmatch(checkpoint) else BEST_FILE.fullmatch(checkpoint)
        return bool(is_taken) and (step_of(checkpoint) <= step or not link.get("went_back"))

    for name in filter(is_inherited, theirs.checkpoints()):
        # A live parent prunes what its newest checkpoints no longer need.
        with contextlib.suppress(*[FileNotFoundError] * (step_of(name) != step)):
            _take(store, parent, name, duplicate)
    for name in filter(row_of, entries):
        with contextlib.suppress(FileNotFoundError):
            _take(store, parent, name, duplicate)
    for name in (name for name in theirs.artifacts() if (parent / name).is_file()):
        _take(store, parent, name, shutil.copyfile)
    store.keep(METRICS, LOADED)
    for name in (IMPORTS, INPUTS):
        store.keep(name, note=entries[name].note if name in entries else "")
    for name in (name for name in (METRICS, IMPORTS, INPUTS) if (parent / name).is_file()):
        retried(partial(shutil.copyfile, parent / name, path / name))
    if (parent / LOADED).is_dir():
        duplicate(parent / LOADED, path / LOADED)
    store.write({name: retried((parent / name).read_bytes) for name in theirs.files(CODE)})


def _take(store: RunStore, parent: Path, name: str, copy: Callable[[Path, Path], object]) -> None:
    store.make_room(name)
    store.begin(name)
    (store.folder / name).parent.mkdir(parents=True, exist_ok=True)
    retried(partial(copy, parent / name, store.folder / name))
    store.seal(name)
