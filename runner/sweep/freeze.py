"""Copies the project when a sweep is submitted, so that jobs that wait run what was submitted."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from runner.config.template import as_written
from runner.directory import check_is_local
from runner.errors import RunnerError
from runner.files import patiently
from runner.front_ends.compose import Refusal
from runner.front_ends.loaders import Loader
from runner.front_ends.script_loader import select
from runner.snapshot import Project, config_files
from runner.snapshot.sources import Sources
from runner.spelling import KEY


def _loader() -> Loader:
    return cast(Loader, GlobalHydra.instance().config_loader())


def _files(config: DictConfig, loader: Loader) -> list[Path]:
    """All the code, also where a run keeps no copy of it, and so is not bound by a snapshot's limits."""
    project, sources = loader.project, Sources(loader.project)
    configs = config_files(sources, loader.config_folders(config))
    files = [*Project(list(select(config, "snapshot.exclude") or [])).files(project, None), *configs]
    if select(config, "snapshot._target_") == "runner.snapshot.Project":
        sources.read(files)  # Refuses once what each job would.
    return [file for file in files if os.access(project / file, os.R_OK)]


def _tidy(sweep_copy: Path, made: list[Path], owner: int) -> None:
    """`made` are the folders above the sweep's that it had to make."""
    if os.getpid() != owner:
        return
    shutil.rmtree(sweep_copy, ignore_errors=True)  # Each run has its own copy by now.
    sweep = sweep_copy.parent
    with contextlib.suppress(OSError):
        if sweep.parent.name == ".sweeps" and set(os.listdir(sweep)) <= {"multirun.yaml"}:
            (sweep / "multirun.yaml").unlink(missing_ok=True)
            for folder in (sweep, *made):
                folder.rmdir()


class Freeze(Callback):
    """A callback rather than part of our launcher, so that it serves every launcher."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra would ignore the launcher, and train on the login node.
        for override in as_written(config.hydra.overrides.hydra):
            if override.startswith("hydra/launcher="):
                try:
                    _loader().ignores_launcher(f"{override} applies only to a sweep. Add -m, for a single job too.")
                except RunnerError as error:
                    raise Refusal(str(error)) from None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        loader = _loader()
        try:
            check_is_local(str(config.hydra.sweep.dir).partition("/.sweeps/")[0])
            files, sweep = _files(config, loader), Path(config.hydra.sweep.dir).absolute()
            self._made = [folder for folder in sweep.parents if not folder.exists()]
            sweep.mkdir(parents=True, exist_ok=True)
            self._copy = Path(tempfile.mkdtemp(prefix="code-", dir=sweep))
            for file in files:
                (self._copy / file).parent.mkdir(parents=True, exist_ok=True)
                (self._copy / file).write_bytes(patiently(Path.read_bytes, loader.project / file))
        except RunnerError as error:
            raise Refusal(str(error)) from None
        except OSError as error:
            raise Refusal(
                f"Cannot write {error.filename}: {error.strerror}\n  Choose another {KEY}directory.root."
            ) from None
        launcher = config.hydra.launcher._target_
        if "submitit" not in launcher and "Slurm" not in launcher:  # Their jobs outlive this process.
            atexit.register(_tidy, self._copy, self._made, os.getpid())
        loader.use_copy(self._copy)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra.launcher.get("wait", True) or not self._copy.exists():  # Or jobs have yet to read it.
            _tidy(self._copy, self._made, os.getpid())
