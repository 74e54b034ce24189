"""`python -m runner rm`: delete whole runs."""

import argparse
import sys
from pathlib import Path

from runner.cli.deleting import add_options, agrees, carry_out, chosen_runs, leave, plan
from runner.directory.deletion import run_contents
from runner.directory.names import CHECKPOINTS
from runner.directory.replacing import is_pending
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import delete
from runner.mirror import agent, uploader
from runner.mirror.synced import Synced
from runner.results import StoredRun
from runner.results.listing import disk_size, format_size, marked_status
from runner.results.ranking import count
from runner.results.tables import print_columns, printable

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


def _from_mirror(runs: list[StoredRun], yes: bool) -> int:
    views = {run: run.view for run in runs if run.view}
    if len(views) < len(runs):
        raise RunnerError("These are both folders and copies in a mirror. Give one command for each kind.")
    sizes, statuses = [format_size(disk_size(run)) for run in runs], list(map(marked_status, runs))
    print_columns(
        {"run": [run.id[:8] for run in runs], "frees": sizes, "status": statuses, "url": [r.place for r in runs]}
    )
    if not (yes or agrees(f"Delete {count(len(runs), 'run')} from the mirror, with all their files?")):
        print("Nothing is deleted.")
        return 1
    done = 0
    for run, view in views.items():
        try:
            agent.call(uploader.remove, view.address, view.entry)
            done += 1
        except RunnerError as error:
            leave(run, error)
    print(f"Deleted {count(done, 'run')} from the mirror.")
    return int(done < len(runs))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner rm", description="Delete runs, after showing them and asking.")
    add_options(parser)
    parser.add_argument("--all", action="store_true", help="with a filter, also runs that hold files of your own")
    args = parser.parse_intermixed_args(argv)

    if not args.paths and not args.where:
        raise RunnerError("Say which runs to delete, as in `rm 3fa9c2d1`, `rm runs/foo` or `rm --status failed`.")
    runs = chosen_runs(args)
    if any(run.view for run in runs):
        return _from_mirror(runs, args.yes)
    files = plan(runs, lambda run: _files(run, args.all or not args.where), bool(args.where))
    mirrors = {Synced.of(run.dir).mirror for run in files}
    done = not files or carry_out(files, _delete, "{}", args.yes)
    for mirror in sorted(mirrors - {""}):
        print(
            printable(f"The copies in {mirror} stay, and a run's command fetches its own again. `rm URL` deletes one.")
        )
    return 0 if done and len(files) == len(runs) else 1
