"""What is asked of the launcher, and what comes of it."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.keys import Config
from runner.config.resolving import register_resolvers
from runner.config.schemas import Schemas
from runner.config.wording import Wording
from runner.launch import output
from runner.launch.hydra_job import HydraJob
from runner.launch.neighbours import Neighbours
from runner.launch.preloaded import import_configs
from runner.launch.script import Script
from runner.observers.probe import Probe
from runner.snapshot.sources import Sources


@dataclass
class Job:
    template: Config
    overrides: list[str]
    exp: str | None
    sources: Sources
    stored: Path | None = None
    """The run that `resume=PATH` names."""
    cpus: int | None = None
    """This job's share of the CPUs, in a sweep."""
    quiet: bool = False
    """Whether output goes to `run.log` alone."""
    probe: Probe | None = None
    step: int | None = None
    """The one that `resume=PATH@STEP` names."""
    schemas: Schemas = field(default_factory=dict)
    choices: dict[str, str | None] = field(default_factory=dict)
    """The option of each config group."""
    config_name: str | None = None
    variables: tuple[str, ...] = ()
    """Those of the environment that the config reads."""
    began: float = field(default_factory=time.time)
    """When the command was given, which a sweep's jobs share."""
    neighbours: Neighbours = field(default_factory=Neighbours)
    names_twins: bool = True
    script: Script | None = None
    hydra: HydraJob | None = None
    """These two under `runner.main`."""

    def enter(self) -> None:
        """Readies a process that may have been spawned for this job."""
        register_resolvers()
        if self.script is not None and self.hydra is not None:
            output.stand_apart(Wording(self.script.program))
            self.hydra.enter(self.script, self.sources)
        else:
            output.log_to_console()
            import_configs(self.sources)


@dataclass
class Outcome:
    status: str
    """A run's status, or `refused`, or `running` when another process holds it."""
    code: int
    folder: Path | None = None
    result: Any = None
    message: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    skipped: bool = False
    """Whether the run had finished before."""
    warnings: list[str] = field(default_factory=list)
