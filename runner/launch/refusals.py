"""Whether a plan may go ahead, given what its folder holds. Writes nothing of its own."""

import os
import shlex
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.config import identity
from runner.config.keys import ours
from runner.directory import foreign, tickets
from runner.directory.folder import check_is_ours, recover
from runner.directory.lock import running_error
from runner.directory.names import CHECKPOINTS, IMPORTS, METRICS, RECORD, REPLACED
from runner.directory.record import RunRecord, has_sound_record, read_record
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import exists, revive
from runner.launch.changed_inputs import check_inputs
from runner.launch.ignored_keys import check_ignored_keys
from runner.launch.init_digest import check_weights
from runner.launch.plan import Plan
from runner.launch.scheduler import is_requeue
from runner.launch.spec import RunSpec
from runner.launch.stored_config import stored_template
from runner.snapshot.imports import RunCode
from runner.spelling import KEY, PROGRAM


def inspect(plan: Plan) -> RunRecord | None:
    """The run's record, if it exists. Raises when the command must be refused."""
    check_is_ours(plan.folder)
    recover(plan.folder)
    record = read_record(plan.folder)
    if record and record.status == "running":
        raise running_error(plan.folder)
    if record is None:
        check_ignored_keys(plan.spec, plan.folder.parent)
    check(plan, record)
    return record


def check_is_not_queued(folder: Path) -> None:
    """For a command that is going to train there, which makes the ticket of a job that is gone pointless."""
    if (ticket := tickets.read_ticket(folder)) is None or ticket.job == tickets.this_job() or ticket.is_cancelled:
        return
    if tickets.standing_tickets([folder]):
        raise RunnerError(
            f"{folder} is queued, as Slurm job {ticket.job}.\n"
            f"  To train it here, first cancel that: python {PROGRAM} stop {shlex.quote(str(folder))}"
        )
    tickets.remove_ticket(folder)


def check(plan: Plan, record: RunRecord | None) -> None:
    folder, steps, resume = plan.folder, saved_steps(plan.folder / CHECKPOINTS), plan.spec.settings["resume"]
    if plan.overwrites(record):
        return
    if (record is None or not steps) and os.path.isdir(folder) and not (folder / REPLACED).exists():
        _check_may_start(folder, record)
    has_work = record is not None and (record.status in ("finished", "paused") or bool(steps))
    if record and has_work and record.id != plan.id:
        lines = [
            f"{folder} holds a run with another config:",
            *identity.difference(revive(record.params), plan.spec.params),
        ]
        raise RunnerError("\n".join(lines) + f"\n  Choose another name, or replace it with {KEY}overwrite=true.")
    if resume is True and not has_work:
        raise RunnerError(
            f"{KEY}resume=true, but {folder} has nothing to resume.\n  Check the overrides, or leave it out to start."
        )
    if resume is False and has_work and not is_requeue(record):
        raise RunnerError(
            f"{KEY}resume=false, but {folder} exists.\n"
            f"  Leave it out to go on, or start again with {KEY}overwrite=true."
        )
    if record and (has_work or (record.id == plan.id and others_checkpoints(record, folder))):
        check_code(plan, folder, record)


def check_code(plan: Plan, folder: Path, record: RunRecord) -> None:
    """Of the plan's run or of its parent, and their data and first weights too."""
    spec, has_result = plan.spec, record.status == "finished" and folder == plan.folder
    takes_current = spec.settings["code"] == "current"
    if not (has_result and spec.resumes):  # Whoever names a finished run asks for what it has stored.
        check_weights(spec.settings, folder, record, has_result)
    if takes_current:
        return
    if not (has_result and plan.wants_saved_code(record)):
        check_inputs(folder, spec.sources.project, has_result)
    code = RunCode(folder)
    changed = code.edited(spec.sources)
    if code.is_damaged and not _has_whole_copy(folder, code, spec):
        raise RunnerError(
            f"{folder / IMPORTS} is damaged, and the run has no whole copy of its code to compare today's with.\n"
            f"  {KEY}code=current    continue with today's code, if you know that it is the same\n"
            f"  {KEY}overwrite=true  start again"
        )
    lost = code.lost(spec.sources) if changed else []
    if not changed or (plan.wants_saved_code(record) and (not lost or has_result)):
        return
    saved, current = "continue with the code saved in the run", "continue with the edited code"
    if has_result:
        saved, current = "print the stored result, as the run has finished", "the same: the edit would not run"
    elif lost:
        saved = f"is not possible: the run has no copy of {lost[0]}"
    raise RunnerError(
        f"{folder} was saved by code that has changed since: {', '.join(map(str, changed))}\n"
        f"  {KEY}code=saved      {saved}\n"
        f"  {KEY}code=current    {current}\n"
        f"  {KEY}overwrite=true  start again"
    )


def others_checkpoints(record: RunRecord, folder: Path) -> list[Path]:
    """Those of a run that has never been in a loop of ours, so that they are someone else's."""
    has_looped = record.unit or record.position or saved_steps(folder / CHECKPOINTS)
    return [] if record.takes_run and has_looped else foreign.checkpoints(folder)


def _has_whole_copy(folder: Path, code: RunCode, spec: RunSpec) -> bool:
    snapshot = ours(stored_template(folder, spec.sources.project))["snapshot"]
    return bool(code.files) and snapshot.get("_target_") == "runner.snapshot.Project"


def _check_may_start(folder: Path, record: RunRecord | None) -> None:
    """Starting from 0 replaces what the folder holds, so a sound record must say that this is no finished work."""
    if record and record.status == "finished":
        return
    left = [name for name in RunStore(folder).checkpoints() if not os.path.islink(folder / name)]
    if not has_sound_record(folder):
        if left or (exists(folder / METRICS) and (folder / METRICS).stat().st_size):
            raise RunnerError(
                f"{folder} has {'checkpoints' if left else 'metrics'}, but has lost its records, and may have "
                f"finished.\n  Put back a copy of {RECORD}, or start again with {KEY}overwrite=true."
            )
    elif left and record and record.saved_by:
        raise RunnerError(
            f"{folder} has lost the checkpoints that it could go on from, and still has {left[0]}.\n"
            f"  Put them back, or start again with {KEY}overwrite=true."
        )
