"""Rows as a table of a given width: a line for each if that fits, and else two."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from runner.results.live.board import Row
from runner.results.tables import status_style

Line = list[Segment]
_GAP = 2
_ELASTIC = {"setting": 16, "metrics": 20}
"""The columns that can be cut, and the room that they need."""
_ONE_LINE: list[tuple[str, ...]] = [Row._fields]
_TWO_LINES: list[tuple[str, ...]] = [Row._fields[:2] + Row._fields[3:7], ("setting", "curve", "metrics")]
_FIRST_TO_GO = ("card", "curve", "speed", "run")
_HEADINGS = Row(*Row._fields)


def fit(text: str, width: int) -> str:
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, max(width - 1, 0)) + "…"


def _fit_values(text: str, width: int) -> str:
    """A number that is cut short would read as another one."""
    if cell_len(text) <= width:
        return fit(text, width)
    return fit(re.sub(r"(?<==)[^\s=]*$", "", set_cell_size(text, width - 1)) + "…", width)


def _needed(names: Sequence[str], wanted: dict[str, int]) -> int:
    return sum(min(wanted[name], _ELASTIC.get(name, wanted[name])) + _GAP for name in names if name in wanted) - _GAP


def _widths(names: Sequence[str], wanted: dict[str, int], room: int) -> dict[str, int]:
    """The settings get up to half of what the fixed columns leave, or all that the metrics do not need."""
    for name in _FIRST_TO_GO:
        names = [each for each in names if each != name] if _needed(names, wanted) > room else names
    widths = {name: wanted[name] for name in names if name in wanted}
    spare = room - _GAP * (len(widths) - 1) - sum(width for name, width in widths.items() if name not in _ELASTIC)
    if "setting" in widths:
        widths["setting"] = max(min(widths["setting"], max(spare // 2, spare - widths.get("metrics", 0))), 1)
    if "metrics" in widths:
        widths["metrics"] = max(min(widths["metrics"], spare - widths.get("setting", 0)), 1)
    return widths


def table(rows: Sequence[Row], width: int) -> list[list[Line]]:
    """The lines of the heading, and then those of each row. A column that is empty throughout is left out."""
    columns = zip(Row._fields, zip(*rows, strict=True), strict=False)
    wanted = {name: max(len(name), *map(cell_len, texts)) for name, texts in columns if any(texts)}
    shape = _ONE_LINE if _needed(Row._fields, wanted) <= width else _TWO_LINES
    plans = [(_GAP * n, _widths(names, wanted, width - _GAP * n)) for n, names in enumerate(shape)]

    def line(row: Row, indent: int, widths: dict[str, int]) -> Line:
        styles = {"status": status_style(row.status), "curve": "cyan"}
        segments = [Segment(" " * indent)]
        for name, size in widths.items():
            style = "bold" if row is _HEADINGS else styles.get(name)
            segments.append(
                Segment(_fit_values(getattr(row, name), size) + " " * _GAP, Style.parse(style) if style else None)
            )
        return Segment.adjust_line_length(segments, width, pad=False)

    return [[line(row, *plan) for plan in plans] for row in (_HEADINGS, *rows)] if rows else [[]]


def text_line(text: str, width: int, style: str = "none") -> Line:
    return [Segment(fit(text, width).rstrip(), Style.parse(style))]
