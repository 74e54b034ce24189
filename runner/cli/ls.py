"""`python -m runner ls`: a line for each run."""

import argparse
import sys

from runner.results.listing import disk_size, explain_marks, facts, remarks, table
from runner.results.selection import add_selection, add_status, nothing_found, select, sort
from runner.results.tables import print_columns, print_json


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m runner ls", description="List runs, oldest first.")
    add_selection(parser)
    add_status(parser)
    parser.add_argument("--sort", metavar="KEY", help="a parameter, or best, result, age, size, step, ...")
    parser.add_argument("--reverse", action="store_true", help="largest or newest first")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    args = parser.parse_intermixed_args(argv)

    runs = select(args.paths, args.where, want=None, queued=True)
    if args.sort:
        runs = sort(runs, args.sort, args.reverse)
    elif args.reverse:
        runs.reverse()
    if args.json:
        print_json([facts(run) | {"size": disk_size(run), "params": run.params} | remarks(run) for run in runs])
    elif runs:
        print_columns(table(runs, [disk_size(run) for run in runs]))
        for line in explain_marks(runs):
            print(line)
    if not runs:
        print(nothing_found(args.paths, bool(args.where)), file=sys.stderr)
    return 0
