"""A run's loops over microbatches: their seeds, and what becomes of their gradients, buffers and means."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from runner.errors import MisuseError
from runner.loader.source import Failed, Parts, held_by
from runner.microbatches.buffers import Buffers
from runner.microbatches.gradients import ExchangePlan, Summation
from runner.microbatches.migrations import RoundedScale
from runner.microbatches.tree import Fold
from runner.outputs.means import Means, Sums, total
from runner.process.ranks import Ranks
from runner.seeding import derive
from runner.seeding.generators import Borrowed, seed_cpu
from runner.state import modules
from runner.state.registry import Registry
from runner.state.sharded import is_sharded
from runner.state.views import spell

Shares = dict[tuple[int, int], Sums]
"""The sums of `run.average` so far, by a count of microbatches and the number of one."""


class Batch:
    """One step's batch. A loop over it gives this rank's microbatches, and when that ends `.grad` is the mean."""

    def __init__(self, run: Callable[[int], Iterator[Any]], samples: int) -> None:
        self._run, self._rounds = run, 0
        self.samples = samples
        """In all microbatches, on all ranks."""

    def __iter__(self) -> Iterator[Any]:
        self._rounds += 1
        return self._run(self._rounds)

    def __getitem__(self, key: object) -> NoReturn:
        raise MisuseError("A batch with microbatches is read with a loop: `for microbatch in batch:`.")


def summed(shares: Shares) -> list[Sums]:
    """One for each count of microbatches."""
    totals = []
    for count in sorted({count for count, _ in shares}):
        fold = Fold[Sums](count, lambda left, right: total([left, right]))
        for number in range(count):
            fold.push((number, number + 1), shares.get((count, number), {}))
        totals.append(fold.sums[0][1])
    return totals


class Stepping:
    def __init__(
        self, registry: Registry, ranks: Ranks, device: torch.device, is_ignored: Callable[[str], bool]
    ) -> None:
        self.used = False
        """Whether the run has microbatches, so that its ranks do alike outside them."""
        self.open: str | None = None
        """The loader whose batch is being read."""
        self.means: dict[tuple[int, int], Means] = defaultdict(Means)
        self.current: Means | None = None
        self.parameters: list[torch.Tensor] = []
        self._registry, self._ranks, self._device = registry, ranks, device
        self._synced: list[nn.SyncBatchNorm] = []
        self._found_among: tuple[Any, int] = None, 0
        self._plans: dict[tuple[str, int], ExchangePlan] = defaultdict(ExchangePlan)
        self._is_ignored, self._buffers = is_ignored, Buffers([], is_ignored)
        self.rounded, self._loops = RoundedScale(), 0

    @functools.cached_property
    def _group(self) -> Any:
        """Made at the first batch, by when a script has made its own default group."""
        return self._ranks.group_for(self._device.type) if self._ranks.world_size > 1 else None

    def check_is_closed(self, what: str) -> None:
        if self.open is not None:
            raise MisuseError(
                f"{what} while a batch of loader {self.open!r} was half read, so its gradients are not summed.\n"
                "  Let the loop over its microbatches run to its end, with no break, run.log or loop of the run in it."
            )

    def batch(self, name: str, parts: Parts, move: Callable[[Any], Any]) -> Batch:
        return Batch(lambda number: self._microbatches(name, parts, move, number), sum(parts.sizes))

    def _find_parameters(self) -> None:
        """Finds the parameters and buffers anew, when a loop has begun or something has been tracked."""
        objects = self._registry.originals
        if self._found_among[0] is objects and self._found_among[1] == len(objects):
            return
        self._found_among = objects, len(objects)
        roots = {spell(address): each for address, each in objects.items() if isinstance(each, nn.Module)}
        names: dict[int, list[str]] = defaultdict(list)
        for name, root in roots.items():
            for key, module in modules.named_modules(root).items():
                names[id(module)].append(f"{name}.{key}".rstrip("."))
        parts = list({id(module): module for root in roots.values() for module in root.modules()}.values())
        groups = (group for each in objects.values() if isinstance(each, Optimizer) for group in each.param_groups)
        found = [
            *(p for module in parts for p in module.parameters(False)),
            *(p for g in groups for p in g["params"]),
        ]
        found += [each for each in objects.values() if isinstance(each, torch.Tensor) and each.requires_grad]
        parameters = list({id(p): p for p in found if p.is_leaf}.values())
        if any(map(is_sharded, parameters)) or any(isinstance(m, nn.parallel.DistributedDataParallel) for m in parts):
            raise MisuseError("Microbatches sum the gradients themselves, so the model cannot be under DDP or FSDP.")
        if any(map(nn.parameter.is_lazy, parameters)):
            raise MisuseError("A lazy module would be made anew on each rank. Call the model once before the loop.")
        self._synced = [each for each in parts if isinstance(each, nn.SyncBatchNorm)]
        self._buffers = Buffers([(each, names[id(each)] or [type(each).__name__]) for each in parts], self._is_ignored)
        if list(map(id, parameters)) != list(map(id, self.parameters)):
            self.parameters, self._plans = parameters, defaultdict(ExchangePlan)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[Callable[[int], None]]:
        module: Any = None if self._device.type == "cpu" else torch.get_device_module(self._device)
        state = module.get_rng_state(self._device) if module else None

        def seed(number: int) -> None:
            seed_cpu(number)
            if module:
                (getattr(module, "manual_seed", None) or module.manual_seed_all)(number >> 65)

        with Borrowed():
            yield seed
        if module:
            module.set_rng_state(state, self._device)

    def _microbatches(self, name: str, parts: Parts, move: Callable[[Any], Any], round_: int) -> Iterator[Any]:
        self.check_is_closed("Another loop over microbatches began")
        self._find_parameters()
        if any(each.training for each in self._synced):
            raise MisuseError(
                "SyncBatchNorm mixes the microbatches that the ranks hold at one time, so the result would depend on\n"
                "  the number of ranks. Use BatchNorm or GroupNorm, or run.parallel(model) with no microbatches."
            )
        ranks, count, own = self._ranks, len(parts.sizes), list(parts.own)
        held = held_by(ranks.rank, ranks.world_size, count)
        summation = Summation(self.parameters, parts.sizes, self._plans[name, round_], ranks, self._group)
        self._loops += 1
        self._buffers.begin(watched=count > 1, thorough=self._loops.bit_count() == 1)
        self.open, versions = name, self._versions()
        try:
            with self._own_generators() as seed:
                for number in range(held.start, own[-1] if own else held.start):
                    yield from self._one(parts, number, move, seed, round_)
                    summation.add(number)
                summation.begin_last(held, own[-1] if own else None)
                for number in own[-1:]:
                    yield from self._one(parts, number, move, seed, round_, last=True)
        finally:
            self.current = None
            summation.abandon()
        if versions != self._versions():
            raise MisuseError(
                "A parameter was changed inside the loop over microbatches, where each rank has only its own.\n"
                "  Call optimizer.step() after that loop. For a second optimizer, loop over the batch again."
            )
        summation.finish()
        self.rounded.check(summation.scale, self.parameters)
        holds = (parts.first in held_by(rank, ranks.world_size, count) for rank in range(ranks.world_size))
        self._buffers.finish(self._group, list(holds).index(True))
        self.open = None

    def _one(
        self, parts: Parts, number: int, move: Any, seed: Callable[[int], None], round_: int, last: bool = False
    ) -> Iterator[Any]:
        if number in parts.own:
            if type(microbatch := parts.own[number]) is Failed:
                raise microbatch.error
            self.current = self.means[len(parts.sizes), number]
            seed(derive(parts.seed, round_, number))
            yield move(microbatch)
            self._buffers.after(number == parts.first, last)

    def _versions(self) -> int:
        return sum(p._version for p in self.parameters)

    def state_dict(self) -> Shares:
        return {key: means.state_dict() for key, means in self.means.items() if means.sums}

    def load_state_dict(self, state: Shares) -> None:
        """Takes those that are this rank's."""
        self.means.clear()
        for (count, number), sums in state.items():
            if number in held_by(self._ranks.rank, self._ranks.world_size, count):
                self.means[count, number].load_state_dict(sums)

    def merged(self, states: list[Shares]) -> Shares:
        return {key: sums for state in states for key, sums in state.items()}
