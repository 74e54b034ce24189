"""Telling a loop that trains from one that only scores."""

from typing import Any

import torch
from torch import nn

from runner.state.marks import fingerprint
from runner.state.registry import Registry

_SAMPLES = 64


def weights_mark(registry: Registry) -> list[tuple[int, int]] | None:
    """Changes when the tracked parameters do, or None if there are none. Writes through `.data` show in the samples."""
    found: list[Any] = []
    for value in registry.originals.values():
        found += value.parameters() if isinstance(value, nn.Module) else [value] * isinstance(value, torch.Tensor)
    usable = (p for p in found if not nn.parameter.is_lazy(p) and not p.is_inference() and p.layout == torch.strided)
    weights = (p for p in usable if p.requires_grad or isinstance(p, nn.Parameter))
    return [(p._version, fingerprint(p.detach().flatten()[:: p.numel() // _SAMPLES + 1])) for p in weights] or None
