"""Whether the ranks are to share out a dataset with indices, or have each come with a share of their own."""

import json
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from runner.errors import RunnerError
from runner.loader.encode import checksum
from runner.loader.source import Request
from runner.state.digest import device_digest, digest
from runner.state.graph import memory

_PATIENCE_SECONDS = 60
_ROWS = 64


class _Given(NamedTuple):
    """What one rank's sampler and dataset give in the first pass."""

    order: int
    samples: int
    """The same for any order."""
    batches: int
    selection: list[int]
    columns: list[int]


def _columns(dataset: Any, length: int) -> list[Any]:
    """What a dataset holds with an item for each sample, such as its paths and its labels. No sample is loaded."""
    parts = [dataset, *getattr(dataset, "__dict__", {}).values()]
    parts += [inner for part in parts if type(part) is tuple for inner in part]
    return [part for part in parts if _has_rows(part) and len(part) == length]


def _has_rows(part: Any) -> bool:
    if type(part) is torch.Tensor:
        return part.ndim > 0 and part.layout == torch.strided and not part.is_nested
    return part.ndim > 0 if type(part) is np.ndarray else type(part) in (list, tuple, range)


def _digest_of(column: Any) -> int:
    """What is mapped from a file is not read."""
    if isinstance(column, torch.Tensor | np.ndarray) and column.dtype != object:
        address = int(memory.placement([column]).addresses[0])
        return 0 if any(address in each for each in memory.mapped_files()) else device_digest(column)
    return digest([checksum(list(column[at : at + _ROWS])) for at in range(0, len(column), _ROWS)])


def _length(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, "__len__") else -1


def _given(dataset: Any, keys: Any, batches: int) -> _Given:
    numbers = keys.numpy() if isinstance(keys, torch.Tensor) else np.array(list(map(checksum, keys)))
    selection = [_length(dataset)]
    while isinstance(dataset, Subset):
        selection.append(_digest_of(dataset.indices))
        dataset = dataset.dataset
    columns = list(map(_digest_of, _columns(dataset, _length(dataset))))
    return _Given(digest(numbers), digest(np.sort(numbers)), batches, selection, columns)


def _are_apart(everyone: list[_Given]) -> bool:
    return len({each.samples for each in everyone}) > 1


def _have_other_rows(first: _Given, second: _Given) -> bool:
    """Only what proves it. Features that each rank has computed may differ in their last bits, but not their labels."""
    unlike = [a != b for a, b in zip(first.columns, second.columns, strict=False) if a and b]
    return first.selection != second.selection or (bool(unlike) and all(unlike))


class Shares:
    """Each rank announces what it has when it makes the loader, and reads the others' when it first uses it.

    So no rank waits for another to use a loader, and one may ask for its `len` alone.
    """

    def __init__(self, request: Request, keys: Any, batches: int, drop_last: bool) -> None:
        """`keys` are those that the sampler gave, which make `batches` on one rank, or None if there is no sampler."""
        self._name, self._ranks, self._drop_last = request.name, request.ranks, drop_last
        self._place = request.ranks.new_place(f"loader/{request.name}")
        self._own, self._sampled = _given(request.dataset, [] if keys is None else keys, batches), keys is not None
        if self._sampled:
            self._ranks.announce(self._place, json.dumps(self._own))

    def _heard(self) -> list[_Given]:
        ranks, word = self._ranks, json.dumps(self._own)
        if not self._sampled:  # A difference can only be refused, so no rank has to wait to learn of it.
            return [self._own, _Given(*json.loads(ranks.first_word(self._place, word)))]
        everyone = [_Given(*json.loads(each)) for each in ranks.post(self._place, word, _PATIENCE_SECONDS).values()]
        # A rank that does not come may never make this loader. Should it come after all, it has to agree.
        apart = _are_apart(everyone)
        if ranks.first_word(self._place, str(apart and len(everyone) == ranks.world_size)) != str(apart):
            raise RunnerError(
                f"The ranks' samplers of loader {self._name!r} differ, and one rank had not made the loader\n"
                f"  {_PATIENCE_SECONDS} s after another used it. Call torch.distributed.barrier() after run.loader."
            )
        return everyone

    def compare(self) -> int | None:
        """None if the ranks are to take turns. Else the batches that this one must add to have as many as the rest."""
        own, everyone = self._own, self._heard()
        if _are_apart(everyone):
            return (min if self._drop_last else max)(each.batches for each in everyone) - own.batches
        if any(_have_other_rows(own, each) for each in everyone):
            raise RunnerError(
                f"The ranks gave loader {self._name!r} different datasets, and it would read only a part of each.\n"
                "  Build the same dataset on all ranks, above the loops, and the loader shares it out.\n"
                "  For each rank to read all of its own, give it sampler=DistributedSampler(dataset, 1, 0).\n"
                "  If they hold the same samples, as under other paths, give it sampler=DistributedSampler(dataset)."
            )
        if any(each.order != own.order for each in everyone):
            raise RunnerError(
                f"The sampler of loader {self._name!r} gives every rank the same samples in another order, so a pass\n"
                "  would repeat some and lose others. Seed it alike on all ranks, or have it take the rank's share."
            )
        return None
