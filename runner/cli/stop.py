"""`python -m runner stop`: saves and stops running runs, and cancels queued ones."""

import argparse
import sys
import time

from runner.directory import stop_requests, tickets, waiting_lists
from runner.directory.lock import is_locked
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.results import StoredRun
from runner.results.listing import format_progress
from runner.results.selection import add_selection, add_status, check_are_local, select
from runner.results.tables import printable

_PATIENCE_SECONDS = 180
"""A host may see a new file a minute late, and a killed process's lease lasts two."""


def _has_ended(run: StoredRun) -> bool:
    now = read_record(run.dir)
    return not is_locked(run.dir) or now is None or (now.host, now.pid) != (run.record.host, run.record.pid)


def _stop(running: list[StoredRun]) -> list[StoredRun]:
    """Gives those that have not stopped in time."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while running and time.monotonic() < deadline:
        for run in list(running):
            if not _has_ended(run):
                stop_requests.ask(run.dir)  # Again and again: a run that is only starting throws the file away.
                continue
            running.remove(run)
            stop_requests.withdraw(run.dir)
            now = StoredRun(run.dir, read_record(run.dir) or run.record)
            print(printable(f"{run.dir}: {now.status} at {format_progress(now)}"), flush=True)
        time.sleep(0.2 if running else 0)
    return running


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner stop",
        description="Save and stop runs on any host that shares their folder, and cancel those that are queued.",
    )
    add_selection(parser)
    add_status(parser)
    args = parser.parse_intermixed_args(argv)

    if not all(args.paths) or not (args.paths or args.where):
        raise RunnerError("Say which runs to stop, as in `stop 3fa9c2d1`, `stop runs/foo` or `stop --status queued`.")
    check_are_local(args.paths, "stop")
    chosen = select(args.paths, args.where, queued=True)
    runs = [run for run in chosen if run.status in ("running", "queued")]
    for run in (run for run in chosen if run not in runs and tickets.unkept(run.dir)):
        tickets.remove_ticket(run.dir)
    if not runs:
        print("None of these runs is running or queued.")
        return 0
    submitted = tickets.standing_tickets(run.dir for run in runs)
    try:
        for folder, ticket in submitted.items():
            tickets.cancel(folder, ticket)
        waiting = [run.dir for run in runs if run.status == "queued"]
        waiting_lists.cancel({run.dir: run.id for run in runs if run.status == "queued"})
        complaint = tickets.release_jobs({folder: submitted[folder] for folder in waiting if folder in submitted})
        for folder in waiting:
            print(printable(f"{folder}: cancelled"), flush=True)
        late = _stop([run for run in runs if run.status == "running"])
    except OSError as error:
        raise RunnerError(printable(f"Stopping a run takes writing {error.filename}: {error.strerror}")) from None
    if complaint:
        print(printable(f"Slurm keeps the jobs, which will train nothing: {complaint}"), file=sys.stderr)
    for run in late:
        where = f"on {run.record.host}, pid {run.record.pid}"
        print(printable(f"{run.dir} has not stopped yet. It runs {where}, and is still asked to."), file=sys.stderr)
    return int(bool(late))
