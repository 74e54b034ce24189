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
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
from omegaconf import DictConfig

from runner.config.concealing import Concealer
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import revive
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.results.tables import printable
from runner.sweep.jobs import Jobs, look

log = logging.getLogger("runner")
_LONGEST_PAUSE = 60.0  # Between calls of squeue, which load the cluster's controller.


class Slurm(SlurmLauncher):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self._jobs = Jobs(hydra_context, task_function, config)

    def __call__(self, *arguments: Any) -> Any:
        """Runs in the job."""
        signal.signal(signal.SIGTERM, _requeue_if_preempted)  # The run calls this once it has saved.
        return super().__call__(*arguments)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        jobs, numbered = self._jobs, dict(enumerate(job_overrides, initial_job_idx))
        looks = {number: look(jobs.task, jobs.config(each, number)) for number, each in numbered.items()}
        todo = {number: each for number, each in numbered.items() if looks[number][1] is None}
        for new in (plan for plan, known in looks.values() if plan and not known):
            jobs.name_near_match(new)
        try:
            submitted = dict(zip(todo, self._submit(todo), strict=True)) if todo else {}
        except RunnerError:
            if (plan := looks[min(todo)][0]) and plan.spec.sources.sweep_copy:  # No job is going to read it.
                shutil.rmtree(plan.spec.sources.sweep_copy, ignore_errors=True)
            raise
        for number, job in submitted.items():
            log.info(
                "#%d %s: Slurm job %s",
                number,
                printable(" ".join(map(Concealer().override, numbered[number]))),
                job.job_id,
            )
        try:
            _wait(list(submitted.values()))
        except KeyboardInterrupt:
            log.warning("The jobs stay with Slurm. To save and stop them: scancel %s", _array(submitted[min(todo)]))
            raise
        outcomes = [known or _outcome(plan, submitted[number]) for number, (plan, known) in looks.items()]
        return jobs.hand_back(outcomes, job_overrides)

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


def _array(job: Any) -> str:
    return str(job.job_id).partition("_")[0]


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


def _wait(jobs: list[Any]) -> None:
    """Until Slurm is done with the jobs: one that has left a result may still be requeued."""
    began = asked = time.monotonic()
    silent = jobs
    while jobs:
        time.sleep(1)
        silent, now = [job for job in silent if not job.paths.result_pickle.exists()], time.monotonic()
        if now - asked > min((now - began) / 10, _LONGEST_PAUSE if silent else 5):
            if not _is_queued(_array(jobs[0])):
                return
            asked = now


def _outcome(plan: Plan | None, job: Any) -> Outcome:
    import submitit

    assert plan is not None
    returned, message = None, f"Slurm job {job.job_id} left no result. Its output is in {job.paths.folder}"
    with contextlib.suppress(OSError, submitit.core.utils.UncompletedJobError):
        if job.paths.result_pickle.name in os.listdir(job.paths.folder):  # Listing refreshes an NFS client's cache.
            returned = job.task(0).result()
    if returned is not None and returned.status == JobStatus.COMPLETED:
        return Outcome("finished", 0, plan.locate(), returned.return_value, params=plan.spec.params)
    record = read_record(plan.locate())
    status = record.status if record else "not started"
    if record and status == "finished" and not plan.spec.settings["overwrite"]:  # By another job with the same config.
        return Outcome("finished", 0, plan.folder, revive(record.result), params=plan.spec.params)
    if returned is not None:
        message = str(returned._return_value)
    if status in ("finished", "not started"):
        status = "not started" if returned is None else "failed"
    return Outcome(status, 1, plan.folder, message=message, params=plan.spec.params)
