"""What earlier runs mean for a command: a stored result, and warnings where that may surprise. Writes nothing."""

import contextlib
import glob
import shlex
from collections.abc import Iterator

from runner.checkpoint.catalog import saved_steps
from runner.config.sameness import Rules, spelt
from runner.directory.names import CHECKPOINTS
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import revive
from runner.launch.changed_inputs import changed_since_result
from runner.launch.changed_variables import unknown_values
from runner.launch.init_digest import changed_weights
from runner.launch.job import Outcome
from runner.launch.plan import Plan, Record
from runner.snapshot.imports import RunCode


def stored_outcome(plan: Plan, record: Record | None, ranks: int) -> Outcome | None:
    """The outcome of a run that has finished before, and is not to be replaced."""
    if not record or record["status"] != "finished" or plan.overwrites(record):
        return None
    _check_ranks(plan, record, ranks)
    result, warnings = revive(record["result"]), list(_about_stored_result(plan, record))
    return Outcome("finished", 0, plan.folder, result, params=plan.params, skipped=True, warnings=warnings)


def _check_ranks(plan: Plan, record: Record, count: int) -> None:
    """Refuses to give a finished run's result for another number of ranks, on which it would differ."""
    saved = record.get("saved_by") or {"ranks": (record.get("hardware") or {}).get("world_size")}
    if plan.job.stored is None and not saved.get("elastic") and saved["ranks"] not in (None, count):
        raise RunnerError(
            f"{plan.folder} was trained on {saved['ranks']} rank(s), and has finished. On {count} it would differ.\n"
            f"  To train on {count}, give the run another name=, or replace it with overwrite=true.\n"
            f"  To see its result: python -m runner show {shlex.quote(str(plan.folder))}"
        )


def _about_stored_result(plan: Plan, record: Record) -> Iterator[str]:
    """Why training today might give another result than a finished run's."""
    yield from about_unknown_values(plan, record)
    if plan.settings["code"] == "current" and (files := RunCode(plan.folder).edited(plan.job.sources)):
        yield (
            f"A finished run's result is from before the edit to {', '.join(map(str, files))}, which has not run.\n"
            "  overwrite=true trains again, and `python -m runner eval RUN code=current` scores with the edit."
        )
    if plan.settings["code"] == "current" and (path := changed_weights(plan.settings, record)):
        yield f"A finished run's result is from before the change to {path}.\n  overwrite=true trains again."
    if plan.settings["code"] == "current" and (names := changed_since_result(plan.folder, plan.job.sources.project)):
        yield f"A finished run's result is from before the change to {names}.\n  overwrite=true trains again."


def about_unknown_values(plan: Plan, record: Record | None) -> list[str]:
    names = unknown_values(record, plan.params) if record and not plan.overwrites(record) else []
    return [
        f"An earlier release took {name} for a secret, so the value that {plan.folder} had is not known.\n"
        f"  If it is one, write ${{secret:{name}}}. If it is a setting that you have changed, add resume=false."
        for name in names
    ]


def about_new_run(plan: Plan) -> list[str]:
    """Stored runs that the user may have meant."""
    hint = plan.twins().hint(swept=plan.job.sources.frozen is not None)
    return [hint] if hint else list(_left_behind(plan))


def _left_behind(plan: Plan) -> Iterator[str]:
    """Unfinished runs of the same command, which an edit to a config file has left behind."""
    label, dash, _ = plan.folder.name.rpartition("-")
    for folder in sorted(plan.folder.parent.glob(f"{glob.escape(label)}-*")) if dash else ():
        with contextlib.suppress(RunnerError, OSError):
            record = read_record(folder) if folder != plan.folder and saved_steps(folder / CHECKPOINTS) else None
            if record and record["command"] == plan.job.overrides and record["status"] not in ("finished", "running"):
                yield (
                    "This is a new run, as the config has changed since the same command left one unfinished.\n"
                    f"  To go on with that one: python -m runner {shlex.quote(f'resume={folder}')}"
                )


def ignored(plan: Plan, record: Record | None) -> str:
    """The keys in which a stored run is not the job's, for a rule may be too broad."""
    stored = revive(record["params"]) if record and Rules.of(plan.settings["directory"]) else {}
    keys = [key for key, value in plan.params.items() if key in stored and spelt(stored[key]) != spelt(value)]
    return f", with another {', '.join(keys)}, which directory.ignore leaves out" if keys else ""
