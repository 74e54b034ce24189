"""A checkpoint between its capture and its write."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from runner.checkpoint.contents import Checkpoint
from runner.state.sharded import Split


class Draft(NamedTuple):
    checkpoint: Checkpoint
    """Of use on rank 0 only."""
    own: dict[str, Any] | None = None
    """This rank's part of what is sharded."""
    tensors: dict[str, Any] | None = None
    """What the sharded tensors are."""
    learnt: dict[str, torch.Tensor] | None = None
    """The weights to look at for a NaN. The checkpoint or `own` has them too."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, split: Split | None, learnt: dict[str, torch.Tensor] | None = None) -> "Draft":
        return cls(checkpoint, split.own, split.tensors, learnt) if split else cls(checkpoint, learnt=learnt)

    def nonfinite(self) -> str | None:
        """The first with a NaN or a positive infinity. A negative one is how a mask is spelt."""
        return next((name for name, each in (self.learnt or {}).items() if not each.amax() < torch.inf), None)


class Hooks(NamedTuple):
    """What runs in the writer's thread."""

    nonfinite: Callable[[str | None], dict[str, Any] | None]
    """Told what `Draft.nonfinite` has found on any rank. Gives the run's first such value, for the checkpoint."""
    admits: Callable[[], bool]
    before: Callable[[], None]
    after: Callable[[], None]
    """These two stand around the commit."""
