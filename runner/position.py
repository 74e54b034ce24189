"""Where a run is, and which iterations a resume has to run to get back there.

A position is a path of pairs, one for each open loop: which loop of its enclosing iteration it is, and how many
iterations it has completed. `(1, 3, 0, 17)` is in the second top-level loop, in iteration 3, after 17 iterations
of the first loop in that. Less its last number, a path names a loop, and also the code just above that loop.
Paths sort in the order in which a run passes them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Position = tuple[int, ...]
Way = dict[Position, list[int]]
"""For each loop that a resume passes, the counts that it has to stand at, in order."""

_MOST_PHASES = 4


class Ended(NamedTuple):
    """A loop that is over."""

    unit: str
    length: int
    """The iterations that it ran."""
    last: int
    """The iteration that a resume runs again: the last that ran on every rank, or -1. At `length`, there is none."""
    early: bool
    trained: bool = True
    """False for a top-level loop that only scored the weights."""


def way_to(target: Position, ended: Mapping[Position, Ended], births: Iterable[Position]) -> Way:
    """A resume runs the open iterations, those in which something tracked was born, and the last of each loop
    that ended within those: that one gives values to what the code below reads, and repeats a `break`."""
    stops: dict[Position, set[int]] = defaultdict(set)
    for path in (target, *(birth[:-1] for birth in births)):
        for index in range(1, len(path), 2):
            stops[path[:index]].add(path[index])
    for loop in sorted(ended, key=len):
        if len(loop) == 1 or loop[-2] in stops.get(loop[:-2], ()):
            stops[loop].add(max(ended[loop].last, 0))
    # A child run and an evaluation take each phase's outcome as it was stored, and do not work it out again.
    for loop in sorted(loop for loop in ended if len(loop) == 1 and ended[loop].trained)[-_MOST_PHASES:]:
        stops[loop].add(ended[loop].length)
    return {loop: sorted(counts) for loop, counts in stops.items()}


def plural(unit: str) -> str:
    return "batches" if unit == "batch" else f"{unit}s"


def describe(loops: Iterable[Mapping[str, Any]], totals: bool = False) -> str:
    """Open loops, each with its `unit`, `count` and `total`, as in "epoch 3, batch 17"."""
    ends = {True: "{unit} {count}/{total}", False: "{unit} {count}"}
    return ", ".join(ends[totals and loop["total"] is not None].format_map(loop) for loop in loops)
