"""All of a run's state. Every rank captures and restores it together."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from runner.config.secrets import Secrets
from runner.outputs.history import History
from runner.outputs.means import Means, total
from runner.position import Position
from runner.process.ranks import Ranks
from runner.state import best, migrations, rank_differences, sharded, weights
from runner.state.changes import Changes
from runner.state.entries import Tracked, packed
from runner.state.frozen_parameters import FrozenParameters
from runner.state.members import GlobalGenerators, HookNumbers, Member, Wrappers
from runner.state.migrations import unpack
from runner.state.registry import NAMESPACE, Registry
from runner.state.restoring import Outcome, Restoring
from runner.state.views import Address


class Captured(NamedTuple):
    tracked: Tracked
    shares: list[dict[str, Any]]
    """On rank 0, each rank's: its members, and where its objects differ."""
    split: sharded.Split | None


class RunState:
    def __init__(
        self,
        registry: Registry,
        device: torch.device,
        ranks: Ranks,
        history: History,
        skips: bool,
        secrets: Secrets,
        **members: Member,
    ) -> None:
        self.registry, self.frozen_parameters = registry, FrozenParameters(registry, skips)
        self.changes = Changes(registry, device, secrets)
        self.here: Callable[[], Position] = lambda: (0,)
        self.means = Means()
        self.parallel = Wrappers()
        self.history = history
        self.synchronised: Callable[[], Iterable[torch.Tensor]] = tuple
        """The parameters that something other than DDP keeps equal on all ranks."""
        self.per_rank: set[str] = set()
        """The names that `run.per_rank` was given."""
        self._device, self._ranks = device, ranks
        self._members: dict[str, Member] = members | {
            "means": self.means,
            "hooks": HookNumbers(),
            "broadcasts": self.parallel,
            "generators": GlobalGenerators(device),  # Last, since restoring the others may draw.
        }

    def replicas(self) -> dict[str, torch.Tensor]:
        """The weights that are to be the same on all ranks."""
        return weights.replicas(self.registry, *self._alike_and_apart())

    def _alike_and_apart(self) -> tuple[set[int], set[int]]:
        """The ids of the weights of which a checkpoint holds only rank 0's, and of those that may differ."""
        apart = weights.ids_under(self.registry, self.per_rank)
        alike = [*self.synchronised(), *(p for model in self.parallel for p in model.parameters())]
        return set(map(id, alike)) - apart, apart

    def objects(self, complete: bool = True) -> tuple[Tracked, sharded.Split | None]:
        """This rank's state, less what is frozen or sharded."""
        if self._device.type != "cpu":  # Any stream may still be writing, as one that updates an average does.
            torch.accelerator.synchronize(self._device)
        self.changes.look(self.here())
        tracked = self.changes.capture() if complete else self.changes.capture_best()
        self.frozen_parameters.leave_out(tracked)
        split = sharded.split(tracked, self._ranks.world_size)
        return split.tracked if split else tracked, split

    def capture(self, complete: bool = True) -> Captured:
        """A best state is not `complete`: it has the named objects alone."""
        (tracked, split), ranks = self.objects(complete), self._ranks
        differences: list[Any] = [{}]
        if ranks.world_size > 1:
            differences = rank_differences.differences(ranks, self.registry, tracked, self._alike_and_apart()[0])
        if not complete:
            kept = (rank_differences.without_replicas(self.registry, each, bool(split)) for each in differences)
            return Captured(tracked, [{"differences": each} for each in kept], split)
        own = packed(
            {name: member.state_dict() for name, member in self._members.items()}, "the loader's state", self._device
        )
        members = ranks.collect(own) if ranks.world_size > 1 else [own]
        return Captured(
            tracked, [{"own": a, "differences": b} for a, b in zip(members, differences, strict=True)], split
        )

    def own_objects(
        self, saved: Tracked, shares: list[dict[str, Any]], stored: sharded.Stored | None, is_step: bool
    ) -> Tracked:
        """The saved objects as this rank is to have them."""
        tracked = {name: dict(entry) for name, entry in saved.items()}
        if self._ranks.rank < len(shares):
            rank_differences.lay_over(tracked, shares[self._ranks.rank]["differences"])
        if stored is not None:
            tracked = sharded.filled(tracked, stored, self._tensors())
        self.frozen_parameters.put_in(self.registry.fitting(tracked))
        if is_step and migrations.is_old(tracked):
            migrations.to_variables(self.registry, tracked, self._device)
        return tracked

    def restore(self, saved: Tracked, same_code: bool, spared: Collection[Address] = (), final: bool = True) -> Outcome:
        if not migrations.is_old(saved):
            return Restoring(self.changes, self.registry, self._device).restore(saved, self.here(), same_code, spared)
        known = {name: entry for name, entry in saved.items() if name in self.registry.objects}
        (migrations.restore if final else migrations.restore_on_the_way)(self.registry, known, self._device, spared)
        return Outcome()

    def restore_for_scoring(self, saved: Tracked, same_code: bool, in_its_loop: bool) -> None:
        """A patch fits only the loop that saved it. In any other, the weights are all that is restored."""
        if migrations.is_old(saved):
            self.restore(self.registry.fitting(saved), same_code)
        elif in_its_loop:
            self.changes.begin()
            self.restore(saved, same_code)
        else:
            best.load_weights(self.registry, self.registry.fitting(saved))

    def restore_best(self, saved: Tracked, names: Collection[str], spared: Collection[Address] = ()) -> None:
        """Of the objects `names`. A `run.state` stays as it is."""
        names = [name for name in names if not name.startswith(NAMESPACE) and (name,) not in spared]
        if not migrations.is_old(saved):
            best.restore(self.registry, saved, names, self._device)
        else:
            migrations.restore(self.registry, {name: saved[name] for name in names}, self._device, spared)

    def _tensors(self) -> Iterable[Any]:
        for value in self.registry.originals.values():
            yield from value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]

    def own_members(self, shares: list[dict[str, Any]], merges: bool, alike: bool) -> dict[str, Any]:
        """The saved states of this rank's members. With `merges`, of those that another number of ranks has saved."""
        rank = self._ranks.rank
        own = dict(unpack(shares[rank if rank < len(shares) else 0]["own"], self._device))
        own.setdefault("rounded_scale", len(shares) == 1)
        if not merges or len(shares) == self._ranks.world_size:
            return own
        everyone = [unpack(share["own"], self._device) for share in shares]
        for name, member in self._members.items():
            if hasattr(member, "merged") and name in own:
                own[name] = member.merged([each[name] for each in everyone])
        if not alike:  # Rank 0 takes the sums of the ranks that are gone, and new ones have none.
            gone = everyone[self._ranks.world_size :] if rank == 0 else []
            own["means"] = total([own["means"] if rank < len(shares) else {}, *(each["means"] for each in gone)])
        return own

    def restore_members(self, saved: dict[str, Any]) -> None:
        for name, member in self._members.items():
            member.load_state_dict(saved.get(name, {}))
