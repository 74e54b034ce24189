"""What a command does about a run whose data, or whose code from outside the project, has changed."""

from pathlib import Path

from runner.directory.folder import Folder
from runner.directory.names import INPUTS
from runner.errors import RunnerError
from runner.inputs.changes import changed_inputs, shown_name
from runner.inputs.record import Input, InputRecord, is_damaged
from runner.spelling import KEY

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
            f"  {KEY}code=current    continue with today's data, marked as not exact\n"
            f"  {KEY}overwrite=true  start again"
        )
    if changed := changed_inputs(InputRecord(folder, project), needed=not has_result):
        saved, current = "is not possible: a run keeps no copy of its inputs", "continue with them, marked as not exact"
        if has_result:
            saved, current = "print the stored result, as the run has finished", "the same: nothing would be trained"
        raise RunnerError(
            f"{folder} has read inputs that have changed since: {_listed(changed)}\n"
            f"  {KEY}code=saved      {saved}\n"
            f"  {KEY}code=current    {current}\n"
            f"  {KEY}overwrite=true  start again\n"
            f"  {KEY}name=OTHER      keep this run, and start another"
        )


def accept_inputs(folder: Folder, project: Path) -> list[str]:
    """Drops those that have changed from the record, to be recorded anew. Gives the reasons to mark the run."""
    record, damaged = InputRecord(folder.path, project), is_damaged(folder.path)
    if not (changed := changed_inputs(record, needed=True)) and not damaged:
        return []
    folder.replace(INPUTS, record.without(changed))
    reasons = [f"It went on with inputs that had changed: {_listed(changed)}."] * bool(changed)
    return reasons + ["It went on with a damaged record of its inputs, which may have changed."] * damaged
