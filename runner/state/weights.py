"""The weights among what is tracked."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.state import modules, sharded
from runner.state.kinds import spell
from runner.state.marks import fingerprint
from runner.state.registry import Registry

_SAMPLES = 64
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def weights_mark(registry: Registry) -> list[tuple[int, int]] | None:
    """Changes when the tracked parameters do, or None if there are none. Writes through `.data` show in the samples."""
    found: list[Any] = []
    for value in registry.originals.values():
        if isinstance(value, nn.Module):
            sharded.reshard(value)
        found += value.parameters() if isinstance(value, nn.Module) else [value] * isinstance(value, torch.Tensor)
    usable = (p for p in found if not nn.parameter.is_lazy(p) and not p.is_inference() and p.layout == torch.strided)
    weights = (p for p in usable if p.requires_grad or isinstance(p, nn.Parameter))
    parts = ((p._version, sharded.local(p).detach()) for p in weights)
    return [(version, fingerprint(part.flatten()[:: part.numel() // _SAMPLES + 1])) for version, part in parts] or None


def trained(registry: Registry, per_rank: Collection[str]) -> tuple[dict[str, torch.Tensor], set[int]]:
    """The weights that train and that each rank holds whole, each under one name, and the ids of those `per_rank`."""
    found: dict[str, torch.Tensor] = {}
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    flat: set[int] = set()  # The first FSDP's shards are plain tensors.
    # Optimizers come last, for the parameters that no tracked module has named.
    for address, value in sorted(registry.originals.items(), key=lambda item: isinstance(item[1], Optimizer)):
        named = modules.parameters_of(value)
        if isinstance(value, Optimizer):
            named = {str(n): p for n, p in enumerate(p for group in value.param_groups for p in group["params"])}
        if isinstance(value, nn.Module):
            flat.update(id(p) for each in value.modules() if isinstance(each, wrapper) for p in each.parameters())
        found |= {f"{spell(address)}.{key}".rstrip("."): p for key, p in named.items() if p.requires_grad}
    prefixes = tuple(name + end for name in per_rank for end in ".[")
    own = {id(p) for name, p in found.items() if f"{name}.".startswith(prefixes)}
    first = {id(p): name for name, p in reversed(found.items()) if id(p) not in own and id(p) not in flat}
    copies = {name: _whole_copy(p) for name, p in found.items() if first.get(id(p)) == name}
    return {name: each for name, each in copies.items() if each is not None}, own


def _whole_copy(weight: Any) -> torch.Tensor | None:
    if sharded.is_sharded(weight) and all(placement.is_replicate() for placement in weight.placements):
        weight = sharded.local(weight)
    has_values = not nn.parameter.is_lazy(weight) and not weight.is_meta
    return weight.detach() if has_values and modules.memory_of(weight.detach()) else None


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
