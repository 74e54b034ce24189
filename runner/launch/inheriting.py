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
from runner.directory.manifest import FROM_LATER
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
from runner.directory.record import Parent, RunRecord, SavedBy, read_record
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import duplicate, retried, revive
from runner.launch.plan import Plan, parent_step
from runner.launch.refusals import check_code
from runner.mirror.copies import everything
from runner.mirror.fetching import complete

log = logging.getLogger("runner")


def _link(plan: Plan, parent: Path, before: RunRecord, earlier: Parent) -> Parent:
    """`earlier` is the one that the child had, if it starts again."""
    branch, went_back = plan.branch, earlier.get("went_back", plan.spec.step is not None)
    # An unfinished parent may have had more loops than it reached.
    has_all_phases = before.status == "finished" or "has_one_loop" in before.migrated
    link = Parent(
        id=before.id,
        dir=os.path.relpath(parent.resolve(), plan.folder.resolve()),
        step=branch.step if branch else earlier["step"] if went_back else parent_step(parent),
        phases=before.phases if has_all_phases and not went_back else None,
    )
    if ranks := branch.ranks if branch else earlier.get("ranks"):
        link["ranks"] = ranks
    if went_back:
        link["went_back"] = True
    if branch.is_same if branch else earlier.get("same"):
        link["same"] = True
    return link


def inherit(plan: Plan, parent: Path, record: RunRecord, earlier: Parent) -> RunRecord:
    """Gives a child its own copy of all that it needs, so that the parent can change or go, and its record."""
    complete(parent, everything)
    before, path = read_record(parent), plan.folder
    if before is None:
        raise RunnerError(f"{path} began from {parent}, which is gone, so it cannot start again.")
    link = _link(plan, parent, before, earlier)
    check_code(plan, parent, before)
    step, lines = link["step"], identity.difference(revive(before.params), record.params)
    log.info(
        "Going on from %s at %s %d, as a new run%s",
        parent,
        before.unit or "step",
        step,
        "\n".join([":" if lines else ".", *lines]),
    )
    _copy_files(parent, path, link)
    inherited = {key: getattr(before, key) for key in ("versions", "hardware", "inexact", "init_digest")}
    saved_by = SavedBy(ranks=link["ranks"]) if "ranks" in link else before.saved_by
    return record.but(parent=link, step=step, saved_by=saved_by, **inherited)


def _copy_files(parent: Path, path: Path, link: Parent) -> None:
    step = link["step"]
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
        note = entries[name].note if name in entries else ""
        is_later = link.get("went_back") and note.isdecimal() and int(note) >= step
        _take(store, parent, name, shutil.copyfile, FROM_LATER if is_later else note)
    store.keep(METRICS, LOADED)
    for name in (IMPORTS, INPUTS):
        store.keep(name, note=entries[name].note if name in entries else "")
    for name in (name for name in (METRICS, IMPORTS, INPUTS) if (parent / name).is_file()):
        retried(partial(shutil.copyfile, parent / name, path / name))
    if (parent / LOADED).is_dir():
        duplicate(parent / LOADED, path / LOADED)
    store.write({name: retried((parent / name).read_bytes) for name in theirs.files(CODE)})


def _take(store: RunStore, parent: Path, name: str, copy: Callable[[Path, Path], object], note: str = "") -> None:
    store.make_room(name)
    store.begin(name)
    (store.folder / name).parent.mkdir(parents=True, exist_ok=True)
    retried(partial(copy, parent / name, store.folder / name))
    store.seal(name, note=note)
