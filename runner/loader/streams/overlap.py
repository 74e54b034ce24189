"""Notices that readers which should each have a part of a stream give the same rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runner.loader.encode import checksum

WATCHED_ROWS = 2048
"""How many of a reader's first rows are compared."""
_FEWEST = 8


def fields_of(row: Any) -> Sequence[Any]:
    return list(row.values()) if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]


def is_name(field: Any) -> bool:
    """Whether it is of a kind that tells rows apart, and that an augmentation leaves as it is."""
    return type(field) in (int, str)


def row_checksum(row: Any, counted: bool) -> int:
    """A stream that has not `counted` the lanes may use its own only to seed an augmentation, which hides copies."""
    return checksum(row if counted else list(filter(is_name, fields_of(row))) or row)


def columns(rows: Sequence[Any]) -> list[list[int]]:
    """The checksums of each field of the rows."""
    return [list(map(checksum, column)) for column in zip(*map(fields_of, rows), strict=False)]


def are_copies(readers: Sequence[list[int]]) -> bool:
    """Whether all readers have given the same rows, and more kinds of them than a common header would."""
    kinds = set(readers[0])
    return len(readers) > 1 and len(kinds) >= 4 and all(checksums == readers[0] for checksums in readers)


def shared_rows(readers: Sequence[list[int]]) -> int:
    """How many rows came from several readers, or 0 if the data's own duplicates explain that.

    Those turn up inside each reader too, at a rate that tells how many to expect between readers.
    """
    counts = [Counter(checksums) for checksums in readers]
    inside = sum(times > 1 for each in counts for times in each.values())
    between = sum(times > 1 for times in Counter(value for each in counts for value in each).values())
    return between if between >= len(readers) * (2 * inside + 1) + _FEWEST else 0
