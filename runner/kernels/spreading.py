"""Adding gradients into the places that they were read from, in one fixed order."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

Taps = tuple[Tensor, Tensor]
"""For each output, the indices of the inputs that it reads, and their weights."""
_DENSE = 1024
"""Up to this many inputs, a product with the whole matrix is quicker than sorting its entries."""


def exact_enough(dtype: torch.dtype) -> torch.dtype:
    """The type that torch's kernels compute in."""
    return torch.promote_types(dtype, torch.float32)


def spread(rows: Tensor, taps: Taps, count: int) -> Tensor:
    """`count` rows. Each of `rows` is added, with each of its weights, to the one at that index."""
    index, weight = taps
    places, order = index.flatten().to(torch.int32 if count < 2**31 else torch.long).sort(stable=True)
    starts = torch.searchsorted(places, torch.arange(count, device=rows.device, dtype=places.dtype))
    weights = weight.flatten()[order].to(rows.dtype)
    return functional.embedding_bag(order // index.shape[1], rows, starts, mode="sum", per_sample_weights=weights)


def transposed(
    grad: Tensor,
    sizes: Sequence[int],
    forward: Callable[[int, Tensor], Tensor | None],
    taps: Callable[[int, torch.dtype], Taps],
) -> Tensor:
    """The gradient of a linear map that acts on each of the last axes alone, whose lengths were `sizes`.

    `forward` applies the map of one axis to the columns of a matrix, or gives None if it changes nothing. That reads
    the weights off torch's own kernel. `taps` gives them for a long axis.
    """
    first, dtype = grad.ndim - len(sizes), exact_enough(grad.dtype)
    order = list(range(grad.ndim))
    if first == 2 and suggest_memory_format(grad) != torch.contiguous_format:
        order.append(order.pop(1))
    result = grad.permute(order).contiguous()
    # What shrinks comes first.
    for axis in sorted(range(len(sizes)), key=lambda axis: sizes[axis] / grad.shape[first + axis]):
        size, at, shape = sizes[axis], order.index(first + axis), result.shape
        blocks = result.view(-1, shape[at], math.prod(shape[at + 1 :]))
        if size > _DENSE or size * shape[at] > 4 * _DENSE**2:
            rows = spread(blocks.transpose(0, 1).reshape(shape[at], -1), taps(axis, dtype), size)
            blocks = rows.view(size, len(blocks), -1).transpose(0, 1).contiguous()
        elif (matrix := forward(axis, torch.eye(size, dtype=dtype, device=grad.device))) is not None:
            matrix = matrix.to(grad.dtype)
            if blocks.shape[2] == 1:
                blocks = blocks.squeeze(2) @ matrix
            else:
                blocks = torch.bmm(matrix.T.expand(len(blocks), -1, -1), blocks)
        result = blocks.view(*shape[:at], size, *shape[at + 1 :])
    result = result.permute([order.index(axis) for axis in range(grad.ndim)])
    return result.clone() if result.data_ptr() == grad.data_ptr() else result
