"""What the launcher tells a `Run`, beyond its pieces. The defaults are those of a run with no launcher."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runner.checkpoint.storage import WeightsSource
from runner.config.secrets import Secrets
from runner.directory.ownership import Ownership
from runner.observers.probe import Probe
from runner.process.ranks import Ranks
from runner.process.signals import Signals


def _nothing(**fields: Any) -> None:
    pass


@dataclass(frozen=True)
class Context:
    id: str = ""
    uid: str = ""
    name: str = "run"
    code: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Changes whenever the code may have."""
    cpus: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    signals: Signals = field(default_factory=Signals)
    init_from: WeightsSource | None = None
    parent_phases: int | None = None
    """For the child of a finished run, how many of that one's top-level loops lead up to its last that trains."""
    parent_step: int = 0
    """For a child run, the step at which it began."""
    repeats: str | None = None
    """For a child that goes back to a step and changes nothing, its parent's `id`."""
    sample_every: float | None = None
    stops_on_nan: bool = False
    hang_seconds: float | None = None
    began: float = field(default_factory=time.time)
    """When the time of `checkpoint.stop_after_seconds` began to run."""
    use_one_thread: Callable[[], None] = _nothing
    """Called for a run with microbatches, whose bits must not depend on each rank's share of the CPUs."""
    report: Callable[..., None] = _nothing
    """Takes fields of `run.json`, from any thread."""
    commit: Callable[[], None] = _nothing
    """Called once nothing can refuse the run any more, before it changes what was stored."""
    ownership: Ownership = field(default_factory=Ownership)
    """To be asked before anything in the run's folder is written by its path."""
    secrets: Secrets = field(default_factory=Secrets)
    probe: Probe | None = None
    rung: int | None = None
    """The one at which a search has the run pause."""
