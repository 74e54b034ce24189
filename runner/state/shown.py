"""A patch does not hold a tensor that a view has. It names the address, so sharding and `frozen=skip` serve both."""

from collections.abc import Callable
from typing import Any

import torch

from runner.state import modules, sharded, views
from runner.state.entries import PATCH, Tracked


class Shown:
    def __init__(self, saved: Tracked) -> None:
        found = (pair for name, entry in saved.items() for pair in views.tensors_in(entry["value"], (name,)))
        self._addresses = {_key(tensor): address for address, tensor in reversed(list(found))}
        self._addresses.pop(None, None)

    def __call__(self, tensor: torch.Tensor) -> views.Address | None:
        return self._addresses.get(_key(tensor))


def _key(tensor: torch.Tensor) -> Any:
    if not sharded.is_sharded(tensor):
        return modules.memory_of(tensor)
    part = sharded.local(tensor)  # It may be empty on this rank.
    return part.untyped_storage()._cdata, part.storage_offset(), tensor.shape


def fetch(saved: Tracked) -> Callable[[Any], torch.Tensor]:
    def find(key: Any) -> torch.Tensor:
        found = saved[PATCH]["value"][key] if isinstance(key, str) else views.at(saved[key[0]]["value"], key[1:])
        if not isinstance(found, torch.Tensor):
            raise ValueError(f"the checkpoint leaves out {views.spell(key)}")
        return found

    return find
