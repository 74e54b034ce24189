"""A user's script, whose function `runner.main` has decorated."""

import builtins
import dataclasses
import functools
import importlib
import inspect
import os
import shlex
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from omegaconf import DictConfig

from runner.config.keys import SECTIONS, Config
from runner.config.resolving import resolve
from runner.config.template import as_written, literal, make_template
from runner.errors import RunnerError
from runner.front_ends.base import Composed, FrontEnd
from runner.front_ends.preloaded import imported_anew, name_attach
from runner.front_ends.reruns import GROUP
from runner.front_ends.script_job import ScriptJob, has_run_parameter
from runner.front_ends.script_loader import HELD, ScriptLoader
from runner.launch import output
from runner.launch.spec import Entry
from runner.process.start import starting_folder
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources
from runner.spelling import KEY, spell_for_script

_AGAIN = "__runner_reloads__"


class _Reached(BaseException):
    """Ends a script that is loaded again, where it calls its function."""


def is_reloading() -> bool:
    return hasattr(sys.modules["__main__"], _AGAIN)


def reached(function: Callable[..., Any]) -> NoReturn:
    raise _Reached(function)


@dataclasses.dataclass
class Script(FrontEnd):
    project: Path
    file: Path
    """That of the function, in the project."""
    module: str
    name: str
    takes_run: bool = dataclasses.field()
    """As a parameter, or through `runner.attach`."""
    options: dict[str, Any]
    program: str
    """What follows `python` to start it, quoted for a shell."""
    argv: list[str]
    folder: Path
    """The first on `sys.path`."""
    main: tuple[Path, str | None] | None
    """The file and the package of `__main__`, if that is the project's."""
    function: Callable[..., Any] | None = None
    """None in a process that has not run the script."""
    started_in: str = dataclasses.field(default_factory=starting_folder)
    loader = ScriptLoader

    @classmethod
    def of(cls, function: Callable[..., Any], options: dict[str, Any]) -> "Script":
        inner, main = inspect.unwrap(function), sys.modules["__main__"]
        path, cwd = Path(os.path.abspath(inspect.getfile(inner))), Path.cwd()
        root = path.parents[inner.__module__.count(".")]
        installed = path.is_relative_to(sys.prefix) and not cwd.is_relative_to(sys.prefix)
        sources = Sources(cwd if path.is_relative_to(cwd) or installed else root)
        started = getattr(main, "__file__", None)
        own = sources.relative(started) if started and started.endswith(".py") else None
        by_name = main.__spec__ and main.__spec__.name.removesuffix(".__main__")
        return cls(
            sources.project,
            sources.relative(str(path)) or path.relative_to(root),
            inner.__module__,
            inner.__qualname__,
            has_run_parameter(function) or name_attach(sources),
            options,
            f"-m {by_name}" if by_name else shlex.quote(os.path.relpath(started or path, starting_folder())),
            list(sys.argv),
            (sources.project / own).parent if own and not by_name else cwd if by_name else root,
            (own, main.__package__) if own else None,
            function,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}

    @property
    def entry(self) -> str:
        return f"{self.file.as_posix()}:{self.name}"

    def start(self) -> None:
        spell_for_script(self.program)
        output.stand_apart()

    def start_spawned(self, config: DictConfig) -> None:
        super().start_spawned(config)
        with Importer(self.sources(config.hydra)) as importer:
            self.load(importer)

    def sources(self, hydra: Any = None) -> Sources:
        sweep_copy = hydra[HELD].sweep_copy if hydra else None
        return Sources(self.project, sweep_copy and Path(sweep_copy), self.folder)

    def describe(self, job: Composed) -> tuple[Config, Entry]:
        self.start()
        held = as_written(job.hydra[HELD])
        template = self._with_settings(job.written, held["settings"], job.config)
        kept = (job.origin and job.origin.hydra) or held["hydra"] | {"job.name": job.hydra.job.name}
        kept = kept | {"runtime.choices": as_written(job.hydra.runtime.choices) | job.choices}
        kept["runtime.choices"].pop(GROUP, None)
        return template, ScriptJob(self, job.hydra._get_parent(), None if job.origin else template, kept, job.callbacks)

    def _with_settings(self, written: Config, settings: Config, live: DictConfig) -> Config:
        """The template of a script's job: its own config, with the runner's keys in a section."""
        key = next(key for key in SECTIONS if key not in written)
        settings = settings | {"entry": self.entry}
        settings["name"] = literal(self.file.stem) if settings["name"] is None else settings["name"]
        follows = settings["seed"] == "???"
        template = make_template(written | {key: settings | ({"seed": 0} if follows else {})}, live)
        if follows and "seed" in written:
            own = resolve(template)["seed"]
            template[key]["seed"] = "${seed}" if type(own) is int and 0 <= own < 2**63 else None
        return template

    def load(self, importer: Importer) -> Callable[..., Any]:
        """Runs the script again, in the text that `importer` gives, as far as its call of the function."""
        with imported_anew(importer.sources):
            if self.main is None:
                decorated: Any = functools.reduce(getattr, self.name.split("."), importlib.import_module(self.module))
                return decorated.__wrapped__  # type: ignore[no-any-return]
            (file, package), module = self.main, types.ModuleType("__main__")
            spec = getattr(sys.modules["__main__"], "__spec__", None) if package else None
            vars(module).update(__file__=str(self.project / file), __package__=package, __spec__=spec)
            vars(module).update({"__builtins__": builtins, _AGAIN: True})
            code, sys.modules["__main__"], sys.argv = importer.compiled("__main__", file), module, list(self.argv)
            try:
                os.chdir(self.started_in)  # Its top may have left that folder, and will do so again.
                exec(code, vars(module))
            except _Reached as end:
                return end.args[0]  # type: ignore[no-any-return]
            finally:
                delattr(module, _AGAIN)
        raise RunnerError(
            f"The run's copy of {file} does not call {self.name} under @runner.main. Try {KEY}code=current."
        )
