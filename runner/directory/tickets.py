"""The file that says which Slurm job a run has been submitted in. It counts while Slurm has that job."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runner.directory.lock import is_locked
from runner.directory.names import LOCK, TICKET, listing
from runner.directory.record import last_written
from runner.files import read_json, write_json


class Ticket(NamedTuple):
    job: str
    user: int
    """Slurm uses a job's number again in time."""
    record: dict[str, Any]
    """For a run that has none yet."""
    others: list[str]
    """The folders of the other runs in that job, from this one's."""
    logs: str
    """The folder with Slurm's own output."""
    is_cancelled: bool = False
    failure: str = ""
    """Why the job has not begun the run. The ticket then stays only to say so."""

    @property
    def cause(self) -> str:
        """For one that no longer stands."""
        return self.failure or f"Slurm job {self.job} has ended without beginning it. Any output is in {self.logs}"


def this_job() -> str | None:
    parts = [os.environ[name] for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID") if name in os.environ]
    return "_".join(parts) or os.environ.get("SLURM_JOB_ID")


def read_ticket(folder: Path) -> Ticket | None:
    try:
        return Ticket(**read_json(folder / TICKET) or {})
    except TypeError:
        return None


def write_ticket(folder: Path, ticket: Ticket) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LOCK).touch()
    write_json(folder / TICKET, ticket._asdict(), sync=False)


def remove_ticket(folder: Path) -> None:
    """And the folder, if the run has never begun."""
    with contextlib.suppress(OSError):
        (folder / TICKET).unlink()
        if listing(folder) == [LOCK] and not is_locked(folder):
            (folder / LOCK).unlink()
            folder.rmdir()


def squeue(jobs: Iterable[str], *options: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # A user's filters.
    command = ["squeue", "--noheader", f"--jobs={','.join(jobs)}", *options]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def owners(jobs: Collection[str]) -> dict[str, int] | None:
    """The user of each of these that Slurm still has. None if Slurm cannot be asked.

    submitit asks sacct, which not every cluster has, and without it waits for ever on a job that died.
    """
    if not jobs or not shutil.which("squeue"):
        return None
    asked = squeue({job.partition("_")[0] for job in jobs}, "--all", "--array", "--format=%i %U")
    if asked.returncode and "Invalid job id" not in asked.stderr:  # The controller is down for the moment.
        return None
    return {job: int(user) for job, user in map(str.split, asked.stdout.splitlines())}


def standing_tickets(
    folders: Iterable[Path], ask: Callable[[Collection[str]], dict[str, int] | None] = owners
) -> dict[Path, Ticket]:
    """Where Slurm cannot be asked, a ticket stands until its job has removed it."""
    read = ((folder, read_ticket(folder)) for folder in folders)
    found = {folder: each for folder, each in read if each and not each.is_cancelled and not each.failure}
    known = ask([ticket.job for ticket in found.values()])
    return {folder: ticket for folder, ticket in found.items() if known is None or known.get(ticket.job) == ticket.user}


def has_begun(folder: Path, ticket: Ticket) -> bool:
    """Whether the run's record is from after the submission."""
    record = last_written(folder)
    return record is not None and (record.times.get("updated") or 0) > ticket.record["times"]["created"]


def unkept(folder: Path) -> Ticket | None:
    """That of a submission which was not cancelled, and has not begun the run, or not yet."""
    ticket = read_ticket(folder)
    return ticket if ticket and not ticket.is_cancelled and not has_begun(folder, ticket) else None


def cancel(folder: Path, ticket: Ticket) -> None:
    """Its job then leaves the run out, or stops it."""
    write_ticket(folder, ticket._replace(is_cancelled=True))


def release_jobs(cancelled: dict[Path, Ticket]) -> str:
    """Takes the jobs out of the queue that have no other run left. Gives Slurm's complaint, if it has one."""

    def has_others(folder: Path, job: str) -> bool:
        others = (read_ticket(Path(os.path.normpath(folder.resolve() / each))) for each in cancelled[folder].others)
        return any(each and each.job == job and not (each.is_cancelled or each.failure) for each in others)

    idle = {folder: ticket.job for folder, ticket in cancelled.items() if not has_others(folder, ticket.job)}
    if not idle or not shutil.which("scancel"):
        return ""
    done = subprocess.run(["scancel", "--quiet", *sorted(set(idle.values()))], capture_output=True, text=True)
    for folder in () if done.returncode else idle:
        remove_ticket(folder)
    return done.stderr.strip() if done.returncode else ""
