"""`python -m runner [overrides]`, and `-m`."""

import os
import shlex
import sys
from pathlib import Path

from omegaconf import DictConfig

from runner.config import pieces
from runner.config.arguments import key_of, quote, read_arguments
from runner.config.keys import prefix_in, setting
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.front_ends import stored_runs
from runner.front_ends.base import FrontEnd
from runner.front_ends.compose import run_hydra
from runner.front_ends.script_job import ScriptJob
from runner.front_ends.task import JobError, Task
from runner.launch.leader import followed_run
from runner.mirror.address import configured
from runner.results import StoredRun
from runner.spelling import KEY, PROGRAM
from runner.sweep import register_launchers
from runner.sweep.display import summarise


def check_is_run_of(run: StoredRun, front_end: FrontEnd, arguments: str) -> None:
    """A run's config fits only the program that made it."""
    if stored_runs.script_entry(run) != front_end.entry:
        program = run.record.program or "-m runner"
        raise RunnerError(f"{run.dir} is a run of another program. Use: python {program} {arguments}")


def _stored_run(overrides: list[str], front_end: FrontEnd) -> tuple[StoredRun, int | None] | None:
    typed = next((each.partition("=")[2] for each in reversed(overrides) if key_of(each) == f"{KEY}resume"), "")
    if typed.lower() in ("", "true", "false", "null"):
        return None
    # A hash may look like a number.
    wanted = typed if typed.isalnum() else stored_runs.given(overrides, f"{KEY}resume")
    root = str(stored_runs.given(overrides, f"{KEY}directory.root") or "runs")
    mirror = configured({"root": root, "mirror": stored_runs.given(overrides, f"{KEY}directory.mirror")})
    if wanted == "latest":
        experiment = None if front_end.entry else stored_runs.given(overrides, "exp")
        return stored_runs.latest_run(root, mirror, experiment, front_end.entry), None
    run, step = stored_runs.find_run(stored_runs.in_mirror(wanted, root, mirror), root)
    check_is_run_of(run, front_end, shlex.quote("runner." * bool(prefix_in(run.params)) + "resume=" + str(run.dir)))
    return run, step


def compose(argv: list[str], task: Task) -> None:
    """Has Hydra call `task` with the config that `argv` means."""
    front_end, adopted = task.front_end, task.front_end.loader.adopted
    flags, overrides, parsed = read_arguments(argv, f"python {PROGRAM}", adopted)
    front_end.start()
    register_launchers()
    if not parsed.shell_completion and (found := _stored_run(overrides, front_end)):
        (run, task.step), key = found, f"{KEY}resume"
        others = [override for override in overrides if key_of(override) != key]
        overrides = [f"{key}={quote(os.fspath(run.dir))}", *stored_runs.register(run, others, front_end.project)]
        task.resumes = run.dir
        flags += ["--config-name", stored_runs.STORED]
    program = sys.argv[0] if adopted else f"python {PROGRAM}"
    run_hydra(task, [program, *overrides, *flags], front_end.loader, front_end.project, **front_end.options)


class _Follower(Task):
    """A further rank that the run's own function has started. The first process holds the run."""

    def __call__(self, config: DictConfig) -> None:
        spec, function = self.spec(config), self.front_end.function
        record = spec.resumes and read_record(spec.resumes)
        assert spec.resumes and record and function and isinstance(spec.entry, ScriptJob)
        whole = spec.entry.placed(spec.template, spec.schemas, spec.resumes, record.times["launched"], False, False)
        pieces.build("seeding", spec.settings["seeding"]).apply(setting(record.params, "seed"))
        spec.entry.call(function, whole)


def _follow(folder: Path, front_end: FrontEnd) -> int:
    if front_end.takes_run:
        raise RunnerError(
            "The run's function has started this command again, as another rank, and a `run` cannot be shared so.\n"
            "  Start the ranks with torchrun or srun instead."
        )
    compose([f"{KEY}resume={quote(str(folder))}"], _Follower(front_end))
    return 0


def main(argv: list[str], front_end: FrontEnd) -> int:
    if folder := followed_run():
        return _follow(folder, front_end)
    return carry_out(argv, Task(front_end))


def carry_out(argv: list[str], task: Task) -> int:
    """Gives the exit status."""
    code = 0
    try:
        compose(argv, task)
    except JobError as error:
        code = error.code
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
    except ValueError:
        if not task.outcomes or any(outcome.result is not None for outcome in task.outcomes):
            raise
        code = 1  # A sweeper found no result to rank.
    if not task.swept or not task.outcomes:
        return code
    summarise(task.outcomes, task.overwrites)
    if code > 128:
        return code
    return (
        2
        if all(o.status == "refused" for o in task.outcomes)
        else int(bool(code) or any(o.code for o in task.outcomes))
    )
