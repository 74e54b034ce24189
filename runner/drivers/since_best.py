"""Whether the loops after a `load_best` train what it gave, as in a rollback, or other weights, as in a new fold."""

from dataclasses import dataclass, field

from runner.drivers.lineage import tracked_parameters
from runner.process.ranks import Ranks
from runner.state.digest import device_digest
from runner.state.registry import Registry


def digests(registry: Registry) -> list[int]:
    return [device_digest(p) for own in tracked_parameters(registry).values() for p in own]


def _trainable(registry: Registry) -> dict[str, list[int]]:
    modules = tracked_parameters(registry)
    return {name: [device_digest(p) for p in own if p.requires_grad] for name, own in modules.items()}


@dataclass
class SinceBest:
    """A resume skips rounds, so a checkpoint holds this. It has rank 0's digests, and so that rank decides."""

    depth: int
    """How many loops were open at the call. Those just inside are watched."""
    known: list[int]
    """The weights just before and after the call, or as the last loop that trained has left them."""
    at_entry: dict[str, list[int]] = field(default_factory=dict)
    is_new: bool | None = None
    """Whether a loop has trained only modules that came to it with other weights. None until one has trained."""

    def enter(self, registry: Registry) -> None:
        self.at_entry = {} if self.is_new else _trainable(registry)

    def look(self, registry: Registry, ranks: Ranks) -> bool:
        """Says whether the open loop has trained."""
        if not self.at_entry:
            return False
        now, known = _trainable(registry), set(self.known)
        moved = [own for name, own in self.at_entry.items() if ranks.rank == 0 and own and now.get(name) != own]
        trains, continues = ranks.most("a loop after run.load_best", bool(moved), any(map(known.issuperset, moved)))
        if trains:
            self.is_new = not continues
        return bool(trains)

    def leave(self, registry: Registry, ranks: Ranks) -> None:
        if self.look(registry, ranks) and not self.is_new:
            self.known = digests(registry)
        self.at_entry = {}
