"""What a loop gives to its iterations."""

from collections.abc import Callable, Mapping, MappingView, Sequence
from typing import Any, Protocol, cast

from runner.errors import MisuseError


class Source(Protocol):
    def length(self) -> int | None:
        """How many items there are, if that is known."""

    def open(self) -> None: ...

    def seek(self, count: int) -> int:
        """After a restore to `count`: the count that the feed really stands at."""

    def has(self, count: int) -> bool: ...

    def take(self, count: int) -> Any: ...

    def close(self) -> None: ...


class Feed(Source, Protocol):
    def rest(self, count: int) -> "Feed":
        """What is left after `count` items."""


def as_sequence(items: Any) -> Sequence[Any]:
    """Refuses what a resume could not seek in."""
    kind = type(items).__name__
    if isinstance(items, Mapping | MappingView):
        return list(cast(Any, items))
    if hasattr(items, "__getitem__") and hasattr(items, "__len__") and not hasattr(items, "columns"):
        return cast(Sequence[Any], items)
    if kind in ("DataLoader", "Loader"):
        remedy = 'Make it with run.loader("train", dataset, batch_size), which takes the same arguments.'
    elif "tqdm" in kind:
        remedy = "Put the bar outside, as in tqdm(run.enumerate(train)), or leave it out: the run draws its own."
    else:
        remedy = "Give it a loader from run.loader, or a list. A set has no fixed order: use sorted(items)."
    raise MisuseError(f"run.enumerate cannot go on from the middle of a {kind}.\n  {remedy}")


class Items:
    """The items of a sequence, which may grow while it is read, as under a plain `for`."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def length(self) -> int:
        return len(self.items)

    def open(self) -> None:
        pass

    def seek(self, count: int) -> int:
        return count

    def has(self, count: int) -> bool:
        return count < len(self.items)

    def take(self, count: int) -> Any:
        return self.items[count]

    def close(self) -> None:
        pass

    def rest(self, count: int) -> Feed:
        return Items(self.items[count:])


class Whole:
    """A source that is gone through once."""

    def __init__(self, feed: Source) -> None:
        self._feed = feed
        self.length, self.has = feed.length, feed.has
        self.open, self.seek, self.close = feed.open, feed.seek, feed.close

    def take(self, count: int) -> Any:
        return self._feed.take(count)

    def rest(self, count: int) -> Feed:
        return _Spent(())


class Numbered(Whole):
    """Gives `(i, item)` for each item."""

    def __init__(self, feed: Source, start: int) -> None:
        super().__init__(feed)
        self._start = start

    def take(self, count: int) -> tuple[int, Any]:
        return self._start + count, self._feed.take(count)


class Turns:
    """The iterations of an attached trainer. Only its state tells whether another follows, so `total` is an estimate.

    They set no variable of the experiment's, so a resume need not run the last one again.
    """

    def __init__(self, total: int | None, has_more: Callable[[], bool], moved: Callable[[], None]) -> None:
        """`moved` is called after each restore."""
        self._total, self._has_more, self._moved = total, has_more, moved
        self._known = -1, False

    def length(self) -> int | None:
        return self._total

    def open(self) -> None:
        pass

    def seek(self, count: int) -> int:
        self._known = -1, False
        self._moved()
        return count

    def has(self, count: int) -> bool:
        if self._known[0] != count:  # A trainer may say why it ends, each time that it is asked.
            self._known = count, self._has_more()
        return self._known[1]

    def take(self, count: int) -> None:
        pass

    def close(self) -> None:
        pass

    def rest(self, count: int) -> Feed:
        return self


class _Spent(Items):
    def open(self) -> None:
        raise MisuseError("What run.enumerate returns is one pass, and it is over. Call run.enumerate for each pass.")
