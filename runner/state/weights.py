"""The weights of the named objects."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.state import modules, sharded
from runner.state.digest import device_digest
from runner.state.registry import Registry
from runner.state.views import spell

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def weights_version(registry: Registry) -> list[tuple[int, int]] | None:
    """Changes when the named parameters do, or None if there are none. Only the digest shows a write to `.data`."""
    found: list[Any] = []
    for value in registry.originals.values():
        if isinstance(value, nn.Module):
            sharded.reshard(value)
        found += value.parameters() if isinstance(value, nn.Module) else [value] * isinstance(value, torch.Tensor)
    usable = (p for p in found if not nn.parameter.is_lazy(p) and not p.is_inference() and not p.is_meta)
    return [(p._version, device_digest(p)) for p in usable if p.requires_grad or isinstance(p, nn.Parameter)] or None


def optimised(value: Any) -> list[torch.Tensor]:
    return [p for group in value.param_groups for p in group["params"]] if isinstance(value, Optimizer) else []


def named_weights(registry: Registry) -> dict[str, torch.Tensor]:
    """Every tracked weight, under each of its names. Optimizers come last, for those that no module has named."""
    found: dict[str, torch.Tensor] = {}
    for address, value in sorted(registry.originals.items(), key=lambda item: isinstance(item[1], Optimizer)):
        own = [*modules.parameters_of(value).items(), *enumerate(optimised(value))]
        found |= {f"{spell(address)}.{key}".rstrip("."): p for key, p in own}
    return found


def ids_under(registry: Registry, names: Collection[str]) -> set[int]:
    """Of the weights in the tracked objects, or parts of them, that have these names."""
    prefixes = tuple(name + end for name in names for end in ".[")
    return {id(p) for name, p in named_weights(registry).items() if f"{name}.".startswith(prefixes)}


def replicas(registry: Registry, synchronised: set[int], per_rank: set[int]) -> dict[str, torch.Tensor]:
    """The weights that each rank holds whole, and that train or are `synchronised`, each under its first name.

    If an optimizer is tracked, what it lacks does not train, such as an average that rank 0 alone keeps.
    """
    tracked, named = registry.originals.values(), named_weights(registry)
    trained = [p for value in tracked for p in optimised(value)] or named.values()
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    parts = (part for value in tracked if isinstance(value, nn.Module) for part in value.modules())
    flat = {id(p) for part in parts if isinstance(part, wrapper) for p in part.parameters()}  # Shards, though plain.
    wanted = (synchronised | {id(p) for p in trained if p.requires_grad}) - per_rank - flat
    first = {id(p): name for name, p in reversed(named.items()) if id(p) in wanted}
    copies = {name: _whole_copy(p) for name, p in named.items() if first.get(id(p)) == name}
    return {name: each for name, each in copies.items() if each is not None}


def _whole_copy(weight: Any) -> torch.Tensor | None:
    if sharded.is_sharded(weight) and all(placement.is_replicate() for placement in weight.placements):
        weight = sharded.local(weight)
    return weight.detach() if has_values(weight) else None


def has_values(weight: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and not weight.is_meta and bool(modules.memory_of(weight.detach()))


def learnt(registry: Registry) -> dict[str, torch.Tensor]:
    """What a NaN or an infinity ruins: the parameters that train and the running statistics, and so no mask."""
    found: dict[str, Any] = {}
    for address, value in registry.originals.items():
        named = {key: p for key, p in modules.parameters_of(value).items() if p.requires_grad}
        if isinstance(value, nn.Module):
            named |= {key: each for key, each in value.named_buffers() if key.endswith(("running_mean", "running_var"))}
        found |= {f"{spell(address)}.{key}".rstrip("."): each for key, each in named.items()}
    plain = {name: sharded.local(each).detach() for name, each in found.items() if not nn.parameter.is_lazy(each)}
    return {name: each for name, each in plain.items() if modules.memory_of(each) and each.dtype in _FLOATS}
