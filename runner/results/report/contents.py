"""All that a page shows, as data. Asked again, it reads only what has changed."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from runner.results import listing
from runner.results.live.board import UNDER_WAY, Board, tally
from runner.results.ranking import Ranking, count, rank
from runner.results.report import media
from runner.results.report.details import DetailsCache
from runner.results.report.experiment import MOST_CHARTS, Experiment
from runner.results.report.histories import Curves, Histories, not_logged
from runner.results.report.packing import Packer, StringTable
from runner.results.report.tables import trouble_table, under_way_table
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

_URGENCY = ("failed", "died", "running", "finished", "stopped")


class Contents:
    def __init__(self, options: argparse.Namespace) -> None:
        """`options` are those of the command."""
        self._options, self._packer, self._details, self._board = options, Packer(), DetailsCache(), Board()
        # More than are drawn, since some will turn out to be counters.
        self._histories = Histories(0 if options.curve else MOST_CHARTS + 8, options.x)
        self._frames: media.Frames = {}
        self._ranked: tuple[list[Any], list[Ranking]] | None = None

    def _rankings(self, parts: list[list[StoredRun]]) -> list[Ranking]:
        """Of a running run, a ranking says only that it is left out."""
        version = [(r.dir, listing.nonfinite(r)) if r.status == "running" else r for part in parts for r in part]
        if self._ranked is None or self._ranked[0] != version:
            self._ranked = version, rank(parts, self._options)
        return self._ranked[1]

    def _experiments(self, runs: Sequence[StoredRun]) -> list[Experiment]:
        parts, options = defaultdict(list), self._options
        for run in runs:
            parts[str(run.record.exp or run.name)].append(run)
        rankings = zip(parts.items(), self._rankings(list(parts.values())), strict=True)
        experiments = [Experiment(*part, ranking, options.top) for part, ranking in rankings]
        wanted = [(each, options.curve or each.scores) for each in experiments]
        self._histories.read({run: names for each, names in wanted for drawn in each.drawn.values() for run in drawn})
        for each in experiments:
            each.histories = {index: self._histories.of(members) for index, members in each.drawn.items()}
        return experiments

    def of(self, runs: Sequence[StoredRun]) -> dict[str, Any]:
        """Its `faults` are the names in the options that no run has logged."""
        experiments, options, details = self._experiments(runs), self._options, self._details.of(runs)
        self._frames = media.fill([track for each in experiments for track in each.tracks_to_show()], self._frames)
        curves: list[Curves] = []
        charts = [each.charts(options.curve, options.x, curves) for each in experiments]
        (packed, strings), lines = self._packer.pack(curves), StringTable()
        numbers, sizes = {run: n for n, run in enumerate(runs)}, {folder: each.size for folder, each in details.items()}
        sections = [each.data(numbers, sizes, strings) | own for each, own in zip(experiments, charts, strict=True)]
        labels = {run: label for each in experiments for run, label in each.labels.items()}
        about = [
            {
                "key": printable(run.place),
                "id": printable(run.id[:8]),
                "label": labels[run],
                "parts": [(title, kind, list(map(lines.add, text))) for title, kind, text in details[run.dir].parts],
            }
            for run in runs
        ]
        titles = {run: each.title * (len(experiments) > 1) for each in experiments for run in each.runs}
        named = {run: f"{titles[run]} {labels[run]}".strip() or run.name for run in runs}
        troubled = sorted(filter(listing.trouble, runs), key=lambda run: [*_URGENCY, run.status].index(run.status))
        under_way = [run for status in UNDER_WAY for run in runs if run.status == status]
        names = [each.title for each in experiments]
        histories = [history for each in experiments for history in each.histories.values()]
        return {
            "title": (", ".join(names) if len(names) <= 4 else count(len(names), "experiment")) or "No runs yet",
            "summary": f"{count(len(runs), 'run')}: {tally(runs)}" if runs else "",
            "faults": not_logged(histories, options.curve, options.x) if runs else [],
            "troubled": [numbers[run] for run in troubled],
            "trouble": trouble_table(troubled, [named[run] for run in troubled]),
            "underWay": [numbers[run] for run in under_way],
            "progress": under_way_table(under_way, [self._board.row(run, named[run]) for run in under_way]),
            "experiments": sections,
            "runs": about,
            "lines": list(lines.strings),
            "curves": packed,
            "arrays": list(strings.strings),
        }
