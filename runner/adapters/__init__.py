"""`run.attach`: someone else's trainer does the run's iterations."""

import importlib
import sys
from typing import Any

from runner.adapters.journal import Journal
from runner.drivers.base import Driver
from runner.errors import MisuseError
from runner.state.graph import project

_ADAPTERS = {
    ("lightning", "Trainer"): "lightning",
    ("pytorch_lightning", "Trainer"): "lightning",
    ("transformers", "Trainer"): "hugging_face",
    ("accelerate", "Accelerator"): "accelerate",
}
"""By a class's package and name, the module that knows it. Each imports its library."""
_MARK = "_attached_run"


def adapt(driver: Driver, journal: Journal, trainer: Any) -> None:
    classes = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(trainer).__mro__)
    package, name = next((each for each in classes if each in _ADAPTERS), (None, None))
    if package is None or name is None:
        kind = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise MisuseError(
            f"run.attach takes a Lightning Trainer, a Hugging Face Trainer or an Accelerator, and not {kind}.\n"
            "  For any other loop, use run.epochs and run.loader."
        )
    caller: Any = sys._getframe(1)
    while caller.f_globals.get("__name__") == "runner.run":
        caller = caller.f_back
    project.include(caller.f_globals)
    if (before := vars(trainer).get(_MARK)) is None:
        adapter = importlib.import_module(f"{__name__}.{_ADAPTERS[package, name]}")
        vars(trainer)[_MARK] = adapter.Adapter(driver, journal, trainer, package)
    elif before.driver is not driver:
        raise MisuseError(f"This {name} is attached to another run. Make a new one for each run.")
