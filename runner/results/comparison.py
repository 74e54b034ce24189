"""The table of `compare`: a ranking, with further metrics and the differences from a baseline."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.errors import RunnerError
from runner.results import scores
from runner.results.listing import headings
from runner.results.ranking import Group, Ranking, rank, unknown_metric
from runner.results.significance import Difference, describe, differences, find_baseline
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable


@dataclass
class Comparison:
    ranking: Ranking
    further: dict[str, list[Group | None]] = field(default_factory=dict)
    """For each metric after the first, the same groups with its values. None where a run lacks it."""
    differences: list[Difference] = field(default_factory=list)

    def _added(self, for_people: bool) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        if self.differences:
            diffs, lows, highs, ps = (
                [getattr(each, key) for each in self.differences] for key in Difference._fields[1:]
            )
            spans = [None if low is None else f"{low:.3g} to {high:.3g}" for low, high in zip(lows, highs, strict=True)]
            columns["diff"] = diffs
            columns |= {"95% interval": spans} if for_people else {"low": lows, "high": highs}
            columns["p"] = [p and cell(float(f"{p:.2g}")) for p in ps] if for_people else ps
            columns["test"] = [each.test for each in self.differences]
        for name, groups in self.further.items():
            columns |= {f"{name} {key}": [g and g.summary[key] for g in groups] for key in ("mean", "std")}
        return columns

    def table(self, for_people: bool) -> dict[str, list[Any]]:
        own, added = self.ranking.table() if for_people else self.ranking.data(), self._added(for_people)
        columns = list(zip(headings(own, added), own.values(), strict=True))
        place = 3 if for_people else len(columns)
        return dict([*columns[:place], *added.items(), *columns[place:]])


def _one_of_each(runs: Sequence[StoredRun]) -> list[StoredRun]:
    return list({run.name: run for run in runs if run.status == "finished"}.values())


def _metrics(runs: Sequence[StoredRun], text: str | None) -> list[str | None]:
    """A name that has a comma itself is one metric."""
    if not text or "," not in text:
        return [text]
    if any(text in scores.logged_names(run) for run in _one_of_each(runs)):
        return [text]
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) or [text]


def _with_values(group: Group, metric: str, reduce: str | None) -> Group | None:
    """A seed that failed counts as NaN here too."""
    finished = [run for run in group.runs if run.status == "finished"]
    chosen = (scores.choose_metric(finished, metric, reduce) if finished else None) or metric
    values = {run: scores.score(run, chosen, reduce) for run in finished}
    found = {run: value for run, value in values.items() if value is not None}
    if len(found) < len(values):
        return None
    mode, _ = scores.direction(list(found.items()), chosen) if found else (None, "")
    label = scores.label(next(iter(found), group.runs[0]), chosen, reduce)
    return replace(group, values=[found.get(run, math.nan) for run in group.runs], metric=label, mode=mode)


def _is_only_recorded(runs: Sequence[StoredRun], metric: str | None) -> bool:
    """Whether it is the result, a key of it or the best score, and so has no logged values to reduce."""
    if not any({metric, f"result.{metric}"} & scores.recorded(run).keys() for run in runs):
        return False
    return metric in ("result", "best") or not any(metric in scores.logged_names(run) for run in _one_of_each(runs))


def compare(runs: Sequence[StoredRun], options: argparse.Namespace) -> Comparison:
    """The first metric decides the order, and the differences are in that one."""
    first, *others = _metrics(runs, options.metric)

    reduce = dict.fromkeys((first, *others), options.reduce)
    if others and options.reduce:
        reduce |= {metric: None for metric in reduce if _is_only_recorded(runs, metric)}
    (ranking,) = rank([runs], argparse.Namespace(**vars(options) | {"metric": first, "reduce": reduce[first]}))
    comparison = Comparison(ranking.by_mean() if options.json or options.csv else ranking)
    groups, notes = comparison.ranking.groups, ranking.notes
    for metric in map(str, others):
        comparison.further[metric] = found = [_with_values(group, metric, reduce[metric]) for group in groups]
        if groups and not any(found):
            raise unknown_metric([run for group in groups for run in group.runs], metric)
        if not all(found):
            notes.append(printable(f"{metric} is left empty for a group in which a run lacks it."))
    if options.baseline is not None:
        if not groups:
            raise RunnerError("--baseline needs finished runs with a score, and there are none.")
        baseline = find_baseline(comparison.ranking, options.baseline)
        comparison.differences = differences(comparison.ranking, baseline)
        notes.append(printable(describe(comparison.differences, baseline)))
    return comparison
