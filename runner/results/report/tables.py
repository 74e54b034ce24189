"""The page's tables, as columns of text with the order in which they sort, and what a row opens to."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from runner.config.concealing import Concealer
from runner.directory.names import CONFIG
from runner.directory.replacing import standing
from runner.files import retried
from runner.results import listing
from runner.results.ranking import Ranking
from runner.results.report.packing import StringTable
from runner.results.scores import number, result_scores
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable, printable_lines, spell
from runner.results.typed import reproducing_command, resuming_command

Column = dict[str, Any]


def as_number(text: Any) -> Any:
    """A setting is spelt out as text, and still sorts by its size."""
    with contextlib.suppress(TypeError, ValueError):
        return float(text)
    return text


def _column(name: str, values: Sequence[Any], by: Sequence[Any] | None = None, only: str = "") -> Column:
    """`only` is the kind of screen that shows it, `wide` or `narrow`. Numbers sort before text, and blanks last."""

    def key(value: Any) -> tuple[int, Any] | None:
        if (size := number(value)) is not None:
            return None if math.isnan(size) else (0, size)
        return (1, text) if (text := cell(value)) else None

    keys = [key(value) for value in (values if by is None else by)]
    places = {each: place for place, each in enumerate(sorted({each for each in keys if each}))}
    order = [places[each] if each else None for each in keys]
    return {"name": printable(name), "cells": [cell(value) for value in values], "order": order, "only": only}


def ranking_table(ranking: Ranking, labels: Sequence[str]) -> list[Column]:
    table, seen, places = ranking.table(), Counter[tuple[str, str | None]](), []
    for group in ranking.groups:
        seen[group.metric, group.mode] += 1
        places.append(seen[group.metric, group.mode] if group.mode else None)
    if len(set(table["name"])) == 1:
        del table["name"]
    if not any(each is not None for each in table["std"]):
        del table["std"], table["min"], table["max"]
    columns = [_column("#", places), _column("mean", table.pop("mean")), _column("setting", labels, only="narrow")]
    return columns + [_column(name, each, list(map(as_number, each)), "wide") for name, each in table.items()]


def runs_table(runs: Sequence[StoredRun], labels: Sequence[str]) -> list[Column]:
    sizes, facts = [listing.disk_size(run) for run in runs], [listing.facts(run) for run in runs]
    table, scores = listing.table(runs, sizes), result_scores(runs)
    if len(set(table["name"])) == 1:
        del table["name"]
    orders: Mapping[str, Sequence[Any]] = {
        "result": [run.result if score is None else score for run, score in zip(runs, scores, strict=True)],
        "best": [each["best"] for each in facts],
        "progress": [each["step"] for each in facts],
        "size": sizes,
        **{name: table[name] for name in ("run", "parent", "tags", "note") if name in table},
    }
    score = next((name for name in table if name == "result" or name.startswith("best")), None)
    columns = []
    for name, values in table.items():
        if name == "age":  # A page is read later than it is written.
            seconds = [each["seconds"] for each in facts]
            columns.append(_column("run time", list(map(listing.format_duration, seconds)), seconds, "wide"))
        else:
            by = orders.get(name) or list(map(as_number, values))
            columns.append(_column(name, values, by, "" if name in (score, "status") else "wide"))
    return [*columns, _column("setting", labels, only="narrow")]


def trouble(run: StoredRun) -> str:
    """In a line, why the run needs a look. Empty if it does not."""
    error = run.record.error or {}
    ending = {
        "failed": f"{error.get('type')}: {error.get('message')}".strip().partition("\n")[0][:200]
        if error
        else "Failed",
        "stopped": f"Stopped by {listing.stopped_by(run)}" if listing.stopped_by(run) else "Stopped",
        "died": "Its process ended without a word, as after SIGKILL or a node's failure",
        "running": "Still running",
    }
    reasons = [
        ending.get(run.status),
        listing.nonfinite(run) and f"Not finite: {listing.nonfinite(run)}",
        isinstance(run.result, float) and not math.isfinite(run.result) and f"Its result is {run.result}",
        listing.inexact(run) and f"Not exact: {listing.INEXACT}",
    ]
    return printable_lines(". ".join(reason for reason in reasons if isinstance(reason, str) and reason))


def trouble_table(runs: Sequence[StoredRun], labels: Sequence[str]) -> list[Column]:
    steps = [run.record.step for run in runs]
    return [
        _column("run", [run.id[:8] for run in runs], only="wide"),
        _column("status", [listing.marked_status(run) for run in runs]),
        _column("setting", labels),
        _column("progress", [listing.format_progress(run) for run in runs], steps, "wide"),
        _column("why", [trouble(run) for run in runs]),
    ]


def details(run: StoredRun, lines: StringTable) -> list[tuple[str, str, list[int]]]:
    """The title, the kind and the lines of each part."""
    try:
        config = retried((standing(run.dir) / CONFIG).read_bytes).decode(errors="replace")
    except OSError:
        config = ""
    parts = [
        ("State", "text", trouble(run)),
        ("Error", "block", listing.error_text(run)),
        ("Not exact", "text", "\n".join(listing.inexact(run))),
        ("Result", "text", cell(run.result)),
        ("Tags", "text", ", ".join(run.tags)),
        ("Note", "text", run.note),
        ("Folder", "copy", run.place),
        ("Command", "copy", reproducing_command(run)),
        ("Resume", "copy", resuming_command(run)),
        ("Parameters", "block", "\n".join(printable(f"{key}={spell(value)}") for key, value in run.params.items())),
        ("Config", "block", Concealer().yaml(config)),
    ]
    return [
        (title, kind, list(map(lines.add, printable_lines(text).split("\n")))) for title, kind, text in parts if text
    ]
