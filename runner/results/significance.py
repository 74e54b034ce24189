"""How each group differs from a baseline: a t-test, corrected for the number of groups."""

import math
import statistics
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from runner.errors import RunnerError
from runner.results.ranking import Group, Ranking, count, grouped
from runner.results.search import load_run
from runner.results.shown import shown
from runner.results.tables import fingerprint, printable

_ALPHA = 0.05
_ROUNDING = 1e-6
"""Scores in single precision that lie closer than this, relative to their size, are the same."""
PAIRED, WELCH = "paired", "Welch"


class Difference(NamedTuple):
    test: str
    """Which one was made, or why none was."""
    diff: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


def find_baseline(ranking: Ranking, text: str) -> Group:
    hashed = [group for group in ranking.groups if text and any(run.id.startswith(text) for run in group.runs)]
    if len(hashed) == 1:
        return hashed[0]
    run = load_run(text)
    for group in ranking.groups:
        if run.dir.resolve() in (each.dir.resolve() for each in group.runs):
            return group
    alike = [group for group in ranking.groups if len(grouped([*shown([run]), group.runs[0]], ranking.over)) == 1]
    if len(alike) == 1:  # A filter has left out that seed.
        return alike[0]
    cause = f"it is {run.status}" if run.status != "finished" else "it is not among the runs that are ranked"
    raise RunnerError(
        printable(f"{run.place} cannot be the baseline, as {cause}. Check the paths, --where and --metric.")
    )


def _in_baselines_order(group: Group, baseline: Group, over: Collection[str]) -> list[float] | None:
    """The group's values, if each of its runs has the seed of one of the baseline's, and none is left over."""
    columns = [[[fingerprint(run.params.get(key)) for run in each.runs] for key in over] for each in (group, baseline)]
    shared = [(own, other) for own, other in zip(*columns, strict=True) if set(own) == set(other)]
    own, other = (list(zip(*(pair[side] for pair in shared), strict=True)) for side in (0, 1))
    if not own or len(set(own)) < len(own) or sorted(own) != sorted(other):
        return None
    return [group.values[own.index(key)] for key in other]


def _test(group: Group, baseline: Group, over: Collection[str]) -> tuple[str, Any]:
    from scipy import stats

    values, base = group.values, baseline.values
    if group is baseline:
        return "baseline", None
    if group.metric != baseline.metric:
        return "another metric", None
    if not all(map(math.isfinite, values + base)):
        return "not finite", None
    if min(len(values), len(base)) < 2:
        return "too few seeds", None
    paired = _in_baselines_order(group, baseline, over)
    samples = [[a - b for a, b in zip(paired, base, strict=True)]] if paired else [values, base]
    if max(map(statistics.stdev, samples)) <= _ROUNDING * max(map(abs, values + base)):
        return "too few seeds to show a spread", None
    with warnings.catch_warnings(action="ignore"):  # About the one side that has no spread.
        return (
            (PAIRED, stats.ttest_rel(paired, base))
            if paired
            else (WELCH, stats.ttest_ind(values, base, equal_var=False))
        )


def differences(ranking: Ranking, baseline: Group) -> list[Difference]:
    """Bonferroni's correction widens the intervals too, so that one leaves out 0 just when its p is under 0.05."""
    tests = [_test(group, baseline, sorted(ranking.over)) for group in ranking.groups]
    made, found = sum(result is not None for _, result in tests), []
    for group, (name, result) in zip(ranking.groups, tests, strict=True):
        is_comparable = group is not baseline and group.metric == baseline.metric
        each = Difference(name, group.summary["mean"] - baseline.summary["mean"] if is_comparable else None)
        if result is not None:
            low, high = map(float, result.confidence_interval(1 - _ALPHA / made))
            each = each._replace(low=low, high=high, p=min(float(result.pvalue) * made, 1.0))
        found.append(each)
    return found


def describe(found: Sequence[Difference], baseline: Group) -> str:
    made = sum(each.p is not None for each in found)
    corrected = f" Intervals and p-values are corrected for {count(made, 'comparison')} (Bonferroni)." * (made > 1)
    return f"diff is each mean less that of the group of {baseline.runs[0].id[:8]}.{corrected}"
