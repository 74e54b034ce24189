"""Losses, histograms and running totals that torch adds up in no fixed order."""

import math
from typing import Any

import torch
from torch import Tensor

from runner.kernels.spreading import exact_enough

_NONE, _MEAN, _SUM = range(3)
_ONE_BLOCK = 1024
"""Up to this length, no block of a scan has more than one before it."""


def nll_loss2d(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if reduction == _NONE:
        return NotImplemented
    dtype, counts = exact_enough(x.dtype), target != ignore_index
    loss = torch.ops.aten.nll_loss2d_forward(x, target, weight, _NONE, ignore_index)[0].sum(dtype=dtype)
    total = counts.sum() if weight is None else torch.where(counts, weight[target * counts], 0).sum(dtype=dtype)
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if not x.is_floating_point() or bins <= 0:
        return NotImplemented
    if low == high:
        low, high = torch.stack(x.aminmax()).tolist()
        if low == high and math.isfinite(low):
            return (torch.arange(bins, device=x.device) == bins // 2).to(x.dtype) * x.numel()
    low, high = torch.tensor([low, high], dtype=x.dtype, device="cpu").tolist()
    if not (low < high and math.isfinite(high - low)):
        raise RuntimeError(f"torch.histc: the range [{low}, {high}] is empty or not finite")
    overflows = (high - low) * bins > torch.finfo(torch.float32).max
    values = x.flatten().to(torch.float64 if overflows else exact_enough(x.dtype))
    # Dividing by a number would multiply by its inverse, and move the values that lie on an edge.
    places = (values - low).mul_(bins).div_(values.new_full((), high - low)).clamp_(max=bins - 1).int()
    places = torch.where((values >= low) & (values <= high), places, -1)
    if x.is_cuda:  # This kernel counts whole numbers, and unlike `bincount` it does not wait for the card.
        return torch.histc(places.long(), bins, 0, bins).to(x.dtype)
    return torch.bincount(places + 1, minlength=bins + 1)[1:].to(x.dtype)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if weights is None or weights.shape != x.shape:
        return NotImplemented
    counts = torch.bincount(x, minlength=minlength)
    # Narrower keys sort in fewer passes.
    kind = next(
        kind for kind in (torch.uint8, torch.int16, torch.int32, x.dtype) if len(counts) <= torch.iinfo(kind).max
    )
    ordered = weights[x.to(kind).argsort(stable=True)].to(
        weights.dtype if weights.dtype == torch.float32 else torch.float64
    )
    return torch.segment_reduce(ordered, "sum", lengths=counts, unsafe=True)


def scan(operator: Any, x: Tensor, dim: int, **keywords: Any) -> Any:
    """One long row goes to blocks that add up as they finish. Each of two rows goes to one block."""
    if x.numel() <= _ONE_BLOCK or x.numel() != x.shape[dim]:
        return NotImplemented
    return operator(x.reshape(1, -1).expand(2, -1), 1, **keywords)[0].clone().view(x.shape)
