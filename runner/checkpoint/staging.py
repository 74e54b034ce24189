"""One reused copy of the state, which the writer reads while training goes on."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import torch

from runner.tensors import map_tensors

_ALWAYS_AFFORDABLE = 32 * 2**20


def available_memory() -> int:
    """Free bytes of the machine or of this process's control groups, whichever is less."""
    free = [int(psutil.virtual_memory().available)]
    try:
        lines = [line.split(":", 2) for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()]
    except OSError:
        lines = []
    for _, controllers, group in lines:
        if controllers not in ("", "memory"):
            continue
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for level in (Path(group), *Path(group).parents):
            folder = Path("/sys/fs/cgroup", controllers, *level.parts[1:])
            try:
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free.append(int((folder / limit).read_text()) - int(statistics[used]))
            except (OSError, ValueError, KeyError):
                continue
    return min(free)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided or tensor.is_quantized:
        return (id(tensor),)
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _cost(tensor: torch.Tensor, pinned: bool) -> int:
    """The bytes that a copy takes. torch rounds each pinned block up to a power of two."""
    size = tensor.numel() * tensor.element_size()
    return 1 << (size - 1).bit_length() if pinned and tensor.is_cuda and size else size


def _affordable(tensors: list[torch.Tensor], pinned: bool) -> bool:
    needed = sum(_cost(tensor, pinned) for tensor in tensors)
    return needed <= _ALWAYS_AFFORDABLE or 2 * needed <= available_memory()


class Staging:
    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], list[torch.Tensor]] = {}

    def copy(self, payload: Any, complete: bool, rehearsal: bool = False) -> Any:
        """`payload` on copies of its tensors, or None when memory is too short for them.

        A `complete` payload is the whole state, so buffers that it has no use for are let go.
        A `rehearsal` only makes the buffers: first touching their pages takes far longer than a copy.
        """
        sources: dict[tuple[Any, ...], torch.Tensor] = {}  # Tied weights share an entry, and stay tied.
        map_tensors(lambda tensor: sources.setdefault(_identity(tensor), tensor), payload)
        used: dict[tuple[Any, ...], list[torch.Tensor]] = defaultdict(list)
        spare = {shape: list(buffers) for shape, buffers in self._buffers.items()}
        copies = {key: spare[key[2:]].pop() for key in sources if spare.get(key[2:])}
        self._buffers = {}
        if complete:
            spare.clear()
        missing = [tensor for key, tensor in sources.items() if key not in copies and key[2:]]
        pinned = _affordable(missing, pinned=True)
        if not pinned and not _affordable(missing, pinned=False):
            return None
        cards = {tensor.device for tensor in sources.values() if tensor.is_cuda and not rehearsal}
        for device in cards:  # A model may lie on more cards than the run's own.
            torch.cuda.synchronize(device)
        try:
            with torch.inference_mode(False):  # A buffer made in inference mode could not be reused outside it.
                for key, tensor in sources.items():
                    if not key[2:]:
                        copies[key] = tensor if rehearsal else tensor.to("cpu", copy=True)
                        continue
                    if key not in copies:
                        copies[key] = torch.empty_like(tensor, device="cpu", pin_memory=pinned and tensor.is_cuda)
                    used[key[2:]].append(copies[key])
                    if rehearsal:
                        copies[key].zero_()
                    else:
                        copies[key].copy_(tensor, non_blocking=tensor.is_cuda)
        except (RuntimeError, MemoryError):
            return None
        for device in cards:
            torch.cuda.synchronize(device)
        self._buffers = {shape: used[shape] + spare.get(shape, []) for shape in {*used, *spare}}
        return None if rehearsal else map_tensors(lambda tensor: copies[_identity(tensor)], payload)
