"""One config of a search, and its scores as its run's folder has them."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.checkpoint.catalog import saved_steps
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RUNGS, RunRecord, read_record
from runner.errors import RunnerError
from runner.files import revive
from runner.launch.spec import Outcome
from runner.results import StoredRun
from runner.results.scores import logged_names, number
from runner.spelling import KEY
from runner.sweep.jobs import Job

END = len(RUNGS)
"""The rung that is a run's end."""
_DEATHS = 3
"""A trial whose process is killed so often in a row with no new checkpoint, as for its memory, has failed."""


class Goal(NamedTuple):
    monitor: str | None
    """None if the runs' results are compared."""
    mode: str

    def loss(self, score: Any) -> float:
        """Lower is better, and what is no finite number comes last."""
        value = number(revive(score))
        return math.inf if value is None or not math.isfinite(value) else -value if self.mode == "max" else value

    def score(self, loss: float) -> float:
        return -loss if self.mode == "max" else loss

    def final(self, run: StoredRun) -> Any:
        record = run.record
        if record.best and self.monitor:
            return statistics.fmean(revive([*record.earlier_bests, record.best.get("score")]))
        if self.monitor in logged_names(run):  # And never as a finite number.
            return math.nan
        result = run.result
        if isinstance(result, dict):
            result = next(iter(result.values())) if len(result) == 1 else result.get(self.monitor)
        if number(result) is None:
            raise RunnerError(
                f"A search needs a number, and the trial {record.id[:8]} has logged no {KEY}checkpoint.monitor and "
                f"returned {record.result!r:.200}.\n  Log that metric, or return a number."
            )
        return result


@dataclass(eq=False)
class Trial:
    number: int
    overrides: tuple[str, ...]
    goal: Goal
    losses: dict[int, float] = field(default_factory=dict)
    """At each rung that the search has asked for. Its run may have gone further, which must not count."""
    job: Job | None = None
    """The one that is under way."""
    outcome: Outcome | None = None
    record: RunRecord | None = None
    deaths: int = 0
    _saved: list[int] = field(default_factory=list)

    @property
    def rung(self) -> int:
        """The highest that it has been sent to."""
        return max(self.losses, default=-1)

    def send_to(self, rung: int) -> list[Job]:
        """The job that takes it there, unless it has one, or needs none."""
        if self.job or rung in self.losses:
            return []
        if self.record and self.record.status == "finished":
            self._take(self.record, rung)
            return []
        self.job = Job(self.number, self.overrides, rung)
        return [self.job]

    def collect(self) -> Outcome | None:
        """Takes in its job's outcome. Gives that if the search cannot go on from it."""
        if self.job is None or (outcome := self.job.outcome) is None:
            return None
        rung, self.job, self.outcome = self.job.rung or 0, None, outcome
        self.record = record = read_record(outcome.folder) if outcome.folder else None
        before, self._saved = self._saved, saved_steps(outcome.folder / CHECKPOINTS)[:1] if outcome.folder else []
        self.deaths = self.deaths + 1 if outcome.status == "died" and self._saved == before else 0
        if outcome.status in ("finished", "paused") and record:
            self._take(record, rung)
        elif outcome.status == "failed" or self.deaths >= _DEATHS:
            self.losses[rung] = math.inf
        elif outcome.status != "died":
            return outcome
        return None

    def _take(self, record: RunRecord, rung: int) -> None:
        """A run that has ended before a rung, as by early stopping, stands at all later ones with its final score."""
        last = rung if rung < len(record.rungs) else END
        self.losses |= dict.fromkeys(range(rung, last + 1), self._loss(record, rung))

    def _loss(self, record: RunRecord, rung: int) -> float:
        if rung < len(record.rungs):
            return self.goal.loss(record.rungs[rung]["score"])
        result = revive(record.result)
        if record.nonfinite or (isinstance(result, float) and math.isnan(result)):
            return math.inf
        assert self.outcome and self.outcome.folder
        return self.goal.loss(self.goal.final(StoredRun(self.outcome.folder, record)))

    @property
    def steps(self) -> int:
        """Those that the search has needed of it."""
        if self.record is None:
            return 0
        return self.record.rungs[self.rung]["step"] if self.rung < len(self.record.rungs) else self.record.step
