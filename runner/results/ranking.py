"""Runs grouped over seeds or other keys, best group first."""

import argparse
import math
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from runner.config.sameness import spelt
from runner.errors import RunnerError, suggest
from runner.results import scores
from runner.results.listing import INEXACT, headings, inexact, nonfinite
from runner.results.rules import settled
from runner.results.settings import Settings, averaged_keys, check_averaged
from runner.results.stored_run import StoredRun
from runner.results.tables import differing, fingerprint, printable, spell
from runner.results.typed import ancestry
from runner.results.versions import CODE, INPUTS, Versions, versions_of

BETTER = {"max": "higher", "min": "lower"}
_NAMED = 5


def add_ranking(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument("--metric", help=f"result (the default), best, a key of the result, or a logged name{more}")
    parser.add_argument(
        "--reduce",
        type=scores.reduction,
        help="of a logged metric: last (the default), min, max, or mean:N of the last N",
    )
    parser.add_argument("--mode", choices=("min", "max"), help="whether lower or higher is better")
    parser.add_argument(
        "--over",
        type=lambda text: [key.strip() for key in text.split(",")],
        action="extend",
        metavar="KEYS",
        help="the keys to average over, as in fold,seed or seed,code,inputs (default: seed)",
    )


def _without(run: StoredRun, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in run.params.items() if key not in keys}


def lineage(run: StoredRun, over: Collection[str]) -> str | None:
    """Where a child run began, in words that are the same for the same recipe under any seed."""
    line, parts = ancestry(run), []
    for child, parent in zip_longest(line, line[1:]):
        if link := child.record.parent:
            source = str(link.get("id"))[:8]
            if parent is not None:
                params = _without(parent, over)
                keys = sorted(differing([params, _without(child, over)]))
                source = ",".join(f"{key}={spell(params.get(key))}" for key in keys) or "the same settings"
            parts.append(f"step {link.get('step')} of {source}")
    return ", from ".join(parts) or None


def grouped(runs: Iterable[StoredRun], over: Collection[str]) -> list[list[StoredRun]]:
    """Runs that differ in nothing but the keys `over`. A child run never joins a fresh one."""
    groups = defaultdict(list)
    for run in runs:
        params = frozenset((key, fingerprint(value)) for key, value in _without(run, over).items())
        groups[run.name, params, lineage(run, over)].append(run)
    return list(groups.values())


@dataclass
class Group:
    runs: list[StoredRun]
    values: list[float]
    metric: str
    mode: str | None
    """None if nothing says whether higher or lower is better."""
    params: dict[str, Any]
    """All but those that are averaged over."""
    origin: str | None
    """Where its runs began, if they continue others."""
    versions: dict[str, str]
    """Its version of the code and of the inputs, where the experiment's runs have several."""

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
    over: set[str]
    """The parameters that a group's runs may differ in."""
    cautions: list[str] = field(default_factory=list)
    """Those of the notes that put the scores in doubt."""

    @cached_property
    def settings(self) -> Settings:
        return Settings([group.runs[0] for group in self.groups], [group.params for group in self.groups])

    def by_mean(self) -> "Ranking":
        """With the groups that have no direction from the lowest to the highest, as scripts have always had them."""
        return replace(self, groups=sorted(self.groups, key=lambda group: _place(group, "min")))

    def _own(self, *keys: str) -> dict[str, list[Any]]:
        return {key: [group.summary[key] for group in self.groups] for key in keys}

    def context(self) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        if len({(group.metric, group.mode) for group in self.groups}) > 1:
            columns["metric"] = [group.metric for group in self.groups]
        if "metric" in columns or (len(self.groups) > 1 and not self.groups[0].mode):
            columns["better"] = [BETTER.get(group.mode or "", "unknown") for group in self.groups]
        for kind in (CODE, INPUTS):
            if any(versions := [group.versions.get(kind) or None for group in self.groups]):
                columns[kind] = versions
        if any(origins := [group.origin for group in self.groups]):
            columns["from"] = origins
        return columns

    def _headed(self, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        taken = ["name", "n", "mean", "std", "min", "max", "metric", "mode", "from", "params", "runs", *self.context()]
        return dict(zip(headings(columns, taken), columns.values(), strict=True))

    def table(self) -> dict[str, list[Any]]:
        """For people: the score first, and the settings as they were typed."""
        names = {"name": [group.runs[0].name for group in self.groups]}
        settings = self._headed(self.settings.columns)
        return self._own("mean", "std", "n") | names | settings | self._own("min", "max") | self.context()

    def data(self) -> dict[str, list[Any]]:
        """For programs: every parameter that differs, as a value, and last the options of config groups."""
        params = {key: [group.params.get(key) for group in self.groups] for key in self.settings.differing}
        options = {key: column for key, column in self.settings.columns.items() if key not in params}
        names = {"name": [group.runs[0].name for group in self.groups]}
        scores = self._own("n", "mean", "std", "min", "max")
        return names | self._headed(params) | scores | self.context() | self._headed(options)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unknown_metric(runs: Sequence[StoredRun], metric: str) -> RunnerError:
    names = {name for run in runs for name in scores.recorded(run)}
    for run in {run.name: run for run in runs}.values():
        names |= scores.logged_names(run)
    return RunnerError(printable(f"No finished run has a number called {metric}. {suggest(metric, names)}"))


def _about_versions(kind: str, versions: Versions, is_averaged: bool) -> str:
    first, second = versions.pair()
    files = ", ".join(versions.changed[:_NAMED]) + (", ..." if len(versions.changed) > _NAMED else "")
    apart = "" if is_averaged else f" They are grouped apart, unless --over names {kind}, as in --over seed,{kind}."
    command = f"python -m runner show {first.id[:8]} {second.id[:8]}"
    if first.id == second.id:
        command = f"python -m runner show {shlex.join([str(first.dir), str(second.dir)])}"
    return f"The runs of {first.name} used different versions of {files}.{apart} See: {command}"


def rank(parts: Sequence[Sequence[StoredRun]], options: argparse.Namespace) -> list[Ranking]:
    """A ranking for each part. `options` are those of `add_ranking`, and need to fit only one of the parts."""
    parts = list(map(settled, parts))
    runs = [run for part in parts for run in part]
    if options.reduce and options.metric in (None, "result", "best"):
        raise RunnerError("--reduce picks among the values of a logged metric. Name one with --metric.")
    check_averaged(runs, [name for name in options.over or () if name not in (CODE, INPUTS)])
    rankings = [_rank(part, options) for part in parts]
    finished = [run for run in runs if run.status == "finished"]
    if options.metric and finished and not any(ranking.groups for ranking in rankings):
        raise unknown_metric(finished, options.metric)
    return rankings


def _identity(run: StoredRun) -> Any:
    """The same settings have another hash after a new rule, or when a seed that was drawn is typed."""
    link = run.record.parent or {}
    return run.name, spelt(run.params), link.get("step"), link.get("id")


def _named(runs: Sequence[StoredRun]) -> str:
    return ", ".join(run.id[:8] for run in runs[:_NAMED]) + (", ..." if len(runs) > _NAMED else "")


def _samples(
    runs: Sequence[StoredRun], over: set[str], versions: dict[str, Versions]
) -> list[tuple[dict[str, str], list[StoredRun]]]:
    """Each group's versions, and its runs. A repeat of a seed with the same code and inputs is no new sample."""
    found = []
    for alike in grouped(runs, over):
        own: dict[StoredRun, dict[str, str]] = {run: {} for run in alike}
        for kind, each in versions.items():
            for version, part in each.split(alike).items():
                for run in part:
                    own[run][kind] = version
        groups = defaultdict(list)
        for run in {(_identity(run), *own[run].values()): run for run in alike}.values():
            groups[tuple((kind, version) for kind, version in own[run].items() if kind not in over)].append(run)
        found += [(dict(key), part) for key, part in groups.items()]
    return found


def _place(group: Group, fallback: str | None = None) -> tuple[str, str, bool, float]:
    mean, mode = group.summary["mean"], group.mode or fallback
    signed = 0.0 if math.isnan(mean) or not mode else -mean if mode == "max" else mean
    return group.metric, group.mode or "", math.isnan(mean), signed


def _rank(runs: Sequence[StoredRun], options: argparse.Namespace) -> Ranking:
    metric, reduce, mode, over = options.metric, options.reduce, options.mode, averaged_keys(runs, options.over)
    over |= {CODE, INPUTS} & set(options.over or ())
    by_name = defaultdict(list)
    # A seed that failed of a NaN counts as NaN, since its group would look better without it.
    for run in (run for run in runs if run.status == "finished" or (run.status == "failed" and nonfinite(run))):
        by_name[run.name].append(run)

    groups: list[Group] = []
    verdicts: dict[tuple[str, str], list[str]] = defaultdict(list)
    counted, version_notes = 0, []
    for name, ended in by_name.items():
        versions = versions_of(ended)
        version_notes += [_about_versions(kind, each, kind in over) for kind, each in versions.items() if each.changed]
        samples = _samples(ended, over, versions)
        members = {run for _, each in samples for run in each}
        finished = [run for run in ended if run in members and run.status == "finished"]
        counted += len(finished)
        if not finished or (chosen := scores.choose_metric(finished, metric, reduce)) is None:
            continue
        values = {run: value for run in finished if (value := scores.score(run, chosen, reduce)) is not None}
        if not values:
            continue
        way, reason = (mode, "--mode") if mode else scores.direction(list(values.items()), chosen)
        label = scores.label(next(iter(values)), chosen, reduce)
        values |= {run: math.nan for run in members if run.status != "finished"}
        for own, sample in samples:
            if each := [run for run in sample if run in values]:
                origin = _without(each[0], over), lineage(each[0], over), own
                groups.append(Group(each, [values[run] for run in each], label, way, *origin))
        if way:
            verdicts["Ranked", f"by {label}: {BETTER[way]} is better ({reason})."].append(name)
        else:
            remedy = "Add --mode max or --mode min."
            verdicts["Not ranked", f"by {label}: nothing says whether higher or lower is better. {remedy}"].append(name)

    notes = [
        f"{verb} {', '.join(names) + ' ' if len(verdicts) > 1 else ''}{verdict}"
        for (verb, verdict), names in verdicts.items()
    ]
    if options.over and groups:
        notes.append(f"Averaged over {', '.join(options.over)}.")
    first_caution = len(notes)
    notes += version_notes
    ranked = dict.fromkeys(run for group in groups for run in group.runs)
    if marked := list(filter(inexact, ranked)):
        notes.append(
            f"Not exact: in {count(len(marked), 'ranked run')}, {INEXACT} ({_named(marked)}). `show` says why."
        )
    if marked := list(filter(nonfinite, ranked)):
        notes.append(f"A value became NaN or infinite in {count(len(marked), 'ranked run')} ({_named(marked)}).")
    cautions = list(map(printable, notes[first_caution:]))
    if marked := [run for run in runs if nonfinite(run) and run not in ranked]:
        notes.append(f"No mean includes {count(len(marked), 'run')} that became NaN or infinite ({_named(marked)}).")
    if unfinished := Counter(run.status for run in runs if run.status != "finished" and run not in ranked):
        detail = ", ".join(f"{number} {status}" for status, number in sorted(unfinished.items()))
        notes.append(f"Left out {count(unfinished.total(), 'unfinished run')} ({detail}).")
    if repeats := sum(run.status == "finished" for run in runs) - counted:
        notes.append(f"Left out {count(repeats, 'older repeat')} of the same settings and seed.")
    if unscored := counted - sum(run.status == "finished" for run in ranked):
        lack = metric or "numeric result; --metric ranks by a logged value"
        notes.append(f"Left out {count(unscored, 'finished run')} with no {lack}.")
    return Ranking(sorted(groups, key=_place), [printable(note) for note in notes], over, cautions)
