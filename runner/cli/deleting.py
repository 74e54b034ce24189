"""What `rm` and `clean` share: show what would go, ask, and delete under each run's lock."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from runner.directory.deletion import bytes_freed, held
from runner.directory.lock import is_locked
from runner.directory.names import ORIGIN, RECORD, TAGS, TICKET
from runner.directory.record import has_sound_record, last_written, read_origin
from runner.directory.store import RunStore
from runner.directory.tags import Tags, are_in_doubt, read_tags
from runner.errors import RunnerError
from runner.results import StoredRun
from runner.results.listing import format_size, marked_status
from runner.results.ranking import count
from runner.results.selection import add_selection, add_status, nothing_found, select
from runner.results.tables import print_columns, printable, printable_lines


def add_options(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_status(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def chosen_runs(args: argparse.Namespace) -> list[StoredRun]:
    for path in args.paths:
        # `ls` takes these for the whole run, or for everything here.
        if not path or Path(path).expanduser().is_file():
            raise RunnerError(printable(f"{path!r} is not a folder. Name a run's folder, or the start of its hash."))
    if not (runs := select(args.paths, args.where, want=None, queued=True)):
        print(nothing_found(args.paths, bool(args.where)), file=sys.stderr)
    return runs


def leave(run: StoredRun, reason: object) -> None:
    print(f"Left {printable(run.place)}: {printable_lines(str(reason))}", file=sys.stderr)


def _check_choice(run: StoredRun) -> None:
    """A filter has gone by the run's records, and a damaged one may have been the reason."""
    name = RECORD if not has_sound_record(run.dir) else TAGS if are_in_doubt(RunStore(run.dir)) else None
    if name:
        raise RunnerError(
            f"its {name} is missing or not as the runner wrote it, so a filter cannot judge it.\n"
            "  To delete there, name the run's folder, with no --where or --status."
        )


def plan(
    runs: Sequence[StoredRun], files_of: Callable[[StoredRun], list[Path]], filtered: bool
) -> dict[StoredRun, list[Path]]:
    """The files of each run that may be touched. The others are named on stderr."""
    found = {}
    for run in runs:
        try:
            if run.status == "running" or is_locked(run.dir):
                raise RunnerError("it is running. Stop it first.")
            if run.status == "queued":
                raise RunnerError("it is queued. Stop it first.")
            if run.dir.is_symlink():
                raise RunnerError(f"it is a link. To delete there, name {run.dir.resolve()}")
            if not run.has_begun:
                found[run] = [run.dir / TICKET]
                continue
            if read_origin(run.dir).record is None:
                raise RunnerError(f"it has no {ORIGIN}, so the runner may not have made this folder.")
            if filtered:
                _check_choice(run)
            found[run] = files_of(run)
        except (RunnerError, OSError) as error:
            leave(run, error)
    return found


def agrees(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        raise RunnerError("There was no answer, so nothing is deleted. Add --yes to go on without asking.") from None


def carry_out(
    files: Mapping[StoredRun, list[Path]],
    delete: Callable[[StoredRun, list[Path]], object],
    what: str,
    yes: bool,
    /,
    **columns: list[str],
) -> bool:
    """Whether all of them have gone. `what` has a `{}` for the number of runs."""

    def summary(runs: Sequence[StoredRun]) -> str:
        return what.format(count(len(runs), "run"))

    runs, names = list(files), {run: set(RunStore(run.dir).files()) for run in files}
    table = {
        "run": [run.id[:8] for run in runs],
        "frees": [format_size(bytes_freed(files[run])) for run in runs],
        "status": [marked_status(run) for run in runs],
        "tags": [", ".join(run.tags) for run in runs],
        "dir": [str(run.dir) for run in runs],
    }
    print_columns({name: values for name, values in (table | columns).items() if any(values)})
    size = format_size(bytes_freed(path for run in runs for path in files[run]))
    if not (yes or agrees(f"Delete {summary(runs)}, freeing {size}?")):
        print("Nothing is deleted.")
        return False
    done, freed = [], 0
    for run in sorted(runs, key=lambda run: -len(run.dir.resolve().parts)):  # A named run may hold others.
        try:
            with held(run.dir):
                now = last_written(run.dir) or run.record
                ran = (now.uid, now.times) != (run.record.uid, run.record.times)
                is_tagged = read_tags(run.dir) != Tags(run.tags, run.note)
                if ran or is_tagged or set(RunStore(run.dir).files()) - names[run]:
                    raise RunnerError("it has changed since it was listed. Repeat the command.")
                freed += bytes_freed(files[run])
                delete(run, files[run])
            done.append(run)
        except (RunnerError, OSError) as error:
            leave(run, error)
    print(f"Deleted {summary(done)}, freeing {format_size(freed)}.")
    return len(done) == len(runs)
