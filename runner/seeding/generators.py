"""Reading, writing and borrowing random generators."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from runner.seeding.numpy_bits import MT19937

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CPU = torch.device("cpu")
_spares: list[MT19937] = []


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def fresh_like(generator: Any, seed: int) -> Any:
    """A new generator of the same kind."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed % 2**63)
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    return random.Random(seed) if isinstance(generator, random.Random) else np.random.RandomState(seed % 2**32)


def global_states(device: torch.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_global_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def seed_cpu(seed: int) -> None:
    """Seeds the three global CPU generators from a `derive`d seed, in a few microseconds."""
    # All three are Mersenne Twisters, so each takes other bits: equal seeds would give equal streams.
    random.seed(seed >> 64)
    np.random.seed(seed & 0xFFFFFFFF)
    if not isinstance(bits := get_bit_generator(), np.random.MT19937):
        set_bit_generator(bits)  # Seeding another kind leaves the cached gaussian.
    torch.default_generator.manual_seed((seed >> 32) & 0xFFFFFFFF)


class Borrowed:
    """A block after which the global CPU generators are as they were before it."""

    def __enter__(self) -> None:
        self._bits, self._states = get_bit_generator(), global_states(_CPU)

    def __exit__(self, *error: object) -> None:
        set_bit_generator(self._bits)
        set_global_states(self._states, _CPU)


def call_seeded(seed: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`seed_cpu` and a call, in a `Borrowed` block. It runs for every batch, so it sets NumPy's generator aside."""
    bits = get_bit_generator()
    if type(bits) is not MT19937:
        with Borrowed():
            seed_cpu(seed)
            return function(*arguments)
    of_python, of_torch, gaussian = random.getstate(), torch.default_generator.get_state(), bits.cached_gaussian()
    set_bit_generator(spare := _spares.pop() if _spares else MT19937(0))
    try:
        seed_cpu(seed)
        return function(*arguments)
    finally:
        random.setstate(of_python)
        torch.default_generator.set_state(of_torch)
        set_bit_generator(bits)
        _spares.append(spare)
        if gaussian is not None:
            bits.cache_gaussian(gaussian)
