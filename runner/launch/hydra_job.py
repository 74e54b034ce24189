"""Under `runner.main`, Hydra's own part of a job (its folder, log and callbacks), once the run has a folder."""

import contextlib
import copy
import datetime
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus, env_override, run_job, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from runner.config.adopted import HELD, NO_LOGGING
from runner.config.keys import Config, theirs
from runner.config.resolving import register_resolvers
from runner.config.schemas import Schemas, typed
from runner.config.template import as_written, literal
from runner.launch import output
from runner.launch.preloaded import import_configs
from runner.launch.script import Script
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources

_LEADER = "RUNNER_LEADER"


def set_up_hydra(config: DictConfig, script: Script | None, sources: Sources) -> None:
    """A spawned process starts with nothing of Hydra's, and without the project's resolvers."""
    version.VersionBase.instance().setbase(version._get_version(str(config.hydra.runtime.version_base)))
    setup_globals()
    register_resolvers()
    if script is None:
        import_configs(sources)
    else:
        with Importer(sources) as importer:
            script.load(importer)


def followed_run() -> Path | None:
    """The run whose function has started this process as one of its ranks, as Lightning's does."""
    leader = json.loads(os.environ.get(_LEADER, "{}"))
    is_rank = leader and os.environ.get("LOCAL_RANK", "0") not in ("0", leader["local_rank"])
    return Path(leader["folder"]) if is_rank else None


@contextlib.contextmanager
def leading(folder: Path) -> Iterator[None]:
    with env_override({_LEADER: json.dumps({"folder": str(folder), "local_rank": os.environ.get("LOCAL_RANK")})}):
        yield


def point_output_at(folder: Path) -> None:
    """For `python -m runner`, where Hydra itself writes nothing."""
    if HydraConfig.initialized():
        runtime: Any = HydraConfig.get().runtime
        with flag_override(runtime, "readonly", False):
            runtime.output_dir = literal(str(folder))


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
class HydraJob:
    config: DictConfig
    """As Hydra composed it, with its `hydra` node."""
    template: Config | None
    """The template that `config` stands for, unless it was composed from a stored one."""
    stored: Config
    """What a run keeps of the `hydra` node, for `resume=PATH`."""
    callbacks: Callbacks | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"callbacks": None}

    def enter(self, script: Script, sources: Sources) -> None:
        if not HydraConfig.initialized():
            set_up_hydra(self.config, script, sources)
            HydraConfig.instance().set_config(self.config)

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
            for key, value in (self.stored | quiet).items():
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


def files_of(config: DictConfig) -> list[str]:
    """What Hydra writes into a job's folder by default, if this job has it do so."""
    logs = "file" in (as_written(config.hydra.job_logging).get("handlers") or {})
    return [".hydra"] * (config.hydra.output_subdir == ".hydra") + [f"{config.hydra.job.name}.log"] * logs


def source_folder(source: Any, root: Path) -> Path | None:
    """Where below `root` one of Hydra's config sources lies."""
    if source["provider"] in ("hydra", "schema") or source["schema"] not in ("file", "pkg"):
        return None
    path = Path(source["path"]).absolute() if source["schema"] == "file" else root.joinpath(*source["path"].split("."))
    path = Path(os.path.normpath(path))
    return path.relative_to(root) if path.is_relative_to(root) and path.is_dir() else None


def config_folders(config: DictConfig, root: Path) -> list[Path]:
    return [folder for source in config.hydra.runtime.config_sources if (folder := source_folder(source, root))]
