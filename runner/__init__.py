"""A PyTorch experiment runner: stop a run at any moment and it still ends with the same bits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner.errors import RunnerError
from runner.process import start as _start  # noqa: F401  # Notes the working directory before a script leaves it.

if TYPE_CHECKING:
    from runner.cli.decorator import main
    from runner.config.pieces import build_node as build
    from runner.outputs.histogram import Histogram
    from runner.outputs.image import Image
    from runner.results import find_runs, load_run
    from runner.run import Run, attach

__all__ = ["Histogram", "Image", "Run", "RunnerError", "attach", "build", "find_runs", "load_run", "main"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use: torch takes seconds to load, and most commands never need it.
    if name in ("Run", "attach"):
        return getattr(import_module("runner.run"), name)
    if name == "main":
        return import_module("runner.cli.decorator").main
    if name in ("Histogram", "Image"):
        return getattr(import_module(f"runner.outputs.{name.lower()}"), name)
    if name == "build":
        return import_module("runner.config.pieces").build_node
    if name in ("find_runs", "load_run"):
        return getattr(import_module("runner.results"), name)
    if name in ("checkpoint", "datasets", "device", "diagnostics", "loader", "models", "seeding", "tensors"):
        return import_module(f"runner.{name}")
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
