"""Lets other commands see a local sweep's jobs before they begin, and cancel them."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from runner.directory.waiting_lists import WaitingLists, line_for
from runner.launch.awaiting import planned_record
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.launch.stopping import TRY_AGAIN
from runner.sweep.jobs import Job, Jobs, look

_PLANNING_SECONDS, _WRITING_SECONDS = 0.2, 0.5


class _Notice(NamedTuple):
    folder: Path
    id: str
    params: dict[str, Any]
    line: bytes

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.folder, plan.id, plan.spec.params, line_for(plan.folder, planned_record(plan)))


class Notices:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._lists, self._written = jobs, WaitingLists(), 0.0
        self._notices: dict[Job, _Notice | None] = {}

    def started(self, job: Job, plan: Plan) -> None:
        """It stays on the list, as its process takes a while to mark the run as running."""
        self._notices[job] = _Notice.of(plan)

    def post(self, waiting: Sequence[Job], started: Mapping[Job, object]) -> None:
        """For when the launcher has nothing else to do. A job that will need no process is left out."""
        began = time.monotonic()
        for job in (job for job in waiting if job not in self._notices):
            plan, outcome = look(self._jobs.task, self._jobs.config(job), asks_mirror=False)
            self._notices[job] = _Notice.of(plan) if plan and not outcome else None
            if time.monotonic() - began > _PLANNING_SECONDS:
                break
        if time.monotonic() - self._written > _WRITING_SECONDS:
            self._notices = {job: self._notices[job] for job in (*started, *waiting) if job in self._notices}
            self._lists.write([(each.folder, each.line) for each in self._notices.values() if each])
            self._written = time.monotonic()

    def cancelled(self) -> dict[Job, Outcome]:
        """Each is given once, with the outcome that it has if it has not started."""
        asked = self._lists.cancelled()
        notices = self._notices.items() if asked else ()
        found = {job: each for job, each in notices if each and (each.folder.parent, each.id) in asked}
        self._notices |= dict.fromkeys(found)
        return {job: Outcome("not started", TRY_AGAIN, each.folder, params=each.params) for job, each in found.items()}

    def close(self) -> None:
        self._lists.close()
