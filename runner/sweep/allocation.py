"""What a Slurm job does: one run, or several side by side."""

import contextlib
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals

from runner.directory import tickets
from runner.launch.scheduler import is_requeue
from runner.launch.spec import Outcome
from runner.sweep.jobs import Job, Jobs
from runner.sweep.local import Local


def _requeue_if_preempted(number: int, frame: object) -> None:
    """Slurm requeues a preempted job when its grace time ends, but not one that has saved and left before."""
    import submitit

    with contextlib.suppress(ValueError):  # Not on the main thread, when the run's own grace period has run out.
        signal.signal(signal.SIGTERM, lambda *_: None)  # The requeue sends another.
    job = submitit.JobEnvironment()
    if job.global_rank == 0:
        with contextlib.suppress(OSError, ValueError):
            state, preempted = tickets.squeue([job.job_id], "--Format=State,PreemptTime").stdout.split()[:2]
            if state == "RUNNING" and preempted not in ("N/A", "None"):
                subprocess.run(["scontrol", "requeue", job.job_id])


def _is_wanted(folder: Path) -> bool:
    """A job may start before its tickets are written. In a requeued one, a run that has none has ended."""
    if (ticket := tickets.read_ticket(folder)) is None:
        return not is_requeue(None)
    return ticket.job == tickets.this_job() and not ticket.is_cancelled and not ticket.failure


def _settle(folder: Path, outcome: Outcome | None) -> None:
    """Nobody may be waiting for the job, so the ticket keeps the cause of what the run's record does not show."""
    if (ticket := tickets.read_ticket(folder)) is None or ticket.job != tickets.this_job() or ticket.failure:
        return
    if outcome and outcome.code and tickets.unkept(folder):
        tickets.write_ticket(folder, ticket._replace(failure=outcome.message or outcome.status))
    else:
        tickets.remove_ticket(folder)


def _alone(jobs: Jobs, job: Job, start: Callable[[Job], Any]) -> Outcome:
    jobs.task.outcomes = []
    returned = start(job)
    return jobs.task.outcomes[0] if jobs.task.outcomes else Outcome("failed", 1, message=str(returned._return_value))


def _side_by_side(jobs: Jobs, wanted: dict[Job, Path], slots: int) -> dict[int, Outcome]:
    jobs.task.front_end.start()
    own = {Job(job.number, job.overrides, job.rung): folder for job, folder in wanted.items()}
    local, batches, open_ones = Local(n_jobs=slots), iter([list(own)]), dict(own)

    def schedule() -> Sequence[Job]:
        for job in [job for job in open_ones if job.outcome and job.outcome.code <= 128]:
            _settle(open_ones.pop(job), job.outcome)
        return next(batches, ())

    local.jobs = jobs
    code = local.run(schedule, slots)
    schedule()
    if code > 128 and open_ones:
        if callable(handler := signal.getsignal(code - 128)):
            handler(code - 128, None)  # It requeues the job.
        raise SystemExit(code)
    return {job.number: job.outcome for job in own if job.outcome}


def run(jobs: Jobs, runs: list[tuple[Job, Path]], state: Any, alone: Callable[[Job], Any] | None) -> dict[int, Outcome]:
    """By each run's number. A job that is to be requeued does not return."""
    import submitit

    signal.signal(signal.SIGTERM, _requeue_if_preempted)  # A run calls this once it has saved.
    Singleton.set_state(state)
    setup_globals()
    wanted = {job: folder for job, folder in runs if _is_wanted(folder)}
    if alone is None:
        outcomes = _side_by_side(jobs, wanted, len(runs))
    elif wanted or submitit.JobEnvironment().num_tasks > 1:  # Ranks must agree, so they start, and are then stopped.
        outcomes = {job.number: _alone(jobs, job, alone) for job, _ in runs}
    else:
        outcomes = {}
    for job, folder in runs if submitit.JobEnvironment().global_rank == 0 else ():
        _settle(folder, outcomes.get(job.number))
    return outcomes
