"""What a command does about a run whose data, or whose code from outside the project, has changed."""

from pathlib import Path
from typing import Any

from runner.directory.folder import Folder
from runner.directory.names import INPUTS
from runner.errors import RunnerError
from runner.inexact import inexact, marking
from runner.inputs.changes import changed_inputs, shown_name
from runner.inputs.record import Input, InputRecord, is_damaged

_NAMED = 5


def _listed(changed: list[Input]) -> str:
    names = sorted(set(map(shown_name, changed)))
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def changed_since_result(folder: Path, project: Path) -> str:
    return _listed(changed_inputs(InputRecord(folder, project), needed=False))


def check_inputs(folder: Path, project: Path, has_result: bool) -> None:
    if not has_result and is_damaged(folder):
        raise RunnerError(
            f"{folder / INPUTS} is damaged, so today's data cannot be compared with what the run has read.\n"
            "  code=current    continue with today's data, marked as not exact\n"
            "  overwrite=true  start again"
        )
    if changed := changed_inputs(InputRecord(folder, project), needed=not has_result):
        saved, current = "is not possible: a run keeps no copy of its inputs", "continue with them, marked as not exact"
        if has_result:
            saved, current = "print the stored result, as the run has finished", "the same: nothing would be trained"
        raise RunnerError(
            f"{folder} has read inputs that have changed since: {_listed(changed)}\n"
            f"  code=saved      {saved}\n"
            f"  code=current    {current}\n"
            "  overwrite=true  start again\n"
            "  name=OTHER      keep this run, and start another"
        )


def accept_inputs(folder: Folder, run: dict[str, Any], project: Path) -> bool:
    """Whether any have changed. Those are dropped from the record, to be recorded anew, and the `run` is marked."""
    record, damaged = InputRecord(folder.path, project), is_damaged(folder.path)
    if not (changed := changed_inputs(record, needed=True)) and not damaged:
        return False
    folder.replace(INPUTS, record.without(changed))
    with marking(run.get("inexact") or (), run.update):  # At once, or a stop in the first seconds would lose the mark.
        if changed:
            inexact(f"It went on with inputs that had changed: {_listed(changed)}.")
        if damaged:
            inexact("It went on with a damaged record of its inputs, which may have changed.")
    return True
