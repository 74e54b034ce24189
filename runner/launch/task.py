"""The function that Hydra calls for each job, with whichever launcher."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config.source import PROJECT
from runner.config.template import make_template
from runner.launch.attempt import launch
from runner.launch.job import Job, Outcome
from runner.snapshot.sources import Sources


class JobError(Exception):
    """A job did not finish. Its cause has been printed already."""

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class Task:
    """Picklable, since joblib and submitit send it to other processes."""

    def __init__(self) -> None:
        self.project = Path.cwd()
        self.stored: Path | None = None
        self.exp: str | None = None
        self.swept = False
        self.overwrites = False
        self.cpus: int | None = None
        self.quiet = False
        self.outcomes: list[Outcome] = []

    def job(self, config: DictConfig) -> Job:
        hydra = HydraConfig.get()
        exp = hydra.runtime.choices.get("exp") or self.exp
        # A sweep points Hydra at a frozen copy of the project, which holds the code as well.
        root = next(Path(source.path).parent for source in hydra.runtime.config_sources if source.provider == PROJECT)
        sources = Sources(self.project, None if root == self.project else root)
        self.swept = sources.frozen is not None
        template = make_template(config, exp or "default")
        self.overwrites |= template.get("overwrite") is True
        return Job(template, list(hydra.overrides.task), exp, sources, self.stored, self.cpus, self.quiet)

    def __call__(self, config: DictConfig) -> Any:
        outcome = launch(self.job(config))
        self.outcomes.append(outcome)
        if outcome.code > 128 or (outcome.code and not self.swept):
            raise SystemExit(outcome.code)  # An Exception would let a sweep go on to its next job.
        if outcome.code:
            raise JobError(1, outcome.message or outcome.status)
        return outcome.result
