"""Which weights `init_from` names."""

import functools
import glob
import os
import re
import shlex
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps, step_file
from runner.checkpoint.safetensor_files import holds_safetensors, pickled_weights
from runner.checkpoint.storage import WeightsSource
from runner.config.keys import Config, ours, setting
from runner.directory.folder import recover
from runner.directory.names import BEST, CHECKPOINTS, LATEST, SYNCED, is_checkpoint, listing
from runner.directory.record import read_record
from runner.directory.tickets import unkept
from runner.errors import MirrorError, RunnerError, UnreadableError
from runner.files import exists
from runner.launch.run_patterns import matches
from runner.mirror import copies
from runner.mirror.address import is_url
from runner.mirror.fetching import complete
from runner.results import StoredRun, find_runs, load_run
from runner.results.obtaining import localised, obtain
from runner.spelling import KEY, PROGRAM

_SINGLE_FILE = "runner.checkpoint.SingleFile"


def initial_weights(config: Config, needed: bool) -> WeightsSource | None:
    """A file, a folder of safetensors, or a run's checkpoint: that of `@STEP`, or else its best, or else its latest.

    They are not `needed` by a run that has started from them already, so nothing about them refuses it.
    """
    if config["init_from"] is None:
        return None
    text, step = split_step(str(config["init_from"]))
    try:
        path = matched(text, config, needed)
        return _find(path, config, needed) if step is None else _at_step(path, step, config)
    except RunnerError as error:
        if needed or isinstance(error, UnreadableError | MirrorError):
            raise RunnerError(f"{KEY}init_from: {error}") from None
        return None


def split_step(text: str) -> tuple[str, int | None]:
    match = None if os.path.exists(os.path.expanduser(text)) else re.fullmatch(r"(.+)@(\d+)", text)
    return (match[1], int(match[2])) if match else (text, None)


def root_of(config: Config) -> Path:
    return Path(os.path.expanduser(str(config["directory"].get("root", "runs"))))


def matched(text: str, config: Config, needed: bool) -> Path:
    """The one path that a pattern matches, or the one run of a name."""
    root = root_of(config)
    path = Path(os.path.expanduser(localised(text, root)))
    if path.exists() or is_url(text):
        return path
    if glob.has_magic(text):
        found = matches(Path(), path) or matches(root, path)
        if not found:
            raise RunnerError(f"Nothing matches {text}. `python {PROGRAM} ls` lists the runs.")
        if len(found) > 1 and not needed:  # A run that has begun may have gone by the folders' names.
            found = [each for each in found if each.match(str(path))] or found
    elif (root / path).is_dir():
        found = [run.dir for run in find_runs(root / path)]
    else:
        found = sorted(root.glob(f"*/{text}")) if path.name == text else []
    if len(found) > 1:  # The run itself may lie among them.
        found = [each for each in found if setting(_params(each), "init_from") != config["init_from"]] or found
    if len(found) > 1:
        shown = "".join(f"\n  {each}" for each in found[:8]) + f"\n  and {len(found) - 8} more" * (len(found) > 8)
        raise RunnerError(f"{text} matches {len(found)} paths, and must match one:{shown}{_narrower(path, found)}")
    return found[0] if found else path


def _params(folder: Path) -> dict[str, Any]:
    return record.params if (record := read_record(folder)) else {}


def _narrower(pattern: Path, found: list[Path]) -> str:
    first, *others = map(_params, found)
    keys = [key for key, value in first.items() if any(other.get(key) != value for other in others)]
    if not keys or not all(others):
        return ""
    terms = "*".join(f"{key}={first[key]}" for key in keys)
    narrower = pattern.parent / f"*{terms}{pattern.name}" if re.match(r"\*.*=", pattern.name) else found[0]
    return f"\n  They differ in {', '.join(keys)}. For the first: {shlex.quote(f'{KEY}init_from={narrower}')}"


def _at_step(path: Path, step: int, config: Config) -> WeightsSource:
    run = obtain(path, root_of(config), copies.checkpoint(step_file(Path(), step).name))
    recover(run.dir)
    steps = saved_steps(run.dir / CHECKPOINTS)
    if step not in steps:
        raise RunnerError(
            f"{run.dir} has no checkpoint of step {step}. It has: {', '.join(map(str, reversed(steps))) or 'none'}\n"
            f"  {KEY}checkpoint.keep_every=N keeps one every N steps."
        )
    return _checkpoint(run, step_file(run.dir / CHECKPOINTS, step), config, needed=False)


def _find(path: Path, config: Config, needed: bool) -> WeightsSource:
    holder = path.absolute().parent.parent
    if path.absolute().parent.name == CHECKPOINTS and is_checkpoint(path.name) and read_record(holder):
        recover(holder)
        complete(holder, copies.checkpoint(path.name))
        if path.exists():
            return _checkpoint(load_run(holder), path, config, needed)
    for above in (each for each in path.parents if not path.exists() and exists(each / SYNCED)):
        complete(above, functools.partial(copies.first_of, [path.relative_to(above).as_posix()]))
    is_run = path.is_dir() and read_record(path) is not None
    if path.is_file() or (path.is_dir() and not is_run and (holds_safetensors(path) or pickled_weights(path))):
        return WeightsSource(path.absolute())
    run = load_run(path, root_of(config))
    if path.is_dir() and run.dir in path.parents and path != run.dir / CHECKPOINTS:
        raise RunnerError(
            f"{path} holds no safetensors files. It holds: {', '.join(sorted(listing(path))[:8]) or 'nothing'}\n"
            f"  Name one file of weights, or the run itself: {KEY}init_from={run.dir}"
        )
    recover(run.dir)
    complete(run.dir, copies.checkpoint(BEST, LATEST))
    for file in (run.dir / CHECKPOINTS / name for name in (BEST, LATEST)):
        if file.exists():
            return _checkpoint(run, file, config, needed)
    raise RunnerError(f"{path} has no checkpoint.")


def _storage(config: Config) -> str:
    return str(((config.get("checkpoint") or {}).get("storage") or {}).get("_target_", _SINGLE_FILE))


def _checkpoint(run: StoredRun, file: Path, config: Config, needed: bool) -> WeightsSource:
    theirs = _storage(ours(run.config)) if (run.dir / "config.yaml").exists() else _SINGLE_FILE
    if needed and file.name in (BEST, LATEST) and (ticket := unkept(run.dir)):
        raise RunnerError(
            f"{run.dir} has been submitted again, as Slurm job {ticket.job}, and still has its earlier weights.\n"
            f"  Let it train first. To keep those weights: python {PROGRAM} stop {shlex.quote(str(run.dir))}"
        )
    if needed and run.status != "finished" and file.name in (BEST, LATEST):
        steps = saved_steps(file.parent)
        now = f"{run.dir}@{steps[0]}" if steps else file.resolve()
        raise RunnerError(
            f"{run.dir} has not finished ({run.status}), so its {file.stem} weights may still change.\n"
            f"  Let it finish, or name the step to start from: {shlex.quote(f'{KEY}init_from={now}')}"
        )
    return WeightsSource(file.absolute(), None if theirs == _SINGLE_FILE else theirs, theirs == _storage(config))
