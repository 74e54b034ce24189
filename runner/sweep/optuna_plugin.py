"""hydra-optuna-sweeper's sweeper, in the direction of `checkpoint.mode`, and with the run folders as its state."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.types import HydraContext
from hydra_plugins.hydra_optuna_sweeper.optuna_sweeper import OptunaSweeper
from omegaconf import DictConfig

from runner.config.arguments import key_of
from runner.config.overrides import parse
from runner.direction import usual_mode
from runner.directory.names import RECORD
from runner.errors import RunnerError
from runner.front_ends.loaders import NO_GRID, PLAIN_SWEEP
from runner.front_ends.script_loader import select
from runner.front_ends.stored_runs import STORED
from runner.front_ends.task import Task
from runner.results import StoredRun, load_run, scores
from runner.results.ranking import BETTER
from runner.spelling import KEY, PROGRAM
from runner.sweep.jobs import look, objective_name

_DIRECTIONS = {"min": "minimize", "max": "maximize"}
_SEEDS = ("seed", "runner.seed")
_OF_A_SEARCH = ("hydra/sweeper", "hydra.sweeper", "hydra.mode")
_ENOUGH_TRIALS = 4


class Search(OptunaSweeper):
    """Stands between Optuna and the launcher too, to see each batch of trials."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        import optuna

        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self._context, self._config, self._task = hydra_context, config, task_function
        self._scored: dict[str, tuple[StoredRun, float]] = {}
        search: Any = self.sweeper
        self._launcher, search.launcher = search.launcher, self
        # Optuna's own default is a member of an enum, and what a user has written is text or a list.
        self._is_directed = not hasattr(search.direction, "name") or search.direction.name != "minimize"
        self._mode = None if self._is_directed else _mode_in(config)
        if self._mode:
            search.direction = _DIRECTIONS[self._mode]
        # A repeat asks for the same trials only if it starts from an empty study. The user's storage gets a copy.
        self._storage, self._name = search.storage, search.study_name
        self._copy: Any = None
        search.storage, search.study_name = optuna.storages.InMemoryStorage(), self._name or "search"

    def sweep(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._check_seed()
        if self._storage is not None:
            self._open_copy()
        try:
            super().sweep(arguments)
        finally:
            self._write_copy()

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        self._check_seed(job_overrides[0])
        self._write_copy()
        returns: Sequence[JobReturn] = self._launcher.launch(job_overrides, initial_job_idx=initial_job_idx)
        search: Any = self.sweeper
        if len(search._get_directions()) == 1:
            self._enter(job_overrides, initial_job_idx)
            self._check_direction(search._get_directions()[0], initial_job_idx + len(returns) >= search.n_trials)
        return returns

    def _check_seed(self, proposed: Sequence[str] = ()) -> None:
        """`proposed` is a trial, whose keys may come from `custom_search_space`."""
        search: Any = self.sweeper
        lines = [*(f"{key}={value}" for key, value in (search.params or {}).items()), *self._arguments]
        given = {each.key_or_group: each for each in parse(lines)}
        swept = [given[key] for key in _SEEDS if key in given and given[key].is_sweep_override()]
        swept += parse([f"{key}=0,1,2" for key in map(key_of, proposed) if key in _SEEDS and key not in given])
        if not swept:
            return
        seed = swept[0].key_or_group
        others = [each for each in parse(self._arguments) if each.key_or_group != seed and not each.is_interval_sweep()]
        seeds = str(swept[0].input_line) if swept[0].is_discrete_sweep() else f"{seed}=0,1,2"
        kept = [*(str(each.input_line) for each in others), seeds]
        hydra = [each for each in self._config.hydra.overrides.hydra if not key_of(each).startswith(_OF_A_SEARCH)]
        task: Task = self._task
        flags = [] if (name := self._config.hydra.job.config_name) in _usual_names(task) else ["--config-name", name]
        raise RunnerError(
            f"{seed} is swept by Optuna, which would try only some seeds and call the luckiest the best.\n"
            "A plain sweep runs them all. Add the values that a search has found to this command:\n"
            f"  python {PROGRAM} -m {shlex.join([*flags, *kept, *hydra, PLAIN_SWEEP, NO_GRID])}"
        )

    def _enter(self, job_overrides: Sequence[Sequence[str]], first: int) -> None:
        """Notes the finished runs of a batch. Hydra's own launchers may not tell which they are."""
        task: Task = self._task
        folders = [outcome.folder for outcome in task.outcomes[first:]]
        if not folders:
            configs = (self._context.config_loader.load_sweep_config(self._config, list(o)) for o in job_overrides)
            folders = [plan.folder if plan else None for plan, _ in (look(task, config) for config in configs)]
        for run in (load_run(folder) for folder in folders if folder and (folder / RECORD).exists()):
            value = scores.recorded(run).get(objective_name(run.result, run.params))
            if run.status == "finished" and value is not None and math.isfinite(value):
                self._scored[run.id] = run, value

    def _check_direction(self, direction: str, is_last: bool) -> None:
        """Only a finished run shows whether its result is the monitored metric."""
        if not (scored := list(self._scored.values())):
            return
        first = scored[0][0]
        mode, reason = scores.direction(scored, objective_name(first.result, first.params))
        if reason == scores.BY_MODE or (reason == scores.BY_AGREEMENT and is_last and len(scored) >= _ENOUGH_TRIALS):
            is_wrong = _DIRECTIONS[str(mode)] != direction
        elif self._is_directed or reason == scores.BY_AGREEMENT:
            is_wrong = False
        else:
            is_wrong = _DIRECTIONS[mode] != direction if mode else bool(self._mode) and is_last
        if not is_wrong:
            return
        cause = (
            f"{BETTER[mode]} is better ({reason})" if mode else f"the result does not follow {KEY}checkpoint.monitor"
        )
        remedy = _DIRECTIONS[mode] if mode else "minimize, or maximize"
        raise RunnerError(
            f"The search is to {direction} the result, but {cause}.\n"
            f"  Add hydra.sweeper.direction={remedy}. The trials that have finished are kept."
            + (reason == scores.BY_AGREEMENT)
            * "\n  If the search is right, return the result as {NAME: value}."
        )

    def _open_copy(self) -> None:
        import optuna

        search: Any = self.sweeper
        directions = search._get_directions()
        self._copy = optuna.create_study(
            storage=self._storage, study_name=self._name, directions=directions, load_if_exists=True
        )
        stored = [each.name.lower() for each in self._copy.directions]
        if stored != directions:
            raise RunnerError(
                f"The stored study {self._name} is to {', '.join(stored)}, and this one to {', '.join(directions)}.\n"
                "  Give it another hydra.sweeper.study_name."
            )

    def _write_copy(self) -> None:
        """Adds the trials that the user's storage lacks."""
        import optuna

        search: Any = self.sweeper
        if self._copy is None or not optuna.get_all_study_summaries(search.storage):
            return
        there = Counter(map(_content, self._copy.trials))
        for trial in optuna.load_study(study_name=search.study_name, storage=search.storage).trials:
            there[_content(trial)] -= 1
            if trial.state.is_finished() and there[_content(trial)] < 0:
                self._copy.add_trial(trial)


def _usual_names(task: Task) -> tuple[Any, ...]:
    return task.front_end.options.get("config_name"), STORED


def _mode_in(config: DictConfig) -> str | None:
    monitor, mode = (select(config, f"checkpoint.{key}") for key in ("monitor", "mode"))
    mode = str(mode).lower() if mode else usual_mode(monitor) if isinstance(monitor, str) else None
    return mode if mode in _DIRECTIONS else None


def _content(trial: Any) -> str:
    return repr([sorted(trial.params.items()), sorted(trial.user_attrs.items()), trial.state, trial.values])
