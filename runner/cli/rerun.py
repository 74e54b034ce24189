"""`python -m runner rerun`: trains again, from a run's own config and code."""

import argparse
import contextlib
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.cli.train import carry_out
from runner.config.arguments import key_of, quote, read_arguments
from runner.config.keys import ours
from runner.config.overrides import parse
from runner.directory.names import CODE
from runner.errors import RunnerError, require_integer
from runner.front_ends import reruns
from runner.front_ends.base import FrontEnd
from runner.front_ends.stored_runs import STORED, given, script_entry
from runner.front_ends.task import Task
from runner.mirror.address import is_mirrored
from runner.mirror.copies import records
from runner.mirror.synced import Synced
from runner.process.ranks import Ranks
from runner.results import StoredRun
from runner.results.obtaining import obtain
from runner.results.ranking import add_ranking, count, rank
from runner.results.selection import select
from runner.results.tables import printable
from runner.snapshot.imports import RunCode
from runner.snapshot.sources import Sources
from runner.spelling import KEY, PROGRAM

_COPIES = "reruns"


def _is_override(word: str) -> bool:
    """The name of a run's folder has an = too, and ends in its hash."""
    is_path = os.path.exists(word) or is_mirrored(word) or re.fullmatch(r"[^=]*/.*-[0-9a-f]{8}/?", word)
    return not is_path and bool(re.match(r"~\w|[^=]+=", word))


def _best(paths: Sequence[str], root: str, args: argparse.Namespace) -> list[StoredRun]:
    """A run of each of the best groups. Earlier reruns do not count, so a repeat of the command takes the same."""
    runs = [run for run in select(paths, args.where) if run.record.rerun_of is None]
    finished = [run for run in runs if run.status == "finished"]
    args.metric = args.metric or (
        "best" if finished and all(run.best and not run.record.earlier_bests for run in finished) else None
    )
    (ranking,) = rank([runs], args)
    groups = [group for group in ranking.groups if not math.isnan(group.summary["mean"])]
    if not groups:
        raise RunnerError(printable(f"{', '.join(paths)} has no finished run with a score. --top ranks only those."))
    if not groups[0].mode or len({(group.metric, group.mode) for group in groups}) > 1:
        raise RunnerError("\n".join([*ranking.notes[:3], "  --top needs one ranking. Give one experiment's folder."]))
    few = f" Only {count(len(groups), 'setting')} finished. Name a paused trial by its hash." * (len(groups) < args.top)
    print(ranking.notes[0] + few, *ranking.cautions, sep="\n", file=sys.stderr)
    places = (group.runs[0].place for group in groups[: args.top])
    return [obtain(place, root, records) for place in places]  # `select` has hidden their secrets.


def _find(path: str, root: str) -> StoredRun:
    """A hash is looked up where the new runs go, and then in the usual place."""
    with contextlib.suppress(RunnerError):
        return obtain(path, root, records)
    try:
        return obtain(path, "runs", records)
    except RunnerError as error:
        raise RunnerError(f"{error}" + "\n  Or take the best of them with --top N." * os.path.isdir(path)) from None


def _unpack(run: StoredRun) -> None:
    """For someone who has only the run's folder: an empty folder becomes its project."""
    here, code = Path.cwd(), run.dir / CODE
    others = [each for each in here.iterdir() if each.name[0] != "." and not run.dir.absolute().is_relative_to(each)]
    if (
        not others
        and not here.is_relative_to(run.dir.resolve())
        and RunCode(run.dir).edited(Sources(here))
        and code.is_dir()
    ):
        shutil.copytree(code, here, copy_function=shutil.copyfile, dirs_exist_ok=True)
        print(f"Copied the run's code into {here}.", file=sys.stderr)


def _hand_over(run: StoredRun, argv: list[str], front_end: FrontEnd) -> None:
    """A script's config is composed by that script."""
    entry, program = script_entry(run), shlex.split(run.record.program or "-m runner")
    if entry == front_end.entry:
        return
    if front_end.entry is None and entry and Path(entry.partition(":")[0]).is_file():
        sys.stderr.flush()
        os.execv(sys.executable, [sys.executable, *program, "rerun", *argv])
    raise RunnerError(
        f"{run.dir} is a run of `python {shlex.join(program)}`.\n"
        "  Give `python -m runner rerun` in its project's folder, or in an empty one, which then gets the run's code."
    )


def _check(run: StoredRun, overrides: list[str], project: Path) -> None:
    if run.record.parent:
        raise RunnerError(
            f"{run.dir} went on from step {run.record.parent.get('step')} of another run, so its config alone would "
            f"train something else.\n  `python {PROGRAM} show` names that run. Rerun it, and go on with {KEY}resume=."
        )
    if given(overrides, f"{KEY}code") != "current" and (lost := RunCode(run.dir).lost(Sources(project))):
        raise RunnerError(
            f"{run.dir} has no copy of {', '.join(map(str, lost))}, and today's is not the same.\n"
            f"  Add {KEY}code=current to train with today's code."
        )
    counts = [given(overrides, f"hydra.launcher.{key}") or 1 for key in ("nodes", "tasks_per_node")]
    ranks, wanted = max(math.prod(counts), Ranks.from_environment().world_size), run.record.fixed_ranks
    if wanted not in (None, ranks):
        raise RunnerError(
            f"{run.dir} was trained on {wanted} rank(s), and on {ranks} it would differ.\n"
            f"  Use torchrun --nproc-per-node={wanted}, or hydra/launcher=slurm hydra.launcher.tasks_per_node={wanted}."
        )


def _root(runs: Sequence[StoredRun], is_copy: bool) -> list[str]:
    """Beside the runs if they lie in their own place, though a plain copy would only find its original there."""
    if (stored := ours(runs[0].config)["directory"].get("root")) is None:
        return []
    is_own = Path(stored).expanduser().resolve() in runs[0].dir.resolve().parents
    root = str(stored) if is_own else "runs"
    if is_copy and any(Path(root).expanduser().resolve() in run.dir.resolve().parents for run in runs):
        root = _COPIES if root != _COPIES else f"{_COPIES}/again"
    return [f"{KEY}directory.root={root if root.isidentifier() else quote(root)}"] * (root != stored)


def _has_mirror(run: StoredRun) -> bool:
    return bool(ours(run.config)["directory"].get("mirror") or Synced.of(run.dir).mirror)


def main(argv: list[str], front_end: FrontEnd) -> int:
    parser = argparse.ArgumentParser(
        f"python {PROGRAM} rerun",
        usage="%(prog)s RUN... [key=value ...]\n       %(prog)s PATH --top N [key=value ...]",
        description="Train again from a run's own config and code. Lists in the overrides sweep, as in seed=0,1,2.",
    )
    parser.add_argument("words", nargs="+", metavar="RUN", help="a run's folder or hash, or an override")
    parser.add_argument("--top", type=int, metavar="N", help="take the best N settings below PATH")
    parser.add_argument("--where", action="append", default=[], metavar="TEST", help="as for compare, with --top")
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    add_ranking(parser)
    args = parser.parse_intermixed_args(argv)
    paths = [word for word in args.words if not _is_override(word)]
    typed = [word for word in args.words if word not in paths]
    if not paths:
        parser.error("name a run")
    _, overrides, _ = read_arguments(["-m", *typed], parser.prog, front_end.loader.adopted)
    place = next((given(overrides, key) for key in map(key_of, overrides) if key.endswith("directory.root")), "runs")
    if args.top is None:
        runs = list({(run := _find(path, str(place))).dir.resolve(): run for path in paths}.values())
    else:
        require_integer("--top", args.top, 1)
        runs = _best(paths, str(place), args)
    if len(set(map(script_entry, runs))) > 1:
        raise RunnerError("These are runs of different programs. Give one command for each program.")
    _unpack(runs[0])
    _hand_over(runs[0], argv, front_end)
    for run in runs:
        _check(run, overrides, front_end.project)
    for key in set(map(key_of, overrides)) & {f"{KEY}resume", f"{KEY}overwrite"}:
        raise RunnerError(f"rerun makes new runs, so it takes no {key}. Give them another {KEY}directory.root instead.")
    keys = [key_of(each) for each in overrides]
    of_no_result = [f"{KEY}{key}" for key in ("directory.root", "directory.mirror", "code")]
    is_copy = all(key.startswith("hydra") or key in of_no_result for key in keys)
    overrides += [] if f"{KEY}directory.root" in keys else _root(runs, is_copy)
    is_moved = any(key_of(each) == f"{KEY}directory.root" for each in overrides)
    if is_moved and f"{KEY}directory.mirror" not in keys and any(map(_has_mirror, runs)):
        overrides.append(f"{KEY}directory.mirror=null")  # A copy would find its original there, or it is another's.
    sweeps = len(runs) > 1 or "hydra/launcher" in keys or any(each.is_sweep_override() for each in parse(overrides))
    for run in runs:
        print(printable(f"From {run.dir}"), file=sys.stderr, flush=True)
    task = Task(front_end)
    task.reruns, overrides = reruns.register(runs, overrides, front_end.project, is_copy)
    return carry_out([*overrides, "--config-name", STORED, *["-m"] * (sweeps or args.multirun)], task)
