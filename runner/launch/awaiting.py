"""Whether `init_from` names a run that is not ready yet, but is going to be."""

import contextlib
import os
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.config.keys import Config, setting
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RunRecord
from runner.errors import RunnerError
from runner.launch.init_source import matched, root_of, split_step
from runner.launch.plan import Plan
from runner.launch.run_patterns import is_match
from runner.results import StoredRun, find_runs, load_run
from runner.results.scanner import Scanner


def needs_weights(plan: Plan) -> bool:
    settings = plan.spec.settings
    if settings["init_from"] is None or plan.parent is not None:
        return False
    return bool(settings["overwrite"]) or not saved_steps(plan.folder / CHECKPOINTS)


def planned_record(plan: Plan) -> RunRecord:
    spec = plan.spec
    about = {"name": str(spec.settings["name"]), "exp": spec.entry.exp, "program": spec.entry.program}
    record = RunRecord(
        plan.id, "queued", params=spec.as_json(spec.params), choices=spec.choices, command=spec.overrides
    )
    return record.but(**about)


def may_name(settings: Config, folder: Path, record: RunRecord) -> bool:
    """Whether `init_from` leads into that folder, or to a folder above it. It need not exist."""
    text, _ = split_step(str(settings["init_from"]))
    if record.id.startswith(text):
        return True
    folder, root = Path(os.path.abspath(folder)), root_of(settings)
    steps = [*reversed(folder.parents), folder][1:]
    for start in (Path(), root, root / "*"):
        parts = Path(os.path.abspath(start / os.path.expanduser(text))).parts[1:]
        if all(
            part == step.name or is_match(step, part, record if step == folder else None)
            for step, part in zip(steps, parts, strict=False)
        ):
            return True
    return False


def is_source(plan: Plan, folder: Path, record: RunRecord) -> bool:
    """A run with the same `init_from` may match its pattern, and is a sibling."""
    is_sibling = setting(record.params, "init_from") == setting(plan.spec.params, "init_from")
    return not is_sibling and may_name(plan.spec.settings, folder, record)


def _is_coming(run: StoredRun) -> bool:
    """A job that waits in a local sweep does not count: it may be waiting for the one that asks."""
    return run.status == "running" or (run.status == "queued" and run.record.job is not None)


def pending_source(plan: Plan) -> StoredRun | None:
    """The run that `init_from` names, if that is running or queued, and has not saved the step that is asked for."""
    settings, scanner = plan.spec.settings, Scanner(queued=True)
    (text, step), root = split_step(str(settings["init_from"])), root_of(settings)
    with contextlib.suppress(RunnerError):
        path = matched(text, settings, needed=True)
        if path.is_file() and not path.is_symlink():
            return None
        run = load_run(load_run(path, root).dir, scanner=scanner)
        return run if _is_coming(run) and step not in saved_steps(run.dir / CHECKPOINTS) else None
    queued = (run for run in find_runs(root, scanner=scanner) if run.status == "queued") if root.is_dir() else ()
    return next((run for run in queued if _is_coming(run) and is_source(plan, run.dir, run.record)), None)
