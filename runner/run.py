"""What an experiment's function is given."""

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from runner.adapters import adapt
from runner.adapters.journal import Journal
from runner.checkpoint import BestAndLatest, Checkpoints, SingleFile, Storage
from runner.config.secrets import reveal
from runner.directory.lock import Lock
from runner.directory.store import RunStore
from runner.drivers.base import BOTH_WAYS, Driver, Setup
from runner.drivers.context import Context
from runner.drivers.training import Training
from runner.errors import MisuseError, RunnerError
from runner.inexact import marking
from runner.kernels import stand_in_on
from runner.loader import Loaders, Seeded
from runner.loader.cursor import Loader, Pass
from runner.logger import Logger
from runner.logger.uid import folder_uid
from runner.loop.feeds import Feed, Items, Numbered, as_sequence
from runner.loop.iterations import Iterations
from runner.outputs import artifacts
from runner.outputs.values import to_json, to_logged
from runner.process.signals import Stopped
from runner.seeding import Exact, Seeding

Model = TypeVar("Model", bound=nn.Module)
Trainer = TypeVar("Trainer")
_entered: list["Run"] = []


def _count(n: Any, what: str) -> int:
    whole = isinstance(n, float) and n.is_integer()  # YAML reads 1e5 as a float.
    if isinstance(n, bool) or not (whole or hasattr(n, "__index__")) or n < 0:
        raise RunnerError(f"{what} must be a whole number of at least 0, not {n!r}")
    return int(n) if whole else operator.index(n)


class Run:
    """`python -m runner` makes one for the experiment. A notebook or a test can make its own:

    with Run("runs/notebook", cfg={"lr": 1e-3}) as run:
        main(run)
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        cfg: Mapping[str, Any] | DictConfig | None = None,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
        seeding: Seeding | None = None,
        loader: Loaders | None = None,
        checkpoint: Checkpoints | None = None,
        loggers: Sequence[Logger] = (),
        storage: Storage | None = None,
        _drive: Callable[[Setup], Driver] | None = None,
    ) -> None:
        self.dir = Path(dir).absolute()
        self.cfg = cast(DictConfig, OmegaConf.create(cfg if isinstance(cfg, DictConfig) else dict(cfg or {})))
        OmegaConf.set_struct(self.cfg, True)
        OmegaConf.set_readonly(self.cfg, True)
        self.device = torch.device(device)
        self._exit, self._owns_folder = contextlib.ExitStack(), _drive is None
        self.dir.mkdir(parents=True, exist_ok=True)
        pieces = (Seeded() if loader is None else loader, checkpoint or BestAndLatest(), storage or SingleFile())
        setup = Setup(self.dir, to_json(self.cfg), seed, self.device, *pieces, loggers, sys._getframe(1).f_code)
        self._driver = Training(setup, Context(uid=folder_uid(self.dir))) if _drive is None else _drive(setup)
        self.rank, self.world_size = self._driver.ranks.rank, self._driver.ranks.world_size
        self._artifacts = RunStore(self._driver.artifact_folders[0])
        self._journal: Journal | None = None
        (seeding or Exact()).apply(seed)
        stand_in_on(self.device)
        self._kernels = torch.get_deterministic_debug_mode()

    def __enter__(self) -> Self:
        if self._owns_folder:
            self._exit.callback(Lock(self.dir, self._driver.context.ownership).release)
            self._exit.enter_context(marking())
        with self._exit:
            _entered.append(self)
            self._exit.callback(_entered.remove, self)
            self._driver.begin()
            self._exit = self._exit.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool | None:
        driver, signals = self._driver, self._driver.context.signals
        status = "failed"
        with self._exit:
            try:
                signals.deferred = True
                if error is None:
                    driver.initial.check_used()
                    driver.finish()
                    status = "finished"
                    if self._owns_folder:
                        driver.tidy()
            except Stopped as stop:
                if not self._owns_folder:
                    raise
                error = stop
            finally:
                signals.deferred = True
                stopped = isinstance(error, Stopped | KeyboardInterrupt) or (status == "failed" and signals.raised)
                driver.close("stopped" if stopped or (error is not None and signals.number) else status)
        return self._owns_folder and isinstance(error, Stopped)  # `run.stop` ends the block, and not the program.

    def loader(self, name: str, dataset: Any, batch_size: int | None = 1, shuffle: bool = False, **kw: Any) -> Loader:
        """A seeded, seekable loader that puts batches on `device`. `kw` are `DataLoader`'s, and `lanes`, `buffer` and
        `microbatches`."""
        driver = self._driver
        if not isinstance(name, str):
            raise MisuseError('A loader needs a name first, as in run.loader("train", dataset, batch_size=64).')
        return driver.loader(driver.request(name, dataset, batch_size, shuffle, kw))

    def attach(self, trainer: Trainer) -> Trainer:
        """Makes a Lightning `Trainer`, a Hugging Face `Trainer` or an `Accelerator` stop and resume exactly."""
        self._journal = self._journal or Journal(self._driver, self.dir)
        adapt(self._driver, self._journal, trainer)
        if self._kernels:  # A trainer sets these by its own config, which often only spells out a default.
            torch.set_deterministic_debug_mode(max(self._kernels, torch.get_deterministic_debug_mode()))
            torch.backends.cudnn.benchmark = False
        return trainer

    def track(self, /, **objects: Any) -> None:
        """Names objects in the checkpoints, and has them saved whole. A name that is tracked again is replaced."""
        driver = self._driver
        driver.loops.settle()
        for name, value in objects.items():
            driver.state.registry.track(str(name), value, driver.loops.here)
        driver.initial.apply(objects)

    def state(self, /, **initial: Any) -> SimpleNamespace:
        """A saved namespace for scalars: `s = run.state(patience=0)`, then `s.patience += 1`."""
        driver = self._driver
        driver.loops.settle()
        return driver.state.registry.namespace(initial, driver.loops.here, sys._getframe(1).f_code.co_qualname)

    def ignore(self, *names: str) -> None:
        """Says that these variables, attributes or metrics do not matter to the result. They are not saved."""
        for name in (name for name in names if not isinstance(name, str)):
            raise MisuseError(f'run.ignore takes names, as in run.ignore("self.cache"), not a {type(name).__name__}.')
        self._driver.ignore(names)

    def epochs(self, n: int) -> Iterator[int]:
        """Counts from 0 to `n`. Like every loop of the run, it goes on from where a stopped run was."""
        return self._loop("epoch", Items(range(_count(n, "The number of epochs"))))

    def steps(self, n: int) -> Iterator[int]:
        """The same, for a loop that takes its batches with `loader.next()`."""
        return self._loop("step", Items(range(_count(n, "The number of steps"))))

    def enumerate(self, items: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
        """Gives `(i, item)` for one pass of a loader of this run, or for each item of a sequence."""
        if isinstance(start, bool) or not hasattr(start, "__index__"):
            raise MisuseError(f"run.enumerate's start must be a whole number, not {start!r}")
        if isinstance(items, Loader) and items in self._driver.loaders.loaders.values():
            return self._loop("batch", Numbered(Pass(items), operator.index(start)))
        return self._loop("batch", Numbered(Items(as_sequence(items)), operator.index(start)))

    def _loop(self, unit: str, feed: Feed) -> Iterator[Any]:
        self._driver.before_loop()
        return Iterations(self._driver.loops, unit, feed)

    @property
    def step(self) -> int:
        """The innermost iterations completed in the whole run, which is each row's `step`."""
        self._driver.loops.settle()
        return self._driver.loops.step

    def stop(self) -> None:
        """Saves at the end of this iteration and leaves the run `stopped`. Repeating the command goes on."""
        self._driver.stop()

    def average(self, batch_size: Any = 1, **values: Any) -> None:
        """Adds to running means, weighted by `batch_size`, which the next `log` writes."""
        driver = self._driver
        (driver.stepping.current or driver.state.means).add(batch_size, values)

    def log(self, /, **values: Any) -> dict[str, Any]:
        """Writes one metrics row, and returns its values: these and the means, reduced across ranks."""
        return self._driver.log({str(name): to_logged(name, value) for name, value in values.items()})

    def load_best(self) -> None:
        """Puts the best state into the models and the tracked objects."""
        self._driver.load_best()

    def parallel(self, model: Model, **kw: Any) -> Model:
        """The model under DDP when there are several ranks, else the model itself. `kw` are DDP's."""
        self._driver.state.parallel.wanted = True
        if self._driver.stepping.used:
            raise MisuseError(BOTH_WAYS)
        if self.world_size == 1:
            return model
        self._driver.ranks.make_default_group()
        # Without this DDP regroups its buckets after one step, and a resumed run would sum in another order.
        kw.setdefault("find_unused_parameters", True)
        return cast(Model, self._driver.state.parallel.wrap(model, kw, replaces=self._driver.loops.phases > 0))

    def per_rank(self, *names: str) -> None:
        """Says that the ranks' weights may differ in these tracked objects, or parts of them, as in local SGD."""
        for name in (name for name in names if not isinstance(name, str)):
            raise MisuseError(f'run.per_rank takes names, as in run.per_rank("model"), not a {type(name).__name__}.')
        self._driver.state.per_rank.update(names)

    def save(self, name: str | Path, obj: Any) -> Path:
        """Writes an artifact into the run's folder, in the format of its suffix. Only rank 0 writes."""
        path = self._driver.artifact_folders[0] / name
        if self._driver.repeating and path.exists():
            return path
        if self._driver.loops.phases and not self._driver.repeating:
            self._driver.loaded.renewed.add(str(name))
        if self.rank:
            return path
        context, is_put_back = self._driver.context, self._driver.before_artifact(str(artifacts.checked(name)))
        step = None if is_put_back else self.step
        return artifacts.save(self._artifacts, name, context.secrets.hide(obj), context.ownership, step)

    def load(self, name: str | Path) -> Any:
        """Reads an artifact. This can run pickled code, so it is for your own files."""
        if self.rank in self._driver.ranks.apart:
            raise MisuseError(
                f"Rank {self.rank} does not share the disk of the run's folder, so it cannot load {name}.\n"
                "  Load it on rank 0, and send it to the others with torch.distributed."
            )
        path = artifacts.find(self._driver.artifact_folders, name)
        if (version := self._driver.version_to_load(str(name), path)) == path and self._driver.trains:
            artifacts.mark_if_from_later(self._artifacts, name)
        value = artifacts.load(version, path.suffix)
        return reveal(value) if self._driver.context.secrets else value


def attach(trainer: Trainer) -> Trainer:
    """`run.attach`, for code that is too many calls away from the experiment's function to be handed the run."""
    if not _entered:
        raise MisuseError(
            "runner.attach found no run. Let the function under @runner.main take it: def main(cfg, run)."
        )
    return _entered[-1].attach(trainer)
