"""Tables for a terminal, a pipe, a spreadsheet and Markdown. A user's text stays text in each."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TextIO

from runner.files import strict

_GAP = "  "
_NARROWEST = 12
_STYLES = {
    "running": "cyan",
    "finished": "green",
    "stopped": "yellow",
    "paused": "blue",
    "failed": "red",
    "died": "red",
}


def status_style(marked: str) -> str:
    """A run that has become NaN is no success, whatever its status."""
    return "red" if marked.endswith("!") else _STYLES.get(marked.rstrip("*"), "none")


def printable(text: str) -> str:
    """`text` on one line, with control codes and direction marks spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """The same for text of several lines, which keeps its tabs too."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.rstrip("\n").split("\n"))


def spell(value: Any) -> str:
    """A config value in full. Rounding would make two different settings look the same."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def cell(value: Any) -> str:
    """A measured value, rounded for reading. None is an empty cell."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.5g}"
    if isinstance(value, dict):
        return printable(" ".join(f"{key}={cell(item)}" for key, item in value.items()))
    return "" if value is None else printable(spell(value))


def fingerprint(value: Any) -> str:
    """Equal for values that give the same run: 1, 1.0, "1" and true all differ, and NaN equals itself."""
    return json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict | list) else repr(value)


def differing(params: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same throughout, or that some lack, in order of appearance."""

    def differs(key: str) -> bool:
        first = fingerprint(params[0].get(key))
        return any(key not in each or fingerprint(each[key]) != first for each in params)

    return [key for key in dict.fromkeys(key for each in params for key in each) if differs(key)]


def _blocks(widths: list[int], room: int) -> Iterator[dict[int, int]]:
    """The columns and widths of each part of a table. Parts repeat the first column."""
    first = {0: min(widths[0], max(2, room // 2))}
    blocks = [dict(first)]
    for column, width in enumerate(widths[1:], 1):
        used = sum(min(each, _NARROWEST) + len(_GAP) for each in blocks[-1].values())
        if len(blocks[-1]) > 1 and used + min(width, _NARROWEST) > room:
            blocks.append(dict(first))
        blocks[-1][column] = width
    for block in blocks:
        block[0] = widths[0]
        spare = room - len(_GAP) * (len(block) - 1)
        limit = room
        while limit > 2 and sum(min(width, limit) for width in block.values()) > spare:
            limit -= 1
        yield {column: min(width, limit) for column, width in block.items()}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], file: TextIO | None = None) -> None:
    """Prints values through `cell`. On a terminal, long cells wrap; in a pipe, each row is one line."""
    # rich's own Table measures and renders cell by cell, which takes seconds for a thousand runs.
    from rich.cells import cell_len, chop_cells

    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    table = [
        [cell(value).encode(encoding, "backslashreplace").decode(encoding) for value in row] for row in (headers, *rows)
    ]

    def measure(text: str) -> int:
        return len(text) if text.isascii() else cell_len(text)

    def pad(text: str, width: int) -> str:
        return text + " " * (width - measure(text))

    widths = [max(1, *map(measure, column)) for column in zip(*table, strict=True)]
    if not file.isatty():
        file.writelines(_GAP.join(map(pad, row, widths)).rstrip() + "\n" for row in table)
        return

    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    console = Console(file=file)
    segments: list[Segment] = []
    for block in _blocks(widths, console.width):
        if segments:
            segments.append(Segment.line())
        for row in table:
            colour = {c: status_style(row[c]) for c in block if headers[c] == "status"}
            styles = [Style.parse("bold" if row is table[0] else colour.get(c, "none")) for c in block]
            wrapped = [[row[c]] if measure(row[c]) <= w else chop_cells(row[c], w) for c, w in block.items()]
            for line in zip_longest(*wrapped, fillvalue=""):
                texts = [pad(text, width) + _GAP for text, width in zip(line, block.values(), strict=True)]
                texts[-1] = texts[-1].rstrip() + "\n"
                segments += map(Segment, texts, styles)
    console.print(Segments(segments), crop=False)


def print_columns(columns: Mapping[str, Sequence[Any]]) -> None:
    print_table(list(columns), zip(*columns.values(), strict=True))


def print_json(value: Any) -> None:
    print(json.dumps(strict(value), allow_nan=False, default=str))


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers in full, and an apostrophe before text that a spreadsheet would run as a formula."""

    def field(value: Any) -> str:
        text = "" if value is None else printable(spell(strict(value)))
        is_text = isinstance(strict(value), str)
        return f"'{text}" if is_text and text.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(field, row) for row in (headers, *rows))


def print_markdown(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def line(row: Sequence[Any]) -> str:
        # An underscore inside a word, as in val_acc, is no markup and reads better bare.
        markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
        return "| " + " | ".join(re.sub(markup, r"\\\g<0>", cell(value)) for value in row) + " |"

    print(line(headers), line(["---"] * len(headers)), *map(line, rows), sep="\n")
