"""The function that Hydra calls for each job, with whichever launcher."""

import enum
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner.config.keys import Config, ours
from runner.config.schemas import schemas_of
from runner.config.template import as_written
from runner.directory.record import read_origin
from runner.front_ends.base import Composed, FrontEnd
from runner.front_ends.reruns import GROUP, Rerun
from runner.launch.attempt import launch
from runner.launch.neighbours import Neighbours
from runner.launch.spec import Outcome, RunSpec
from runner.process.start import started_at


class JobError(Exception):
    """A job did not finish. Its cause has been printed already."""

    def __init__(self, code: int, message: str = "", status: str = "") -> None:
        super().__init__(code, message, status)
        self.code, self.status = code, status

    def __str__(self) -> str:
        return str(self.args[1])


class SearchOptions(NamedTuple):
    trials: int | None
    sampler: str
    prunes: bool


class Task:
    """Picklable, since joblib and submitit send it to other processes."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end, self.began = front_end, started_at()
        self.resumes: Path | None = None
        self.step: int | None = None
        self.reruns: dict[str, Rerun] = {}
        self.swept = False
        self.overwrites = False
        self.cpus: int | None = None
        self.quiet = False
        self.looks_ahead = False
        """Whether the launcher plans each job before it starts it."""
        self.search: SearchOptions | None = None
        self.saved_code: Path | None = None
        """What a search under `code=saved` gives its new trials."""
        self.rungs: dict[int, int] = {}
        """In a search, where each job is to pause, by its number."""
        self.outcomes: list[Outcome] = []
        self.callbacks: Callbacks | None = None
        self.neighbours = Neighbours()
        if front_end.function is not None:
            self.__wrapped__ = front_end.function

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "__wrapped__"} | {"callbacks": None}

    def spec(self, config: DictConfig) -> RunSpec:
        """`config` may have its `hydra` node still."""
        hydra: Any = HydraConfig.get()
        chosen, overrides = as_written(hydra.runtime.choices), as_written(hydra.overrides.task)
        rerun = self.reruns[chosen.pop(GROUP)] if self.reruns else None
        origin = read_origin(self.resumes) if self.resumes else rerun.origin if rerun else None
        first = origin and origin.record
        choices = (first.choices if first else {}) | {k: v for k, v in chosen.items() if not k.startswith("hydra/")}
        written, sources = _entries(config), self.front_end.sources(hydra)
        template, entry = self.front_end.describe(Composed(config, hydra, written, choices, origin, self.callbacks))
        self.swept = sources.sweep_copy is not None
        sources = replace(sources, sweep_copy=self.saved_code or sources.sweep_copy)
        self.overwrites |= ours(template).get("overwrite") is True
        return RunSpec(
            template,
            rerun.command(overrides) if rerun else overrides,
            entry,
            rerun.sources(sources, ours(template)) if rerun else sources,
            rerun_of=first.id if rerun and first else None,
            resumes=self.resumes,
            step=self.step,
            cpus=self.cpus,
            quiet=self.quiet,
            schemas=(origin and origin.schemas) or schemas_of(config),
            choices=choices,
            config_name=(first and first.config_name) or hydra.job.config_name,
            variables=tuple(re.findall(r"\$\{\s*oc\.env:\s*(\w+)", repr(written))),
            rung=self.rungs.get(hydra.job.get("num")) if self.rungs else None,
            began=self.began,
            neighbours=self.neighbours,
            names_near_matches=not self.swept or (not self.looks_ahead and hydra.job.get("num", 0) == 0),
        )

    def __call__(self, config: DictConfig) -> Any:
        outcome = launch(self.spec(config))
        self.outcomes.append(outcome)
        if outcome.code > 128 or (outcome.code and not self.swept):
            raise SystemExit(outcome.code)  # An Exception would let a sweep go on to its next job.
        if outcome.code:
            raise JobError(1, outcome.message or outcome.status, outcome.status)
        return outcome.result


def _entries(config: DictConfig) -> Config:
    """As they are written. Hydra's own node is large, and is left unread."""
    return {key: _written(config._get_node(key)) for key in config if key != "hydra"}  # type: ignore[misc]


def _written(node: Any) -> Any:
    if OmegaConf.is_config(node):
        return as_written(node)
    return node._value().name if isinstance(node._value(), enum.Enum) else node._value()
