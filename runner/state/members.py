"""Parts of every run's state that are nobody's object."""

import warnings
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from runner.seeding import generators


class Member(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class GlobalGenerators:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return generators.global_states(self._device)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        generators.set_global_states(state, self._device)


class HookNumbers:
    """torch numbers hooks through the process. A later one must not get the number of one that was restored."""

    def state_dict(self) -> dict[str, int]:
        return {"next": RemovableHandle.next_id}

    def load_state_dict(self, state: dict[str, int]) -> None:
        RemovableHandle.next_id = max(RemovableHandle.next_id, state.get("next", 0))


def _use_up_ddp_warning() -> None:
    """DDP advises once in a process against `find_unused_parameters`, which exact resume needs.

    It prints that from C++, out of reach of Python's filters, unless a torch function such as `apply_` is running.
    """

    def provoke(number: float) -> float:
        with torch.device("cpu"), torch.enable_grad():
            model = nn.parallel.DistributedDataParallel(nn.PReLU(), find_unused_parameters=True, init_sync=False)
            model(torch.zeros(1))
        return number

    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, device="cpu").apply_(provoke)


class Wrappers(list[nn.parallel.DistributedDataParallel]):
    """Of `run.parallel` and attached trainers. Each knows whether its next forward pass broadcasts the buffers."""

    wanted = False
    """Whether `run.parallel` was called, on any number of ranks."""

    def wrap(self, model: nn.Module, options: dict[str, Any], replaces: bool) -> nn.Module:
        """With `replaces`, a wrapper of the same model from an earlier phase is let go."""
        if not self and options.get("find_unused_parameters"):
            _use_up_ddp_warning()
        return self.add(nn.parallel.DistributedDataParallel(model, **options), replaces)

    def add(self, new: nn.parallel.DistributedDataParallel, replaces: bool) -> nn.Module:
        self[:] = [*(wrapper for wrapper in self if not (replaces and wrapper.module is new.module)), new]
        return new

    def state_dict(self) -> list[bool]:
        return [model.require_forward_param_sync for model in self]

    def load_state_dict(self, state: list[bool]) -> None:
        for model, sync in zip(self, state, strict=False):
            model.require_forward_param_sync = sync
