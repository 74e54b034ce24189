"""What training and evaluation share: the rooms of a run, and its rows."""

import abc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from runner.checkpoint import Checkpoints, Storage, layout
from runner.checkpoint.initial import InitialWeights
from runner.checkpoint.manager import Manager
from runner.checkpoint.storage import Hiding
from runner.directory.names import CHECKPOINTS
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError
from runner.loader import Loaders
from runner.loader.cursor import Usage
from runner.loader.named import NamedLoaders
from runner.logger import Logger
from runner.loop.stack import Exit, Loop, Stack
from runner.outputs.history import History
from runner.outputs.loaded import Loaded
from runner.outputs.means import combine
from runner.state.registry import NAMESPACE
from runner.state.run_state import RunState

log = logging.getLogger("runner")


@dataclass(frozen=True)
class Setup:
    """The arguments of a `Run`, with the defaults filled in."""

    folder: Path
    config: dict[str, Any]
    seed: int
    device: torch.device
    loader: Loaders
    policy: Checkpoints
    storage: Storage
    loggers: Sequence[Logger]
    maker: CodeType | None = None
    """The function that made it."""


class Driver(abc.ABC):
    resumed: bool
    _trains = True
    initial: InitialWeights
    artifact_folders: list[Path]

    def __init__(self, setup: Setup, context: Context, writes: bool) -> None:
        self.setup, self.context = setup, context
        self.device, self.policy, self.ranks = setup.device, setup.policy, context.ranks
        self.loops, self.verifying = Stack(self), context.probe is not None
        usage = Usage(lambda: self.loops.clock, context.probe.batch if context.probe else None)
        self.loaders = NamedLoaders(setup.loader, usage)
        self.history = History(setup.folder, setup.loggers if writes else (), writes, context.hold)
        self.state = RunState(setup.device, self.ranks, self.loaders, self.history)
        storage = Hiding(setup.storage, context.secrets) if context.secrets else setup.storage
        self.checkpoints = Manager(setup.folder / CHECKPOINTS, setup.policy, storage, writes, context.hold)
        self.loaded, self._lacks_best = Loaded(setup.folder), False

    @abc.abstractmethod
    def enter(self, loop: Loop) -> None: ...

    @abc.abstractmethod
    def boundary(self, loop: Loop) -> None: ...

    @abc.abstractmethod
    def leave(self, loop: Loop, how: Exit) -> None: ...

    @abc.abstractmethod
    def log(self, values: dict[str, Any]) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_best(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """After the experiment's function has returned."""

    @property
    def repeating(self) -> bool:
        """Whether the code that runs has run before, and what it wrote may have been written over since."""
        return False

    def version_to_load(self, name: str, path: Path) -> Path:
        """What an artifact was when the run first read it here."""
        self.loops.settle()
        if not self.loops.phases or not (self.repeating or self._trains):
            return path
        link = self.loaded.link(name, self.loops.here)
        if link.exists() and name not in self.loaded.renewed:
            return link
        if self._trains and self.ranks.rank == 0 and not self.repeating:
            self.context.hold.check()
            self.loaded.note(link, self.loops.here, path)
        return path

    def ignore(self, names: Sequence[str]) -> None:  # noqa: B027
        pass

    def tidy(self) -> None:  # noqa: B027
        """Once the run is known to have finished."""

    def close(self, status: str) -> None:
        self.loops.abandon()
        self.checkpoints.close()
        self.loaders.close()
        self.history.close(status)

    def _row(self, values: dict[str, Any]) -> dict[str, Any]:
        """`values` and the running means, over all ranks. The means start afresh."""
        row = combine(self.ranks.gather("run.log", (self.state.means.state_dict(), values)))
        self.state.means.load_state_dict({})
        for name in row.keys() & {"step", "time"}:
            raise MisuseError(f"Every row has its own {name!r}. Log this value under another name.")
        return self.context.secrets.hide(row)  # type: ignore[no-any-return]

    def _restore_best(self, name: str | None) -> None:
        if name is None:
            why = "no best checkpoint was kept" if self.policy.monitor else "checkpoint.monitor is not set"
            if not self._lacks_best:
                log.warning("load_best leaves the latest state in place, as %s.", why)
            self._lacks_best = True
            return
        payload, registry = self.checkpoints.read(self.checkpoints.folder / name), self.state.registry
        self.ranks.most("run.load_best")  # Rank 0 must not prune the file before all have read it.
        saved = registry.fitting(layout.tracked_in(payload))
        tracked = {key: entry for key, entry in saved.items() if not key.startswith(NAMESPACE)}
        for key, value in registry.objects.items():
            if key not in tracked and isinstance(value, nn.Module):
                log.warning("load_best leaves %s as it is, since the best state is from before it was tracked.", key)
        if payload["_runner"].get("id") != self.context.id:  # The parent's, whose schedule may be of another kind.
            tracked = {k: v for k, v in tracked.items() if not isinstance(registry.objects.get(k), LRScheduler)}
        try:
            registry.restore(tracked, complete=False)
        except RunnerError as error:
            if self.loops.phases < 2:
                raise
            raise MisuseError(
                f"The best state, from step {payload['_runner']['step']}, does not fit now: {error.__cause__}\n"
                "  The best is one for the whole run. If a later phase changes the model's shape, log\n"
                "  checkpoint.monitor in that phase only, and give the earlier scores another name."
            ) from None
