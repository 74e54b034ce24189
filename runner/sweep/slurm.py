"""hydra-submitit-launcher's Slurm launcher, submitting only the jobs that have work left, and outliving any of them."""

import contextlib
import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher

from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import revive
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.sweep.display import Display
from runner.sweep.jobs import Job
from runner.sweep.queue import Queue, Queued, Schedule

log = logging.getLogger("runner")
_LONGEST_PAUSE = 60.0  # Between calls of squeue, which load the cluster's controller.


class Slurm(Queued, SlurmLauncher):
    def setup(self, **given: Any) -> None:
        SlurmLauncher.setup(self, **given)
        super().setup(**given)

    def __call__(self, *arguments: Any) -> Any:
        """Runs in the job."""
        signal.signal(signal.SIGTERM, _requeue_if_preempted)  # The run calls this once it has saved.
        return super().__call__(*arguments)

    def run(self, schedule: Schedule, most: int) -> int:
        """The jobs that can start at one moment make one array."""
        display, has_submitted = Display(may_be_live=False), False
        queue, arrays = Queue(self.jobs, schedule, display, takes_over=bool(self.jobs.task.search)), list[_Array]()
        try:
            while queue:
                if plans := {job: plan for job, _, plan in iter(queue.take, None)}:
                    arrays.append(self._array(plans, is_first=not has_submitted))
                    has_submitted = True
                    for job, submitted in arrays[-1].jobs.items():
                        log.info("%s: Slurm job %s", display.name(job), submitted.job_id)
                time.sleep(1 if queue else 0)
                for array in [each for each in arrays if each.is_over()]:
                    arrays.remove(array)
                    for job, submitted in array.jobs.items():
                        queue.settle(job, _outcome(array.plans[job], submitted))
        except KeyboardInterrupt:
            if arrays:
                ids = " ".join(each.id for each in arrays)
                log.warning("The jobs stay with Slurm. To save and stop them: scancel %s", ids)
            raise
        return 0

    def _array(self, plans: dict[Job, Plan], is_first: bool) -> "_Array":
        try:
            submitted = self._submit({job.number: job.overrides for job in plans})
        except RunnerError:
            if is_first and (copy := self.jobs.context.config_loader.sweep_copy):  # type: ignore[attr-defined]
                shutil.rmtree(copy, ignore_errors=True)  # No job is going to read it.
            raise
        return _Array(plans, dict(zip(plans, submitted, strict=True)))

    def _submit(self, todo: dict[int, Sequence[str]]) -> list[Any]:
        """As the base class submits, which then waits in a way that gives up at the first job to die."""
        import submitit

        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise RunnerError("hydra/launcher=slurm needs sbatch, srun and squeue on PATH. Run it on a login node.")
        options = dict(self.params)
        folder, timeouts = options.pop("submitit_folder"), options.pop("max_num_timeout")
        executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_max_num_timeout=timeouts)
        common = BaseQueueConf.__dataclass_fields__
        state = Singleton.get_state()
        calls = [(list(each), "hydra.sweep.dir", number, "", state) for number, each in todo.items()]
        try:
            executor.update_parameters(**{key if key in common else f"slurm_{key}": options[key] for key in options})
            return list(executor.map_array(self, *zip(*calls, strict=True)))
        except (NameError, ValueError) as error:  # submitit's names for a parameter that it does not know.
            raise RunnerError(f"hydra.launcher: {error}") from None
        except submitit.core.utils.UncompletedJobError as error:
            raise RunnerError(
                f"Slurm refused the jobs: {str(error).strip()}\n  Check the hydra.launcher keys."
            ) from None


def _squeue(job: str, *options: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # A user's filters.
    return subprocess.run(["squeue", "--noheader", f"--jobs={job}", *options], capture_output=True, text=True, env=env)


def _requeue_if_preempted(number: int, frame: object) -> None:
    """Slurm requeues a preempted job when its grace time ends, but not one that has saved and left before."""
    import submitit

    with contextlib.suppress(ValueError):  # Not on the main thread, when the run's own grace period has run out.
        signal.signal(signal.SIGTERM, lambda *_: None)  # The requeue sends another.
    job = submitit.JobEnvironment()
    if job.global_rank == 0:
        with contextlib.suppress(OSError, ValueError):
            state, preempted = _squeue(job.job_id, "--Format=State,PreemptTime").stdout.split()[:2]
            if state == "RUNNING" and preempted not in ("N/A", "None"):
                subprocess.run(["scontrol", "requeue", job.job_id])


def _is_queued(array: str) -> bool:
    # submitit asks sacct, which not every cluster has, and without it waits for ever on a job that died.
    asked = _squeue(array)
    # Any other error is a controller that is down for the moment.
    return "Invalid job id" not in asked.stderr if asked.returncode else bool(asked.stdout.strip())


class _Array:
    def __init__(self, plans: dict[Job, Plan], jobs: dict[Job, Any]) -> None:
        self.plans, self.jobs, self._silent = plans, jobs, list(jobs.values())
        self.id = str(self._silent[0].job_id).partition("_")[0]
        self._began = self._asked = time.monotonic()

    def is_over(self) -> bool:
        """Whether Slurm is done with the jobs: one that has left a result may still be requeued."""
        self._silent, now = [job for job in self._silent if not job.paths.result_pickle.exists()], time.monotonic()
        if now - self._asked <= min((now - self._began) / 10, _LONGEST_PAUSE if self._silent else 5):
            return False
        self._asked = now
        return not _is_queued(self.id)


def _outcome(plan: Plan, job: Any) -> Outcome:
    import submitit

    returned, message = None, f"Slurm job {job.job_id} left no result. Its output is in {job.paths.folder}"
    with contextlib.suppress(OSError, submitit.core.utils.UncompletedJobError):
        if job.paths.result_pickle.name in os.listdir(job.paths.folder):  # Listing refreshes an NFS client's cache.
            returned = job.task(0).result()
    record = read_record(plan.locate())
    status = record.status if record else "not started"
    if returned is not None and returned.status == JobStatus.COMPLETED:
        status = "paused" if plan.spec.rung is not None and status != "finished" else "finished"
        return Outcome(status, 0, plan.folder, returned.return_value, params=plan.spec.params)
    if record and status == "finished" and not plan.spec.settings["overwrite"]:  # By another job with the same config.
        return Outcome("finished", 0, plan.folder, revive(record.result), params=plan.spec.params)
    if returned is not None:
        message = str(returned._return_value)
    if returned is not None and getattr(returned._return_value, "status", None) in ("refused", "running"):
        status = returned._return_value.status
    elif status in ("finished", "paused", "not started"):
        status = "not started" if returned is None else "failed"
    return Outcome(status, 1, plan.folder, message=message, params=plan.spec.params)
