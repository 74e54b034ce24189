"""Which weights `init_from` names."""

import glob
import os
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.checkpoint.safetensor_files import holds_safetensors, pickled_weights
from runner.checkpoint.storage import WeightsSource
from runner.config.keys import Config, ours
from runner.directory.folder import recover
from runner.directory.names import BEST, CHECKPOINTS, LATEST, is_checkpoint, listing
from runner.directory.record import read_record
from runner.errors import RunnerError, UnreadableError
from runner.results import StoredRun, find_runs, load_run

_SINGLE_FILE = "runner.checkpoint.SingleFile"


def initial_weights(config: Config, needed: bool) -> tuple[WeightsSource | None, list[str]]:
    """A file, a folder of safetensors, or a run's best checkpoint or else its latest. Then the warnings."""
    if config["init_from"] is None:
        return None, []
    try:
        source, warnings = _find(_matched(str(config["init_from"]), config), config)
    except RunnerError as error:
        if needed or isinstance(error, UnreadableError):
            raise RunnerError(f"init_from: {error}") from None
        return None, []
    return source, warnings if needed else []


def _matched(text: str, config: Config) -> Path:
    """The one path that a glob matches, or the one run of a name."""
    path, root = Path(os.path.expanduser(text)), Path(os.path.expanduser(str(config["directory"].get("root", "runs"))))
    if path.exists():
        return path
    if glob.has_magic(text):
        found = [Path(each) for each in sorted(glob.glob(str(path)) or glob.glob(f"{glob.escape(str(root))}/{text}"))]
        if not found:
            raise RunnerError(f"Nothing matches {text}. `python -m runner ls` lists the runs.")
    elif (root / path).is_dir():
        found = [run.dir for run in find_runs(root / path)]
    else:
        found = sorted(root.glob(f"*/{text}")) if path.name == text else []
    if len(found) > 1:
        shown = "".join(f"\n  {each}" for each in found[:8]) + f"\n  and {len(found) - 8} more" * (len(found) > 8)
        raise RunnerError(f"{text} matches {len(found)} paths, and must match one:{shown}")
    return found[0] if found else path


def _find(path: Path, config: Config) -> tuple[WeightsSource, list[str]]:
    holder = path.absolute().parent.parent
    if path.absolute().parent.name == CHECKPOINTS and is_checkpoint(path.name) and read_record(holder):
        recover(holder)
        if path.exists():
            return _checkpoint(load_run(holder), path, config)
    is_run = path.is_dir() and read_record(path) is not None
    if path.is_file() or (path.is_dir() and not is_run and (holds_safetensors(path) or pickled_weights(path))):
        return WeightsSource(path.absolute()), []
    run = load_run(path, str(config["directory"].get("root", "runs")))
    if path.is_dir() and run.dir in path.parents and path != run.dir / CHECKPOINTS:
        raise RunnerError(
            f"{path} holds no safetensors files. It holds: {', '.join(sorted(listing(path))[:8]) or 'nothing'}\n"
            f"  Name one file of weights, or the run itself: init_from={run.dir}"
        )
    recover(run.dir)
    for file in (run.dir / CHECKPOINTS / name for name in (BEST, LATEST)):
        if file.exists():
            return _checkpoint(run, file, config)
    raise RunnerError(f"{path} has no checkpoint.")


def _storage(config: Config) -> str:
    return str(((config.get("checkpoint") or {}).get("storage") or {}).get("_target_", _SINGLE_FILE))


def _checkpoint(run: StoredRun, file: Path, config: Config) -> tuple[WeightsSource, list[str]]:
    theirs = _storage(ours(run.config)) if (run.dir / "config.yaml").exists() else _SINGLE_FILE
    source = WeightsSource(file.absolute(), None if theirs == _SINGLE_FILE else theirs, theirs == _storage(config))
    if run.status == "finished" or file.name not in (BEST, LATEST):
        return source, []
    unit, total, steps = run.record.get("unit") or "step", run.record.get("total"), saved_steps(file.parent)
    reached = f"{unit} {steps[0] if steps else run.record.get('step') or 0}" + (f" of {total}" if total else "")
    return source, [
        f"init_from: {run.dir} has not finished ({run.status}, saved at {reached}), so these are only its\n"
        f"  {file.stem} weights so far. For its final ones, let it finish, and start this run with overwrite=true."
    ]
