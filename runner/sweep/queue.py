"""The jobs that a launcher has yet to start, and which of them can start now."""

import abc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.directory.record import RunRecord
from runner.front_ends.task import JobError
from runner.launch import awaiting
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.mirror import agent
from runner.sweep.display import Display
from runner.sweep.jobs import Job, Jobs, look

_RETRY_SECONDS, _QUEUE_SECONDS = 2.0, 30.0
Schedule = Callable[[], Sequence[Job]]
"""Gives the jobs that have become due since it was last called, by the outcomes of the earlier ones."""


@dataclass(eq=False)
class _Waiting:
    job: Job
    not_before: float = 0.0
    behind: list[Job] | None = None
    """The jobs that its `init_from` names. None until it has been looked at."""

    @property
    def is_held(self) -> bool:
        return any(each.outcome is None for each in self.behind or ())


@dataclass
class Queue:
    jobs: Jobs
    schedule: Schedule
    display: Display
    takes_over: bool
    """Whether a job that is running elsewhere is waited for. If that one dies, this one goes on with it."""
    waits: bool = True
    """If not, the launcher sees to it that a job follows a run of another command's whose weights it needs."""
    has_failure: bool = False
    _waiting: list[_Waiting] = field(default_factory=list)
    _started: set[Job] = field(default_factory=set)
    _planned: dict[Job, tuple[Path, RunRecord] | None] = field(default_factory=dict)

    def __len__(self) -> int:
        """The jobs that have not ended."""
        for job in self.schedule():
            self._waiting.append(_Waiting(job))
            self.display.queued(job)
        return len(self._waiting) + len(self._started)

    def take(self, halts: Callable[[], object] = bool) -> tuple[Job, DictConfig, Plan] | None:
        """The next job that needs a process. Those that need none end on the way, until `halts`."""
        while not halts() and (entry := self._next()):
            job = entry.job
            self._waiting.remove(entry)
            with agent.halted_by(halts):
                plan, known = look(self.jobs.task, config := self.jobs.config(job))
            if known is not None or plan is None:
                self.settle(job, known or Outcome("refused", 2))
            elif source := next((each for each in entry.behind or () if each.outcome and each.outcome.code), None):
                message = f"#{job.number} starts from the weights of #{source.number}, which has not finished."
                self.settle(job, Outcome("refused", 2, plan.folder, message=message, params=plan.spec.params))
            elif not awaiting.needs_weights(plan) or not self._awaits_weights(entry, plan):
                self.jobs.name_near_match(plan)
                self._started.add(job)
                return job, config, plan
        return None

    @property
    def waiting(self) -> list[Job]:
        return [each.job for each in self._waiting]

    def cancel(self, outcomes: dict[Job, Outcome]) -> None:
        """Ends those of the jobs that wait."""
        jobs = [job for job in self.waiting if job in outcomes]
        self._waiting = [each for each in self._waiting if each.job not in outcomes]
        for job in jobs:
            self.settle(job, outcomes[job])

    def look_again(self, job: Job) -> None:
        self._started.discard(job)
        self._waiting.append(_Waiting(job))

    def settle(self, job: Job, outcome: Outcome, says: bool = True) -> None:
        self._started.discard(job)
        if outcome.status == "running" and self.takes_over:
            self._put_back(_Waiting(job), outcome.message)
            return
        if outcome.status == "running" and not self.waits:  # As an earlier submission should be by now.
            outcome = replace(outcome, code=0)
        job.outcome, self.has_failure = outcome, self.has_failure or bool(outcome.code)
        self._planned.pop(job, None)
        self.display.ended(job, outcome, says)

    def _next(self) -> _Waiting | None:
        if not self:
            return None
        now = time.monotonic()
        if not self._started and all(each.is_held for each in self._waiting):  # They name one another.
            self._waiting[0].behind = []
        return next((each for each in self._waiting if each.not_before <= now and not each.is_held), None)

    def _put_back(self, entry: _Waiting, reason: str, seconds: float = _RETRY_SECONDS) -> None:
        entry.not_before = time.monotonic() + seconds
        self._waiting.append(entry)
        self.display.waits(entry.job, reason)

    def _awaits_weights(self, entry: _Waiting, plan: Plan) -> bool:
        if entry.behind is None:
            others = [*self._started, *self.waiting]
            is_disturbed = any(each not in self._planned for each in others)
            entry.behind = [job for job in others if (found := self._plan_of(job)) and awaiting.is_source(plan, *found)]
            if entry.behind:
                self._put_back(entry, f"it starts from the weights of #{entry.behind[0].number}", 0)
                return True
            if is_disturbed:  # A config is good only until the next is made.
                self._waiting.insert(0, entry)
                return True
        if source := awaiting.pending_source(plan) if self.waits else None:
            seconds = _RETRY_SECONDS if source.status == "running" else _QUEUE_SECONDS
            self._put_back(entry, f"it starts from the weights of {source.dir}, which is {source.status}", seconds)
        return source is not None

    def _plan_of(self, job: Job) -> tuple[Path, RunRecord] | None:
        if job not in self._planned:
            plan, _ = look(self.jobs.task, self.jobs.config(job))
            self._planned[job] = (plan.folder, awaiting.planned_record(plan)) if plan else None
        return self._planned[job]


class Queued(Launcher):
    """A launcher that takes more jobs while it runs."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.jobs = Jobs(hydra_context, task_function, config)

    @abc.abstractmethod
    def run(self, schedule: Schedule, most: int) -> int:
        """Gives an exit status if it was cut short, and else 0. No more than `most` jobs can be due at once."""

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        jobs = [Job(number, each) for number, each in enumerate(job_overrides, initial_job_idx)]
        batches = iter([jobs])
        code = self.run(lambda: next(batches, ()), len(jobs))
        returns = self.jobs.hand_back(jobs)
        if code:
            raise JobError(code)
        return returns
