"""The `lru_cache` of a function of the project. A call may have drawn random numbers, so its result is state."""

import functools
import gc
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from runner.state.digest import digest
from runner.state.graph import parts, project
from runner.state.graph.baseline import Baseline
from runner.state.graph.decoding import Decoder
from runner.state.graph.kinds import Form, class_of, kind_of

Call = tuple[tuple[Any, ...], dict[str, Any], Any]
"""The arguments, the keywords and the result."""
_WRAPPER = type(functools.cache(id))


def _calls(wrapper: Any) -> Iterator[Call]:
    """Least recently used first. Only the collector sees them: the links of a bounded cache, then six members."""
    _, *links = gc.get_referents(wrapper)
    links, members, options = links[:-6], links[-6:], wrapper.cache_parameters()
    table = next(each for each in members if type(each) is dict and each is not vars(wrapper))
    separator = next(each for each in members if type(each) is object)
    for key, result in table.items() if options["maxsize"] is None else zip(links[::3], links[1::3], strict=True):
        key = key if type(key) is tuple else (key,)
        count = next((at for at, each in enumerate(key) if each is separator), len(key) // (1 + options["typed"]))
        keywords = key[count + 1 :] if any(each is separator for each in key) else ()
        if options["typed"]:  # The type of each argument follows.
            keywords = keywords[: (len(keywords) - count) * 2 // 3]
        yield key[:count], dict(zip(keywords[::2], keywords[1::2], strict=True)), result


def _refill(wrapper: Any, calls: list[Call]) -> None:
    """A cache takes results only from its function, whose body therefore gives way for the moment."""
    function, results = wrapper.__wrapped__, list[Any]()
    own, stand_in = function.__code__, (lambda *_, **__: "results".pop()).__code__  # type: ignore[attr-defined]
    constants = tuple(results if each == "results" else each for each in stand_in.co_consts)
    wrapper.cache_clear()
    function.__code__ = stand_in.replace(co_consts=constants, co_freevars=own.co_freevars)
    try:
        for arguments, keywords, result in calls:
            results[:] = [result]
            wrapper(*arguments, **keywords)
    finally:
        function.__code__ = own


def _is_projects(wrapper: Any) -> bool:
    names = getattr(inspect.unwrap(wrapper), "__globals__", {})
    return type(wrapper.__wrapped__) is types.FunctionType and project.owns(names)


def _name(wrapper: Any, baseline: Baseline) -> str:
    """An edited function has another, and so gets none of the old one's results."""
    code = inspect.unwrap(wrapper).__code__
    version = digest([code.co_code, code.co_consts, code.co_names])
    return f"cache of {wrapper.__module__} {version}:{baseline.spell(baseline.index[id(wrapper)])}"


class FunctionCaches:
    """Those that a baseline has reached. What they hold becomes a part of it."""

    def __init__(self, baseline: Baseline) -> None:
        found = (each for group in baseline.groups if group.cls is _WRAPPER for each in group.objects)
        self._wrappers = {_name(each, baseline): each for each in filter(_is_projects, found)}
        self._first = {name: list(_calls(each)) for name, each in self._wrappers.items()}
        self._baseline = baseline
        baseline.extend({f"first {name}": calls for name, calls in self._first.items() if calls})

    def changed(self) -> dict[str, list[Call]]:
        """A call whose result cannot be saved, such as an open file, is left out. A resume makes it again."""
        now = {name: list(_calls(each)) for name, each in self._wrappers.items()}
        return {
            name: list(filter(self._can_be_saved, calls))
            for name, calls in now.items()
            if [id(call[2]) for call in calls] != [id(call[2]) for call in self._first[name]]
        }

    def _can_be_saved(self, call: Call) -> bool:
        waiting, seen = list[Any](call), set()
        while waiting:
            value = waiting.pop()
            if id(value) not in seen and id(value) not in self._baseline.index:
                kind = kind_of(class_of(value))
                is_made_by_code = kind.base is types.FunctionType or (kind.raw is not None and kind.raw.make is None)
                if kind.form in (Form.OUTSIDE, Form.OPAQUE) or is_made_by_code or isinstance(value, np.memmap):
                    return False
                seen.add(id(value))
                waiting += (each for *_, each in parts.children(value))
        return True

    def restore(self, decoder: Decoder) -> None:
        for name, wrapper in self._wrappers.items():
            if name in decoder.patch.saved["roots"]:
                _refill(wrapper, decoder.root(name))
