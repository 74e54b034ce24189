"""What training and evaluation share: the rooms of a run, and its rows."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from runner.checkpoint import Checkpoints, Storage
from runner.checkpoint.contents import Checkpoint, CheckpointMeta, Score
from runner.checkpoint.initial import InitialWeights
from runner.checkpoint.manager import Manager
from runner.checkpoint.policy import Options
from runner.checkpoint.relocating import relocated
from runner.checkpoint.storage import Hiding
from runner.device import available_cpus
from runner.directory.names import CHECKPOINTS
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError
from runner.loader import Loaders
from runner.loader.cursor import Loader, Usage, check_read_together
from runner.loader.named import NamedLoaders
from runner.loader.source import Request
from runner.logger import Logger
from runner.loop.stack import Exit, Loop, Stack
from runner.microbatches.stepping import Stepping, summed
from runner.observers.rank_agreement import RankAgreement
from runner.outputs.history import History
from runner.outputs.loaded import Loaded
from runner.outputs.means import combine
from runner.position import Position, Way, way_to
from runner.seeding import generators
from runner.spelling import KEY
from runner.state import weight_copies
from runner.state.compilations import Compilations
from runner.state.entries import Tracked
from runner.state.registry import NAMESPACE, Registry
from runner.state.run_state import RunState
from runner.state.settings import Built, NewSettings

BOTH_WAYS = (
    "Microbatches and run.parallel would each sum the gradients across the ranks.\n"
    "  With microbatches, leave run.parallel out, and call the model itself."
)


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
    trains = True
    initial: InitialWeights
    artifact_folders: list[Path]

    def __init__(self, setup: Setup, context: Context, writes: bool) -> None:
        self.setup, self.context = setup, context
        self.device, self.policy, self.ranks = setup.device, setup.policy, context.ranks
        self.options = Options.of(setup.policy)
        self.loops, self.verifying = Stack(self), context.probe is not None
        registry, skips = Registry(setup.maker), self.options.frozen == "skip"
        self.agreement = RankAgreement(registry.ignored.names)
        self.stepping = Stepping(registry, self.ranks, setup.device, self.agreement.is_ignored)
        usage = Usage(lambda: self.loops.clock, context.probe.batch if context.probe else None, self.stepping.batch)
        self.loaders = NamedLoaders(setup.loader, usage)
        self.history = History(setup.folder, setup.loggers if writes else (), writes, context.ownership)
        members: Any = {"loaders": self.loaders, "microbatches": self.stepping, "rounded_scale": self.stepping.rounded}
        members["compilations"] = self.compilations = Compilations(lambda: self.loops.here, self.ranks)
        self.state = RunState(registry, setup.device, self.ranks, self.history, skips, context.secrets, **members)
        self.state.here = lambda: self.loops.here
        self.state.changes.other_roots, self.state.changes.streams = self.loaders.data, self.loaders.streams
        self.state.synchronised = lambda: self.stepping.parameters
        storage = Hiding(setup.storage, context.secrets) if context.secrets else setup.storage
        self.checkpoints = Manager(
            setup.folder / CHECKPOINTS, setup.policy, storage, writes, context.ownership, self.ranks
        )
        self.loaded = Loaded(setup.folder)
        self.undo_above_loop: list[Callable[[], None]] = []
        """Called when the next loop is made, or else when the run ends."""
        self.wants_save = False
        """Whether an attached trainer needs a checkpoint at the next boundary."""
        self._posted: list[dict[str, Any]] | None = None

    @abc.abstractmethod
    def enter(self, loop: Loop) -> None: ...

    @abc.abstractmethod
    def boundary(self, loop: Loop) -> None: ...

    @abc.abstractmethod
    def leave(self, loop: Loop, how: Exit) -> None: ...

    @abc.abstractmethod
    def write_row(self, values: dict[str, Any]) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_best(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """After the experiment's function has returned."""

    @property
    def replaying(self) -> bool:
        """Whether a resume is still on its way to the checkpoint."""
        return False

    @property
    def passing(self) -> bool:
        """Whether a resume runs this iteration on its way, and will restore a later one of the same loop."""
        return False

    @property
    def repeating(self) -> bool:
        """Whether the code that runs has run before, and what it wrote may have been written over since."""
        return False

    def settle(self) -> None:
        """Before a call of the experiment's that all ranks make together."""
        self.loops.settle()
        self.write_posted()

    def log(self, values: dict[str, Any]) -> dict[str, Any]:
        self.settle()
        return self.write_row(values)

    def expect_posts(self) -> None:
        if self.ranks.world_size > 1 and self._posted is None:
            self._posted = []

    def post(self, values: dict[str, Any]) -> None:
        """A row of an attached trainer. Rank 0 may log it alone, so it waits until the ranks next meet."""
        if self._posted is None:
            self.log(values)
        elif self.ranks.rank == 0:
            self._posted.append(values)

    def write_posted(self) -> None:
        if self._posted is not None:
            rows, self._posted = self._posted, []
            for number in range(self.ranks.most("a trainer's rows", len(rows))[0]):
                self.write_row(rows[number] if rows else {})

    def version_to_load(self, name: str, path: Path) -> Path:
        """What an artifact was when the run first read it here."""
        self.loops.settle()
        if not self.loops.phases or not (self.repeating or self.trains):
            return path
        link = self.loaded.link(name, self.loops.here)
        if link.exists() and name not in self.loaded.renewed:
            return link
        if self.trains and self.ranks.rank == 0 and not self.repeating:
            self.context.ownership.check()
            self.loaded.note(link, self.loops.here, path)
        return path

    def ignore(self, names: Sequence[str]) -> None:
        self.agreement.ignored.update(names)

    def before_loop(self) -> None:
        """Weights of `init_from` that no tracked module has taken go to the modules that the variables lead to."""
        self.write_posted()
        self._undo()
        if self.initial.is_waiting:
            self.state.changes.look(self.loops.here)
            registry = self.state.registry
            lists = [list(weight_copies.held(each)) for each in weight_copies.containers(registry).values()]
            registry.filled |= self.initial.fill(dict(registry.found), lists)
        self.initial.check_used()

    def _undo(self) -> None:
        while self.undo_above_loop:
            self.undo_above_loop.pop()()

    def _enter_state(self, loop: Loop) -> list[str]:
        return self.state.changes.enter(loop.frame, loop.key, thorough=self.stepping.used)

    def request(self, name: str, dataset: Any, size: int | None, shuffle: bool, options: dict[str, Any]) -> Request:
        if self.context.probe:
            options.pop("num_workers", None)  # `verify` varies it.
        place = self.device, self.context.cpus or available_cpus(), self.ranks.rank, self.ranks.world_size
        return Request(name, dataset, size, shuffle, self.setup.seed, *place, options, self.ranks)

    def loader(self, request: Request) -> Loader:
        self.loops.settle()
        if request.options.get("microbatches") is not None:
            self.use_microbatches()
        return self.loaders.make(request, self.loops.here, self.loops.clock)

    def use_microbatches(self) -> None:
        """From here on the ranks do alike, outside their microbatches."""
        if self.state.parallel.wanted:
            raise MisuseError(BOTH_WAYS)
        if not self.stepping.used:
            self.stepping.used = True
            self.context.use_one_thread()
            if self.ranks.world_size > 1:
                self.loaders.read_alike()
            if self.ranks.world_size > 1 and self.loops.phases:  # They have drawn apart since the first loop began.
                first = self.ranks.gather("a loader", generators.global_states(self.device))[0]
                generators.set_global_states(first, self.device)

    def births(self) -> list[Position]:
        """Where tracked objects, loaders and compiled code were made inside a loop. A resume has to pass there."""
        made = {*self.state.registry.births(), *self.loaders.births(), *self.compilations.places}
        return sorted(birth for birth in made if len(birth) > 1)

    def way(self) -> Way:
        """Where a resume would have to stand, on its way here."""
        return way_to(self.loops.open[-1].position if self.loops.open else (), self.loops.ended, self.births())

    def is_own(self, saved: CheckpointMeta) -> bool:
        """Whether a checkpoint was saved under this run's config, and not under a parent's other one."""
        return saved.id in (self.context.id, self.context.repeats or self.context.id)

    def is_same_code(self, saved: CheckpointMeta) -> bool:
        return saved.id == self.context.id and saved.code == self.context.code

    def best_in(self, saved: CheckpointMeta) -> list[Score]:
        """A checkpoint's best scores, unless they are by another monitor."""
        return list(saved.best) if saved.monitor == [self.policy.monitor, self.policy.mode] else []

    def prepare_for(self, checkpoint: Checkpoint) -> None:
        """Before the experiment's function runs, for the checkpoint that it is to reach."""
        if checkpoint.meta.microbatches:
            self.use_microbatches()
        if checkpoint.meta.shards:
            self.ranks.make_group_of_one()

    def tracked_in(self, checkpoint: Checkpoint, is_step: bool = True) -> Tracked:
        """A checkpoint's objects, as this rank is to have them."""
        stored, tracked = self.checkpoints.shards_of(checkpoint), checkpoint.tracked
        if checkpoint.meta.folder not in ("", str(self.setup.folder)) and self.is_own(checkpoint.meta):
            tracked = relocated(tracked, checkpoint.meta.folder, str(self.setup.folder))
        return self.state.own_objects(tracked, checkpoint.meta.ranks, stored, is_step)

    def begin(self) -> None:  # noqa: B027
        """Once the folder is held, before the experiment's function runs."""

    def before_artifact(self, name: str) -> bool:
        """Before `run.save` writes it. Says whether the stored version is going to be put back."""
        return False

    def tidy(self) -> None:  # noqa: B027
        """Once the run is known to have finished."""

    def close(self, status: str) -> None:
        self._undo()
        self.loops.abandon()
        self.checkpoints.close()
        self.loaders.close()
        self.history.close(status)

    def _row(self, values: dict[str, Any]) -> dict[str, Any]:
        """`values` and the running means, over all ranks. The means start afresh."""
        stepping = self.stepping
        stepping.check_is_closed("A row was logged")
        own = self.state.means.state_dict(), values, stepping.state_dict()
        parts, reading = zip(*self.ranks.gather("run.log", (own, self.loaders.usage.reading())), strict=True)
        check_read_together(reading)
        if stepping.used:  # Outside microbatches every rank has added the same.
            self.agreement.check_values([values for _, values, _ in parts])
            sums = [parts[0][0], *summed(stepping.merged([shares for *_, shares in parts]))]
            row = combine([(each, {}) for each in sums] + [({}, values) for _, values, _ in parts])
            stepping.load_state_dict({})
        else:
            row = combine([part[:2] for part in parts])
        self.state.means.load_state_dict({})
        for name in row.keys() & {"step", "time"}:
            raise MisuseError(f"Every row has its own {name!r}. Log this value under another name.")
        return self.context.secrets.hide(row)  # type: ignore[no-any-return]

    def restore_best(self, name: str, check: Callable[[Tracked], object] = id, built: Built | None = None) -> None:
        """`check` sees the state first. With `built`, one from before the settings were changed keeps today's."""
        checkpoint, registry = self.checkpoints.read(self.checkpoints.folder / name), self.state.registry
        saved, meta = self.tracked_in(checkpoint, is_step=False), checkpoint.meta
        self.ranks.most("run.load_best")  # Rank 0 must not prune the file before all have read it.
        check(fitting := registry.fitting(saved))
        names = [name for name in fitting if not name.startswith(NAMESPACE)]
        try:
            if built and meta.settings and not self.is_same_code(meta):
                settings = NewSettings(registry, built.in_phase(meta.phase), meta.settings, names, quiet=True)
                settings.restore(saved, functools.partial(self.state.restore_best, saved, names))
            else:  # A parent's schedule may be of another kind.
                own = [
                    each for each in names if self.is_own(meta) or not isinstance(registry.objects[each], LRScheduler)
                ]
                self.state.restore_best(saved, own)
        except RunnerError as error:
            if self.loops.phases < 2 or not error.__cause__:
                raise
            raise MisuseError(
                f"The best state, from step {meta.step}, does not fit now: {error.__cause__}\n"
                f"  Log {KEY}checkpoint.monitor once the changed model has trained, and the best starts afresh."
            ) from None
