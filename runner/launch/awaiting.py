"""Whether `init_from` names a run that is not ready yet, but is going to be."""

import contextlib
import os
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.config.keys import Config
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RunRecord
from runner.errors import RunnerError
from runner.launch.init_source import matched, root_of, split_step
from runner.launch.plan import Plan
from runner.launch.run_patterns import is_match
from runner.results import load_run


def needs_weights(plan: Plan) -> bool:
    settings = plan.spec.settings
    if settings["init_from"] is None or plan.parent is not None:
        return False
    return bool(settings["overwrite"]) or not saved_steps(plan.folder / CHECKPOINTS)


def planned_record(plan: Plan) -> RunRecord:
    return RunRecord(plan.id, "queued", params=plan.spec.as_json(plan.spec.params), choices=plan.spec.choices)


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


def running_source(settings: Config) -> Path | None:
    """The run that `init_from` names, if that is running, and has not saved the step that is asked for."""
    text, step = split_step(str(settings["init_from"]))
    with contextlib.suppress(RunnerError):
        path = matched(text, settings, needed=True)
        run = load_run(path, root_of(settings))
        is_there = step in saved_steps(run.dir / CHECKPOINTS) or (path.is_file() and not path.is_symlink())
        return run.dir if run.status == "running" and not is_there else None
    return None
