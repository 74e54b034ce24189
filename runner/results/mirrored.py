"""The runs that a URL names, read without their checkpoints."""

import logging
import os
from pathlib import Path

from runner.directory.record import RunRecord
from runner.errors import RunnerError
from runner.mirror import copies, views
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

log = logging.getLogger("runner")


def _open(folder: Path, view: views.View) -> StoredRun:
    if view.fault:
        raise RunnerError(view.fault)
    try:
        record = RunRecord.of(view.entry.record or {})
    except (LookupError, TypeError):
        record = None
    if record is None or record.wrong_field():
        raise RunnerError(f"The record of {view.address} is damaged.")
    return StoredRun(
        folder, record.but(status="died") if record.status == "running" and not view.entry.is_held else record
    )


def mirrored_runs(url: str | os.PathLike[str], want: copies.Want | None, only_top: bool = False) -> list[StoredRun]:
    """With `only_top`, several runs mean that the URL names none, and have just their records."""
    runs, found = [], views.look(os.fspath(url), want, only_top)
    for folder, view in found.items():
        try:
            runs.append(_open(folder, view))
        except RunnerError as error:
            if only_top and len(found) == 1:
                raise
            log.warning("Skipped %s", printable(" ".join(str(error).split())))
    return runs
