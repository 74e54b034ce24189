"""What Slurm, submitit and torchrun say of this process."""

import os

from runner.directory.record import RunRecord


def scheduler_job() -> str | None:
    env = os.environ
    return env.get("SUBMITIT_LOCAL_JOB_ID") or env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID")


def is_requeue(record: RunRecord | None) -> bool:
    """Whether a scheduler has started this very job again, rather than a person repeating its command."""
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "SUBMITIT_LOCAL_JOB_ID")
    again = any(os.environ.get(name, "0") != "0" for name in counters)
    if record and record.saved_by and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        # torchrun counts no restart when a node joins.
        again |= record.status != "finished" and str(record.saved_by["ranks"]) != os.environ.get("WORLD_SIZE")
    return again and (record is None or record.job == scheduler_job())
