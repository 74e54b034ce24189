"""Random generators in globals and closures, which copies of a stream share. Each lane gets its own state of them."""

import contextlib
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

from runner.loader.copies import parts
from runner.seeding.generators import GENERATORS, get_state, set_state
from runner.state.liveness import codes_in

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "datasets", "webdataset", "pyarrow", "fsspec"}


def _named_by(value: Any) -> Iterator[Any]:
    if isinstance(value, types.FunctionType):
        yield from (value.__globals__.get(name) for code in codes_in(value.__code__) for name in code.co_names)
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                yield cell.cell_contents
    elif isinstance(value, type):
        yield from (*vars(value).values(), *value.__bases__)


def _shared_generators(stream: Any) -> list[Any]:
    """Those that the stream's functions and classes name, or the functions and classes that these name."""
    waiting = [each for part in parts(stream) for each in (part, type(part)) if callable(each)]
    seen, found = set(), []
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found.append(value)
        elif isinstance(value, type | types.FunctionType) and str(value.__module__).partition(".")[0] not in _LIBRARIES:
            waiting += _named_by(value)
    return found


class OwnStates:
    """A block in which they go on from where this lane left them, as in a worker that reads no other lane."""

    def __init__(self, stream: Any) -> None:
        self._generators = _shared_generators(stream)
        self._states = list(map(get_state, self._generators))

    def _swap(self, *error: object) -> None:
        for index, generator in enumerate(self._generators):
            state, self._states[index] = self._states[index], get_state(generator)
            set_state(generator, state)

    __enter__ = __exit__ = _swap
