"""A module's state under clean keys, however it is compiled or wrapped."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from runner.state import sharded


def key_cleaner(module: nn.Module) -> Callable[[str], str]:
    """Removes what `torch.compile` and the data-parallel wrappers add to a key, at any depth."""
    wrappers = {
        f"{name}.module".lstrip(".")
        for name, child in module.named_modules(remove_duplicate=False)
        if isinstance(child, nn.parallel.DistributedDataParallel | nn.DataParallel)
    }

    def clean(key: str) -> str:
        if not wrappers and "_orig_mod" not in key:
            return key
        parts = key.split(".")
        kept = (p for i, p in enumerate(parts, 1) if p != "_orig_mod" and ".".join(parts[:i]) not in wrappers)
        return ".".join(kept)

    return clean


def clean_state(module: nn.Module) -> "OrderedDict[str, Any]":
    clean = key_cleaner(module)
    return OrderedDict((clean(key), value) for key, value in module.state_dict().items())


def load_clean_state(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    clean, live = key_cleaner(module), module.state_dict()
    keys = {clean(key): key for key in live}
    renamed = OrderedDict((keys.get(key, key), value) for key, value in state.items() if value is not None)
    renamed.update({key: sharded.like(live.get(key), value) for key, value in renamed.items()})
    renamed.update({keys[k]: None for k, v in state.items() if v is None and k.endswith("_extra_state")})
    renamed._metadata = getattr(live, "_metadata", None)  # type: ignore[attr-defined]
    module.load_state_dict(renamed, strict=strict and all(value is not None for value in state.values()))


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    sharded.reshard(module)
    clean = key_cleaner(module)
    return {clean(name): parameter for name, parameter in module.named_parameters()}


def parameters_of(value: Any) -> Mapping[str, torch.Tensor]:
    if isinstance(value, nn.Module):
        return named_parameters(value)
    return {"": value} if isinstance(value, torch.Tensor) and value.is_leaf else {}


def named_modules(module: nn.Module) -> dict[str, nn.Module]:
    """A wrapper gives way to the module that it wraps."""
    clean = key_cleaner(module)
    return {clean(name): child for name, child in module.named_modules()}


def memory_of(tensor: Any) -> tuple[Any, ...] | None:
    """Equal for tensors that are one another's `detach()`."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return None
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def state_tensors(module: nn.Module) -> list[torch.Tensor]:
    """The parameters and the buffers that a state dict has."""
    sharded.reshard(module)
    own = ((key, each, part) for part in module.modules() for key, each in part.named_buffers(recurse=False))
    buffers = [each for key, each, part in own if key not in getattr(part, "_non_persistent_buffers_set", ())]
    return [*module.parameters(), *buffers]


def refit(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Gives buffers the shape and type that the loop had given them."""
    clean = key_cleaner(module)
    for name, tensor in module.named_buffers():
        saved = state.get(clean(name))
        if type(saved) is type(tensor) and (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
            tensor.data = torch.empty_like(saved, device=tensor.device)


def modes(module: nn.Module) -> dict[str, bool]:
    clean = key_cleaner(module)
    return {clean(name): child.training for name, child in module.named_modules()}


def set_modes(module: nn.Module, saved: Mapping[str, bool]) -> None:
    clean = key_cleaner(module)
    for name, child in module.named_modules():
        child.training = saved.get(clean(name), child.training)


def has_rnn_dropout(objects: Iterable[Any]) -> bool:
    """cuDNN keeps a random state for this that cannot be saved.

    torch seeds that state anew from its own generator after each `set_rng_state`. A resume calls
    that, so the loop calls it before every iteration, to make stopped and unstopped runs alike.
    """
    found = (child for value in objects if isinstance(value, nn.Module) for child in value.modules())
    return any(isinstance(child, nn.RNNBase) and child.dropout and child.num_layers > 1 for child in found)


def reseed_cudnn(device: torch.device) -> None:
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
