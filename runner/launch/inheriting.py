"""What a child run takes from its parent."""

import contextlib
import logging
import os
import shutil
from functools import partial
from pathlib import Path

from runner.config import identity
from runner.directory.media import media_files
from runner.directory.names import (
    ARTIFACTS,
    BEST,
    CHECKPOINTS,
    CODE,
    DAMAGED,
    IMPORTS,
    LASTING,
    LATEST,
    LOADED,
    METRICS,
    UNFINISHED,
    is_checkpoint,
    listing,
    step_of,
)
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import PARTIAL, duplicate, retried, revive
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
    for name in listing(parent / CHECKPOINTS):
        is_spare = name in (BEST, LATEST, UNFINISHED, LASTING) or name.endswith((DAMAGED, PARTIAL))
        if is_checkpoint(name) and not is_spare and (step_of(name) <= step or not link.get("went_back")):
            # A live parent prunes what its newest checkpoints no longer need.
            with contextlib.suppress(*[FileNotFoundError] * (step_of(name) != step)):
                retried(partial(duplicate, parent / CHECKPOINTS / name, path / CHECKPOINTS / name))
    artifacts = (parent / ARTIFACTS).read_text("utf-8").splitlines() if (parent / ARTIFACTS).exists() else []
    for name in (METRICS, IMPORTS, ARTIFACTS, *artifacts):
        if (parent / name).is_file() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            retried(partial(shutil.copyfile, parent / name, path / name))
    for name in media_files(parent):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A live parent has renamed a file that it was writing.
            retried(partial(duplicate, parent / name, path / name))
    if (parent / LOADED).is_dir():
        duplicate(parent / LOADED, path / LOADED)
    if (parent / CODE).is_dir():
        shutil.copytree(parent / CODE, path / CODE, dirs_exist_ok=True, copy_function=shutil.copyfile)
