"""Which trials are due. Each decision waits for a fixed set of scores, so the order in which jobs end is no matter."""

import math

from runner.errors import RunnerError
from runner.launch.spec import Outcome
from runner.sweep.jobs import Job
from runner.sweep.search.proposals import BATCH, Proposals
from runner.sweep.search.trial import END, Goal, Trial

BRACKET = 81
"""So many trials compete with one another."""
_GO_ON = (21, 13, 4, 0)
"""So many of them go on from each rung, which takes an eighth of all steps. An early score tells good trials from bad
ones, but hardly from one another, so the first cut is deeper than the second."""
_HOPELESS = 2 * BATCH


class Halving:
    def __init__(self, proposals: Proposals, goal: Goal, count: int, prunes: bool) -> None:
        self.trials: list[Trial] = []
        self.halt: Outcome | None = None
        """What has ended the search early."""
        self._proposals, self._goal, self._count = proposals, goal, count
        self._first, self._told = 0 if prunes else END, 0
        self._under_way: list[Job] = []

    def due(self) -> list[Job]:
        """The launcher's schedule."""
        if self._under_way and not any(job.outcome for job in self._under_way):
            return []
        jobs: list[Job] = []
        try:
            for trial in self.trials:
                self.halt = trial.collect() or self.halt
            firsts = [trial.outcome and trial.outcome.status for trial in self.trials[:_HOPELESS]]
            if self.halt is None and firsts == ["failed"] * _HOPELESS and len(self.trials) < self._count:
                self.halt = Outcome("refused", 2, message=f"The first {_HOPELESS} trials have all failed.")
            if self.halt is None:
                self._ask()
                jobs = [job for at in range(0, len(self.trials), BRACKET) for job in self._promote(at)]
        except RunnerError as error:
            self.halt = Outcome("refused", 2, message=str(error))
        self._under_way = [trial.job for trial in self.trials if trial.job]
        return jobs

    def _ask(self) -> None:
        """A batch is asked for with the first scores of all but the batch before it, which keeps the slots busy."""
        while len(self.trials) < self._count:
            known = self.trials[self._told : max(len(self.trials) - BATCH, 0)] if self._proposals.learns else []
            if any(self._first not in trial.losses for trial in known):
                return
            for trial in known:
                self._proposals.tell(trial.overrides, trial.losses[self._first])
            self._told += len(known)
            numbers = range(len(self.trials), min(len(self.trials) + BATCH, self._count))
            self.trials += [Trial(number, self._proposals.ask(), self._goal) for number in numbers]

    def _promote(self, start: int) -> list[Job]:
        """In the bracket that begins with that trial."""
        alive, jobs = self.trials[start : start + BRACKET], []
        size = min(BRACKET, self._count - start)
        is_whole = len(alive) == size
        for rung in range(self._first, END + 1):
            jobs += [job for trial in alive for job in trial.send_to(rung)]
            if not is_whole or any(rung not in trial.losses for trial in alive):
                break
            best = sorted(alive, key=lambda trial: (trial.losses[rung], trial.number))
            alive = [t for t in best[: math.ceil(size * _GO_ON[rung] / BRACKET)] if t.losses[rung] < math.inf]
        return jobs

    def ranked(self) -> list[Trial]:
        """Those that have come further first, and those that have failed last."""
        scored = (trial for trial in self.trials if trial.losses)
        return sorted(scored, key=lambda t: (t.losses[t.rung] == math.inf, -t.rung, t.losses[t.rung], t.number))
