"""Asks Optuna for configs that the search has not had yet, and tells it their scores."""

import random

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

from runner.sweep.search.space import Space

BATCH = 9
_REPEATS = 8
"""After so many proposals that were repeats, a trial is drawn at random."""


class Proposals:
    def __init__(self, space: Space, sampler: str, seed: int) -> None:
        """A `grid` is gone through in a random order, so that each bracket has a fair part of it."""
        self.learns = sampler == "tpe"
        self._space, self._generator, self._is_grid = space, random.Random(seed), sampler == "grid"
        self._distributions = {key: each.distribution() for key, each in space.dimensions.items()}
        self._asked: dict[tuple[str, ...], optuna.Trial | None] = {}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed %= 2**32
        # Modelled together, the keys stay near the first good trial, also those that had no part in its score.
        tpe = TPESampler(seed=seed, n_startup_trials=BATCH, multivariate=False)
        chosen = tpe if self.learns else RandomSampler(seed)
        self._study = optuna.create_study(sampler=chosen, study_name="search")

    def ask(self) -> tuple[str, ...]:
        """A trial's overrides."""
        for _ in range(0 if self._is_grid else _REPEATS):
            trial = self._study.ask(self._distributions)
            if (overrides := self._space.overrides(trial.params)) not in self._asked:
                self._asked[overrides] = trial
                return overrides
            self._study.tell(trial, state=TrialState.FAIL)
        while (overrides := self._space.overrides(point := self._space.draw(self._generator))) in self._asked:
            pass
        if self.learns:
            self._study.enqueue_trial(point)
        self._asked[overrides] = self._study.ask(self._distributions) if self.learns else None
        return overrides

    def tell(self, overrides: tuple[str, ...], loss: float) -> None:
        if trial := self._asked[overrides]:
            self._study.tell(trial, loss)
