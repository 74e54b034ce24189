"""The backward of `grid_sample`."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runner.kernels.spreading import exact_enough, spread

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_A = -0.75  # torch's cubic convolution.
_AT_ONCE = 2**22
"""A larger grid is taken in halves. Each tap needs some tens of bytes, and one kernel counts its threads in 32 bits."""
_SPARE = 64
"""Taps outside the input are added to spare rows, this many to each, so that none of those sums is long."""


def _padded(places: Tensor, sizes: Tensor, padding: int, corners: bool) -> tuple[Tensor, Tensor | float]:
    """Where each place reads from, and the derivative of that."""
    slope: Tensor | float = 1.0
    if padding == _REFLECTION:
        low, span = (0, (sizes - 1).clamp(min=1)) if corners else (-0.5, sizes)
        distance = (places - low).abs()
        is_even, rest = (distance / span).floor() % 2 == 0, distance.fmod(span)
        slope = torch.where(is_even == (places >= low), 1, -1)
        places = torch.where(is_even, rest, span - rest) + low
    if padding != _ZEROS:
        slope = slope * ((places > 0) & (places < sizes - 1))
        places = places.clamp(min=0).minimum(sizes - 1)
    return places, slope


def _taps(grid: Tensor, sizes: Tensor, mode: int, padding: int, corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    """By sample, axis and tap: the place, the weight, and its derivative by the grid."""
    scale = (sizes - 1 if corners else sizes) / 2
    places = (grid + 1) * scale if corners else (grid + 1) * scale - 0.5
    if mode == _CUBIC:
        near = places.floor() + torch.arange(-1, 3, device=grid.device)
        offset = places - near
        x = offset.abs()
        weight = torch.where(
            x <= 1, ((_A + 2) * x - (_A + 3)) * x * x + 1, ((_A * x - 5 * _A) * x + 8 * _A) * x - 4 * _A
        )
        change = torch.where(x <= 1, (3 * (_A + 2) * x - 2 * (_A + 3)) * x, (3 * _A * x - 10 * _A) * x + 8 * _A)
        return _padded(near, sizes, padding, corners)[0], weight, change * offset.sign() * scale
    places, slope = _padded(places, sizes, padding, corners)
    if mode == _NEAREST:
        return places.round(), torch.ones_like(places), torch.zeros_like(places)
    steps = torch.arange(2, device=grid.device)
    near = places.floor() + steps
    return near, 1 - (places - near).abs(), (slope * scale * (2 * steps - 1)).expand_as(near)


def _crossed(combine: Callable[[Tensor, Tensor], Tensor], axes: Sequence[Tensor]) -> Tensor:
    """Each tap of one axis with each of the others."""
    return functools.reduce(lambda left, right: combine(left[:, None, :], right[:, :, None]).flatten(1), axes)


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One for each position, with its channels."""
    return x.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format).reshape(-1, x.shape[1]).contiguous()


def backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    if grid.numel() <= _AT_ONCE:
        return _backward(grad, x, grid, mode, padding, corners, wanted)
    axis = next(axis for axis, length in enumerate(grid.shape) if length > 1)
    grads, inputs = (grad.chunk(2, axis + 1), (x, x)) if axis else (grad.chunk(2), x.chunk(2))
    halves = zip(grads, inputs, grid.chunk(2, axis), strict=True)
    (first, left), (second, right) = (backward(*half, mode, padding, corners, wanted) for half in halves)
    to_input = None if first is None or second is None else first.add_(second) if axis else torch.cat([first, second])
    return to_input, torch.cat([left, right], axis)


def _backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    dtype, (batch, channels), lengths = exact_enough(x.dtype), x.shape[:2], x.shape[:1:-1]  # A grid has x first.
    sizes = torch.stack([grid.new_full((1,), length, dtype=dtype) for length in lengths])
    places, weight, slope = _taps(grid.reshape(-1, len(lengths), 1).to(dtype), sizes, mode, padding, corners)
    cells = batch * math.prod(lengths)
    # Far enough below zero for the whole index to be.
    along = torch.where((places >= 0) & (places < sizes), places.long(), -cells).unbind(1)
    index = _crossed(torch.add, [each * math.prod(lengths[:axis]) for axis, each in enumerate(along)])
    index = (index.view(batch, -1) + torch.arange(0, cells, cells // batch, device=x.device)[:, None]).view_as(index)
    inside, weights, numbers = index >= 0, weight.unbind(1), torch.arange(index.numel(), device=x.device)
    rows = _as_rows(grad, dtype)

    to_input = None
    if wanted[0]:
        taps = torch.where(inside, index, cells + numbers.view_as(index) // _SPARE), _crossed(torch.mul, weights)
        summed = spread(rows, taps, cells + index.numel() // _SPARE + 1)[:cells]
        to_input = x.new_empty(x.shape).copy_(summed.view(batch, *x.shape[2:], channels).movedim(-1, 1))

    table = _as_rows(x, dtype)
    # The product of each sample's gradient with each cell that it has read, without a copy of those cells.
    products = torch.ops.aten._embedding_bag_per_sample_weights_backward(
        rows, table, index.clamp(min=0).flatten(), numbers[:: index.shape[1]], numbers // index.shape[1], 0
    )
    changes = [[*weights[:axis], slope[:, axis], *weights[axis + 1 :]] for axis in range(len(lengths))]
    terms = torch.stack([_crossed(torch.mul, each) for each in changes], 1) * products.view_as(index)[:, None]
    return to_input, torch.where(inside[:, None], terms, 0).sum(2).view(grid.shape).to(grid.dtype)


def cudnn_backward(x: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """torch gives cuDNN the bilinear samples with `align_corners` and zero padding."""
    return backward(grad, x, grid, _LINEAR, _ZEROS, True, (True, True))
