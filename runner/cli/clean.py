"""`python -m runner clean`: delete the checkpoints that finished runs no longer need, and those of paused trials."""

import argparse
from pathlib import Path

from runner.checkpoint.cleaning import own_files, spare_files
from runner.cli.deleting import add_options, carry_out, chosen_runs, plan
from runner.directory.names import CHECKPOINTS
from runner.directory.store import RunStore
from runner.results import StoredRun
from runner.results.ranking import count
from runner.results.selection import check_are_local

_NAMED = 4


def _names(run: StoredRun, files: list[Path]) -> str:
    names = " ".join(str(file.relative_to(run.dir / CHECKPOINTS)) for file in files[:_NAMED])
    return names + (f" and {len(files) - _NAMED} more" if len(files) > _NAMED else "")


def _files(run: StoredRun, only_best: bool) -> list[Path]:
    store, best = RunStore(run.dir), (run.best or {}).get("file")
    return [
        run.dir / name for name in (own_files(store) if run.status == "paused" else spare_files(store, best, only_best))
    ]


def _delete(run: StoredRun, paths: list[Path]) -> None:
    RunStore(run.dir).delete(path.relative_to(run.dir).as_posix() for path in paths)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner clean",
        description="Delete all but the best, latest and permanent checkpoints of finished runs, and all of paused "
        "trials, after asking.",
    )
    add_options(parser)
    parser.add_argument("--only-best", action="store_true", help="delete the latest and the permanent ones too")
    args = parser.parse_intermixed_args(argv)

    check_are_local(args.paths, "clean")
    runs = chosen_runs(args)
    finished = [run for run in runs if run.status in ("finished", "paused")]
    if len(finished) < len(runs):
        print(f"Left out {count(len(runs) - len(finished), 'unfinished run')}.")
    found = plan(finished, lambda run: _files(run, args.only_best), bool(args.where))
    if not (files := {run: each for run, each in found.items() if each}):
        print("Nothing to clean.")
    elif args.only_best:
        print("Without its latest checkpoint a run serves init_from=, but no longer eval or resume=.")
    if any(run.status == "paused" for run in files):
        print("A paused trial keeps its scores. If it is ever to go on, it trains again from its start.")
    names = [_names(run, each) for run, each in files.items()]
    done = not files or carry_out(files, _delete, "checkpoints of {}", args.yes, files=names)
    return 0 if done and len(found) == len(finished) else 1
