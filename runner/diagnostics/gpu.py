"""The memory of GPUs, as the driver and torch each see it."""

import dataclasses
from typing import Any

from runner.device import cuda, nvml
from runner.diagnostics.hints import warn_once


def gpu_memory() -> list[dict[str, Any]]:
    """A dict for each visible card. Sizes are in bytes, and None when unknown. No CUDA context is created.

    `total`, `used`, `free` and `processes` are the card's; `allocated`, `reserved` and `peak` are ours.
    """
    import torch

    try:
        cards = nvml.cards()
    except nvml.NvmlError as error:
        warn_once(f"GPU memory is known only as far as torch tells it, because {error}.")
        cards = cuda.cards() if torch.cuda.is_available() else []
    else:
        if torch.cuda.is_initialized():  # From then on, torch's numbering is the one that counts.
            cards = cuda.cards()
    return [_describe(card) for card in cards]


def _describe(card: nvml.Card) -> dict[str, Any]:
    import torch

    stats = torch.cuda.memory_stats(card.index) if torch.cuda.is_initialized() else {}
    reserved = stats.get("reserved_bytes.all.current", 0)
    if card.used is None and reserved:  # Asking creates a context, unless the process has one there already.
        free, total = torch.cuda.mem_get_info(card.index)
        card = dataclasses.replace(card, total=total, used=total - free, free=free)
    return {
        "index": card.index,
        "uuid": card.uuid,
        "name": card.name,
        "total": card.total,
        "used": card.used,
        "free": card.free,
        "utilization": card.utilization,
        "allocated": stats.get("allocated_bytes.all.current", 0),
        "reserved": reserved,
        "peak": stats.get("allocated_bytes.all.peak", 0),
        "processes": None if card.processes is None else [dataclasses.asdict(p) for p in card.processes],
    }
