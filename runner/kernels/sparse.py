"""The product of a sparse matrix and a dense one, which cuSPARSE adds up in no fixed order."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def mm(left: Tensor, right: Tensor) -> Any:
    if left.layout == torch.strided and right.layout in _LAYOUTS and right.dim() == 2:
        product = mm(right.t(), left.t())
        return product if product is NotImplemented else product.t().contiguous()
    is_usual = left.layout in _LAYOUTS and right.layout == torch.strided and left.dim() == right.dim() == 2
    if not is_usual or left.dense_dim() or left.shape[1] != len(right) or not right.numel():
        return NotImplemented
    if left.dtype != right.dtype or not left.is_floating_point():
        return NotImplemented
    if left.layout == torch.sparse_coo:
        rows, columns = (left := left.coalesce())._indices()
        starts, values = torch.searchsorted(rows, torch.arange(len(left) + 1, device=left.device)), left._values()
    else:
        left = left.to_sparse_csr()
        starts, columns, values = left.crow_indices(), left.col_indices(), left.values()
    rows_of, weights = right.detach().contiguous(), values.detach()
    return functional.embedding_bag(columns, rows_of, starts[:-1], mode="sum", per_sample_weights=weights)


def mv(matrix: Tensor, vector: Tensor) -> Any:
    product = mm(matrix, vector[:, None]) if vector.layout == torch.strided else NotImplemented
    return product if product is NotImplemented else product.view(-1)


def addmm(start: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if start.layout != torch.strided or (product := mm(left, right)) is NotImplemented:
        return NotImplemented
    product = product if alpha == 1 else product.mul_(alpha)
    return product.add_(start, alpha=beta) if beta else product
