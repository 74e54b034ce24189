"""Refuses a new model that takes the place of one that `init_from` filled, and starts from other weights.

The weights are not loaded into it: it may as well be a copy that the experiment has trained already.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from runner.errors import RunnerError
from runner.state.modules import clean_state, memory_of


class _Sample(NamedTuple):
    """One matrix that was loaded."""

    key: str
    began: torch.Tensor
    latest: torch.Tensor
    owner: weakref.ref[nn.Module]


def _start(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:4096].to("cpu", copy=True).float()


def _is_matrix(value: Any) -> bool:
    return memory_of(value) is not None and value.ndim > 1 and value.is_floating_point()


class Successors:
    def __init__(self) -> None:
        self._samples: dict[str, _Sample] = {}
        self._waiting: dict[str, nn.Module] = {}

    def loaded(self, name: str, module: nn.Module, keys: Iterable[str]) -> None:
        state = clean_state(module)
        trained = {each.data_ptr() for each in module.parameters() if type(each) is nn.Parameter}
        matrices = [key for key in keys if _is_matrix(state[key]) and state[key].data_ptr() in trained]
        for key in sorted(matrices, key=lambda key: (state[key].numel() < 256, state[key].numel())):
            if not state[key].is_meta and (began := _start(state[key])).any():
                self._samples[name] = _Sample(key, began, state[key], weakref.ref(module))
                return

    def tracked(self, modules: Mapping[str, nn.Module]) -> None:
        self._waiting |= {name: each for name, each in modules.items() if name in self._samples}

    def check(self) -> None:
        """At a loop's start, so that the experiment may fill a model after it has tracked it."""
        while self._waiting:
            name, module = self._waiting.popitem()
            key, began, latest, owner = self._samples[name]
            now: Any = None if module is owner() else clean_state(module).get(key)
            if not _is_matrix(now) or now.shape != latest.shape:
                continue
            if all(torch.cosine_similarity(_start(now), each, 0) < 0.5 for each in (began, _start(latest))):
                raise RunnerError(
                    f"init_from fills {name} before the first loop, and this later {name} has other weights.\n"
                    f"  To start from them again, keep start = copy.deepcopy({name}) below the first run.track,\n"
                    "  and track a new copy of that each time. To start afresh, track it under another name."
                )
            self._samples[name] = _Sample(key, began, now, weakref.ref(module))
