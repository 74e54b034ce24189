"""Which card each rank has. NCCL adds up in an order that follows the cards, so a race must not decide it."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from runner.device.nvml import Card

Gather = Callable[[Any], list[Any]]
"""Every rank's value, in the order of the ranks."""


class Peers(NamedTuple):
    rank: int
    gather: Gather
    before: int | None
    """The card that this rank had when the run began, if that can change its bits."""

    def in_order(self, taken: Card, offered: Sequence[Card]) -> Card:
        """Ranks that chose among the same cards deal them again: the lowest to the first."""
        offer = socket.gethostname(), sorted(card.uuid for card in offered)
        alike = {rank: index for rank, (other, index) in enumerate(self.gather((offer, taken.index))) if other == offer}
        index = dict(zip(alike, sorted(alike.values()), strict=True))[self.rank]
        return next(card for card in offered if card.index == index)


def describe(index: int | None, gather: Gather) -> list[list[int | None]]:
    """For each rank, the number of its machine and that of its card."""
    places = gather((socket.gethostname(), index))
    machines = list(dict.fromkeys(machine for machine, _ in places))
    return [[machines.index(machine), card] for machine, card in places]


def that_matters(hardware: dict[str, Any] | None, is_elastic: bool, world_size: int) -> list[list[int]] | None:
    """A run's recorded layout. A sum of two has one order, and microbatches keep their own."""
    layout = (hardware or {}).get("layout") or []
    return layout if len(layout) == world_size > 2 and not is_elastic else None
