"""Modules of the project that are first imported inside a loop. They have no baseline, so their data is saved whole."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from runner.state.graph import project
from runner.state.graph.baseline import Baseline
from runner.state.graph.kinds import Form, class_of, kind_of, variables_of


def _is_data(value: Any) -> bool:
    form = kind_of(class_of(value)).form
    return form not in (Form.OUTSIDE, Form.OPAQUE) and not (form is Form.FIXED and callable(value))


def _own(names: Collection[str], baseline: Baseline) -> list[str]:
    """Those in the project's packages that its code names. So a checkpoint cannot choose what is imported."""
    named = {part for code in baseline.codes() for name in code.co_names for part in name.split(".")} if names else ()
    return [name for name in names if name.rpartition(".")[2] in named and _is_projects(name.partition(".")[0])]


def _is_projects(package: str) -> bool:
    with contextlib.suppress(ValueError):  # It was made by hand.
        spec = importlib.util.find_spec(package)
        origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        return project.owns({"__name__": package, "__file__": origin})
    return False


def variables(earlier: Collection[str], baseline: Baseline) -> dict[str, dict[str, Any]]:
    """By the name of each module that is not among `earlier`."""
    late = [name for name in list(sys.modules) if name not in earlier and project.owns_module(name)]
    tables = ((name, variables_of(vars(sys.modules[name])).items()) for name in _own(late, baseline))
    return {name: {key: each for key, each in own if _is_data(each)} for name, own in tables}


def import_again(names: Collection[str], baseline: Baseline) -> dict[str, ModuleType]:
    return {name: importlib.import_module(name) for name in _own(names, baseline)}
