"""Which card to take, given readings and claims. No input or output."""

from collections.abc import Mapping, Sequence

from runner.device.nvml import GIB, Card
from runner.errors import RunnerError
from runner.spelling import GROUP, KEY

Gpus = int | str | Sequence[int | str] | None
Selection = list[int | str] | None


def parse_gpus(gpus: Gpus) -> Selection:
    """The value of `device.gpus` as a list of places and UUID prefixes."""
    if gpus is None:
        return None
    entries = gpus.split(",") if isinstance(gpus, str) else gpus if isinstance(gpus, Sequence) else [gpus]
    texts = [str(entry).strip() for entry in entries]
    if not texts or not all(text.isdecimal() or text.startswith(("GPU-", "MIG-")) for text in texts):
        raise RunnerError(
            f"{KEY}device.gpus cannot be {gpus!r}. Give places among the visible cards, from 0, or UUIDs:\n"
            f"  {KEY}device.gpus=1   '{KEY}device.gpus=[0,2]'   {KEY}device.gpus=GPU-3fa9\n"
            f"  {GROUP}device=cpu uses no card."
        )
    return [int(text) if text.isdecimal() else text for text in texts]


def narrow(cards: list[Card], selection: Selection) -> list[Card]:
    if selection is None:
        return cards
    chosen = {}
    for entry in selection:
        matches = [c for c in cards if (c.index == entry if isinstance(entry, int) else c.uuid.startswith(entry))]
        if len(matches) != 1:
            problem = "matches several cards" if matches else "is not among the visible cards"
            listing = "".join(f"\n  {card.index}  {card.uuid}  {card.name}" for card in cards)
            raise RunnerError(f"GPU {entry} {problem}. Name one of these by its place or UUID:{listing}")
        chosen[matches[0].uuid] = matches[0]
    return list(chosen.values())


def of_model(cards: list[Card], model: str | None, min_free_gb: float) -> list[Card]:
    """The cards of this model that could ever have the room, or all if there is none."""
    return [c for c in cards if c.name == model and (c.total is None or c.total >= min_free_gb * GIB)] or cards


def has_room(card: Card, claims: int, min_free_gb: float) -> bool:
    if card.mode == "prohibited" or (card.mode == "exclusive" and (claims or card.processes)):
        return False
    return card.free is None or card.free >= min_free_gb * GIB


def least_loaded(cards: list[Card], claims: Mapping[str, int], min_free_gb: float = 0) -> Card | None:
    """Of the cards with room: the fewest claims, then the most free memory, then the lowest utilisation."""
    cards = [card for card in cards if has_room(card, claims[card.uuid], min_free_gb)]
    if not cards:
        return None
    fewest = min(claims[card.uuid] for card in cards)
    cards = [card for card in cards if claims[card.uuid] == fewest]
    # Without the margin a few megabytes would always decide, and utilisation never.
    most = max(card.free or 0 for card in cards)
    cards = [card for card in cards if (card.free or 0) > most - GIB]
    return min(cards, key=lambda card: (card.utilization or 0, -(card.free or 0)))


def explain(card: Card, claims: int, among: int) -> str:
    facts = [f"shared with {claims} other run{'s' * (claims > 1)}" if claims else "unclaimed"]
    if card.free is not None:
        facts.append(f"{card.free / GIB:.1f} GiB free")
    if card.utilization is not None:
        facts.append(f"{card.utilization}% busy")
    place = "the only candidate" if among == 1 else f"the least loaded of {among}"
    return f"{card.name}, {place}: {', '.join(facts)}"
