"""Takes a save's tensors off a CUDA card while training goes on.

What fits into spare memory is copied on the card, and that copy goes to the host on a side stream. The rest goes from
where it lies, beside the next forward and backward pass, and the optimizer's step waits for it. Other code may write
there sooner. So each such tensor has a checksum from the moment of the save, and the copy counts only if it agrees.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

_PACK = 2**28
_LEFT_FREE = 0.25
"""The part of a card that a save leaves to other programs."""
_LARGE = 2**20
"""Smaller tensors, such as the statistics that a forward pass updates, are never left to be copied later."""
_LANES = 509  # A prime, so that moving a matrix's rows changes the sums.


class Form(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    size: int

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory. The copy keeps that, since a kernel's bits can depend on it."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])


class Pack(NamedTuple):
    """Tensors of one type that travel together, by their numbers, and the pinned memory that they go to."""

    members: list[int]
    place: Tensor


def _rounded(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def _grouped(forms: Sequence[Form]) -> list[list[int]]:
    groups: list[list[int]] = []
    room: list[int] = []
    for number, form in sorted(enumerate(forms), key=lambda each: -each[1].size):
        fits = (at for at, group in enumerate(groups) if room[at] >= form.size and forms[group[0]].dtype == form.dtype)
        if (at := next(fits, len(groups))) == len(groups):
            groups.append([])
            room.append(max(_PACK, _rounded(form.size)))
        groups[at].append(number)
        room[at] -= form.size
    return groups


def _tensor_in(slab: Tensor, start: int, form: Form) -> Tensor:
    """With a storage of its own, or a file would give every tensor its whole pack."""
    flat = torch.frombuffer(slab.numpy(), dtype=form.dtype, count=form.shape.numel(), offset=start)
    order = form.order
    return flat.view([form.shape[axis] for axis in order]).permute([order.index(axis) for axis in sorted(order)])


def _can_be_summed(tensor: Tensor) -> bool:
    is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return is_plain and tensor.nbytes >= _LARGE and not tensor.nbytes % 8 and not tensor.data_ptr() % 8


def _checksum(tensor: Tensor) -> Tensor:
    """Of every byte, and the same on any device."""
    words = tensor.view(-1).view(torch.int64)
    whole = len(words) - len(words) % _LANES
    return torch.cat([words[:whole].view(-1, _LANES).sum(0), words[whole:]])


class Drain:
    """For one card. One save is under way at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device)
        self._slabs: list[Tensor] = []
        self._forms: list[Any] = []
        self._packs: list[Pack] = []
        self._copies: list[Tensor] = []
        self._borrowed = 0
        """The bytes of the card that the last save took. torch's allocator keeps them until it runs short."""
        self._may_wait, self._arrived = True, threading.Event()
        self._hook: RemovableHandle | None = None
        self._arrived.set()

    def prepare(self, tensors: Sequence[Tensor], affordable: Callable[[int], bool]) -> list[Tensor] | None:
        """The tensors that `start` will fill, or None if that would pin too much memory."""
        described = [(each.dtype, each.shape, each.stride(), each.nbytes) for each in tensors]
        if described == self._forms:
            return self._copies
        forms = list(map(Form._make, described))
        groups, unused, slabs = _grouped(forms), sorted(self._slabs, key=len), []
        sizes = [sum(forms[number].size for number in group) for group in groups]
        for size in sizes:
            at = next((at for at, slab in enumerate(unused) if len(slab) >= size), None)
            slabs.append(None if at is None else unused.pop(at))
        if not affordable(sum(_rounded(size) for size, slab in zip(sizes, slabs, strict=True) if slab is None)):
            return None
        packs, copies = [], {}
        for group, size, slab in zip(groups, sizes, slabs, strict=True):
            if slab is None:
                self._slabs.append(
                    slab := torch.empty(_rounded(size), dtype=torch.uint8, device="cpu", pin_memory=True)
                )
            packs.append(Pack(group, slab[:size].view(forms[group[0]].dtype)))
            starts = itertools.accumulate((forms[number].size for number in group), initial=0)
            copies |= {number: _tensor_in(slab, at, forms[number]) for number, at in zip(group, starts, strict=False)}
        self._forms, self._packs, self._copies = described, packs, [copies[number] for number in range(len(forms))]
        return self._copies

    def start(self, tensors: Sequence[Tensor], may_fail: bool) -> Callable[[], bool]:
        """Returns once training may go on. The result waits for the copies, and says whether they are of this moment.

        They always are unless it `may_fail`. It holds none of the card's tensors, and an allocator that runs short waits
        for the side stream and takes their memory. So a save cannot make a step run out.
        """
        sources = [
            each if each.is_contiguous() else each.permute(Form._make(form).order)
            for each, form in zip(tensors, self._forms, strict=True)
        ]
        free, total = torch.cuda.mem_get_info(self._device)
        spare, self._borrowed = free + self._borrowed - _LEFT_FREE * total, 0
        later: list[tuple[Tensor, Tensor]] = []
        sums: dict[int, Tensor] = {}
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._side):
            for numbers, place in self._packs:
                members = [sources[number] for number in numbers]
                if self._borrowed + place.nbytes <= spare and (twin := _joined(members)) is not None:
                    self._borrowed += place.nbytes
                    later.append((place, twin))
                    continue
                for number, source, part in zip(
                    numbers, members, place.split([t.numel() for t in members]), strict=True
                ):
                    if may_fail and self._may_wait and _can_be_summed(source) and _can_be_summed(part):
                        sums[number] = _checksum(source)
                        source.record_stream(self._side)
                        later.append((part, source.view(-1)))
                    else:
                        part.view(source.shape).copy_(source, non_blocking=True)
            expected = torch.cat(list(sums.values())).to("cpu", non_blocking=True) if sums else None
            taken = self._side.record_event()
            for place, source in later:
                place.copy_(source, non_blocking=True)
            drained = self._side.record_event(torch.cuda.Event(blocking=True))
        unsure = [self._copies[number].permute(Form._make(self._forms[number]).order) for number in sums]
        taken.synchronize()
        if unsure:
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
            self._arrived.clear()

        def arrive() -> bool:
            try:
                drained.synchronize()
            finally:
                self._arrived.set()
            is_whole = expected is None or torch.equal(expected, torch.cat(list(map(_checksum, unsure))))
            self._may_wait &= is_whole
            return is_whole

        return arrive

    def _before_step(self, *_: object) -> None:
        self._arrived.wait()

    def close(self) -> None:
        self._arrived.set()
        if self._hook:
            self._hook.remove()


def _joined(members: list[Tensor]) -> Tensor | None:
    try:
        joined: Tensor = _flatten_dense_tensors(members)
        return joined if len(members) > 1 else joined.clone()
    except torch.OutOfMemoryError:
        return None
