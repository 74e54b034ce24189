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

from runner.errors import RunnerError
from runner.launch.preloaded import imported_anew
from runner.process.start import starting_folder
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources

_AGAIN = "__runner_reloads__"


class _Reached(BaseException):
    """Ends a script that is loaded again, where it calls its function."""


def is_reloading() -> bool:
    return hasattr(sys.modules["__main__"], _AGAIN)


def reached(function: Callable[..., Any]) -> NoReturn:
    raise _Reached(function)


@dataclasses.dataclass
class Script:
    project: Path
    file: Path
    """That of the function, in the project."""
    module: str
    name: str
    takes_run: bool
    options: dict[str, Any]
    """The arguments of `hydra.main`."""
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
            "run" in list(inspect.signature(function).parameters)[1:],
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
        raise RunnerError(f"The run's copy of {file} does not call {self.name} under @runner.main. Try code=current.")
