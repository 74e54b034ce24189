"""A key in `directory.ignore` that names nothing, so that the key which was meant still makes new runs."""

import re
from collections.abc import Iterable
from pathlib import Path

from runner.config.keys import Config, leaves, ours, theirs
from runner.config.sameness import Rules
from runner.errors import RunnerError, closest
from runner.launch.hydra_job import config_folders
from runner.launch.job import Job
from runner.snapshot import config_files


def check_ignored_keys(job: Job, config: Config, home: Path) -> None:
    """For a new run, whose neighbours are in `home`."""
    for pattern in Rules.of(ours(config)["directory"]).ignore:
        if _matches(pattern, (key for key, _ in leaves(config))):
            continue
        if any(_matches(pattern, params) for params in job.neighbours.params(home).values()):
            continue
        users = [key for key, _ in leaves(theirs(config))]
        meant = next((key for key in users if key.endswith(f".{pattern}")), None)
        if meant or not _is_in_another_config(pattern, job):
            hint = f" Did you mean {meant}?" if (meant := meant or closest(pattern, users)) else ""
            raise RunnerError(
                f"directory.ignore has {pattern}, which is no key of this config or of a stored run.{hint}\n"
                "  Correct it, remove it, or give the key a default in the config."
            )


def _matches(pattern: str, keys: Iterable[str]) -> bool:
    return any(map(Rules((pattern,)).ignores, keys))


def _is_in_another_config(pattern: str, job: Job) -> bool:
    """One rule may serve several experiments, or options of a group, of which only some have the key."""
    root = job.sources.frozen or job.sources.project
    folders = config_folders(job.hydra.config, root) if job.hydra else [Path("configs")]
    words = set()
    for file in config_files(job.sources, folders):
        text = (root / file).read_text("utf-8", errors="ignore")
        words |= {*file.parent.parts, *re.findall(r"([\w-]+)[\"']?\s*:", text)}
    return all(_matches(step, words) for step in pattern.split("."))
