"""Each microbatch starts from the step's buffers, and every rank goes on with those that the first one left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from runner.errors import MisuseError, RunnerError
from runner.tensors import as_bytes


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:  # Through `data`, or autograd would refuse a graph that has saved a running mean.
        torch._foreach_copy_([each.data for each in targets], sources)


def _keeps_estimates(module: nn.Module) -> bool:
    """torch's own modules do, and one microbatch serves for those."""
    return type(module).__module__.startswith("torch.") or isinstance(module, _NormBase)


class Buffers:
    """A buffer that is not persistent is taken for a cache, and left alone."""

    def __init__(self, modules: list[tuple[nn.Module, list[str]]], is_ignored: Callable[[str], bool]) -> None:
        """Each module comes with the names that it is tracked under."""
        self._names, self._is_ignored = {id(module): names for module, names in modules}, is_ignored
        self._places = [
            (module, name)
            for module, _ in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._guarded = [
            index
            for index, ((module, _), buffer) in enumerate(zip(self._places, self._now(), strict=True))
            if not _keeps_estimates(module) and buffer.layout == torch.strided
        ]
        """The places whose changes would be lost, and that the user has not given up."""
        self._first: list[Tensor] = []
        self._start: list[Tensor] = []

    def _now(self) -> list[Tensor]:
        return [module._buffers[name] for module, name in self._places]  # type: ignore[misc]

    def begin(self, watched: bool, thorough: bool) -> None:
        """A `thorough` step reads the guarded buffers, since no version counts a write through `data`."""
        self._live, self._watched, self._thorough = self._now(), watched, thorough
        self._start = [each.detach().clone() for each in self._live]
        self._versions = [each._version for each in self._live]

    def _refuse_changes(self, now: list[Tensor]) -> None:
        for index in list(self._guarded):
            (module, key), was, buffer = self._places[index], self._live[index], now[index]
            touched = buffer is not was or was._version != self._versions[index]
            if not (touched or self._thorough) or torch.equal(as_bytes(buffer), as_bytes(self._start[index])):
                continue
            names = [f"{name}.{key}" for name in self._names[id(module)]]
            if not any(map(self._is_ignored, names)):
                raise RunnerError(
                    f"The buffer {names[0]} changes in the loop over microbatches, and only the first one's\n"
                    "  change can be kept. If it has to see every sample, as a counter or a queue does, update it\n"
                    f"  outside that loop. If one microbatch will do, as for an estimate: run.ignore({names[0]!r})"
                )
            self._guarded.remove(index)

    def after(self, first: bool, last: bool) -> None:
        now = self._now()
        for (module, name), was, buffer in zip(self._places, self._live, now, strict=True):
            if buffer is not was:
                if buffer is None or (buffer.shape, buffer.dtype) != (was.shape, was.dtype):
                    raise MisuseError(
                        f"The buffer {name} of a {type(module).__name__} changed its shape or type in a microbatch.\n"
                        "  Give it its full size from the start, or register it with persistent=False if it is a cache."
                    )
                module._buffers[name] = was
        if self._watched:
            self._refuse_changes(now)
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
            parts = [as_bytes(first[index]).to(device) for index in order]
            flat = torch.cat(parts)
            group.broadcast(flat, source).wait()
            came = dict(zip(order, flat.split([len(part) for part in parts]), strict=True))
            first = [came[index].view(each.dtype).view(each.shape) for index, each in enumerate(first)]
        _copy(self._live, first)
