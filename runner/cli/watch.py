"""`python -m runner watch`: follows queued, running and ended runs."""

import argparse
import io
import os
import select
import sys
import time

from runner.results.live.board import Board
from runner.results.live.following import Following
from runner.results.live.lines import Lines, describe
from runner.results.selection import add_selection, add_status, nothing_found

_PAUSE = 1.0


def _print_lines(following: Following, board: Board, when_empty: str) -> None:
    """Until the reader has gone."""
    lines, noted, reader = Lines(), set[str](), select.poll()
    reader.register(sys.stdout, 0)

    def show() -> None:
        runs = following.runs
        for note in (note for note in (*following.notes, *[when_empty] * (not runs)) if note not in noted):
            noted.add(note)
            print(note, file=sys.stderr)
        rows = dict(zip((run.dir for run in runs), board.labelled(runs, runs), strict=True))
        news = [(row, "no longer queued" if row.status == "queued" else "no longer listed") for row in lines.gone(rows)]
        for row, text in news + [(row, describe(row)) for folder, row in rows.items() if lines.is_due(folder, row)]:
            print(f"{time.strftime('%H:%M:%S')} {row.run} {row.setting}: {text}")
        sys.stdout.flush()

    show()
    while not reader.poll(following.seconds_to_wait * 1000):
        with following.looking():
            show()


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner watch", description="Follow runs: a live table on a terminal, and plain lines in a pipe."
    )
    add_selection(parser)
    add_status(parser)
    parser.add_argument("--curve", metavar="NAME", help="the metric to draw and to put first (default: the monitor)")
    args = parser.parse_intermixed_args(argv)

    following, board = Following(args.paths, args.where, _PAUSE), Board(args.curve)
    with following.looking():  # Before the screen is taken, so that an error stays in view.
        when_empty = f"{nothing_found(args.paths, bool(args.where))} Waiting for some."
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from runner.results.live.screen import Screen

        Screen(following, board, when_empty).run()
    else:
        _print_lines(following, board, when_empty)
    return 0
