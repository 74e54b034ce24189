"""The backward of `interpolate`, and of reflection padding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.kernels.spreading import Taps, transposed

_ANTIALIASED = (torch.ops.aten._upsample_bilinear2d_aa, torch.ops.aten._upsample_bicubic2d_aa)


def backward(
    resize: Any, grad: Tensor, lengths: Sequence[int], shape: Sequence[int], corners: bool, *scales: float | None
) -> Tensor:
    """`resize` is the forward operator of two dimensions, which has the same weights along one as any other."""
    sizes, scales = list(shape[2:]), (*scales, *[None] * len(lengths))

    def forward(axis: int, columns: Tensor) -> Tensor | None:
        length, scale = lengths[axis], scales[axis]
        if length != sizes[axis]:
            return resize(columns[None, None], (length, columns.shape[1]), corners, scale, None)[0, 0]
        if scale is None:
            return None
        # A scale such as 1.05 moves the samples though it keeps their number, unless no axis changes its length.
        width = 1 if list(lengths) == sizes else 2
        return resize(columns.T[None, :, :, None], (length, width), corners, scale, None)[0, :, :, 0].T

    def taps(axis: int, dtype: torch.dtype) -> Taps:
        """No output reads two teeth of one comb. So each comb gives one weight, and a ramp says which tooth's."""
        period = 8 + 8 * math.ceil(sizes[axis] / lengths[axis]) * (resize in _ANTIALIASED)
        places, teeth = (torch.arange(count, device=grad.device) for count in (sizes[axis], period))
        probes = torch.cat([places[:, None], places[:, None] % period == teeth], 1).to(dtype)
        read = probes if (answers := forward(axis, probes)) is None else answers
        index = teeth + period * ((read[:, :1] - teeth) / period).round().long()
        return index.clamp_(0, sizes[axis] - 1), read[:, 1:]

    return transposed(grad, sizes, forward, taps)


def reflection_backward(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    if min(padding) < 0:  # What was cropped has no gradient.
        grad = functional.pad(grad, [max(-width, 0) for width in padding])
    for axis in range(-1, -1 - len(padding) // 2, -1):
        before, after, size = max(padding[-2 * axis - 2], 0), max(padding[-2 * axis - 1], 0), x.shape[axis]
        left, middle, right = grad.split([before, size, after], axis)
        grad = middle.clone(memory_format=torch.contiguous_format) if axis == -1 else middle
        if before:
            grad.narrow(axis, 1, before).add_(left.flip(axis))
        if after:
            grad.narrow(axis, size - 1 - after, after).add_(right.flip(axis))
    return grad.contiguous()
