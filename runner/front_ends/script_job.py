"""Under `runner.main`, Hydra's own part of a job (its folder, log and callbacks), once the run has a folder."""

import copy
import datetime
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from runner.config.keys import Config, theirs
from runner.config.resolving import register_resolvers
from runner.config.schemas import Schemas, typed
from runner.config.template import as_written, literal
from runner.device.wrong_card import watching_other_cards
from runner.front_ends import preloaded
from runner.front_ends.script_loader import HELD, NO_LOGGING, config_folders
from runner.launch import output
from runner.launch.spec import Entry, Loaded, Loading, RunSpec
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources


def has_run_parameter(function: Callable[..., Any]) -> bool:
    return "run" in list(inspect.signature(function).parameters)[1:]


class Program(Protocol):
    """What a job needs of its `Script`."""

    file: Path
    program: str
    takes_run: bool
    function: Callable[..., Any] | None

    def start(self) -> None: ...
    def start_spawned(self, config: DictConfig) -> None: ...
    def load(self, importer: Importer) -> Callable[..., Any]: ...


class ProjectCallbacks(Callback):
    """Tells the project's callbacks of a sweep. Each job tells them of itself, from its run's folder."""

    _callbacks: Callbacks | None = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra[HELD].hydra.callbacks:
            own = copy.deepcopy(config)
            with flag_override(own.hydra, ["struct", "readonly"], [False, False]):
                own.hydra.callbacks = as_written(own.hydra[HELD].hydra.callbacks)
            self._callbacks = Callbacks(own)
            self._callbacks.on_multirun_start(config, **kwargs)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if self._callbacks:
            self._callbacks.on_multirun_end(config, **kwargs)

    def on_job_start(self, config: DictConfig, *, task_function: Any, **kwargs: Any) -> None:
        task_function.callbacks = self._callbacks


@dataclass
class ScriptJob(Entry):
    script: Program
    config: DictConfig
    """As Hydra composed it, with its `hydra` node."""
    template: Config | None
    """The template that `config` stands for, unless it was composed from a stored one."""
    hydra: Config = field()
    callbacks: Callbacks | None = None
    makes_default_group = False

    def __post_init__(self) -> None:
        self.program, self.takes_run = self.script.program, self.script.takes_run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"callbacks": None}

    def enter(self) -> None:
        register_resolvers()
        self.script.start()
        if not HydraConfig.initialized():
            self.script.start_spawned(self.config)
            HydraConfig.instance().set_config(self.config)

    def file(self, spec: RunSpec) -> Path:
        return self.script.file

    def config_folders(self, sources: Sources) -> list[Path]:
        """The config was composed from the sweep's own copy, also where the code is that of a stored run."""
        return config_folders(self.config, Path(self.config.hydra[HELD].sweep_copy or sources.project))

    def load(self, spec: RunSpec, loading: Loading) -> Loaded:
        """The script runs anew when the run has other code, or when importing it drew numbers before a seed."""
        known = self.script.function if not loading.unseeded else None
        anew = not (known and preloaded.are_the_runs(loading.importer, spec.began))
        function = known if known and not anew else self.script.load(loading.importer)
        whole = self.placed(spec.template, spec.schemas, loading.folder, loading.launched, loading.writes, anew)

        def call(run: Any, device: Any) -> Any:
            with watching_other_cards(device):
                given = {"run": run} if run and has_run_parameter(function) else {}
                return self.call(functools.partial(function, **given), whole)

        return Loaded(call, {}, _files_of(whole))

    def placed(self, template: Config, schemas: Schemas, folder: Path, now: float, writes: bool, anew: bool) -> Any:
        """The whole config of the job, with the run's folder as its output folder, and the run's first time.

        A script that has been loaded `anew` has new classes for its schemas.
        """
        is_composed = self.template is not None and theirs(template) == theirs(self.template)
        if is_composed and not (anew and schemas):
            config = copy.deepcopy(self.config)
        else:
            written = {key: each for key, each in as_written(self.config).items() if key != "hydra"}
            config = typed(written if is_composed else theirs(template), schemas)
            with flag_override(config, ["struct", "readonly"], [False, False]):
                config.hydra = self.config.hydra
        hydra = config.hydra
        OmegaConf.set_readonly(hydra, False)
        with flag_override(hydra, "struct", False):
            del hydra[HELD]
            quiet = {} if writes else {"output_subdir": None, "job_logging": NO_LOGGING, "callbacks": {}}
            for key, value in (self.hydra | quiet).items():
                OmegaConf.update(hydra, key, value, merge=False)
        hydra.run.dir = hydra.sweep.dir = hydra.runtime.output_dir = literal(str(folder))
        hydra.sweep.subdir = "."
        OmegaConf.get_cache(config).pop("now", None)
        moment = datetime.datetime.fromtimestamp(now)
        OmegaConf.register_new_resolver("now", lambda pattern: moment.strftime(pattern), use_cache=True, replace=True)
        OmegaConf.register_new_resolver("run_dir", lambda *_: str(folder), replace=True)
        return config

    def call(self, function: Callable[[DictConfig], Any], config: DictConfig) -> Any:
        def task(own: DictConfig) -> Any:
            output.revive_logger()
            return function(own)

        HydraConfig.instance().set_config(config)
        callbacks, alone = self.callbacks or Callbacks(config), config.hydra.mode != RunMode.MULTIRUN
        name = config.hydra.job.config_name
        try:
            if alone:
                callbacks.on_run_start(config, config_name=name)
            returned = run_job(task, config, "hydra.run.dir", None, HydraContext(None, callbacks))  # type: ignore[arg-type]
            if alone:
                callbacks.on_run_end(config, config_name=name, job_return=returned)
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
            return None
        finally:
            setup_globals()
            register_resolvers()
        if returned.status == JobStatus.FAILED:
            raise returned._return_value
        return returned.return_value


def _files_of(config: DictConfig) -> list[str]:
    """What Hydra writes into a job's folder by default, if this job has it do so."""
    logs = "file" in (as_written(config.hydra.job_logging).get("handlers") or {})
    return [".hydra"] * (config.hydra.output_subdir == ".hydra") + [f"{config.hydra.job.name}.log"] * logs
