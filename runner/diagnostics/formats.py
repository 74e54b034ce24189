"""Sizes, numbers and tables as text."""

import numbers
from collections.abc import Sequence
from typing import SupportsFloat

from runner.errors import require_integer

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def format_bytes(size: float | None) -> str:
    """A size in binary units, such as `1.5 GiB`. An unknown one is `-`."""
    if size is None:
        return "-"
    if abs(size) < 1023.5:
        return f"{size:.0f} B"
    for unit in _UNITS:
        size /= 1024
        if abs(round(size, 1)) < 1024 or unit == _UNITS[-1]:
            break
    return f"{size:.1f} {unit}"


def format_number(value: SupportsFloat | None, width: int = 9) -> str:
    """`value` in exactly `width` characters, with as many of its first six digits as fit."""
    require_integer("width", width, 7)  # The least that holds every float: -1e-300.
    if value is None:
        return "-".rjust(width)
    if isinstance(value, numbers.Integral) and len(text := str(int(value))) <= width:
        return text.rjust(width)
    number = float(value)
    texts = (f"{number:.{digits}g}" for digits in range(6, 0, -1))
    return next(text for text in texts if len(text) <= width).rjust(width)


def format_table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Columns of text: the first `left` are aligned to the left, the others to the right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(c.ljust(widths[i]) if i < left else c.rjust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in cells
    )
