"""What is asked of the launcher, and what comes of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.template import Config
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
