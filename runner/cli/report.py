"""`python -m runner report`: one HTML page that works offline."""

import argparse
from pathlib import Path

from runner.cli.writing import check_output, require_extra, write_output
from runner.errors import RunnerError, require_integer
from runner.mirror.copies import records_and_media
from runner.results.listing import format_size
from runner.results.ranking import add_ranking, count
from runner.results.selection import add_selection, nothing_found, select
from runner.results.tables import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner report", description="Write one self-contained page of tables and charts."
    )
    add_selection(parser)
    add_ranking(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html")
    parser.add_argument(
        "--curve", action="append", default=[], metavar="NAME", help="draw only this metric; may be repeated"
    )
    parser.add_argument(
        "--top", type=int, default=100, help="how many groups of each experiment get curves (default: 100)"
    )
    parser.add_argument("--x", metavar="KEY", help="a logged name to draw the metrics against (default: the step)")
    args = parser.parse_intermixed_args(argv)

    require_integer("--top", args.top, 1)
    output = check_output(args.output, ".html", ".htm")
    require_extra("The report", "plotly", "orjson")
    runs = select(args.paths, args.where, records_and_media)
    if not runs:
        raise RunnerError(nothing_found(args.paths, bool(args.where)))

    from runner.results.report.page import render

    page = render(runs, args).encode()
    write_output(output, page)
    print(printable(f"Wrote {output}: {count(len(runs), 'run')}, {format_size(len(page))}"))
    return 0
