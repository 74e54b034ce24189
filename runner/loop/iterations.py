"""What `run.epochs`, `run.steps` and `run.enumerate` return."""

import sys
from collections.abc import Generator
from typing import Any, TypeVar

from runner.loop.feeds import Feed
from runner.loop.frames import is_for_statement
from runner.loop.stack import Stack

Item = TypeVar("Item")


class Iterations(Generator[Item, None, None]):
    """Each `for` gets a generator that only it holds, so a `break` is seen at once, even while a bar holds this."""

    def __init__(self, stack: Stack, unit: str, feed: Feed) -> None:
        self._stack, self._unit, self._feed = stack, unit, feed
        self._by_hand: Generator[Item, None, None] | None = None

    def __len__(self) -> int:
        if (length := self._feed.length()) is None:
            raise TypeError("This loop has no length, as its IterableDataset has none")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Generator[Item, None, None]:
        is_wrapped = not is_for_statement(sys._getframe(1))
        return self._by_hand or self._stack.iterations(self._unit, self._feed, self._left, is_wrapped)

    def _left(self, count: int) -> None:
        """Another `for` over this goes on where the last one ended, as over any iterator."""
        self._feed = self._feed.rest(count)

    def send(self, value: None) -> Item:
        self._by_hand = iter(self)  # type: ignore[assignment]
        return next(iter(self))

    def throw(self, *error: Any) -> Item:  # type: ignore[override]
        return self.__iter__().throw(*error)
