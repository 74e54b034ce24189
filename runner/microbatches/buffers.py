"""Each microbatch starts from the step's buffers, and every rank goes on with those that the first one left."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from runner.errors import MisuseError


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # Through `data`, or autograd would refuse a graph that has saved a running mean.
        torch._foreach_copy_([each.data for each in targets], sources)


class Buffers:
    """A buffer that is not persistent is taken for a cache, and left alone."""

    def __init__(self, modules: Iterable[nn.Module], named: bool = False) -> None:
        self.named = named
        """Whether the user has been told of a buffer whose changes are not all kept."""
        self._places = [
            (module, name)
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._first: list[Tensor] = []
        self._start: list[Tensor] = []

    def _now(self) -> list[Tensor]:
        return [module._buffers[name] for module, name in self._places]  # type: ignore[misc]

    def begin(self) -> None:
        self._live = self._now()
        self._start = [each.detach().clone() for each in self._live]
        self._versions = [each._version for each in self._live]

    def _name_changed(self, now: list[Tensor]) -> None:
        """torch's own modules keep running estimates, for which one microbatch will do."""
        for (module, name), was, version, buffer in zip(self._places, self._live, self._versions, now, strict=True):
            is_known = type(module).__module__.startswith("torch.") or isinstance(module, _NormBase)
            if not self.named and (buffer is not was or was._version != version) and not is_known:
                self.named = True
                logging.getLogger("runner").warning(
                    "The buffer %s of a %s changes in the loop over microbatches, and only the first one's change\n"
                    "  is kept. If it has to see every sample, as a counter does, update it outside that loop.",
                    *(name, type(module).__name__),
                )

    def after(self, first: bool, last: bool) -> None:
        now = self._now()
        if first and not self.named:
            self._name_changed(now)
        for (module, name), was, buffer in zip(self._places, self._live, now, strict=True):
            if buffer is not was:
                if buffer is None or (buffer.shape, buffer.dtype) != (was.shape, was.dtype):
                    raise MisuseError(
                        f"The buffer {name} of a {type(module).__name__} changed its shape or type in a microbatch.\n"
                        "  Give it its full size from the start, or register it with persistent=False if it is a cache."
                    )
                module._buffers[name] = was
        if first:
            self._first = [each.detach().clone() for each in now]
        if not last:
            _copy(self._live, self._start)

    def finish(self, group: Any, source: int) -> None:
        """`group` is None for one rank alone. `source` is the rank that had the first microbatch."""
        first, self._first, self._start = self._first or self._live, [], []
        if group is not None and first:
            # One message for all types. The widest come first, so that each starts at a multiple of its size.
            order = sorted(range(len(first)), key=lambda index: -first[index].element_size())
            device = next((each.device for each in first if not each.is_cpu), first[0].device)
            parts = [first[index].detach().reshape(-1).view(torch.uint8).to(device) for index in order]
            flat = torch.cat(parts)
            group.broadcast(flat, source).wait()
            came = dict(zip(order, flat.split([len(part) for part in parts]), strict=True))
            first = [came[index].view(each.dtype).view(each.shape) for index, each in enumerate(first)]
        _copy(self._live, first)
