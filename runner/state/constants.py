"""The arrays that the loop only reads. A resume builds them again, and must get the same values."""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch

from runner.state.digest import digest
from runner.state.graph.baseline import Baseline, Group

_MOST_NAMED = 256

Digests = dict[str, tuple[int, Any]]
"""By an array's name, its digest. A long row of arrays has one, under the first's name, with those it leaves out."""


def _runs(baseline: Baseline) -> Iterator[tuple[Group, range]]:
    for group in (each for each in baseline.arrays() if not each.is_pinned and not each.in_set):
        rows = range(len(group.marks))
        yield from [(group, rows)] if len(rows) > _MOST_NAMED else ((group, rows[row : row + 1]) for row in rows)


def _digest(group: Group, rows: range, left_out: Container[int]) -> int:
    marks = [group.marks[row][1] for row in rows if row not in left_out and group.marks[row] is not None]
    small = np.frombuffer(b"".join(each for each in marks if type(each) is bytes), np.uint8)
    return digest([small, [each for each in marks if type(each) is not bytes]])


def digests(baseline: Baseline, changed: Container[int]) -> Digests:
    """Of the values that they had when the loop began. `changed` are the nodes that are saved instead."""
    found: Digests = {}
    for group, rows in _runs(baseline):
        left_out = [row for row in rows if group.first + row in changed or group.layouts[row].strides is None]
        if len(left_out) < len(rows):
            stored = torch.tensor(left_out, device="cpu") if left_out else None
            found[baseline.spell(group.first + rows[0])] = _digest(group, rows, set(left_out)), stored
    return found


def differing(baseline: Baseline, saved: Digests) -> dict[str, list[Any]]:
    """Those that today's code has built with other values, by name."""
    found = {}
    for group, rows in _runs(baseline):
        was, left_out = saved.get(name := baseline.spell(group.first + rows[0]), (None, None))
        is_compared = was is not None and any(group.marks[row] and group.marks[row][1] is not None for row in rows)
        if is_compared and was != _digest(group, rows, set(() if left_out is None else left_out.tolist())):
            found[name] = group.objects[rows.start : rows.stop]
    return found
