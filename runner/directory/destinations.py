"""Keeps a file that a command is asked to write out of the runner's own."""

import os
from pathlib import Path

from runner.directory.names import CHECKPOINTS, LOCK, ORIGIN, TAGS, is_reserved
from runner.directory.seals import stated_seal
from runner.directory.store import RunStore
from runner.errors import RunnerError


def check_destination(path: Path) -> None:
    if path.is_file() and stated_seal(path):
        raise RunnerError(f"{path} is a checkpoint of the runner's. Choose another name.")
    for spelling in (Path(os.path.abspath(path)), path.resolve()):
        run = next((each for each in spelling.parents if _is_run(each)), None)
        if run is not None and (name := spelling.relative_to(run).as_posix()):
            if name.startswith(f"{CHECKPOINTS}/"):
                raise RunnerError(f"{run / CHECKPOINTS} is for the run's own checkpoints. Choose another folder.")
            if is_reserved(name.partition("/")[0]) or name in (TAGS, *RunStore(run).entries()):
                raise RunnerError(f"{path} belongs to the run in {run}. Choose another name.")


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (LOCK, ORIGIN))
