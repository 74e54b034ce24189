"""The report's one file. A user's text is in it only as JSON, which the scripts turn into text nodes."""

import argparse
import base64
import hashlib
import html
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from runner.directory.replacing import standing
from runner.files import strict
from runner.results.ranking import count, rank
from runner.results.report import media
from runner.results.report.experiment import MOST_CHARTS, Experiment
from runner.results.report.histories import Curves, check_logged, read_histories
from runner.results.report.packing import StringTable, pack_curves
from runner.results.report.tables import details, trouble, trouble_table
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

_SCRIPTS = ("elements.js", "tables.js", "choice.js", "plot.js", "curves.js", "parameters.js", "media.js", "page.js")
_URGENCY = ("failed", "died", "finished", "stopped", "running")


def _experiments(runs: Sequence[StoredRun], options: argparse.Namespace) -> list[Experiment]:
    parts = defaultdict(list)
    for run in runs:
        parts[str(run.record.exp or run.name)].append(run)
    rankings = rank(list(parts.values()), options)
    experiments = [Experiment(*part, each, options.top) for part, each in zip(parts.items(), rankings, strict=True)]
    for experiment in experiments:
        # More than are drawn, since some will turn out to be counters.
        wanted, others = (set(options.curve), 0) if options.curve else (experiment.scores, MOST_CHARTS + 8)
        folders = [[standing(run.dir) for run in members] for members in experiment.drawn]
        experiment.histories = read_histories(folders, wanted, others, options.x)
    check_logged([history for each in experiments for history in each.histories], options.curve, options.x)
    return experiments


def _data(runs: Sequence[StoredRun], options: argparse.Namespace) -> dict[str, Any]:
    experiments, numbers = _experiments(runs, options), {run: number for number, run in enumerate(runs)}
    media.fill([track for each in experiments for track in each.tracks_to_show()])
    curves: list[Curves] = []
    sections = [each.data(numbers, options.curve, options.x, curves) for each in experiments]
    packed, arrays = pack_curves(curves)
    labels = {run: label for each in experiments for run, label in each.labels.items()}
    lines = StringTable()
    about = [
        {
            "id": printable(run.id[:8]),
            "label": labels[run],
            "status": printable(run.status),
            "parts": details(run, lines),
        }
        for run in runs
    ]
    titles = {run: each.title * (len(experiments) > 1) for each in experiments for run in each.runs}
    troubled = sorted(filter(trouble, runs), key=lambda run: [*_URGENCY, run.status].index(run.status))
    statuses = ", ".join(f"{n:,} {status}" for status, n in Counter(run.status for run in runs).most_common())
    names = [each.title for each in experiments]
    return {
        "title": ", ".join(names) if len(names) <= 4 else count(len(names), "experiment"),
        "summary": printable(f"{count(len(runs), 'run')}: {statuses} · {time.strftime('%Y-%m-%d %H:%M')}"),
        "troubled": [numbers[run] for run in troubled],
        "trouble": trouble_table(troubled, [f"{titles[run]} {labels[run]}".strip() or run.name for run in troubled]),
        "experiments": sections,
        "runs": about,
        "lines": list(lines.strings),
        "curves": packed,
        "arrays": arrays,
    }


def render(runs: Sequence[StoredRun], options: argparse.Namespace) -> str:
    """`options` are those of the command."""
    data, here = _data(runs, options), files(__package__)
    stored = json.dumps(strict(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    scripts = [
        '"use strict";\n' + "\n".join((here / name).read_text("utf-8") for name in _SCRIPTS),
        # Last, since it takes a second to start, and the tables can be read meanwhile.
        (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    ]
    allowed = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts)
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {allowed}"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(data["title"])}</title><style>{(here / "page.css").read_text("utf-8")}</style></head>
<body><noscript>This report needs JavaScript. It loads nothing from the network.</noscript>
<script type="application/json" id="data">{stored}</script>
{"".join(f"<script>{script}</script>" for script in scripts)}</body></html>
"""
