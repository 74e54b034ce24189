"""`python -m runner compare`: finished runs grouped over seeds, best first."""

import argparse
import sys

from runner.cli.writing import require_extra
from runner.results.comparison import compare
from runner.results.latex import tabular
from runner.results.ranking import add_ranking
from runner.results.selection import add_selection, nothing_found, select
from runner.results.tables import print_csv, print_json, print_markdown, print_table


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner compare", description="Group finished runs over seeds or other keys, and rank the groups."
    )
    add_selection(parser)
    add_ranking(parser, "; A,B adds B as a column")
    parser.add_argument("--baseline", metavar="RUN", help="test each group's difference from the group of this run")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--markdown", action="store_true", help="print a Markdown table")
    formats.add_argument("--latex", action="store_true", help="print a tabular for booktabs")
    args = parser.parse_intermixed_args(argv)

    if args.baseline is not None:
        require_extra("--baseline", "scipy")
    runs = select(args.paths, args.where)
    comparison = compare(runs, args)
    ranking, columns = comparison.ranking, comparison.table(for_people=not (args.json or args.csv))
    headers, rows = list(columns), list(zip(*columns.values(), strict=True))
    if args.json:
        print_json(
            [
                dict(zip(headers, row, strict=True))
                | {"metric": group.metric, "mode": group.mode, "from": group.origin}
                | {"params": group.params, "runs": [run.place for run in group.runs]}
                for group, row in zip(ranking.groups, rows, strict=True)
            ]
        )
    elif args.csv:
        print_csv(headers, rows)
    elif rows and args.latex:
        print(tabular(comparison))
    elif rows:
        (print_markdown if args.markdown else print_table)(headers, rows)
    if not runs:
        print(nothing_found(args.paths, bool(args.where)), file=sys.stderr)
    for note in ranking.notes:
        print(note, file=sys.stderr if args.json or args.csv or args.markdown or args.latex else sys.stdout)
    return 0
