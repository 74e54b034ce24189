"""The arrays that the loop only reads. A resume builds them again, and must get the same values."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch

from runner.state.digest import digest
from runner.state.graph.baseline import Baseline, Group

_MOST_NAMED = 256

Name = tuple[str, int]
"""The path of an array, and its number among those that are spelt the same."""
Digests = dict[Name, tuple[int, Any]]
"""A long row of arrays has one digest, under the first's name, with the rows that it leaves out."""


def _rows(baseline: Baseline) -> Iterator[tuple[Name, Group, range]]:
    seen = Counter[str]()
    for group in (each for each in baseline.arrays() if not each.is_pinned and not each.in_set):
        every = range(len(group.states))
        for rows in [every] if len(every) > _MOST_NAMED else (every[row : row + 1] for row in every):
            path = baseline.spell(group.first + rows[0])
            path = re.sub(r"\[(\d+)]", lambda key: "[id]" if int(key[1]) in baseline.index else key[0], path)
            seen[path] += 1
            yield (path, seen[path]), group, rows


def _digest(group: Group, rows: range, left_out: Container[int]) -> int:
    states = [group.states[row][1] for row in rows if row not in left_out and group.states[row] is not None]
    small = np.frombuffer(b"".join(each for each in states if type(each) is bytes), np.uint8)
    return digest([small, [each for each in states if type(each) is not bytes]])


def digests(baseline: Baseline, changed: Container[int]) -> Digests:
    """Of the values that they had when the loop began. `changed` are the nodes that are saved instead."""
    found: Digests = {}
    for name, group, rows in _rows(baseline):
        left_out = [row for row in rows if group.first + row in changed or group.layouts[row].strides is None]
        if len(left_out) < len(rows):
            stored = torch.tensor(left_out, device="cpu") if left_out else None
            found[name] = _digest(group, rows, set(left_out)), stored
    return found


def differing(baseline: Baseline, saved: Digests) -> dict[str, list[Any]]:
    """Those that today's code has built with other values, by name."""
    found: dict[str, list[Any]] = {}
    for name, group, rows in _rows(baseline):
        was, left_out = saved.get(name, (None, None))
        is_compared = was is not None and any(group.states[row] and group.states[row][1] is not None for row in rows)
        if is_compared and was != _digest(group, rows, set(() if left_out is None else left_out.tolist())):
            found.setdefault(name[0], []).extend(group.objects[rows.start : rows.stop])
    return found
