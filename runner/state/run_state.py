"""All of a run's state. Every rank captures and restores it together."""

from typing import Any

import torch

from runner.outputs.history import History
from runner.outputs.means import Means
from runner.process.ranks import Ranks
from runner.state import rank_differences
from runner.state.decoding import unpack
from runner.state.encoding import pack
from runner.state.members import GlobalGenerators, Member, Wrappers
from runner.state.rank_differences import Tracked
from runner.state.registry import Registry


class RunState:
    def __init__(self, device: torch.device, ranks: Ranks, loaders: Member, history: History) -> None:
        self.registry = Registry(device)
        self.means = Means()
        self.parallel = Wrappers()
        self.history = history
        self._device, self._ranks = device, ranks
        self._members: dict[str, Member] = {
            "loaders": loaders,
            "means": self.means,
            "broadcasts": self.parallel,
            "generators": GlobalGenerators(device),  # Last, since restoring the others may draw.
        }

    def capture(self) -> tuple[Tracked, list[dict[str, Any]]]:
        """The tracked objects, and on rank 0 each rank's share: its members, and where its objects differ."""
        tracked, ranks = self.registry.capture(), self._ranks
        own = pack({name: member.state_dict() for name, member in self._members.items()}, "the loader's state")
        if ranks.world_size == 1:
            return tracked, [{"own": own, "differences": {}}]
        differences = rank_differences.differences(ranks, self.registry, tracked, self.parallel)
        return tracked, [{"own": a, "differences": b} for a, b in zip(ranks.collect(own), differences, strict=True)]

    def own_share(self, tracked: Tracked, shares: list[dict[str, Any]]) -> dict[str, Any]:
        """Makes `tracked` this rank's, and gives the saved states of its members."""
        share = shares[self._ranks.rank if self._ranks.rank < len(shares) else 0]
        rank_differences.lay_over(tracked, share["differences"])
        return dict(unpack(share["own"], self._device))

    def restore_members(self, saved: dict[str, Any]) -> None:
        for name, member in self._members.items():
            member.load_state_dict(saved[name])
