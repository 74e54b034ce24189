"""What the loader asks about a stream that a library has made, in whole or in part."""

import contextlib
from collections.abc import Iterator
from typing import Any

Swap = tuple[Any, str, Any]
"""An object, one of its attributes, and a value for that."""


@contextlib.contextmanager
def swapped(swaps: list[Swap]) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in swaps]
    try:
        for swap in swaps:
            setattr(*swap)
        yield
    finally:
        for swap in before:
            setattr(*swap)


class Library:
    """A library's view of one stream. Each answer here is that of a library with nothing to tell."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def has_whole_state(self) -> bool:
        """False if `state_dict` is known to leave something out, so that a resume need not try to seek."""
        return True

    def starts_afresh(self) -> bool:
        """Whether it is known that a pass owes nothing to the one before."""
        return False

    def splits_by_rank(self) -> bool:
        return False

    def splits_cleanly(self) -> bool:
        """Whether it is known that the lanes get other shards, so that a row which comes twice is in the data twice."""
        return False

    def repeats_by_design(self) -> bool:
        """Whether several lanes or ranks may give the same row."""
        return False

    def shuffles(self) -> bool:
        return False

    def why_whole(self, lanes: int) -> str:
        """What would choose other rows if the shards were dealt to several lanes, and the remedy. Else nothing."""
        return ""

    def why_slow(self) -> str:
        """Why each lane reads all of some source, after `swaps_for_lanes`. Else nothing."""
        return ""

    def swaps_for_lanes(self, lanes: int, world_size: int, shuffle: bool, run_seed: int) -> list[Swap]:
        """What the lanes' copies are to have in the place of the stream's own."""
        return []

    def prepare_lane(self, number: int, pass_seed: int, shuffle: bool) -> None:
        """Sets a lane's copy to pass `number`. The seed is the same in all lanes, as shards may be shuffled first."""

    def swaps_while_reading(self) -> list[Swap]:
        return []

    def swaps_in_place(self, run_seed: int, pass_seed: int) -> list[Swap]:
        """Without lanes, the user's own object is read. These hold only meanwhile."""
        return []

    def owns_set_epoch(self) -> bool:
        """Whether the stream's `set_epoch` is the library's, and is called by the methods here."""
        return False

    def epochs(self, number: int) -> list[int]:
        """Without lanes: what `set_epochs` takes to begin pass `number`, now and in a resume."""
        return []

    def set_epochs(self, epochs: list[int]) -> None:
        pass

    def before_load(self) -> None:
        """Is called before the stream's `load_state_dict`."""

    def forget_load(self, everywhere: bool) -> None:
        """Keeps a loaded state from being applied again: in the parts that have begun to read, or `everywhere`."""


def epoch_for(taker: Any, number: int) -> int:
    """An epoch that the experiment has set stands, as far as that can be told."""
    epoch: Any = getattr(taker, "epoch", getattr(taker, "_epoch", None))
    return max(int(epoch), number) if hasattr(epoch, "__index__") else number


class OwnEpochs(Library):
    """A stream with a `set_epoch` of its own."""

    def prepare_lane(self, number: int, pass_seed: int, shuffle: bool) -> None:
        self.stream.set_epoch(number)

    def epochs(self, number: int) -> list[int]:
        return [epoch_for(self.stream, number)]

    def set_epochs(self, epochs: list[int]) -> None:
        for epoch in epochs:
            self.stream.set_epoch(epoch)
