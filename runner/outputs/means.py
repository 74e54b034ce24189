"""Running means, and one row from those of all ranks."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from runner.errors import MisuseError
from runner.tensors import has_float64

Sums = dict[str, tuple[float, float]]


def _number(name: str, value: Any) -> Any:
    try:
        if not isinstance(value, torch.Tensor):
            return float(value + 0)
        if value.is_cpu:
            return value.item()
        return value.detach().reshape(()).to(torch.float64 if has_float64(value.device) else torch.float32)
    except (TypeError, RuntimeError):
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            raise
        what = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise MisuseError(f"run.average takes single numbers, and {name} {what}. Take its mean first.") from None


class _HostCopy:
    """Numbers on their way from a device to the host, which nobody waits for."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        tensors = [number for number in numbers if isinstance(number, torch.Tensor)]
        self._numbers = [n.to("cpu", non_blocking=True) if isinstance(n, torch.Tensor) else n for n in numbers]
        streams = [torch.accelerator.current_stream(device) for device in {tensor.device for tensor in tensors}]
        self._events = [stream.record_event() for stream in streams]

    def read(self) -> list[float] | None:
        """None until the device has got as far as the copies."""
        return [float(number) for number in self._numbers] if all(event.query() for event in self._events) else None


class Means:
    """Weighted sums in double precision. Those of tensors on an accelerator stay there until read."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[Any, Any]] = {}
        self._wanted = False
        self._coming: tuple[list[str], _HostCopy] | None = None
        self._seen: Sums = {}

    def add(self, weight: Any, values: dict[str, Any]) -> None:
        if type(weight) is not int:
            if not values or getattr(weight, "requires_grad", False):
                raise MisuseError("run.average takes the batch's size first. Name the values: run.average(loss=loss).")
            weight = _number("batch_size", weight)
        sums = self.sums
        for name, value in values.items():
            so_far, count = sums.get(name, (0.0, 0))
            sums[name] = (so_far + _number(name, value) * weight, count + weight)
        if self._wanted:
            self._copy_to_host()

    def _copy_to_host(self) -> None:
        """Starts a copy of the sums, which a later call finds finished."""
        coming, self._coming, self._wanted = self._coming, None, False
        with contextlib.suppress(RuntimeError):  # A backend without events shows only what is logged.
            names, copy = coming or (list(self.sums), _HostCopy([n for pair in self.sums.values() for n in pair]))
            if (numbers := copy.read()) is None:
                self._coming, self._wanted = (names, copy), True
            else:
                self._seen = dict(zip(names, zip(numbers[::2], numbers[1::2], strict=True), strict=True))

    def recent(self) -> Sums:
        """For any thread, as it touches no device: sums that are kept there are as `add` last saw them."""
        sums = self.sums.copy()
        on_host = {name: pair for name, pair in sums.items() if not any(isinstance(n, torch.Tensor) for n in pair)}
        if len(on_host) < len(sums):
            self._wanted = True
        return self._seen | on_host

    def load_state_dict(self, state: Sums) -> None:
        self.sums, self._coming, self._seen = dict(state), None, {}

    def state_dict(self) -> Sums:
        return {name: (float(value), float(count)) for name, (value, count) in self.sums.copy().items()}


def total(parts: Sequence[Sums]) -> Sums:
    names = dict.fromkeys(name for sums in parts for name in sums)
    pairs = {name: [sums[name] for sums in parts if name in sums] for name in names}
    return {name: (sum(pair[0] for pair in each), sum(pair[1] for pair in each)) for name, each in pairs.items()}


def combine(parts: Sequence[tuple[Sums, dict[str, Any]]]) -> dict[str, Any]:
    """One row from each rank's sums and logged values. Numbers that differ between ranks are averaged."""
    sums = total([sums for sums, _ in parts])
    row: dict[str, Any] = {name: value / count if count else math.nan for name, (value, count) in sums.items()}
    for name in dict.fromkeys(name for _, values in parts for name in values):
        given = [values[name] for _, values in parts if name in values]
        numeric = all(type(value) in (int, float) for value in given)
        row[name] = sum(given) / len(given) if numeric and len(set(given)) > 1 else given[0]
    return row
