"""A search's part of the page: how far its trials have come, and which settings went with their scores."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.directory.record import RUNGS
from runner.files import revive
from runner.results import listing
from runner.results.ranking import BETTER, count
from runner.results.report.parameters import Scored, numbers_of, parameter_charts
from runner.results.report.tables import Column, column
from runner.results.scores import monitor_of, number, result_scores
from runner.results.settings import Settings
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

_END, _UNSET = len(RUNGS), "(not set)"
_FEWEST_TRIALS, _MOST_RANGES, _TRIALS_FOR_A_RANGE, _CHANCE = 8, 4, 4, 0.05


class _Effect(NamedTuple):
    key: str
    share: float
    best: str | None
    """None if it could be chance."""


def _scores(trial: StoredRun, result: float | None) -> dict[int, float]:
    """At each rung that it has reached. One that fails or diverges has NaN at the next."""
    record = trial.record
    found = [revive(rung.get("score")) for rung in record.rungs[:_END] if isinstance(rung, dict)]
    if trial.status == "failed":
        found.append(math.nan)
    elif trial.status == "finished":
        bests = [number(each) for each in (*revive(record.earlier_bests), trial.best["score"])] if trial.best else []
        final = result if not bests or None in bests else sum(each or 0 for each in bests) / len(bests)
        found += [math.nan if listing.has_diverged(trial) else final] * (_END + 1 - len(found))
    return {rung: math.nan if (score := number(each)) is None else score for rung, each in enumerate(found)}


def _rungs(scores: Sequence[Mapping[int, float]], rungs: Sequence[int], mode: str) -> list[Column]:
    reached = [[each[rung] for each in scores if rung in each] for rung in rungs]
    sound = [sorted(filter(math.isfinite, each), reverse=mode == "max") for each in reached]
    lost = [len(every) - len(finite) for every, finite in zip(reached, sound, strict=True)]
    return [
        column("rung", [f"1/{RUNGS[rung]}" if rung < _END else "end" for rung in rungs], rungs),
        column("trials", list(map(len, reached))),
        column("best", [each[0] if each else None for each in sound]),
        column("median", [statistics.median(each) if each else None for each in sound]),
        column("worst", [each[-1] if each else None for each in sound], only="wide"),
        *[column("failed or NaN", lost)] * any(lost),
    ]


def _ranges(column: Sequence[str | None]) -> list[str]:
    """For each trial, its setting, or the range that its number lies in. The ranges hold about as many trials each."""
    settings = [text for text in column if text is not None]
    numbers, most = numbers_of(settings), min(_MOST_RANGES, len(settings) // _TRIALS_FOR_A_RANGE)
    if len(numbers) <= most or len(numbers) < len(set(settings)):
        return [_UNSET if text is None else text for text in column]
    ordered, parts = sorted(settings, key=numbers.__getitem__), defaultdict(list)
    for text in dict.fromkeys(ordered):
        parts[ordered.index(text) * most // len(ordered)].append(text)
    names = {text: " to ".join(dict.fromkeys([part[0], part[-1]])) for part in parts.values() for text in part}
    return [_UNSET if text is None else names[text] for text in column]


def _parts(ranges: Sequence[str], ranks: np.ndarray) -> dict[str, np.ndarray]:
    names = np.array(ranges)
    return {name: ranks[names == name] for name in dict.fromkeys(ranges)}


def _effects_in_turn(ranges: dict[str, list[str]], losses: Sequence[float]) -> Iterator[_Effect]:
    """By ranks, so a trial that has diverged counts as the worst and no more.

    A sampler ties the settings to one another, so each is tested on what the clear ones before it have left.
    """
    from scipy import stats

    rest, tests = stats.rankdata(losses), len(ranges)
    whole = rest.var()
    while ranges and rest.var() > 1e-9:
        tested = {key: stats.kruskal(*_parts(each, rest).values()) for key, each in ranges.items()}
        key = min(tested, key=lambda key: tested[key].pvalue)
        own = ranges.pop(key)
        means = {name: part.mean() for name, part in _parts(own, rest).items()}
        share = max((tested[key].statistic - len(means) + 1) / (len(rest) - len(means)), 0) * rest.var() / whole
        is_clear = tested[key].pvalue * tests < _CHANCE
        yield _Effect(key, float(share), min(means, key=means.__getitem__) if is_clear else None)
        rest = rest - np.array([means[name] for name in own]) * is_clear
    yield from (_Effect(key, 0, None) for key in ranges)


def _effects(columns: Mapping[str, Sequence[str | None]], losses: Sequence[float]) -> list[Column] | None:
    if len(losses) < _FEWEST_TRIALS:
        return None
    ranges = {key: _ranges(settings) for key, settings in columns.items()}
    found = list(_effects_in_turn({key: r for key, r in ranges.items() if 1 < len(set(r)) < len(losses)}, losses))
    table = [
        column("setting", [effect.key for effect in found]),
        column("explains", [f"{effect.share:.0%}" for effect in found]),
        column("effect", ["could be chance" if effect.best is None else "clear" for effect in found]),
        column("best at", [effect.best for effect in found]),
    ]
    return table if found else None


def search_part(series: Sequence[Sequence[StoredRun]], ranked_mode: str | None) -> dict[str, Any] | None:
    """For the trials among an experiment's series. None if it has none."""
    trials = [run for runs in series for run in runs if run.record.is_trial]
    if not trials:
        return None
    goals = Counter(map(monitor_of, trials))
    ((monitor, mode), _), *_ = goals.most_common()
    trials = [run for run in trials if monitor_of(run)[0] == monitor]
    if (mode := mode or ranked_mode) not in BETTER:
        return None
    scores = list(map(_scores, trials, result_scores(trials)))
    pauses = any(run.status == "paused" for run in trials)
    name, basis = f"best {monitor}" if monitor else "result", 0 if pauses else _END
    judged = {run.dir: each[basis] for run, each in zip(trials, scores, strict=True) if basis in each}
    columns = Settings([run for run in trials if run.dir in judged]).columns if judged else {}
    losses = [(-x if mode == "max" else x) if math.isfinite(x) else math.inf for x in judged.values()]
    homes: dict[Path, tuple[int, Sequence[StoredRun]]] = {r.dir: (n, rs) for n, rs in enumerate(series) for r in rs}
    scored = {
        place: Scored(homes[folder][0], [score if run.dir == folder else None for run in homes[folder][1]])
        for place, (folder, score) in enumerate(judged.items())
    }
    where = f"at 1/{RUNGS[0]}" if pauses else "at the end"
    notes = [f"{count(len(trials), 'trial')}, scored by {name}: {BETTER[mode]} is better."]
    notes += [f"Left out {count(more, 'trial')} with another monitor."] if (more := goals.total() - len(trials)) else []
    return {
        "notes": list(map(printable, notes)),
        "rungs": _rungs(scores, range(basis, _END + 1), mode),
        "effects": _effects(columns, losses),
        "basis": f"The share of the trials' order {where} that each setting explains, beyond the clear ones above it.",
        "charts": parameter_charts(f"{name} {where}", scored, columns),
    }
