"""Fingerprints of arbitrary objects, to tell which variable a resume has lost."""

import functools
import io
import itertools
import logging
import reprlib
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from runner.loader.cursor import Loader
from runner.run import Run
from runner.seeding.generators import GENERATORS, get_state
from runner.state.kinds import SCALARS, has_state
from runner.state.marks import fingerprint

_MOST_ITEMS = 300
_MOST_ELEMENTS = 1_000_000
_INERT = (Run, Loader, type, types.ModuleType, io.IOBase, logging.Logger, tqdm)
_MODULE_OWN = frozenset(vars(nn.Module()))


class Mark(NamedTuple):
    check: int
    shown: str
    kind: str
    """`scalar`, `trackable`, `dataset` or `other`, which decides the remedy."""


def _reduce(value: Any, tracked: set[int], depth: int, seen: set[int]) -> Any:
    """`value` as data that `fingerprint` reads. Large things are sampled, and tracked ones are left out."""
    if type(value) in SCALARS or isinstance(value, np.generic):
        return value
    if id(value) in tracked or id(value) in seen or isinstance(value, _INERT) or depth == 0:
        return None
    if isinstance(value, torch.Tensor | np.ndarray):
        size = 0 if getattr(value, "is_sparse", False) else int(np.prod(value.shape))
        return value.reshape(-1)[:: size // _MOST_ELEMENTS] if size > _MOST_ELEMENTS else value
    inner = functools.partial(_reduce, tracked=tracked, depth=depth - 1, seen=seen | {id(value)})
    if isinstance(value, GENERATORS):
        return get_state(value)
    if isinstance(value, nn.Module):
        return [inner(tensor) for tensor in (*value.parameters(), *value.buffers())]
    if isinstance(value, Mapping | list | tuple | deque | set):
        items = value.values() if isinstance(value, Mapping) else value
        return [len(value), *map(inner, itertools.islice(items, _MOST_ITEMS))]
    if isinstance(value, types.GeneratorType):
        return inner(dict(value.gi_frame.f_locals)) if value.gi_frame else None
    if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
        return repr(value) if isinstance(value, itertools.count) else getattr(value, "__length_hint__", int)()
    if has_state(value) and (isinstance(value, Optimizer) or type(value).__module__.startswith("torch.")):
        return inner(value.state_dict())
    return inner(getattr(value, "__dict__", None)) if not isinstance(value, types.FunctionType) else None


def show(value: Any, depth: int = 2) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        flat = (value.detach().to_dense() if isinstance(value, torch.Tensor) else value).reshape(-1)
        first = ", ".join(f"{item:.7g}" if isinstance(item, float) else str(item) for item in flat[:3].tolist())
        return f"{type(value).__name__.lower()}([{first}{', ...' * (len(flat) > 3)}])"
    if isinstance(value, nn.Module):
        return f"{type(value).__name__} with weights {show(next(value.parameters(), None))}"
    if isinstance(value, GENERATORS):
        return f"{type(value).__name__} at state {fingerprint(get_state(value)):08x}"
    if isinstance(value, list | tuple | deque | dict) and value and depth:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        return f"{type(value).__name__} of {len(value)}, starting {show(first, depth - 1)}"
    fields = getattr(value, "__dict__", {})
    if fields and depth:
        numbers = {k: v for k, v in fields.items() if isinstance(v, int | float | torch.Tensor | dict | list)}
        shown = [f"{key}={show(item, depth - 1)}" for key, item in numbers.items() if not key.startswith("_")]
        return f"{type(value).__name__}({', '.join(shown[:4])})"
    return reprlib.repr(value)


def mark(value: Any, tracked: set[int]) -> Mark:
    if type(value) in SCALARS or isinstance(value, np.generic | tuple):
        kind = "scalar"
    elif isinstance(value, torch.utils.data.Dataset | torch.utils.data.Sampler):
        kind = "dataset"
    else:
        kind = "trackable" if has_state(value) or isinstance(value, list | dict | set | deque) else "other"
        kind = "tensor" if isinstance(value, torch.Tensor | np.ndarray) else kind
    try:
        return Mark(fingerprint(_reduce(value, tracked, 5, set())), show(value), kind)
    except Exception:  # An object that cannot be read cannot be blamed.
        return Mark(0, type(value).__name__, kind)


def attributes(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """The attributes of a tracked object that its state dict might forget: path, owner's class, value."""
    if isinstance(value, nn.Module):
        for prefix, module in value.named_modules(prefix=name):
            own = {key: item for key, item in vars(module).items() if key not in _MODULE_OWN}
            own |= {key: module._buffers[key] for key in module._non_persistent_buffers_set}
            yield from ((f"{prefix}.{key}", type(module).__name__, item) for key, item in own.items())
    elif has_state(value) and not type(value).__module__.startswith(("torch.", "numpy.", "random")):
        yield from (
            (f"{name}.{key}", type(value).__name__, item) for key, item in getattr(value, "__dict__", {}).items()
        )
