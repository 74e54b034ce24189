"""The random generators that a dataset or a stream has of its own."""

import contextlib
import copyreg
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runner.state.graph.kinds import class_of, kind_of
from runner.state.graph.raw import Raw

_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


def _raw(generator: Any) -> Raw:
    raw = kind_of(class_of(generator)).raw
    assert raw is not None
    return raw


def is_own(generator: Any) -> bool:
    """The global ones are seeded already, and a worker cannot draw on a card."""
    on_a_card = isinstance(generator, torch.Generator) and generator.device.type != "cpu"
    return not on_a_card and not any(generator is each for each in _GLOBAL)


def _global(number: int) -> Any:
    return _GLOBAL[number]


def _reduce(generator: Any) -> Any:
    if any(generator is each for each in _GLOBAL):
        return _global, (_GLOBAL.index(generator),)
    return generator.__reduce__()


@contextlib.contextmanager
def globals_by_name() -> Iterator[None]:
    """A block in which a copy or a pickle of `np.random.normal` or the like draws from the global generator too."""
    classes = [cls for cls in map(type, _GLOBAL) if cls not in copyreg.dispatch_table]
    copyreg.dispatch_table.update(dict.fromkeys(classes, _reduce))
    try:
        yield
    finally:
        for cls in classes:
            del copyreg.dispatch_table[cls]


def state_of(generator: Any) -> Any:
    return _raw(generator).read(generator)


def restore(generator: Any, state: Any) -> None:
    _raw(generator).write(generator, state)


def reseed(generator: Any, seed: int) -> None:
    bits = getattr(generator, "_bit_generator", generator)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed % 2**63)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    elif not isinstance(generator, np.random.RandomState):
        restore(generator, state_of(type(bits)(seed)))
    elif isinstance(bits, np.random.MT19937):
        generator.seed(seed % 2**32)
    else:
        generator.set_state(type(bits)(seed).state)
