"""What the launcher tells a `Run`, beyond its pieces. The defaults are those of a run with no launcher."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from runner.process.ranks import Ranks
from runner.process.signals import Signals

if TYPE_CHECKING:
    from runner.loop import Loop


class Observer(Protocol):
    """How `verify` watches a run."""

    def limit(self, loop: "Loop") -> int:
        """How many of the loop's iterations to run."""

    def batch(self, loader: str, batch: Any) -> None: ...

    def boundary(self, loop: "Loop", frame: FrameType) -> None:
        """Called after restoring, and after each iteration and its save."""


def _nothing(**fields: Any) -> None:
    pass


@dataclass
class Session:
    id: str = ""
    uid: str = ""
    name: str = "run"
    code: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Changes whenever the code may have."""
    cpus: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    signals: Signals = field(default_factory=Signals)
    init_from: Path | None = None
    evaluate: str | None = None
    """`best`, `latest` or a step: restore that, skip the loop, and change nothing."""
    sample_every: float | None = None
    report: Callable[..., None] = _nothing
    """Takes fields of `run.json`, from any thread."""
    commit: Callable[[], None] = _nothing
    """Called once nothing can refuse the run any more, before it changes what was stored."""
    observer: Observer | None = None
