"""What the two ways to start a run have in common."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.core.utils import setup_globals
from omegaconf import DictConfig

from runner.config.keys import Config
from runner.config.resolving import register_resolvers
from runner.directory.record import Origin
from runner.front_ends.loaders import Loader
from runner.launch.spec import Entry
from runner.snapshot.sources import Sources


class Composed(NamedTuple):
    """One job, as Hydra gives it."""

    config: DictConfig
    hydra: Any
    written: Config
    """The config's entries, unresolved."""
    choices: dict[str, Any]
    origin: Origin | None
    """That of the run which `resume=PATH` names."""
    callbacks: Callbacks | None


class FrontEnd(abc.ABC):
    """Picklable, since a sweep sends it to other processes."""

    project: Path
    loader: type[Loader]
    options: dict[str, Any]
    """The arguments of `hydra.main`."""
    function: Callable[..., Any] | None = None
    """The script's, from whose file Hydra finds the configs."""
    takes_run: bool = True

    @property
    def entry(self) -> str | None:
        """The `file:function` that all its runs have, if they have one."""
        return None

    @abc.abstractmethod
    def start(self) -> None:
        """Readies this process to say things and to compose a config. It may be called again."""

    @abc.abstractmethod
    def sources(self, hydra: Any = None) -> Sources:
        """A sweep points its `hydra` node at a copy of the project, which holds the code as well."""

    @abc.abstractmethod
    def describe(self, job: Composed) -> tuple[Config, Entry]:
        """The template of a job's config, and its function."""

    def start_spawned(self, config: DictConfig) -> None:
        """A spawned process starts with nothing of Hydra's, and without the project's resolvers."""
        version.VersionBase.instance().setbase(version._get_version(str(config.hydra.runtime.version_base)))
        setup_globals()
        register_resolvers()
        self.start()
