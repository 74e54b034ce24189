"""The backward of adaptive pooling."""

import math

import torch
from torch import Tensor

from runner.kernels.spreading import Taps, transposed

aten = torch.ops.aten


def average_backward(axes: int, grad: Tensor, x: Tensor) -> Tensor:
    sizes, lengths = x.shape[-axes:], grad.shape[-axes:]

    def forward(axis: int, columns: Tensor) -> Tensor | None:
        if lengths[axis] == sizes[axis]:
            return None
        return aten._adaptive_avg_pool2d(columns[None], (lengths[axis], columns.shape[1]))[0]

    def taps(axis: int, dtype: torch.dtype) -> Taps:
        size, length = sizes[axis], lengths[axis]
        edges = torch.arange(length + 1, device=x.device)[:, None] * size
        starts, stops = edges[:-1] // length, (edges[1:] + length - 1) // length
        index = starts + torch.arange(math.ceil(size / length) + 1, device=x.device)
        return index.clamp(max=size - 1), (index < stops).to(dtype) / (stops - starts)

    return transposed(grad, sizes, forward, taps)


def max_backward(axes: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    sizes, lengths = x.shape[-axes:], grad.shape[-axes:]
    strides = [size // length for size, length in zip(sizes, lengths, strict=True)]
    if axes == 2 and all(strides):
        # In a plain pooling's backward each input looks for its own index in the windows over it. These windows
        # contain the adaptive ones.
        window = [size - (length - 1) * stride for size, length, stride in zip(sizes, lengths, strides, strict=True)]
        return aten.max_pool2d_with_indices_backward(grad, x, window, strides, [0, 0], [1, 1], False, indices)
    planes = x.new_zeros(x.shape).flatten(-axes).scatter_add_(-1, indices.flatten(-axes), grad.flatten(-axes))
    return planes.view(x.shape)
