"""A key in `directory.ignore` that names nothing, so that the key which was meant still makes new runs."""

import re
from collections.abc import Iterable
from pathlib import Path

from runner.config.keys import leaves, theirs
from runner.config.sameness import Rules
from runner.errors import RunnerError, closest
from runner.launch.spec import RunSpec
from runner.snapshot import config_files
from runner.spelling import KEY


def check_ignored_keys(spec: RunSpec, home: Path) -> None:
    """For a new run, whose neighbours are in `home`."""
    config = spec.config
    for pattern in spec.rules.ignore:
        if _matches(pattern, (key for key, _ in leaves(config))):
            continue
        if any(_matches(pattern, params) for params in spec.neighbours.params(home).values()):
            continue
        users = [key for key, _ in leaves(theirs(config))]
        meant = next((key for key in users if key.endswith(f".{pattern}")), None)
        if meant or not _is_in_another_config(pattern, spec):
            hint = f" Did you mean {meant}?" if (meant := meant or closest(pattern, users)) else ""
            raise RunnerError(
                f"{KEY}directory.ignore has {pattern}, which is no key of this config or of a stored run.{hint}\n"
                "  Correct it, remove it, or give the key a default in the config."
            )


def _matches(pattern: str, keys: Iterable[str]) -> bool:
    return any(map(Rules((pattern,)).ignores, keys))


def _is_in_another_config(pattern: str, spec: RunSpec) -> bool:
    """One rule may serve several experiments, or options of a group, of which only some have the key."""
    root = spec.sources.sweep_copy or spec.sources.project
    folders = spec.entry.config_folders(spec.sources) or [Path("configs")]
    words = set()
    for file in config_files(spec.sources, folders):
        text = (root / file).read_text("utf-8", errors="ignore")
        words |= {*file.parent.parts, *re.findall(r"([\w-]+)[\"']?\s*:", text)}
    return all(_matches(step, words) for step in pattern.split("."))
