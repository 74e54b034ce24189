"""The number that a run is judged by, and whether more or less of it is better."""

import argparse
import contextlib
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from runner.config.keys import ours, setting
from runner.direction import usual_mode
from runner.directory.replacing import standing
from runner.directory.rows import read_rows, read_rows_backward
from runner.errors import RunnerError
from runner.results.stored_run import StoredRun

BY_MODE, BY_AGREEMENT = "checkpoint.mode", "checkpoint.mode, as the result goes with the best score"
_CLUE_ROWS = 20_000


def number(value: Any) -> float | None:
    if type(value) not in (int, float):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _returned(value: Any, name: str = "result") -> dict[str, float]:
    """The numbers in a result: `result`, or `result.acc` for a dict and `result.0` for a list."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: each for part, item in items for key, each in _returned(item, f"{name}.{part}").items()}
    return {} if (score := number(value)) is None else {name: score}


def recorded(run: StoredRun) -> dict[str, float]:
    """The scores that `run.json` holds."""
    return _returned(run.result) | _returned((run.best or {}).get("score"), "best")


def logged_names(run: StoredRun) -> set[str]:
    rows = islice(read_rows_backward(standing(run.dir) / "metrics.jsonl"), _CLUE_ROWS)
    return {key for row in rows for key, value in row.items() if number(value) is not None} - {"time"}


def choose_metric(runs: Sequence[StoredRun], asked: str | None, reduce: str | None) -> str | None:
    """What to rank one experiment's runs by: as asked, else the result, else the best monitored score."""
    if asked and reduce:
        return asked
    names = dict.fromkeys(name for run in runs for name in recorded(run))
    if asked:
        return f"result.{asked}" if asked not in names and f"result.{asked}" in names else asked
    preferred = ("result", f"result.{monitor_of(runs[0])[0]}", *sorted(names, key=lambda name: name == "best"))
    return next((name for name in preferred if name in names), None)


def result_scores(runs: Sequence[StoredRun]) -> list[float | None]:
    """The number that stands for each run's result, which may be a dict."""
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.name].append(run)
    metrics = {name: choose_metric(members, None, None) for name, members in by_name.items()}
    return [_returned(run.result).get(metrics[run.name] or "") for run in runs]


def reduction(text: str) -> str:
    """Reads the value of `--reduce`."""
    if not re.fullmatch(r"last|min|max|mean:[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is none of last, min, max and mean:N, as in mean:5")
    return text


def _latest(reduce: str | None) -> int:
    return int(str(reduce).partition(":")[2] or 0)


def label(run: StoredRun, metric: str, reduce: str | None) -> str:
    if not reduce and metric in recorded(run):
        return metric
    return f"mean of the last {_latest(reduce)} {metric}" if _latest(reduce) else f"{reduce or 'last'} {metric}"


def score(run: StoredRun, metric: str, reduce: str | None) -> float | None:
    if not reduce and (metric in ("result", "best") or metric.startswith("result.")):
        return recorded(run).get(metric)
    return run.once(("score", metric, reduce), lambda: _logged_score(run, metric, reduce))


def _logged_score(run: StoredRun, metric: str, reduce: str | None) -> float | None:
    rows = read_rows_backward(standing(run.dir) / "metrics.jsonl")
    values = (value for row in rows if (value := number(row.get(metric))) is not None)
    last = next(values, None)
    if last is None or reduce in (None, "last"):
        return last
    if latest := _latest(reduce):
        kept = [last, *islice(values, latest - 1)]
        return sum(kept) / len(kept)
    sound = [value for value in (last, *values) if not math.isnan(value)]
    return (max if reduce == "max" else min)(sound, default=math.nan)


def monitor_of(run: StoredRun) -> tuple[str | None, str | None]:
    if best := run.record.best:
        return best.get("monitor"), best.get("mode")
    return str(setting(run.params, "checkpoint.monitor") or "") or None, setting(run.params, "checkpoint.mode")


def _close(first: Any, second: float) -> bool:
    return (value := number(first)) is not None and math.isclose(value, second, rel_tol=1e-6)


def _names_of(run: StoredRun, value: float) -> set[str]:
    rows = islice(read_rows(standing(run.dir) / "metrics.jsonl"), _CLUE_ROWS)
    return {key for row in rows for key, each in row.items() if _close(each, value)}


def _logged_as(scored: Sequence[tuple[StoredRun, float]]) -> list[str]:
    """The metrics under which the first few runs logged the very value that they returned."""
    names = [run.once(("names", value), partial(_names_of, run, value)) for run, value in scored[:3]]
    return sorted(set.intersection(*names) - {"step", "time"}) if names else []


def _stated(run: StoredRun) -> tuple[str | None, str | None]:
    monitor, mode = monitor_of(run)
    is_default = mode == "min" and "min_by_default" in run.record.migrated
    return monitor, None if is_default and usual_mode(str(monitor)) == "max" else mode


def _agreement(scored: Sequence[tuple[StoredRun, float]]) -> float:
    """How the results go with the best monitored scores, from -1 to 1. It is 1 while nothing speaks against it."""
    pairs = [(best, value) for run, value in scored if (best := recorded(run).get("best")) is not None]
    with contextlib.suppress(statistics.StatisticsError, ArithmeticError):
        return statistics.correlation([best for best, _ in pairs], [value for _, value in pairs])
    return 1.0


def direction(scored: Sequence[tuple[StoredRun, float]], metric: str) -> tuple[str | None, str]:
    """`min` or `max` for one experiment's runs, and the reason. None if nothing says which."""
    monitors = {_stated(run) for run, _ in scored if monitor_of(run)[0]}
    mode, names = _only(mode for _, mode in monitors), [metric.removeprefix("result.")]
    finite = [(run, value) for run, value in scored if math.isfinite(value)]
    if metric == "best":
        return (mode, BY_MODE) if mode else (None, "")
    if metric == "result":
        if mode and all(_close((run.best or {}).get("score"), value) for run, value in finite):
            return mode, BY_MODE
        names = _logged_as(finite)
    if watched := [each for monitor, each in monitors if monitor in names]:
        return (own, BY_MODE) if (own := _only(watched)) else (None, "")
    named = {usual: name for name in reversed(names) if (usual := usual_mode(name))}
    if own := _only(named):
        return own, f"from the name {named[own]}"
    if metric == "result" and mode and _agreement(finite) > 0:
        return mode, BY_AGREEMENT
    if metric == "result" and not monitors and (own := _mode_alone(scored[-1][0])):
        return own, BY_MODE
    return None, ""


def _mode_alone(run: StoredRun) -> str | None:
    """That of a run without a monitor, where it can only mean the result."""
    try:
        mode = ours(run.config)["checkpoint"]["mode"]
    except (RunnerError, KeyError, TypeError):
        return None
    return mode if mode == "max" or (mode == "min" and "min_by_default" not in run.record.migrated) else None


def _only(modes: Iterable[str | None]) -> str | None:
    found = set(modes)
    return found.pop() if len(found) == 1 else None
