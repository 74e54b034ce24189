"""What earlier runs mean for a command: a stored result, and warnings where that may surprise. Writes nothing."""

import contextlib
import glob
import shlex
from collections.abc import Iterator

from runner.checkpoint.catalog import saved_steps
from runner.config.sameness import spelt
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RunRecord, read_record
from runner.errors import RunnerError
from runner.files import revive
from runner.launch.changed_inputs import changed_since_result
from runner.launch.changed_variables import unknown_values
from runner.launch.init_digest import changed_weights
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.snapshot.imports import RunCode
from runner.spelling import KEY, PROGRAM


def stored_outcome(plan: Plan, record: RunRecord | None, ranks: int) -> Outcome | None:
    """The outcome of a run that has come as far as it is asked to, and is not to be replaced."""
    if not record or plan.overwrites(record):
        return None
    if record.status != "finished":
        return None if plan.spec.rung is None else _of_a_trial(plan, record, plan.spec.rung)
    _check_ranks(plan, record, ranks)
    result, warnings = revive(record.result), list(_about_stored_result(plan, record))
    return Outcome("finished", 0, plan.folder, result, params=plan.spec.params, skipped=True, warnings=warnings)


def _of_a_trial(plan: Plan, record: RunRecord, rung: int) -> Outcome | None:
    """One that has failed in its loop is not trained again, unless the machine or since edited code was the cause."""
    beyond, error = len(record.rungs) - rung - 1, record.error or {}
    if beyond > 0 or (beyond == 0 and record.status in ("paused", "failed")):
        return Outcome("paused", 0, plan.folder, params=plan.spec.params, skipped=True)
    is_its_own = record.status == "failed" and record.position and error.get("reason") is None
    is_its_own = is_its_own and error.get("type") not in ("SaveError", "OSError", "RunnerError")
    if not is_its_own or RunCode(plan.folder).edited(plan.spec.sources):
        return None
    message = f"{error.get('type')}: {error.get('message')}"
    return Outcome("failed", 1, plan.folder, message=message, params=plan.spec.params, skipped=True)


def _check_ranks(plan: Plan, record: RunRecord, count: int) -> None:
    """Refuses to give a finished run's result for another number of ranks, on which it would differ."""
    if plan.spec.resumes is None and record.fixed_ranks not in (None, count):
        raise RunnerError(
            f"{plan.folder} was trained on {record.fixed_ranks} rank(s), and has finished. "
            f"On {count} it would differ.\n"
            f"  To train on {count}, give the run another name=, or replace it with {KEY}overwrite=true.\n"
            f"  To see its result: python {PROGRAM} show {shlex.quote(str(plan.folder))}"
        )


def _about_stored_result(plan: Plan, record: RunRecord) -> Iterator[str]:
    """Why training today might give another result than a finished run's."""
    yield from about_unknown_values(plan, record)
    if plan.spec.settings["code"] == "current" and (files := RunCode(plan.folder).edited(plan.spec.sources)):
        yield (
            f"A finished run's result is from before the edit to {', '.join(map(str, files))}, which has not run.\n"
            f"  {KEY}overwrite=true trains again, "
            f"and `python {PROGRAM} eval RUN {KEY}code=current` scores with the edit."
        )
    if plan.spec.settings["code"] == "current" and (path := changed_weights(plan.spec.settings, record)):
        yield f"A finished run's result is from before the change to {path}.\n  {KEY}overwrite=true trains again."
    if plan.spec.settings["code"] == "current" and (
        names := changed_since_result(plan.folder, plan.spec.sources.project)
    ):
        yield f"A finished run's result is from before the change to {names}.\n  {KEY}overwrite=true trains again."


def about_unknown_values(plan: Plan, record: RunRecord | None) -> list[str]:
    names = unknown_values(record, plan.spec.params) if record and not plan.overwrites(record) else []
    return [
        f"An earlier release took {name} for a secret, so the value that {plan.folder} had is not known.\n"
        f"  If it is one, write ${{secret:{name}}}. If it is a setting that you have changed, add {KEY}resume=false."
        for name in names
    ]


def about_new_run(plan: Plan) -> list[str]:
    """Stored runs that the user may have meant."""
    hint = plan.nearby().hint(swept=plan.spec.sources.sweep_copy is not None)
    return [hint] if hint else list(_left_behind(plan))


def _left_behind(plan: Plan) -> Iterator[str]:
    """Unfinished runs of the same command, which an edit to a config file has left behind."""
    label, dash, _ = plan.folder.name.rpartition("-")
    for folder in sorted(plan.folder.parent.glob(f"{glob.escape(label)}-*")) if dash else ():
        with contextlib.suppress(RunnerError, OSError):
            record = read_record(folder) if folder != plan.folder and saved_steps(folder / CHECKPOINTS) else None
            if record and record.command == plan.spec.overrides and record.status not in ("finished", "running"):
                yield (
                    "This is a new run, as the config has changed since the same command left one unfinished.\n"
                    f"  To go on with that one: python {PROGRAM} {shlex.quote(f'{KEY}resume={folder}')}"
                )


def ignored(plan: Plan, record: RunRecord | None) -> str:
    """The keys in which a stored run is not the job's, for a rule may be too broad."""
    stored = revive(record.params) if record and plan.spec.rules else {}
    keys = [key for key, value in plan.spec.params.items() if key in stored and spelt(stored[key]) != spelt(value)]
    return f", with another {', '.join(keys)}, which {KEY}directory.ignore leaves out" if keys else ""
