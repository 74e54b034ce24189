"""`python -m runner report`: one HTML page, as a file that works offline, or served and kept current."""

import argparse
from pathlib import Path

from runner.cli.writing import check_output, require_extra, write_output
from runner.errors import RunnerError, require_integer
from runner.mirror.address import is_mirrored
from runner.mirror.copies import records_and_media
from runner.results.listing import format_size
from runner.results.ranking import add_ranking, count
from runner.results.selection import add_selection, nothing_found, select
from runner.results.tables import printable

_LIBRARIES = ("plotly", "orjson", "scipy")


def _serve(args: argparse.Namespace) -> int:
    for path in filter(is_mirrored, args.paths):
        raise RunnerError(printable(f"--serve follows folders, and {path} is a mirror. Leave it out to get a file."))
    if not 0 <= (args.port or 0) < 2**16:
        raise RunnerError(f"--port needs a number up to 65535, not {args.port}")
    require_extra("--serve", *_LIBRARIES, "starlette", "uvicorn")

    from runner.results.report import server
    from runner.results.report.updates import Updates

    with server.listen(args.port or 0) as listening:
        server.serve(Updates(args), listening)
    return 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner report", description="Write or serve one self-contained page of tables and charts."
    )
    add_selection(parser)
    add_ranking(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output", type=Path, default=Path("report.html"), metavar="FILE.html")
    where.add_argument("--serve", action="store_true", help="serve the page on this machine, and keep it current")
    parser.add_argument("--port", type=int, help="for --serve (default: any free one)")
    parser.add_argument(
        "--curve", action="append", default=[], metavar="NAME", help="draw only this metric; may be repeated"
    )
    parser.add_argument(
        "--top", type=int, default=100, help="how many groups of each experiment get curves (default: 100)"
    )
    parser.add_argument("--x", metavar="KEY", help="a logged name to draw the metrics against (default: the step)")
    args = parser.parse_intermixed_args(argv)

    require_integer("--top", args.top, 1)
    if args.serve:
        return _serve(args)
    if args.port is not None:
        raise RunnerError("--port is for a page that is served. Add --serve.")
    output = check_output(args.output, ".html", ".htm")
    require_extra("The report", *_LIBRARIES)
    runs = select(args.paths, args.where, records_and_media, queued=True)
    if not runs:
        raise RunnerError(nothing_found(args.paths, bool(args.where)))

    from runner.results.report.contents import Contents
    from runner.results.report.page import render

    data = Contents(args).of(runs)
    for fault in data["faults"]:
        raise RunnerError(fault)
    page = render(data).encode()
    write_output(output, page)
    print(printable(f"Wrote {output}: {count(len(runs), 'run')}, {format_size(len(page))}"))
    return 0
