"""`python -m runner compare`: finished runs grouped over seeds, best first."""

import argparse
import sys

from runner.results.ranking import add_ranking, rank
from runner.results.selection import add_selection, nothing_found, select
from runner.results.tables import print_csv, print_json, print_markdown, print_table


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner compare", description="Group finished runs over seeds or other keys, and rank the groups."
    )
    add_selection(parser)
    add_ranking(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    formats.add_argument("--markdown", action="store_true", help="print a Markdown table")
    args = parser.parse_intermixed_args(argv)

    runs = select(args.paths, args.where)
    (ranking,) = rank([runs], args)
    if args.json or args.csv:
        ranking = ranking.by_mean()
    columns = ranking.data() if args.json or args.csv else ranking.table()
    headers, rows = list(columns), list(zip(*columns.values(), strict=True))
    if args.json:
        print_json(
            [
                dict(zip(headers, row, strict=True))
                | {"metric": group.metric, "mode": group.mode, "from": group.origin}
                | {"params": group.params, "runs": [str(run.dir) for run in group.runs]}
                for group, row in zip(ranking.groups, rows, strict=True)
            ]
        )
    elif args.csv:
        print_csv(headers, rows)
    elif rows:
        (print_markdown if args.markdown else print_table)(headers, rows)
    if not runs:
        print(nothing_found(args.paths, bool(args.where)), file=sys.stderr)
    for note in ranking.notes:
        print(note, file=sys.stderr if args.json or args.csv or args.markdown else sys.stdout)
    return 0
