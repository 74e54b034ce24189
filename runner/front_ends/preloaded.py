"""The project's modules that a script, or `configs/__init__.py`, has imported before the run was known."""

import ast
import contextlib
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from omegaconf import OmegaConf

from runner.errors import RunnerError
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources


def _loaded(sources: Sources) -> dict[str, Path]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    texts = {name: file for name, file in files.items() if isinstance(file, str) and file.endswith(".py")}
    inside = (str(sources.project), ".")
    own = {name: sources.relative(file) for name, file in texts.items() if file.startswith(inside)}
    return {name: file for name, file in own.items() if file and name != "__mp_main__"}


def name_attach(sources: Sources) -> bool:
    """Whether one of them names `runner.attach`. A call that this misses finds no run, and is refused."""
    texts = ((sources.project / file).read_bytes() for file in _loaded(sources).values() if sources.find(file))
    return any(map(_is_attach, (node for text in texts if b"attach" in text for node in ast.walk(ast.parse(text)))))


def _is_attach(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "runner" and any(each.name == "attach" for each in node.names)
    return isinstance(node, ast.Attribute) and node.attr == "attach" and ast.unparse(node.value) == "runner"


def are_the_runs(importer: Importer, since: float) -> bool:
    """Whether they are the code that the run is to use, which they then become a recorded part of."""
    loaded, project = _loaded(importer.sources), importer.sources.project
    if any(not (project / file).exists() or (project / file).stat().st_mtime > since for file in loaded.values()):
        return False
    return all(importer.read(name, file)[0] == str(project / file) for name, file in loaded.items())


@contextlib.contextmanager
def imported_anew(sources: Sources) -> Iterator[None]:
    """Forgets them, for a block that imports them again. OmegaConf would refuse their resolvers the second time."""
    for name in _loaded(sources).keys() - {"__main__"}:
        del sys.modules[name]
    usual = OmegaConf.register_new_resolver
    OmegaConf.register_new_resolver = functools.partial(usual, replace=True)  # type: ignore[method-assign]
    try:
        yield
    finally:
        OmegaConf.register_new_resolver = staticmethod(usual)  # type: ignore[method-assign]


def has_configs_module(sources: Sources) -> bool:
    return (sources.project / "configs" / "__init__.py").is_file()


def import_configs(sources: Sources) -> None:
    if has_configs_module(sources) and "configs" not in sys.modules:
        sources.enter_path()
        try:
            importlib.import_module("configs")
        except Exception as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if sources.relative(each.filename)]
            own = [each for each in frames if each.filename.endswith(".py")]
            where = f" at {os.path.relpath(own[-1].filename)}, line {own[-1].lineno}" if own else ""
            raise RunnerError(
                f"configs/__init__.py failed{where}: {type(error).__name__}: {error}\n"
                "  The config would lack what that file registers or loads. Mend it, or remove it if it is not needed."
            ) from None
