"""Finishing the sum of gradients across ranks, a bucket of parameters at a time.

`all_to_all` hands each rank one slice of every subtree's sum, which it adds up in the tree's order, and `all_gather`
returns the slices. A rank that lacks a gradient sends -0.0, which changes no bit of what it is added to.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.loader.source import held_by
from runner.microbatches.tree import Fold, Node, subtrees

Gradients = dict[int, Tensor]
"""By the number of each parameter."""
_BYTES = 25 * 2**20
_ALIGNMENT = 128  # Elements. The bits of a kernel can depend on where its input starts.


class Bucket:
    def __init__(self, parameters: dict[int, Tensor], world_size: int) -> None:
        self.numbers, self._world_size = list(parameters), world_size
        self._like = next(iter(parameters.values()))
        sizes = (-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters.values())
        *starts, size = itertools.accumulate(sizes, initial=0)
        strides = (torch.empty_like(p, device="meta").stride() for p in parameters.values())
        self._places = list(zip((p.shape for p in parameters.values()), strides, starts, strict=True))
        self._slice = -(-size // world_size)
        self._flats: list[tuple[Tensor, list[Tensor]]] = []
        self._work: Any = None
        self._came = self._empty(0)

    def _empty(self, slices: int) -> Tensor:
        return torch.empty(slices * self._slice, dtype=self._like.dtype, device=self._like.device)

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*place) for place in self._places]

    def _packed(self, slot: int, gradients: Gradients) -> Tensor:
        if slot == len(self._flats):
            flat = self._empty(self._world_size).zero_()
            self._flats.append((flat, self._views(flat)))
        flat, views = self._flats[slot]
        pairs = [(view, gradients.get(number)) for view, number in zip(views, self.numbers, strict=True)]
        if present := [(view, gradient) for view, gradient in pairs if gradient is not None]:
            torch._foreach_copy_(*map(list, zip(*present, strict=True)))  # type: ignore[arg-type]
        for view in (view for view, gradient in pairs if gradient is None):
            view.fill_(complex(-0.0, -0.0) if view.is_complex() else -0.0)
        return flat

    def send(self, sums: Sequence[tuple[Node, Gradients]], count: int, group: Any) -> None:
        """`sums` cover this rank's microbatches, of `count` in all, and are left as they are."""
        fold = Fold[Tensor](count, Tensor.add_)
        for node, gradients in sums:
            fold.push(node, self._packed(len(fold.sums), gradients))
        held = [subtrees(held_by(rank, self._world_size, count), count) for rank in range(self._world_size)]
        self._nodes, self._count = [node for nodes in held for node in nodes], count
        self._send([flat for _, flat in fold.sums], [len(nodes) for nodes in held], group)

    def _send(self, flats: list[Tensor], counts: list[int], group: Any) -> None:
        """`counts` says how many sums each rank has."""
        sliced = [flat.view(self._world_size, -1) for flat in flats]
        sent = (flats[0] if len(flats) == 1 else torch.stack(sliced, 1)).view(-1)
        self._came = self._empty(len(self._nodes))
        coming, going = [count * self._slice for count in counts], [len(flats) * self._slice] * self._world_size
        self._work = torch.distributed.all_to_all_single(self._came, sent, coming, going, group, async_op=True)

    def finish(self, scale: float, group: Any) -> None:
        self._work.wait()
        fold = Fold[Tensor](self._count, Tensor.add_)
        for node, part in zip(self._nodes, self._came.view(len(self._nodes), -1), strict=True):
            fold.push(node, part)
        self._whole = self._empty(self._world_size)
        own = fold.sums[0][1].mul_(scale)
        if own.is_cpu:  # gloo's all-to-all is the quicker of the two.
            sent = own.expand(self._world_size, -1).reshape(-1)
            self._work = torch.distributed.all_to_all_single(self._whole, sent, group=group, async_op=True)
        else:
            self._work = torch.distributed.all_gather_into_tensor(self._whole, own, group, async_op=True)
        del self._came

    def result(self) -> Iterator[tuple[int, Tensor]]:
        self._work.wait()
        whole, self._work = self._whole, None
        del self._whole
        return zip(self.numbers, self._views(whole), strict=True)


class Swap(Bucket):
    """Two ranks swap their sums whole and each adds them up, which moves no more bytes and takes one round."""

    def _send(self, flats: list[Tensor], counts: list[int], group: Any) -> None:
        rank, size = group.rank(), len(flats[0])
        coming, going = ([0 if each == rank else counts[of] * size for each in (0, 1)] for of in (1 - rank, rank))
        if len(self._came) != sum(coming):
            self._came = self._empty(2 * counts[1 - rank])
        sent, theirs = flats[0] if len(flats) == 1 else torch.cat(flats), list(self._came.split(size))
        self._sums = theirs + flats if rank else flats + theirs
        self._work = torch.distributed.all_to_all_single(self._came, sent, coming, going, group, async_op=True)

    def finish(self, scale: float, group: Any) -> None:
        self._work.wait()
        fold = Fold[Tensor](self._count, torch.add)  # Not in place, as the next step uses these buffers again.
        for node, part in zip(self._nodes, self._sums, strict=True):
            fold.push(node, part)
        self._whole = fold.sums[0][1].mul_(scale)


def make_buckets(parameters: dict[int, Tensor], world_size: int) -> list[Bucket]:
    """The last parameters first, as a backward pass reaches them."""
    groups: list[dict[int, Tensor]] = []
    filling: dict[Any, tuple[dict[int, Tensor], int]] = {}
    for number, parameter in reversed(parameters.items()):
        kind = parameter.dtype, parameter.device
        group, size = filling.get(kind, ({}, _BYTES))
        if size >= _BYTES:
            groups.append(group := {})
            size = 0
        group[number] = parameter
        filling[kind] = group, size + parameter.numel() * parameter.element_size()
    return [(Swap if world_size == 2 else Bucket)(group, world_size) for group in groups]
