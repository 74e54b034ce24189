"""hydra-submitit-launcher's Slurm launcher, submitting only the runs that have work left and are not queued yet."""

import contextlib
import dataclasses
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher

from runner.directory import tickets
from runner.directory.record import Times, read_record
from runner.errors import RunnerError, require_integer
from runner.files import revive, taking_turns
from runner.launch import awaiting, mirrored_runs
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.spelling import PROGRAM
from runner.sweep import allocation, sbatch
from runner.sweep.display import Display
from runner.sweep.jobs import Job
from runner.sweep.queue import Queue, Queued, Schedule

log = logging.getLogger("runner")
_LONGEST_PAUSE = 60.0  # Between calls of squeue, which load the cluster's controller.
_Plans = dict[Job, Plan]


@dataclasses.dataclass
class _Keys(SlurmQueueConf):
    wait: bool = True
    runs_per_job: int = 1


ConfigStore.instance().store(group="hydra/launcher", name="submitit_slurm_keys", node=_Keys)


@dataclasses.dataclass
class _Watched:
    id: str
    plans: _Plans
    handle: Any = None
    """submitit's, unless an earlier command has submitted the job."""

    def has_result(self) -> bool:
        return bool(self.handle and self.handle.paths.result_pickle.exists())


class Slurm(Queued, SlurmLauncher):
    def __init__(self, wait: bool = True, runs_per_job: int = 1, **params: Any) -> None:
        SlurmLauncher.__init__(self, **params)
        require_integer("hydra.launcher.runs_per_job", runs_per_job, 1)
        if runs_per_job > 1 and any((params.get(key) or 1) > 1 for key in ("nodes", "tasks_per_node")):
            raise RunnerError(
                "hydra.launcher.runs_per_job is for runs of one rank. Leave out nodes and tasks_per_node."
            )
        self._waits, self._runs_per_job, self._has_submitted = wait, runs_per_job, False

    def setup(self, **given: Any) -> None:
        SlurmLauncher.setup(self, **given)
        super().setup(**given)

    def __call__(self, runs: list[tuple[Job, Path]], state: Any) -> dict[int, Outcome]:  # type: ignore[override]
        """Runs in the job."""

        def alone(job: Job) -> Any:
            return SlurmLauncher.__call__(self, list(job.overrides), "hydra.sweep.dir", job.number, "", state)

        return allocation.run(self.jobs, runs, state, alone if self._runs_per_job == 1 else None)

    def run(self, schedule: Schedule, most: int) -> int:
        """The runs that can start at one moment make one array."""
        searches = bool(self.jobs.task.search)
        if not self._waits and (searches or "optuna" in self.jobs.master.hydra.sweeper._target_):
            raise RunnerError(
                "A search chooses its trials as they end, so it cannot go with hydra.launcher.wait=false.\n"
                "  Leave the command running, as in tmux. After any stop, repeating it goes on."
            )
        queue = Queue(self.jobs, schedule, Display(may_be_live=False), takes_over=searches, waits=self._waits)
        watched: list[_Watched] = []
        began = asked = time.monotonic()
        try:
            while queue:
                if plans := {job: plan for job, _, plan in iter(queue.take, None)}:
                    self._hand_in(queue, plans, watched)
                time.sleep(1 if queue and self._waits else 0)
                queue.display.refresh()
                now = time.monotonic()
                pause = 5 if any(each.has_result() for each in watched) else _LONGEST_PAUSE
                if watched and now - asked > min((now - began) / 10, pause):
                    asked = now
                    _settle_ended(queue, watched)
        except KeyboardInterrupt:
            if ids := dict.fromkeys(each.id.partition("_")[0] for each in watched):
                log.warning("The jobs stay with Slurm. To save and stop them: scancel %s", " ".join(ids))
            raise
        except RunnerError:
            self._drop_unread_copy()
            raise
        if not self._waits:
            self._drop_unread_copy()
            log.info("`python %s watch` shows how the runs stand, and `stop` ends them.", PROGRAM)
        return 0

    def _drop_unread_copy(self) -> None:
        if not self._has_submitted and (copy := self.jobs.context.config_loader.sweep_copy):  # type: ignore[attr-defined]
            shutil.rmtree(copy, ignore_errors=True)

    def _hand_in(self, queue: Queue, plans: _Plans, watched: list[_Watched]) -> None:
        def note(each: _Watched, word: str) -> None:
            for job, plan in each.plans.items():
                log.info("%s: %s %s", queue.display.name(job), word, each.id)
                queue.display.follow(job, plan)
                if not self._waits:
                    queue.settle(job, Outcome("queued", 0, plan.folder, params=plan.spec.params), says=False)
            watched.extend([each] * self._waits)

        sbatch.check_programs()
        with taking_turns(Path(self.jobs.master.hydra.sweep.dir).parent, seconds=60):  # Another command may be at it.
            while plans:  # A run that the sweep has twice finds its own ticket in the next round.
                standing = tickets.standing_tickets(plan.folder for plan in plans.values())
                new: dict[Path, tuple[Job, Plan]] = {}
                for job, plan in list(plans.items()):
                    if (ticket := standing.get(plan.folder)) and ticket.record.get("id") != plan.id:
                        message = f"{plan.folder} is queued with another config. Choose another name, or stop it."
                        queue.settle(job, Outcome("refused", 2, plan.folder, message=message, params=plan.spec.params))
                    elif ticket:
                        note(
                            _Watched(ticket.job, {job: plan}),
                            "queued already, with the code that it had then, as Slurm job",
                        )
                    elif new.setdefault(plan.folder, (job, plan))[0] is not job:
                        continue
                    del plans[job]
                for after, group in self._by_source(queue, dict(new.values())).items():
                    for each in self._submit(group, after):
                        note(each, "Slurm job")

    def _by_source(self, queue: Queue, plans: _Plans) -> dict[str | None, _Plans]:
        """By the job that makes the weights of their `init_from`, for which Slurm then has them wait."""
        groups: dict[str | None, _Plans] = {}
        for job, plan in plans.items():
            source = None if self._waits or not awaiting.needs_weights(plan) else awaiting.pending_source(plan)
            if source and not (source.record.job or "").replace("_", "").isdecimal():
                message = f"{source.dir} has the weights of init_from, and is running outside Slurm. Let it finish."
                queue.settle(job, Outcome("refused", 2, plan.folder, message=message, params=plan.spec.params))
            else:
                groups.setdefault(source.record.job if source else None, {})[job] = plan
        return groups

    def _submit(self, plans: _Plans, after: str | None) -> Iterator[_Watched]:
        pairs, size, state = iter(plans.items()), self._runs_per_job, Singleton.get_state()
        shares = list(iter(lambda: dict(itertools.islice(pairs, size)), {}))
        now = time.time()
        for plan in plans.values():
            tickets.remove_ticket(plan.folder)  # Its job is gone, or has been told to leave this run out.
        calls = [([(job, plan.folder) for job, plan in share.items()], state) for share in shares]
        for share, handle in zip(shares, sbatch.submit(self, self.params, calls, after), strict=True):
            self._has_submitted, folders = True, [plan.folder.resolve() for plan in share.values()]
            for plan, own in zip(share.values(), folders, strict=True):
                others = [os.path.relpath(each, own) for each in folders if each != own]
                record = awaiting.planned_record(plan).but(times=Times(created=now)).stored()
                ticket = tickets.Ticket(str(handle.job_id), os.getuid(), record, others, str(handle.paths.folder))
                tickets.write_ticket(plan.folder, ticket)
            yield _Watched(str(handle.job_id), share, handle)


def _settle_ended(queue: Queue, watched: list[_Watched]) -> None:
    """Only Slurm can say that it is done with a job: one that has left a result may still be requeued."""
    known = tickets.owners([each.id for each in watched])
    for each in [each for each in watched if known is not None and each.id not in known]:
        watched.remove(each)
        returned = _returned(each.handle) if each.handle else {}
        for job, plan in each.plans.items():
            if each.handle is None and job.rung is not None:  # It may have been sent to another rung.
                queue.look_again(job)
            else:
                queue.settle(job, returned.get(job.number) or _from_record(plan, each))
            if (ticket := tickets.read_ticket(plan.folder)) and ticket.job == each.id:
                tickets.remove_ticket(plan.folder)


def _returned(handle: Any) -> dict[int, Outcome]:
    import submitit

    with contextlib.suppress(OSError, submitit.core.utils.UncompletedJobError):
        if handle.paths.result_pickle.name in os.listdir(handle.paths.folder):  # Listing refreshes an NFS client.
            return dict(handle.task(0).result())
    return {}


def _from_record(plan: Plan, job: _Watched) -> Outcome:
    unkept, record, params = tickets.unkept(plan.folder), read_record(plan.locate()), plan.spec.params
    if unkept or record is None:
        return Outcome("not started", 1, plan.folder, message=unkept.cause if unkept else "", params=params)
    status, error = record.status, record.error or {}
    if status == "finished" and not mirrored_runs.is_owed(plan):
        return Outcome("finished", 0, plan.folder, revive(record.result), params=params)
    if status == "paused" and plan.spec.rung is not None and len(record.rungs) > plan.spec.rung:
        return Outcome("paused", 0, plan.folder, params=params)
    messages = {"failed": f"{error.get('type')}: {error.get('message')}", "died": f"Slurm job {job.id} left no result."}
    status = {"finished": "not mirrored", "paused": "not started"}.get(status, status)
    return Outcome(status, 1, plan.folder, message=messages.get(status, ""), params=params)
