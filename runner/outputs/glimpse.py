"""Numbers on their way from a device to the host, which nobody waits for."""

from collections.abc import Sequence
from typing import Any

import torch


class Glimpse:
    def __init__(self, numbers: Sequence[Any]) -> None:
        tensors = [number for number in numbers if isinstance(number, torch.Tensor)]
        self._numbers = [n.to("cpu", non_blocking=True) if isinstance(n, torch.Tensor) else n for n in numbers]
        streams = [torch.accelerator.current_stream(device) for device in {tensor.device for tensor in tensors}]
        self._events = [stream.record_event() for stream in streams]

    def read(self) -> list[float] | None:
        """None until the device has got as far as the copies."""
        return [float(number) for number in self._numbers] if all(event.query() for event in self._events) else None
