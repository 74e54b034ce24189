"""`python -m runner report`: one HTML page that works offline."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from runner.directory.destinations import check_destination
from runner.errors import RunnerError, require_integer
from runner.files import atomic_write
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
    args = parser.parse_intermixed_args(argv)

    require_integer("--top", args.top, 1)
    output = args.output.expanduser()
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise RunnerError(f"-o needs the name of an .html file, not {printable(str(output))}")
    check_destination(output.absolute())
    for name in (name for name in ("plotly", "orjson") if find_spec(name) is None):
        raise RunnerError(f"The report needs {name}.\n  pip install 'exact-runner[report]'")
    runs = select(args.paths, args.where)
    if not runs:
        raise RunnerError(nothing_found(args.paths, bool(args.where)))

    from runner.results.report.page import render

    page = render(runs, args).encode()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output) as file:
            file.write(page)
    except OSError as error:
        raise RunnerError(printable(f"{output} cannot be written: {error.strerror}")) from None
    print(printable(f"Wrote {output}: {count(len(runs), 'run')}, {format_size(len(page))}"))
    return 0
