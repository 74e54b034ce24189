"""What the launchers share: each job's config, and what is known of a job without starting it."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.config.arguments import key_of
from runner.config.copies import Original
from runner.config.keys import setting
from runner.config.overrides import apply
from runner.config.template import as_written
from runner.errors import RunnerError, RunningError
from runner.front_ends.task import Task
from runner.launch import late_rows, mirrored_runs
from runner.launch.earlier_runs import about_new_run, stored_outcome
from runner.launch.plan import Plan, make_plan
from runner.launch.refusals import inspect
from runner.launch.spec import Outcome
from runner.spelling import KEY

log = logging.getLogger("runner")


@functools.lru_cache(maxsize=4096)
def _parsed(override: str) -> Any:
    return OverridesParser.create().parse_override(override)


class QuickLoader:
    """Hydra's config loader, composing from the files once for each choice of groups, not twice a job.

    A config that it gives is good until the next call, which may write another job's values into it.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._bases: dict[tuple[str, ...], Original] = {}
        self._is_group: dict[str, bool] = {}
        self._last: tuple[Any, DictConfig] | None = None
        self.launching = False
        """Until then the sweeper only checks that each job's overrides apply, and reads no config."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}  # A job that is requeued has run on it, and so changed it.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = self._overridden(master_config, sweep_overrides)
        if not self.launching:
            return config
        hydra = config.hydra
        hydra.overrides.task, job = list(sweep_overrides), hydra.job
        own = [_parsed(each) for each in sweep_overrides if not self._loader.is_apart(each)]
        job.override_dirname = get_overrides_dirname(own, **job.config.override_dirname)
        OmegaConf.copy_cache(master_config, config)
        return config

    def _overridden(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        groups: list[str] = []
        values: list[str] = []
        for override in sweep_overrides:
            key = key_of(override).partition("@")[0]
            if key not in self._is_group:
                self._is_group[key] = self._loader.repository.group_exists(key)
            is_choice = self._is_group[key] and not override.partition("=")[2].startswith("{")
            (groups if is_choice or self._loader.is_apart(override) else values).append(override)
        return self._with_values(master_config, tuple(groups), list(map(_parsed, values)))

    def _with_values(self, master_config: DictConfig, groups: tuple[str, ...], values: list[Override]) -> DictConfig:
        keys, last, self._last = (groups, [(each.type, each.key_or_group) for each in values]), self._last, None
        replaces = not any(each.is_delete() or isinstance(each.value(), dict | list) for each in values)
        if replaces and last and last[0] == keys:
            config = last[1]
            values = [
                dataclasses.replace(each, type=OverrideType.FORCE_ADD) if each.is_add() else each for each in values
            ]
        else:
            if groups not in self._bases:
                if len(self._bases) >= 32:
                    self._bases.clear()
                self._bases[groups] = Original(self._loader.load_sweep_config(master_config, list(groups)))
            config = self._bases[groups].copy()
        apply(values, config)
        self._last = (keys, config) if replaces else None
        return config


@dataclasses.dataclass(eq=False)
class Job:
    number: int
    overrides: Sequence[str]
    rung: int | None = None
    outcome: Outcome | None = None


@contextlib.contextmanager
def composed_as(config: DictConfig) -> Iterator[None]:
    before = HydraConfig.instance().cfg
    HydraConfig.instance().cfg = config  # type: ignore[assignment]  # `set_config` would copy it.
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


def look(task: Task, config: DictConfig, asks_mirror: bool = True) -> tuple[Plan | None, Outcome | None]:
    """A job's plan, and its outcome if it needs no process: finished, refused or running elsewhere."""
    plan = None
    try:
        with composed_as(config):
            spec = task.spec(config)
            plan = mirrored_runs.plan_with_mirror(spec, waits=False) if asks_mirror else make_plan(spec)
            record, launcher = inspect(plan), config.hydra.launcher
            ranks = math.prod(launcher.get(key) or 1 for key in ("nodes", "tasks_per_node"))
            is_owed = late_rows.are_owed(plan, record) or (record and mirrored_runs.is_owed(plan))
            return plan, None if is_owed else stored_outcome(plan, record, ranks)
    except (RunnerError, OSError) as error:
        status = "running" if isinstance(error, RunningError) else "refused"
        if plan is not None:
            return plan, Outcome(status, 2, plan.folder, message=str(error), params=plan.spec.params)
        typed = {key_of(each): each.partition("=")[2] for each in as_written(config.hydra.overrides.task)}
        return None, Outcome(status, 2, message=str(error), params=typed)


def objective_name(result: Any, params: dict[str, Any]) -> str:
    """What a search goes by, as `compare` names it. A dict gives its monitored key, or its only one."""
    if not isinstance(result, dict):
        return "result"
    return f"result.{next(iter(result)) if len(result) == 1 else setting(params, 'checkpoint.monitor')}"


def _objective(outcome: Outcome) -> Any:
    value = outcome.result
    if isinstance(value, dict):
        value = value.get(objective_name(value, outcome.params).removeprefix("result."))
    numbers = value if isinstance(value, list) else [value]
    if outcome.status == "finished" and not all(isinstance(number, int | float) for number in numbers):
        raise RunnerError(
            f"A search needs a number as the result, and {outcome.folder} returned {outcome.result!r:.200}.\n"
            f"  Return a number, or a dict that has {KEY}checkpoint.monitor among its keys."
        )
    return value


class Jobs:
    def __init__(self, context: HydraContext, task: Task, master: DictConfig) -> None:
        context.config_loader = QuickLoader(context.config_loader)  # type: ignore[assignment]
        self.context, self.task, self.master = context, task, master
        task.looks_ahead, self._has_named_one = True, False

    def config(self, job: Job) -> DictConfig:
        loader: Any = self.context.config_loader
        loader.launching = True
        config: DictConfig = loader.load_sweep_config(self.master, list(job.overrides))
        config.hydra.job.id = config.hydra.job.num = job.number
        if job.rung is not None:
            self.task.rungs[job.number] = job.rung
        return config

    def name_near_match(self, plan: Plan) -> None:
        """Once in a sweep, before the new run begins."""
        if not self._has_named_one and plan.parent is None and not plan.folder.exists():
            for text in about_new_run(plan):
                self._has_named_one = True
                log.warning("%s", text)

    def hand_back(self, jobs: Sequence[Job]) -> list[JobReturn]:
        """A failed job returns None instead of raising, which would make the sweeper drop the jobs after it."""
        outcomes = [job.outcome or Outcome("not started", 0) for job in jobs]
        self.task.outcomes += outcomes
        searches = "optuna" in self.master.hydra.sweeper._target_
        results = [_objective(outcome) if searches else outcome.result for outcome in outcomes]
        results = [None if isinstance(result, float) and math.isnan(result) else result for result in results]
        return [
            JobReturn(overrides=list(job.overrides), status=JobStatus.COMPLETED, _return_value=result)
            for result, job in zip(results, jobs, strict=True)
        ]
