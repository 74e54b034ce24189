"""The weights among what is tracked."""

from typing import Any

import torch
from torch import nn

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
