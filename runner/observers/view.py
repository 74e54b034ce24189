"""What observers may see of a run."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

    from runner.checkpoint import Checkpoints
    from runner.checkpoint.manager import Manager
    from runner.loader.named import NamedLoaders
    from runner.loop.stack import Stack
    from runner.microbatches.stepping import Stepping
    from runner.process.ranks import Ranks
    from runner.state.run_state import RunState


class View(Protocol):
    """For reading only: an observer that drew a random number or changed an object would change the run's bits."""

    @property
    def loops(self) -> "Stack": ...

    @property
    def state(self) -> "RunState": ...

    @property
    def loaders(self) -> "NamedLoaders": ...

    @property
    def stepping(self) -> "Stepping": ...

    @property
    def policy(self) -> "Checkpoints": ...

    @property
    def checkpoints(self) -> "Manager": ...

    @property
    def ranks(self) -> "Ranks": ...

    @property
    def device(self) -> "torch.device": ...

    @property
    def verifying(self) -> bool: ...

    @property
    def saves(self) -> bool: ...

    @property
    def replaying(self) -> bool: ...
    @property
    def resumed(self) -> bool: ...
