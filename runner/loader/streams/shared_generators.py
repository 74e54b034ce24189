"""Random generators in globals and closures, which copies of a stream share. Each lane gets its own state of them."""

import sys
import types
from typing import Any

from runner.loader import generators
from runner.loader.reach import Reach
from runner.loader.streams.copies import parts
from runner.loader.streams.libraries import PACKAGES

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "pyarrow", "fsspec", *PACKAGES}
_NEVER_COPIED = (type, types.FunctionType, types.BuiltinMethodType)


def shared_by_copies(stream: Any) -> list[Any]:
    """Those that the stream's functions and classes lead to. These may be an installed package's."""
    code = [each if isinstance(each, _NEVER_COPIED) else type(each) for each in parts(stream)]
    modules = {name for each in code if (name := str(each.__module__)).partition(".")[0] not in _LIBRARIES}
    reach = Reach({str(id(each)): each for each in code}, modules=modules)
    return list(filter(generators.is_own, reach.generators.values()))


class OwnStates:
    """A block in which they go on from where this lane left them, as in a worker that reads no other lane."""

    def __init__(self, shared: list[Any]) -> None:
        self._shared, self._states = shared, list(map(generators.state_of, shared))

    def _swap(self, *error: object) -> None:
        for index, generator in enumerate(self._shared):
            state, self._states[index] = self._states[index], generators.state_of(generator)
            generators.restore(generator, state)

    __enter__ = __exit__ = _swap
