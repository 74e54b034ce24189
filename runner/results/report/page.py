"""The report's page. Every piece of a user's text reaches it through `_text`, or as text in a chart."""

import base64
import hashlib
import html
import math
import time
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from runner.directory.aside import standing
from runner.errors import RunnerError, suggest
from runner.results import listing
from runner.results.ranking import Group, Ranking, count, over_seeds
from runner.results.report.charts import Series, draw_curves, draw_sweep
from runner.results.report.curves import BUCKETS, Curve, read_curves
from runner.results.scores import logged_names, number
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, differing, printable

_CHARTS = 24
_POINTS = 400_000
"""For all curves together, at some 14 bytes each: what bounds the size of the page."""
_RESOURCES = {
    "steps_per_second": ("Iterations a second", 1),
    "samples_per_second": ("Samples a second", 1),
    "data_wait": ("Waiting for data, %", 100),
    "cpu_percent": ("CPU, %", 1),
    "memory": ("Memory, MiB", 2**-20),
    "worker_private": ("Workers' private memory, MiB", 2**-20),
    "gpu_utilization": ("GPU, %", 1),
    "gpu_memory": ("GPU memory, MiB", 2**-20),
}
_Charts = dict[tuple[str, str], list[tuple[Series, Curve]]]


def _text(value: Any) -> str:
    return html.escape(cell(value))


def _section(title: str, notes: Sequence[str], body: str) -> str:
    return f"<section><h2>{title}</h2><p>{_text(' '.join(notes))}</p>{body}</section>" if body else ""


def _grid(figures: Sequence[tuple[str, str]]) -> str:
    cards = "".join(f"<figure><figcaption>{_text(title)}</figcaption>{svg}</figure>" for title, svg in figures)
    return cards and f'<div class="grid">{cards}</div>'


def _table(name: str, headers: Sequence[str], rows: Sequence[tuple[Series, Sequence[Any], Any]]) -> str:
    """Each row comes with the values to sort by, where they are not what it shows."""
    lines = []
    for series, values, orders in rows:
        cells = []
        for column, (header, value) in enumerate(zip(headers, values, strict=True)):
            order = number(orders.get(header, value))
            attribute = f' data-order="{order!r}"' if order is not None and math.isfinite(order) else ""
            if header == "status":
                attribute = f' data-status="{_text(value.removesuffix(listing.INEXACT_MARK))}"'
            swatch = "" if column else f'<i style="background:{series.colour}"></i>'
            cells.append(f"<td{attribute}>{swatch}{_text(value)}</td>")
        lines.append(f'<tr data-series="{series.index}">{"".join(cells)}</tr>')
    head = "".join(f"<th><button>{_text(header)}</button></th>" for header in headers)
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{"".join(lines)}</tbody></table>'
    return f'<div class="scroll">{table}</div>' if rows else ""


def _ranking_table(ranking: Ranking, series: Sequence[Series]) -> str:
    headers, rows = ranking.table()
    places: Counter[tuple[str, str]] = Counter()
    lines: list[tuple[Series, list[Any], Any]] = []
    for each, group, row in zip(series, ranking.groups, rows, strict=False):
        places[group.metric, group.mode] += 1
        lines.append((each, [places[group.metric, group.mode], *row], {}))
    return _table("ranking", ["#", *headers], lines)


def _runs_table(series: Sequence[Series]) -> str:
    members = [(each, run) for each in series for run in each.runs]
    sizes = [listing.disk_size(run.dir) for _, run in members]
    headers, rows = listing.table([run for _, run in members], sizes)
    age = headers.index("age")
    headers[age] = "run time"  # A page is read later than it is written.
    lines = []
    for (each, run), size, row in zip(members, sizes, rows, strict=True):
        facts = listing.facts(run)
        row[age] = listing.format_duration(facts["seconds"])
        orders = {"size": size, "run time": facts["seconds"], "progress": facts["step"], "best": facts["best"]}
        lines.append((each, row, orders))
    return _table("runs", headers, lines)


def _inexact_section(runs: Sequence[StoredRun]) -> str:
    items = "".join(
        f"<li><b>{_text(run.id[:8])}</b> {_text(run.name)}: {_text(' '.join(reason.split()))}</li>"
        for run in runs
        for reason in listing.inexact(run)
    )
    note = f"In these runs, marked {listing.INEXACT_MARK} in the table of runs, {listing.INEXACT}."
    return _section("Not exact", [note], items and f'<ul id="inexact">{items}</ul>')


def _collect(series: Sequence[Series], file: str, names: Container[Any], others: int) -> tuple[_Charts, int]:
    """The charts of `names` and of the first `others` metrics, and how many there could be."""
    charts: _Charts = defaultdict(list)
    places: dict[tuple[str, str], int] = {}

    def wanted(unit: str, key: str) -> bool:
        return places.setdefault((key, unit), len(places)) < others or key in names

    for each in series:
        unit = str(each.runs[0].record.get("unit") or "step")
        for key, curve in read_curves([standing(run.dir) / file for run in each.runs], partial(wanted, unit)).items():
            charts[key, unit].append((each, curve))
    return charts, len(places)


def _fit(*sections: _Charts) -> None:
    """Thins the curves further, until together they have no more than `_POINTS`."""
    charts = [chart for section in sections for chart in section.values()]
    curves = [curve for chart in charts for _, curve in chart]
    if sum(c.mean.shape[1] + (c.low.size if c.has_band else 0) for c in curves) > _POINTS:
        buckets = min(BUCKETS, max(10, _POINTS // (3 * len(curves))))
        for chart in charts:
            chart[:] = [(series, curve.thinned(buckets)) for series, curve in chart]


def _sweeps(ranking: Ranking, series: Sequence[Series]) -> list[tuple[list[tuple[Series, Group]], str]]:
    by_name = defaultdict(list)
    for each, group in zip(series, ranking.groups, strict=False):
        by_name[group.runs[0].name].append((each, group))
    sweeps = []
    for groups in by_name.values():
        for key in differing([group.params for _, group in groups]):
            having = [(each, group) for each, group in groups if key in group.params]
            if differing([{key: group.params[key]} for _, group in having]):
                sweeps.append((having, key))
    return sweeps


def _history_sections(series: Sequence[Series], names: Sequence[str], top: int) -> tuple[str, str]:
    monitors = {(each.runs[0].best or {}).get("monitor") for each in series}
    curves, logged = _collect(series[:top], "metrics.jsonl", set(names) or monitors, 0 if names else _CHARTS)
    resources, _ = _collect(series[:top], "system.jsonl", _RESOURCES, 0)
    for name in set(names) - {key for key, _ in curves}:
        known = {key for each in series[:top] for key in logged_names(each.runs[0])} - {"step"}
        raise RunnerError(printable(f"No run logged a number called {name}. {suggest(name, known)}"))
    notes = ["Lines are means over seeds. Bands reach from the lowest value to the highest."]
    if any(each.runs[0].status != "finished" for each in series[:top]):
        notes.append("Unfinished runs are dashed.")
    if any(len(curve.broken) for chart in curves.values() for _, curve in chart):
        notes.append("A cross marks NaN or an infinity.")
    if len(series) > top:
        notes.append(f"Only the first {top} of {len(series)} groups are drawn; --top sets how many.")
    order = sorted(curves, key=lambda chart: chart[0] not in monitors)
    if not names and logged > _CHARTS:
        notes.append(f"{count(logged - _CHARTS, 'more metric')} can be drawn with --curve NAME.")
        order = order[:_CHARTS]
    curves = {chart: curves[chart] for chart in order}
    _fit(curves, resources)
    learning = [(key, draw_curves(chart, unit)) for (key, unit), chart in curves.items()]
    use = [
        (title, draw_curves(chart, unit, scale))
        for name, (title, scale) in _RESOURCES.items()
        for (key, unit), chart in resources.items()
        if key == name
    ]
    return (
        _section("Learning curves", notes, _grid(learning)),
        _section("Resource use", ["Sampled every few seconds while each run trained."], _grid(use)),
    )


def _sweep_section(ranking: Ranking, series: Sequence[Series]) -> str:
    sweeps = _sweeps(ranking, series)
    notes = ["A dot for each run. The grey marks are the best mean at each setting."]
    if len(sweeps) > _CHARTS:
        notes.append(f"Only {_CHARTS} of {len(sweeps)} parameters are drawn; narrow the runs with --where.")
    several = len({group.runs[0].name for group in ranking.groups}) > 1
    figures = []
    for groups, key in sweeps[:_CHARTS]:
        first = groups[0][1]
        prefix = f"{first.runs[0].name}: " if several else ""
        figures.append((f"{prefix}{first.metric} against {key}", draw_sweep(groups, key)))
    return _section("Parameters", notes, _grid(figures))


def render(runs: Sequence[StoredRun], ranking: Ranking, names: Sequence[str], top: int) -> str:
    """The page. `names` limits the learning curves to those metrics, and `top` to that many groups."""
    ranked = {run for group in ranking.groups for run in group.runs}
    members = [group.runs for group in ranking.groups]
    members += over_seeds(run for run in runs if run not in ranked and run.status == "finished")
    members += [[run] for run in runs if run.status != "finished"]
    series = [Series(index, each) for index, each in enumerate(members)]

    learning, resources = _history_sections(series, names, top)
    experiments = list(dict.fromkeys(run.name for run in runs))
    title = _text(", ".join(experiments) if len(experiments) <= 4 else count(len(experiments), "experiment"))
    statuses = ", ".join(f"{n} {status}" for status, n in Counter(run.status for run in runs).most_common())
    style, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    hint = "Click a heading to sort, and a row to pick out its curves."
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head>
<body><header><h1>{title}</h1>
<p>{count(len(runs), "run")}: {_text(statuses)} · {time.strftime("%Y-%m-%d %H:%M")}</p></header>
{_section("Ranking", [*ranking.notes, hint], _ranking_table(ranking, series))}
{_inexact_section(runs)}
{learning}
{_sweep_section(ranking, series)}
{resources}
{_section("Runs", [hint] if ranking.groups else [*ranking.notes, hint], _runs_table(series))}
<script>{script}</script></body></html>
"""
