"""What an experiment's function is given."""

import contextlib
import operator
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from runner.checkpoint import BestAndLatest, Checkpoints, SingleFile, Storage
from runner.device import available_cpus
from runner.directory.lock import Lock
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.drivers.training import Training
from runner.errors import MisuseError, RunnerError
from runner.loader import Loaders, Request, Seeded
from runner.loader.cursor import Loader
from runner.logger import Logger
from runner.outputs import artifacts
from runner.outputs.values import to_json
from runner.process.signals import Stopped
from runner.seeding import Exact, Seeding

Model = TypeVar("Model", bound=nn.Module)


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
        setup = Setup(self.dir, to_json(self.cfg), seed, self.device, *pieces, loggers)
        alone = Context(uid=uuid.uuid5(uuid.NAMESPACE_URL, str(self.dir)).hex)
        self._driver = Training(setup, alone) if _drive is None else _drive(setup)
        self.rank, self.world_size = self._driver.ranks.rank, self._driver.ranks.world_size
        (seeding or Exact()).apply(seed)

    def __enter__(self) -> Self:
        if self._owns_folder:
            self._exit.callback(Lock(self.dir).release)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        driver, signals = self._driver, self._driver.context.signals
        stopped = isinstance(error, Stopped | KeyboardInterrupt) or signals.number
        status = "stopped" if error is not None and stopped else "failed"
        with self._exit:
            try:
                if error is None:
                    signals.deferred = True
                    driver.initial.check_used()
                    driver.finish()
                    status = "finished"
                    if self._owns_folder:
                        driver.checkpoints.finish()
            finally:
                signals.deferred = True
                driver.close(status)

    def loader(self, name: str, dataset: Any, batch_size: int | None = 1, shuffle: bool = False, **kw: Any) -> Loader:
        """A seeded, seekable loader that puts batches on `device`. `kw` are `DataLoader`'s."""
        driver = self._driver
        if not isinstance(name, str):
            raise MisuseError('A loader needs a name first, as in run.loader("train", dataset, batch_size=64).')
        if name in driver.loaders.loaders and driver.loops.clock < 0:
            raise MisuseError(f"There is already a loader named {name!r}. Each needs its own name, which seeds it.")
        if driver.context.probe:
            kw.pop("num_workers", None)  # `verify` varies it.
        cpus = driver.context.cpus or available_cpus()
        request = Request(
            name, dataset, batch_size, shuffle, driver.setup.seed, self.device, cpus, self.rank, self.world_size, kw
        )
        return driver.loaders.make(request)

    def track(self, **objects: Any) -> None:
        """Registers objects to be saved, and restored in place when the loop begins."""
        for name, value in objects.items():
            self._driver.state.registry.track(name, value)
        self._driver.initial.apply(objects)

    def state(self, **initial: Any) -> SimpleNamespace:
        """A saved namespace for scalars: `s = run.state(patience=0)`, then `s.patience += 1`."""
        return self._driver.state.registry.namespace(initial)

    def epochs(self, n: int) -> Iterator[int]:
        """The run's one loop. It restores on entry, and saves between iterations."""
        return self._iterate(n, "epoch")

    def steps(self, n: int) -> Iterator[int]:
        """The run's one loop, for saving inside an epoch. Take batches with `loader.next()`."""
        return self._iterate(n, "step")

    def _iterate(self, n: Any, unit: str) -> Iterator[int]:
        whole = isinstance(n, float) and n.is_integer()  # YAML reads 1e5 as a float.
        if isinstance(n, bool) or not (whole or hasattr(n, "__index__")) or n < 0:
            raise RunnerError(f"The number of {unit}s must be a whole number of at least 0, not {n!r}")
        self._driver.initial.check_used()
        return self._driver.loops.iterate(int(n) if whole else operator.index(n), unit)

    def average(self, batch_size: Any = 1, **values: Any) -> None:
        """Adds to running means, weighted by `batch_size`, which the next `log` writes."""
        self._driver.state.means.add(batch_size, values)

    def log(self, /, **values: Any) -> dict[str, Any]:
        """Writes one metrics row, and returns its values: these and the means, reduced across ranks."""
        for name, value in values.items():
            try:
                values[name] = to_json(value)
            except TypeError as error:
                raise MisuseError(f"{name} is {error}, which a metrics row cannot hold. Use run.save.") from None
        return self._driver.log(values)

    def load_best(self) -> None:
        """Puts the best state into the tracked objects."""
        self._driver.load_best()

    def parallel(self, model: Model, **kw: Any) -> Model:
        """The model under DDP when there are several ranks, else the model itself. `kw` are DDP's."""
        if self.world_size == 1:
            return model
        # Without this DDP regroups its buckets after one step, and a resumed run would sum in another order.
        kw.setdefault("find_unused_parameters", True)
        self._driver.state.parallel.append(nn.parallel.DistributedDataParallel(model, **kw))
        return cast(Model, self._driver.state.parallel[-1])

    def save(self, name: str | Path, obj: Any) -> Path:
        """Writes an artifact into the run's folder, in the format of its suffix. Only rank 0 writes."""
        if self.rank:
            return self._driver.artifact_folders[0] / name
        return artifacts.save(self._driver.artifact_folders[0], name, obj)

    def load(self, name: str | Path) -> Any:
        """Reads an artifact. This can run pickled code, so it is for your own files."""
        return artifacts.load(self._driver.artifact_folders, name)
