"""Runs grouped over seeds, best group first."""

import argparse
import contextlib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.directory.aside import standing
from runner.errors import RunnerError, UnreadableError, suggest
from runner.results import scores
from runner.results.listing import INEXACT, headings, inexact, settings, telling_keys
from runner.results.search import load_run
from runner.results.stored_run import StoredRun
from runner.results.tables import differing, fingerprint, printable, spell
from runner.snapshot.imports import RunCode

BETTER = {"max": "higher", "min": "lower"}
_NAMED = 5


def add_ranking(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", help="result (the default), best, a key of the result, or a logged name")
    parser.add_argument(
        "--reduce", choices=("last", "min", "max"), help="which value of a logged metric (default: last)"
    )
    parser.add_argument("--mode", choices=("min", "max"), help="whether lower or higher is better")


def _unseeded(run: StoredRun) -> dict[str, Any]:
    return {key: value for key, value in run.params.items() if key != "seed"}


def lineage(run: StoredRun, depth: int = 0) -> str | None:
    """Where a child run began, in words that are the same for the same recipe under any seed."""
    if not (link := run.record.get("parent")):
        return None
    start = f"step {link.get('step')} of"
    try:
        parent = load_run(run.dir.resolve() / str(link.get("dir")))
    except RunnerError:
        parent = None
    if parent is None or parent.id != link.get("id") or depth > 100:
        return f"{start} {str(link.get('id'))[:8]}"
    params = _unseeded(parent)
    changes = ",".join(f"{key}={spell(params.get(key))}" for key in sorted(differing([params, _unseeded(run)])))
    earlier = lineage(parent, depth + 1)
    return f"{start} {changes or 'the same settings'}" + (f", from {earlier}" if earlier else "")


def over_seeds(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    """Runs that differ in nothing but their seed. A child run never joins a fresh one."""
    groups = defaultdict(list)
    for run in runs:
        params = frozenset((key, fingerprint(value)) for key, value in _unseeded(run).items())
        groups[run.name, params, lineage(run)].append(run)
    return list(groups.values())


@dataclass
class Group:
    runs: list[StoredRun]
    values: list[float]
    metric: str
    mode: str

    @cached_property
    def params(self) -> dict[str, Any]:
        return _unseeded(self.runs[0])

    @cached_property
    def summary(self) -> dict[str, Any]:
        """A seed that diverged makes the mean NaN: leaving it out would flatter the group."""
        values, count = self.values, len(self.values)
        if all(map(math.isfinite, values)):
            mean = statistics.mean(values)
            spread = math.hypot(*(value - mean for value in values))
        else:
            mean, spread = sum(values), math.nan
        sound = [value for value in values if not math.isnan(value)] or [math.nan]
        std = spread / math.sqrt(count - 1) if count > 1 else None
        return {"n": count, "mean": mean, "std": std, "min": min(sound), "max": max(sound)}


@dataclass
class Ranking:
    groups: list[Group]
    notes: list[str]
    """What was ranked by, in which direction and why, and what was left out."""

    @cached_property
    def keys(self) -> list[str]:
        return telling_keys((group.runs[0].name, group.params) for group in self.groups)

    def table(self, raw: bool = False) -> tuple[list[str], list[list[Any]]]:
        """Headers, and a row a group. `raw` leaves parameters as values instead of spelling them out."""
        columns: dict[str, list[Any]] = {"name": [group.runs[0].name for group in self.groups]}
        for key in ("n", "mean", "std", "min", "max"):
            columns[key] = [group.summary[key] for group in self.groups]
        if len({(group.metric, group.mode) for group in self.groups}) > 1:
            columns["metric"] = [group.metric for group in self.groups]
            columns["better"] = [BETTER[group.mode] for group in self.groups]
        if any(origins := [lineage(group.runs[0]) for group in self.groups]):
            columns["from"] = origins
        rows = []
        for group, name, *values in zip(self.groups, *columns.values(), strict=True):
            params = map(group.params.get, self.keys) if raw else settings(group.params, self.keys)
            rows.append([name, *params, *values])
        taken = [*columns, "metric", "mode", "from", "params", "runs"]
        return ["name", *headings(self.keys, taken), *list(columns)[1:]], rows


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _unknown_metric(runs: Sequence[StoredRun], metric: str) -> RunnerError:
    names = {name for run in runs for name in scores.recorded(run)}
    for run in {run.name: run for run in runs}.values():
        names |= scores.logged_names(run)
    return RunnerError(printable(f"No finished run has a number called {metric}. {suggest(metric, names)}"))


def _mixed_code(runs: Sequence[StoredRun]) -> str | None:
    """A note, if two runs of one experiment imported different versions of a file."""
    seen: dict[Path, tuple[str, StoredRun]] = {}
    meanings: dict[str, str] = {}
    for run in runs:
        with contextlib.suppress(OSError, UnreadableError):
            code = RunCode(standing(run.dir))
            for file, digest, _ in code.files.values():
                meaning = meanings.get(digest) or meanings.setdefault(digest, code.meaning(file))
                known, other = seen.setdefault(file, (meaning, run))
                if known != meaning:
                    command = f"python -m runner show {other.id[:8]} {run.id[:8]}"
                    return f"The runs of {run.name} used different versions of {file}. See: {command}"
    return None


def rank(runs: Sequence[StoredRun], metric: str | None, reduce: str | None, mode: str | None) -> Ranking:
    if reduce and metric in (None, "result", "best"):
        raise RunnerError("--reduce picks among the values of a logged metric. Name one with --metric.")
    finished = [run for run in runs if run.status == "finished"]
    # A repeat of the same seed is no new sample, and would shrink the spread.
    newest = {(run.name, run.id, (run.record.get("parent") or {}).get("id")): run for run in finished}
    by_name = defaultdict(list)
    for run in newest.values():
        by_name[run.name].append(run)

    groups: list[Group] = []
    verdicts: dict[str, list[str]] = defaultdict(list)
    for name, members in by_name.items():
        if (chosen := scores.choose_metric(members, metric, reduce)) is None:
            continue
        values = {run: value for run in members if (value := scores.score(run, chosen, reduce)) is not None}
        if not values:
            continue
        way, reason = (mode, "--mode") if mode else scores.direction(list(values.items()), chosen)
        label = chosen if not reduce and chosen in scores.recorded(next(iter(values))) else None
        label = label or f"{reduce or 'last'} {chosen}"
        groups += [Group(each, [values[run] for run in each], label, way) for each in over_seeds(values)]
        verdicts[f"by {label}: {BETTER[way]} is better ({reason})."].append(name)
    if metric and finished and not groups:
        raise _unknown_metric(finished, metric)

    def place(group: Group) -> tuple[str, str, bool, float]:
        mean = group.summary["mean"]
        signed = 0.0 if math.isnan(mean) else -mean if group.mode == "max" else mean
        return group.metric, group.mode, math.isnan(mean), signed

    notes = [
        f"Ranked {', '.join(names) + ' ' if len(verdicts) > 1 else ''}{verdict}" for verdict, names in verdicts.items()
    ]
    notes += filter(None, map(_mixed_code, by_name.values()))
    if marked := [run.id[:8] for group in groups for run in group.runs if inexact(run)]:
        named = ", ".join(marked[:_NAMED]) + (", ..." if len(marked) > _NAMED else "")
        notes.append(f"Not exact: in {count(len(marked), 'ranked run')}, {INEXACT} ({named}). `show` says why.")
    if unfinished := Counter(run.status for run in runs if run.status != "finished"):
        detail = ", ".join(f"{number} {status}" for status, number in sorted(unfinished.items()))
        notes.append(f"Left out {count(unfinished.total(), 'unfinished run')} ({detail}).")
    if repeats := len(finished) - len(newest):
        notes.append(f"Left out {count(repeats, 'older repeat')} of the same settings and seed.")
    if unscored := len(newest) - sum(len(group.runs) for group in groups):
        lack = metric or "numeric result; --metric ranks by a logged value"
        notes.append(f"Left out {count(unscored, 'finished run')} with no {lack}.")
    return Ranking(sorted(groups, key=place), [printable(note) for note in notes])
