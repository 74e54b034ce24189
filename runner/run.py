"""What an experiment's function is given."""

import contextlib
import operator
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar, cast

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from runner.checkpoint import BestAndLatest, Checkpoints
from runner.checkpoint.initial import InitialWeights
from runner.device import available_cpus
from runner.directory.lock import Lock
from runner.errors import MisuseError, RunnerError
from runner.loader import Loaders, Request, Seeded
from runner.loader.cursor import Loader
from runner.logger import Logger
from runner.loop import Loop
from runner.outputs import artifacts
from runner.outputs.history import History
from runner.outputs.values import to_json
from runner.process.signals import Stopped
from runner.seeding import Exact, Seeding
from runner.session import Session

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
        _session: Session | None = None,
    ) -> None:
        self.dir = Path(dir).absolute()
        self.cfg = cast(DictConfig, OmegaConf.create(cfg if isinstance(cfg, DictConfig) else dict(cfg or {})))
        OmegaConf.set_struct(self.cfg, True)
        OmegaConf.set_readonly(self.cfg, True)
        self.device = torch.device(device)
        self._session = session = _session or Session(uid=uuid.uuid5(uuid.NAMESPACE_URL, str(self.dir)).hex)
        self.rank, self.world_size = session.ranks.rank, session.ranks.world_size
        self._seed, self._owns_folder = seed, _session is None
        self._loaders = Seeded() if loader is None else loader
        self._exit = contextlib.ExitStack()
        self.dir.mkdir(parents=True, exist_ok=True)
        history = History(self.dir, loggers if self.rank == 0 else (), self.rank == 0 and not session.evaluate)
        config = to_json(self.cfg)
        self._loop = Loop(self.dir, config, self.device, seed, checkpoint or BestAndLatest(), history, session)
        self._initial = InitialWeights(session.init_from, optional=self._loop.resumed)
        (seeding or Exact()).apply(seed)

    def __enter__(self) -> Self:
        if self._owns_folder:
            self._exit.callback(Lock(self.dir).release)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = self._loop
        stopped = isinstance(error, Stopped | KeyboardInterrupt) or self._session.signals.number
        status = "stopped" if error is not None and stopped else "failed"
        with self._exit:
            try:
                if error is None:
                    self._session.signals.deferred = True
                    self._initial.check_used()
                    loop.finish()
                    status = "finished"
                    if self._owns_folder:
                        loop.store.finish()
            finally:
                self._session.signals.deferred = True
                loop.stop_watching()
                loop.store.wait()
                for loader in loop.loaders.values():
                    loader.close()
                loop.history.close(status)

    def loader(self, name: str, dataset: Any, batch_size: int | None = 1, shuffle: bool = False, **kw: Any) -> Loader:
        """A seeded, seekable loader that puts batches on `device`. `kw` are `DataLoader`'s."""
        loop = self._loop
        if not isinstance(name, str):
            raise MisuseError('A loader needs a name first, as in run.loader("train", dataset, batch_size=64).')
        if name in loop.loaders and loop.clock < 0:
            raise MisuseError(f"There is already a loader named {name!r}. Each needs its own name, which seeds it.")
        if self._session.observer:
            kw.pop("num_workers", None)  # `verify` varies it.
        cpus = self._session.cpus or available_cpus()
        request = Request(
            name, dataset, batch_size, shuffle, self._seed, self.device, cpus, self.rank, self.world_size, kw
        )
        loader = Loader(request, self._loaders.source(request), lambda: loop.clock)
        # One that is made anew in each iteration counts its passes on, or it would shuffle alike each time.
        if name in loop.loaders:
            loader._passes = loop.loaders[name]._passes
            loop.loaders[name].close()
        elif name in loop.positions:
            loader._passes = loop.positions.pop(name)["passes"]
        if self._session.observer:
            loader._observe = self._session.observer.batch
        loop.loaders[name] = loader
        return loader

    def track(self, **objects: Any) -> None:
        """Registers objects to be saved, and restored in place when the loop begins."""
        for name, value in objects.items():
            self._loop.registry.track(name, value)
        self._initial.apply(objects)

    def state(self, **initial: Any) -> SimpleNamespace:
        """A saved namespace for scalars: `s = run.state(patience=0)`, then `s.patience += 1`."""
        return self._loop.registry.namespace(initial)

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
        self._initial.check_used()
        return self._loop.iterate(int(n) if whole else operator.index(n), unit)

    def average(self, batch_size: Any = 1, **values: Any) -> None:
        """Adds to running means, weighted by `batch_size`, which the next `log` writes."""
        self._loop.means.add(batch_size, values)

    def log(self, /, **values: Any) -> dict[str, Any]:
        """Writes one metrics row, and returns its values: these and the means, reduced across ranks."""
        for name, value in values.items():
            try:
                values[name] = to_json(value)
            except TypeError as error:
                raise MisuseError(f"{name} is {error}, which a metrics row cannot hold. Use run.save.") from None
        return self._loop.record(values)

    def load_best(self) -> None:
        """Puts the best state into the tracked objects."""
        self._loop.load_best()

    def parallel(self, model: Model, **kw: Any) -> Model:
        """The model under DDP when there are several ranks, else the model itself. `kw` are DDP's."""
        if self.world_size == 1:
            return model
        # Without this DDP regroups its buckets after one step, and a resumed run would sum in another order.
        kw.setdefault("find_unused_parameters", True)
        self._loop.parallel.append(nn.parallel.DistributedDataParallel(model, **kw))
        return cast(Model, self._loop.parallel[-1])

    def save(self, name: str | Path, obj: Any) -> Path:
        """Writes an artifact into the run's folder, in the format of its suffix. Only rank 0 writes."""
        if self.rank:
            return self._artifact_folders[0] / name
        return artifacts.save(self._artifact_folders[0], name, obj)

    def load(self, name: str | Path) -> Any:
        """Reads an artifact. This can run pickled code, so it is for your own files."""
        return artifacts.load(self._artifact_folders, name)

    @property
    def _artifact_folders(self) -> list[Path]:
        return [self.dir / "eval", self.dir] if self._session.evaluate else [self.dir]
