"""One reused copy of the state, which the writer reads while training goes on."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from runner.checkpoint.drain import Drain
from runner.tensors import map_tensors

_ALWAYS_AFFORDABLE = 32 * 2**20
Sources = dict[tuple[Any, ...], torch.Tensor]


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
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return (id(tensor),)
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _affordable(needed: int) -> bool:
    return needed <= _ALWAYS_AFFORDABLE or 2 * needed <= available_memory()


class Staged(NamedTuple):
    payload: dict[str, Any]
    is_whole: bool = True
    """False if training has written to a tensor before it was copied."""


class Staging:
    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        self._drains: dict[torch.device, Drain] = {}

    def copy(
        self, payload: dict[str, Any], complete: bool, may_fail: bool = False, rehearsal: bool = False
    ) -> Callable[[], Staged] | None:
        """Gives the function that waits for `payload` on copies of its tensors, or None when memory is too short.

        A `complete` payload is the whole state, so buffers that it has no use for are let go.
        A `rehearsal` only makes the buffers: first touching their pages takes far longer than a copy.
        """
        sources: Sources = {}  # Tied weights share an entry, and stay tied.
        keys: list[tuple[Any, ...]] = []

        def note(tensor: torch.Tensor) -> None:
            keys.append(key := _identity(tensor))
            sources[key] = tensor

        map_tensors(note, payload)
        cards: dict[torch.device, Sources] = defaultdict(dict)
        for key, tensor in sources.items():
            if tensor.is_cuda and key[2:] and tensor.numel():
                cards[key[0]][key] = tensor
        arrivals, copies = [], {}
        try:
            with torch.inference_mode(False), torch.no_grad():  # Such a buffer could not be reused outside that mode.
                for device, own in list(cards.items()):
                    drain = self._drains[device] = self._drains.get(device) or Drain(device)
                    if (made := drain.prepare(list(own.values()), _affordable)) is None:
                        del cards[device]
                    else:
                        copies.update(zip(own, made, strict=True))
                buffers = self._buffers_for(
                    {key: t for key, t in sources.items() if key[2:] and key not in copies}, complete
                )
                if buffers is None:
                    return None
                if rehearsal:
                    for buffer in buffers.values():
                        buffer.zero_()
                    return None
                copies |= buffers | {key: t.to("cpu", copy=True) for key, t in sources.items() if not key[2:]}
                in_order = map(copies.__getitem__, keys)
                staged = dict(map_tensors(lambda _: next(in_order), payload))
                # Up to here the card has had the last step's work to do.
                for device, own in cards.items():
                    arrivals.append(self._drains[device].start(list(own.values()), may_fail))
                for key, buffer in buffers.items():
                    buffer.copy_(sources[key])
        except (RuntimeError, MemoryError):
            for arrive in arrivals:
                arrive()
            return None
        return lambda: Staged(staged, all([arrive() for arrive in arrivals]))  # noqa: C419  Each must be waited for.

    def _buffers_for(self, sources: Sources, complete: bool) -> Sources | None:
        spare = {shape: list(buffers) for shape, buffers in self._buffers.items()}
        found = {key: spare[key[2:]].pop() for key in sources if spare.get(key[2:])}
        self._buffers = {}
        if complete:
            spare.clear()
        missing = {key: tensor for key, tensor in sources.items() if key not in found}
        if not _affordable(sum(tensor.nbytes for tensor in missing.values())):
            return None
        found |= {key: torch.empty_like(tensor, device="cpu") for key, tensor in missing.items()}
        for key, buffer in found.items():
            spare.setdefault(key[2:], []).append(buffer)
        self._buffers = spare
        return found

    def close(self) -> None:
        for drain in self._drains.values():
            drain.close()
