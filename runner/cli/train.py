"""`python -m runner [overrides]`, and `-m`."""

import os
import shlex
import sys
from pathlib import Path

from omegaconf import DictConfig

from runner.config import pieces
from runner.config.adopted import AdoptedLoader
from runner.config.arguments import key_of, quote, read_arguments
from runner.config.compose import run_hydra
from runner.config.keys import ours, prefix_in, setting
from runner.config.loaders import RootLoader
from runner.config.resolving import resolve
from runner.config.wording import PROGRAM, Unworded, Wording
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.launch import output, stored_config
from runner.launch.hydra_job import followed_run
from runner.launch.preloaded import import_configs
from runner.launch.script import Script
from runner.launch.task import JobError, Task
from runner.results import StoredRun
from runner.snapshot.sources import Sources
from runner.sweep import register_launchers
from runner.sweep.display import summarise


def check_is_run_of(run: StoredRun, script: Script | None, arguments: str) -> None:
    """A run's config fits only the program that made it."""
    if stored_config.script_entry(run) != (script and script.entry):
        program = f"python {run.record['program']}" if prefix_in(run.params) else PROGRAM
        raise Unworded(f"{run.dir} is a run of another program. Use: {program} {arguments}")


def _stored_run(overrides: list[str], script: Script | None) -> tuple[StoredRun, int | None] | None:
    prefix = "runner." if script else ""
    typed = next((each.partition("=")[2] for each in reversed(overrides) if key_of(each) == f"{prefix}resume"), "")
    if typed.lower() in ("", "true", "false", "null"):
        return None
    # A hash may look like a number.
    wanted = typed if typed.isalnum() else stored_config.given(overrides, f"{prefix}resume")
    root = str(stored_config.given(overrides, f"{prefix}directory.root") or "runs")
    if wanted == "latest":
        experiment = None if script else stored_config.given(overrides, "exp")
        return stored_config.latest_run(root, experiment, script.entry if script else None), None
    run, step = stored_config.find_run(wanted, root)
    check_is_run_of(run, script, shlex.quote(f"{'runner.' * bool(prefix_in(run.params))}resume={run.dir}"))
    return run, step


def compose(argv: list[str], task: Task) -> None:
    """Has Hydra call `task` with the config that `argv` means."""
    script = task.script
    flags, overrides, parsed = read_arguments(argv, f"python {script.program}" if script else PROGRAM, bool(script))
    if script is None:
        output.log_to_console()
        import_configs(Sources(task.project))
    else:
        output.stand_apart(Wording(script.program))
    register_launchers()
    options = dict(script.options) if script else {"version_base": "1.3", "config_path": None, "config_name": "config"}
    if not parsed.shell_completion and (found := _stored_run(overrides, script)):
        run, task.step = found
        key = "runner.resume" if script else "resume"
        others = [override for override in overrides if key_of(override) != key]
        overrides = [f"{key}={quote(os.fspath(run.dir))}", *stored_config.register(run, others, task.project)]
        task.stored, task.exp = run.dir, run.record.get("exp")
        flags += ["--config-name", stored_config.STORED]
    program, loader = (sys.argv[0], AdoptedLoader) if script else (PROGRAM, RootLoader)
    run_hydra(task, [program, *overrides, *flags], loader, task.project, **options)


class _Follower(Task):
    """A further rank that the run's own function has started. The first process holds the run."""

    def __call__(self, config: DictConfig) -> None:
        job = self.job(config)
        assert job.script and job.script.function and job.hydra and job.stored
        record = read_record(job.stored) or {}
        whole = job.hydra.placed(job.template, job.schemas, job.stored, record["times"]["launched"], False, False)
        pieces.build("seeding", ours(resolve(job.template))["seeding"]).apply(setting(record["params"], "seed"))
        job.hydra.call(job.script.function, whole)


def _follow(folder: Path, script: Script | None) -> int:
    if script is None or script.takes_run:
        raise RunnerError(
            "The run's function has started this command again, as another rank, and a `run` cannot be shared so.\n"
            "  Start the ranks with torchrun or srun instead."
        )
    compose([f"runner.resume={quote(str(folder))}"], _Follower(script))
    return 0


def main(argv: list[str], script: Script | None = None) -> int:
    if folder := followed_run():
        return _follow(folder, script)
    task, code = Task(script), 0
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
