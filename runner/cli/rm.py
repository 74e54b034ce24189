"""`python -m runner rm`: delete whole runs."""

import argparse
import sys
from pathlib import Path

from runner.cli.deleting import add_options, carry_out, chosen_runs, plan
from runner.directory.deletion import run_contents
from runner.directory.names import CHECKPOINTS
from runner.directory.replacing import is_pending
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import delete
from runner.results import StoredRun
from runner.results.tables import printable

_NAMED = 3


def _files(run: StoredRun, whole: bool) -> list[Path]:
    if is_pending(run.dir):
        raise RunnerError("an overwrite of it was killed. Repeat its command first, which puts it back in order.")
    if (link := run.dir / CHECKPOINTS).is_symlink():
        print(printable(f"{link} is a link. What it leads to stays: {link.resolve()}"), file=sys.stderr)
    if not whole and (others := RunStore(run.dir).foreign()):
        named = ", ".join(others[:_NAMED]) + f" and {len(others) - _NAMED} more" * (len(others) > _NAMED)
        raise RunnerError(f"it holds files that the runner did not write: {named}\n  Add --all to delete those too.")
    files = run_contents(run.dir)
    if any(path.is_dir() and path not in files for path in run.dir.iterdir()):
        print(printable(f"{run.dir} holds other runs. Those that are not listed stay."), file=sys.stderr)
    return files


def _delete(run: StoredRun, paths: list[Path]) -> None:
    for path in paths:
        delete(path)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner rm", description="Delete runs, after showing them and asking.")
    add_options(parser)
    parser.add_argument("--all", action="store_true", help="with a filter, also runs that hold files of your own")
    args = parser.parse_intermixed_args(argv)

    if not args.paths and not args.where:
        raise RunnerError("Say which runs to delete, as in `rm 3fa9c2d1`, `rm runs/foo` or `rm --status failed`.")
    runs = chosen_runs(args)
    files = plan(runs, lambda run: _files(run, args.all or not args.where), bool(args.where))
    done = not files or carry_out(files, _delete, "{}", args.yes)
    return 0 if done and len(files) == len(runs) else 1
