"""The page's tables, as columns of text with the order in which they sort."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from runner.results import listing
from runner.results.live.board import Row, pace_of, share_done
from runner.results.ranking import Ranking
from runner.results.scores import number, result_scores
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable

Column = dict[str, Any]
_NUMBER = re.compile(r"((?:(?<![\w.])-)?\d+(?:\.\d*)?(?:e[-+]?\d+)?|(?<!\w)-?inf(?!\w))")


@lru_cache(maxsize=1 << 14)
def _in_natural_order(text: str) -> tuple[Any, ...]:
    """The numbers in a text count by their size, so `lr=1e-05` comes before `lr=0.01`, and `[8,8]` before `[16,8]`."""
    return tuple(float(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(text)))


def column(name: str, values: Sequence[Any], by: Sequence[Any] | None = None, only: str = "") -> Column:
    """`only` is the kind of screen that shows it, `wide` or `narrow`. Numbers sort before text, and blanks last."""

    def key(value: Any) -> tuple[Any, ...] | None:
        if (size := number(value)) is not None:
            return None if math.isnan(size) else ("", size, "")
        return None if not (text := cell(value)) else (text,) if name in ("run", "parent") else _in_natural_order(text)

    keys = [key(value) for value in (values if by is None else by)]
    places = {each: place for place, each in enumerate(sorted({each for each in keys if each}))}
    order = [places[each] if each else None for each in keys]
    return {"name": printable(name), "cells": [cell(value) for value in values], "order": order, "only": only}


def _status(runs: Sequence[StoredRun]) -> Column:
    """A mark after a green word is easily missed, so NaN is spelt out."""
    marked = map(listing.marked_status, runs)
    kinds = ["diverged" if listing.has_diverged(run) else printable(run.status) for run in runs]
    return column("status", [each.replace(listing.NONFINITE_MARK, ", not finite") for each in marked]) | {
        "kinds": kinds
    }


def ranking_table(ranking: Ranking, labels: Sequence[str], more: Mapping[str, list[Any]]) -> list[Column]:
    table, seen, places = ranking.table(), Counter[tuple[str, str | None]](), []
    for group in ranking.groups:
        seen[group.metric, group.mode] += 1
        places.append(seen[group.metric, group.mode] if group.mode else None)
    if len(set(table["name"])) == 1:
        del table["name"]
    columns = [column("#", places), column("mean", table.pop("mean"))]
    if any(each is not None for each in table["std"]):
        spreads = table.pop("std")
        brief = [each if each is None else f"{each:.2g}" for each in spreads]
        columns += [
            column("std", spreads, only="wide"),
            column("std", brief, only="narrow"),
            column("n", table.pop("n")),
        ]
    else:
        del table["std"], table["min"], table["max"]
    wide = [column(name, each, only="wide") for name, each in {**table, **more}.items()]
    return [*columns, column("setting", labels, only="narrow"), *wide]


def runs_table(runs: Sequence[StoredRun], labels: Sequence[str], sizes: Sequence[int]) -> list[Column]:
    facts, table, scores = [listing.facts(run) for run in runs], listing.table(runs, sizes), result_scores(runs)
    if len(set(table["name"])) == 1:
        del table["name"]
    score = next((name for name in table if name == "result" or name.startswith("best")), None)
    orders: Mapping[str, Sequence[Any]] = {
        "result": [run.result if score is None else score for run, score in zip(runs, scores, strict=True)],
        "best": [each["best"] for each in facts],
        "progress": [each["step"] for each in facts],
        "size": sizes,
    }
    columns = []
    for name, values in table.items():
        if name == "age":  # A page is read later than it is written.
            seconds = [each["seconds"] for each in facts]
            columns.append(column("run time", list(map(listing.format_duration, seconds)), seconds, "wide"))
        elif name == "status":
            columns.append(_status(runs))
        else:
            columns.append(column(name, values, orders.get(name), "" if name == score else "wide"))
    return [*columns, column("setting", labels, only="narrow")]


def trouble_table(runs: Sequence[StoredRun], labels: Sequence[str]) -> list[Column]:
    steps = [run.record.step for run in runs]
    return [
        column("run", [run.id[:8] for run in runs], only="wide"),
        _status(runs),
        column("setting", labels),
        column("progress", [listing.format_progress(run) for run in runs], steps, "wide"),
        column("why", [listing.trouble(run) for run in runs]),
    ]


def under_way_table(runs: Sequence[StoredRun], rows: Sequence[Row]) -> list[Column]:
    """The rows of `watch`. A column that is empty throughout is left out."""
    paces = list(map(pace_of, runs))
    columns = [
        column("run", [row.run for row in rows], only="wide"),
        _status(runs),
        column("setting", [row.setting for row in rows]),
        column("progress", [row.progress for row in rows], list(map(share_done, runs))),
        column("speed", [row.speed for row in rows], [each.get("steps_per_second") for each in paces], "wide"),
        column("left", [row.left for row in rows], [each.get("seconds_left") for each in paces]),
        column("card", [row.card for row in rows], only="wide"),
        column("latest", [row.metrics for row in rows]),
    ]
    return [each for each in columns if any(each["cells"])]
