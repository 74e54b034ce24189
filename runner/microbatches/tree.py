"""The one binary tree in which microbatches are summed. A node is the range of the leaves below it."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

Node = tuple[int, int]
T = TypeVar("T")


def _middle(start: int, stop: int) -> int:
    return start + (1 << (stop - start - 1).bit_length() - 1)


@functools.cache
def subtrees(held: range, count: int) -> list[Node]:
    """The largest nodes that lie within `held`, in order. There are at most two for each level."""

    def within(start: int, stop: int) -> list[Node]:
        if held.start <= start and stop <= held.stop:
            return [(start, stop)]
        if stop <= held.start or held.stop <= start:
            return []
        return within(start, _middle(start, stop)) + within(_middle(start, stop), stop)

    return within(0, count)


class Fold(Generic[T]):
    """Takes the sums of neighbouring nodes from left to right, and adds two as soon as they have one parent."""

    def __init__(self, count: int, add: Callable[[T, T], T]) -> None:
        self._count, self._add = count, add
        self.sums: list[tuple[Node, T]] = []

    def push(self, node: Node, value: T) -> None:
        while self.sums:
            (start, _), left = self.sums[-1]
            if subtrees(range(start, node[1]), self._count) != [(start, node[1])]:
                break
            self.sums.pop()
            node, value = (start, node[1]), self._add(left, value)
        self.sums.append((node, value))
