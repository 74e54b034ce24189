"""`python -m runner plot`: one metric's curves, as a figure for a paper."""

import argparse
import sys
from pathlib import Path

from runner.cli.writing import check_output, require_extra, write_output
from runner.errors import RunnerError, require_integer
from runner.results.ranking import add_ranking, count
from runner.results.selection import add_selection, nothing_found, select
from runner.results.tables import printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner plot", description="Draw each group's mean, in a band from its lowest run to its highest."
    )
    parser.add_argument("curve", metavar="METRIC", help="a logged name")
    add_selection(parser)
    add_ranking(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .pdf, .svg or .png file")
    parser.add_argument("--x", metavar="KEY", help="a logged name for the horizontal axis (default: the step)")
    parser.add_argument("--top", type=int, default=10, help="how many groups to draw, best first (default: 10)")
    parser.add_argument("--log", action="store_true", help="a log scale for the metric")
    args = parser.parse_intermixed_args(argv)

    require_integer("--top", args.top, 1)
    output = check_output(args.output, ".pdf", ".svg", ".png")
    require_extra("plot", "matplotlib", "orjson")
    if not (runs := select(args.paths, args.where)):
        raise RunnerError(nothing_found(args.paths, bool(args.where)))

    from runner.results.report.figure import draw

    unpaused = [run for run in runs if run.status != "paused"]
    figure = draw(runs if args.where or not unpaused else unpaused, args, output.suffix.lower()[1:])
    write_output(output, figure.content)
    for note in figure.notes:
        print(printable(note), file=sys.stderr)
    print(printable(f"Wrote {output}: {count(figure.curves, 'curve')}"))
    return 0
