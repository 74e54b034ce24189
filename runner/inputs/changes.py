"""Which of a run's inputs are not today what they were."""

import os
from pathlib import Path
from typing import Any

from runner.directory.names import listing
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import MISSING, patiently
from runner.inputs.digests import differs
from runner.inputs.record import DESTINATION, NAMES, PACKAGE, SIZES, Input, InputRecord
from runner.snapshot.imports import RunCode


def shown_name(entry: Input) -> str:
    return entry.name + "/" * (entry.kind in (NAMES, SIZES))


def changed_inputs(record: InputRecord, needed: bool) -> list[Input]:
    """A run that has its result has no more need of them, so one that is gone is then no change."""
    run = record.path.parent
    own_code = {record.locate(str(file)) for file in RunCode(run).files} if record.entries else set()
    changed = [
        entry
        for path, entry in record.inputs()
        if entry.kind != PACKAGE and path not in own_code and _has_changed(path, entry, needed)
    ]
    if any(entry.under and not entry.read for entry in changed):
        destinations = _destinations_of_others(run)
        changed = [entry for entry in changed if entry.read or entry.under not in destinations]
    return changed


def _has_changed(path: str, entry: Input, needed: bool) -> bool:
    try:
        return patiently(lambda _: differs(path, entry), Path(path))
    except (*MISSING, IsADirectoryError):
        # With its folder gone too, it was a copy on some machine's own disk. A name with a secret changes with that.
        return needed and os.path.isdir(os.path.dirname(path)) and "<secret:" not in entry.name
    except RunnerError:
        if needed:
            raise
        return False


def _destinations_of_others(run: Path) -> set[str]:
    """The paths in the config to which the experiment's other runs have written since this one began.

    This run may be going to write there only at its end.
    """
    found: set[str] = set()
    for other in (run.parent / name for name in listing(run.parent) if name != run.name):
        try:
            if _time(other, "updated") > _time(run, "created"):
                found |= {name for kind, name in InputRecord(other).entries if kind == DESTINATION}
        except RunnerError:
            continue
    return found


def _time(run: Path, key: str) -> float:
    times: Any = record.times if (record := read_record(run)) else {}
    return float(times.get(key) or 0)
