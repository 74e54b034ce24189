"""`python -m runner [overrides]`, and `-m`."""

import os

from runner.config.arguments import key_of, quote, read_arguments
from runner.config.compose import run_hydra
from runner.launch import stored_config
from runner.launch.output import log_to_console
from runner.launch.task import JobError, Task
from runner.sweep import register_launchers
from runner.sweep.display import summarise


def compose(argv: list[str], task: Task) -> None:
    """Has Hydra call `task` with the config that `argv` means."""
    flags, overrides, parsed = read_arguments(argv)
    log_to_console()
    register_launchers()
    typed = next((override.partition("=")[2] for override in reversed(overrides) if key_of(override) == "resume"), "")
    if typed.lower() not in ("", "true", "false", "null") and not parsed.shell_completion:
        wanted = (
            typed if typed.isalnum() else stored_config.given(overrides, "resume")
        )  # A hash may look like a number.
        root = str(stored_config.given(overrides, "directory.root") or "runs")
        latest = wanted == "latest"
        run = (
            stored_config.latest_run(root, stored_config.given(overrides, "exp"))
            if latest
            else stored_config.find_run(wanted, root)
        )
        others = [override for override in overrides if key_of(override) != "resume"]
        overrides = [f"resume={quote(os.fspath(run.dir))}", *stored_config.register(run, others)]
        task.stored, task.exp = run.dir, run.record.get("exp")
    run_hydra(task, [*overrides, *flags], "config" if task.stored is None else stored_config.STORED)


def main(argv: list[str]) -> int:
    task, code = Task(), 0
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
