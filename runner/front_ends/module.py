"""`python -m runner`: the config names the experiment's function, and has the runner's keys at its root."""

import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import flag_override

from runner.config.keys import Config
from runner.config.resolving import REGISTER_EARLIER, register_resolvers
from runner.config.template import literal, make_template
from runner.errors import RunnerError, suggest
from runner.front_ends import preloaded
from runner.front_ends.base import Composed, FrontEnd
from runner.front_ends.loaders import RootLoader
from runner.front_ends.source import PROJECT
from runner.launch import output
from runner.launch.spec import Entry, Loaded, Loading, RunSpec
from runner.snapshot.sources import Sources


class Module(FrontEnd):
    loader = RootLoader

    def __init__(self) -> None:
        self.project = Path.cwd()
        self.options = {"version_base": "1.3", "config_path": None, "config_name": "config"}

    def start(self) -> None:
        output.log_to_console()
        preloaded.import_configs(self.sources())

    def sources(self, hydra: Any = None) -> Sources:
        folders = (each.path for each in hydra.runtime.config_sources if each.provider == PROJECT) if hydra else ()
        root = next((Path(each).parent for each in folders), self.project)
        return Sources(self.project, None if root == self.project else root)

    def describe(self, job: Composed) -> tuple[Config, Entry]:
        stored = job.origin and job.origin.record
        exp, written = job.choices.get("exp") or (stored.exp if stored else None), dict(job.written)
        written["name"] = literal(exp or "default") if written.get("name") is None else written["name"]
        return make_template(written, job.config), NamedFunction(self, exp)


class NamedFunction(Entry):
    def __init__(self, front_end: Module, exp: str | None) -> None:
        self._front_end, self.exp = front_end, exp

    def enter(self) -> None:
        register_resolvers()
        self._front_end.start()

    def file(self, spec: RunSpec) -> Path | None:
        return spec.sources.module_file(spec.settings["entry"].partition(":")[0])

    def load(self, spec: RunSpec, loading: Loading) -> Loaded:
        if preloaded.has_configs_module(spec.sources) and (
            "configs" not in sys.modules or loading.unseeded or not preloaded.are_the_runs(loading.importer, spec.began)
        ):
            with preloaded.imported_anew(spec.sources):
                preloaded.import_configs(spec.sources)
        before = dict(os.environ)
        function = _find(spec.settings["entry"], spec.sources)
        for name in (name for name in spec.variables if os.environ.get(name) != before.get(name)):
            raise RunnerError(
                f"The config has read {name}, which importing the entry has changed since.{REGISTER_EARLIER}"
            )
        if HydraConfig.initialized():  # Hydra itself writes nothing there.
            runtime: Any = HydraConfig.get().runtime
            with flag_override(runtime, "readonly", False):
                runtime.output_dir = literal(str(loading.folder))
        return Loaded(lambda run, _: function(run), spec.schemas)


def _find(entry: str, sources: Sources) -> Callable[..., Any]:
    name, _, attribute = entry.partition(":")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        package = str(error.name).rpartition(".")[0]
        places = sources.places(Path(*package.split(".")))
        known = {f"{package}.{found.name}".lstrip(".") for found in pkgutil.iter_modules(map(str, places))}
        raise RunnerError(
            f"entry is {entry}, but there is no module {error.name}. {suggest(str(error.name), known)}"
        ) from None
    except SyntaxError as error:
        where = f"{os.path.relpath(error.filename or name)}, line {error.lineno}"
        raise RunnerError(f"{where}: {type(error).__name__}: {error.msg}\n    {(error.text or '').strip()}") from None
    function: Any = getattr(module, attribute, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == name]
        raise RunnerError(f"entry is {entry}, but {name} has no function {attribute}. {suggest(attribute, own)}")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise RunnerError(f"{entry} must take one argument, the run: def {attribute}(run: Run)") from None
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise RunnerError(f"{entry} must be a plain function, with no yield and no async.")
    return function  # type: ignore[no-any-return]
