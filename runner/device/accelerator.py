"""The devices that torch offers besides CUDA and MPS: XPU, and the backends of other vendors."""

import os

from runner.device.nvml import Card


def kind() -> str | None:
    """The type of such a device, if one can be used."""
    import torch

    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if found is None or found.type in ("cuda", "mps") else found.type


def serves_ranks(kind: str) -> bool:
    """Whether the process group can sum tensors of this type."""
    import torch.distributed as dist

    return not dist.is_initialized() or f"{kind}:" in dist.get_backend_config()


def model(kind: str, index: int) -> str:
    import torch

    name = getattr(torch.get_device_module(kind), "get_device_name", None)
    return str(name(index)) if name else kind


def cards(kind: str) -> list[Card]:
    """Without a reading of their load, which would start each of them. Claims spread the runs."""
    import torch

    module = torch.get_device_module(kind)
    found = []
    for index in range(module.device_count()):
        properties = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
        # Slurm can show each task its own device as number 0.
        uuid = getattr(properties, "uuid", None) or f"{kind}-{os.environ.get('SLURM_LOCALID', 0)}"
        total = getattr(properties, "total_memory", None)
        found.append(Card(index, f"GPU-{uuid}-{index}", model(kind, index), total=total))
    return found
