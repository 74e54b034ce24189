"""A comparison as a `tabular` for booktabs. A user's text stays text."""

import math
import re
import statistics
from collections.abc import Sequence

from runner.results.comparison import Comparison
from runner.results.ranking import Group
from runner.results.significance import Difference
from runner.results.tables import cell

_SPELT = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless", ">": "textgreater"}
_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"\\{name}{{}}" for char, name in _SPELT.items()}
_ESCAPES |= {"|": r"\textbar{}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r"\texttt{\char34}"}
_ESCAPES |= {char: f"{{{char}}}" for char in "[]*("}  # At the start of a row they would belong to the rule above.
_NONE = "--"


def _text(value: object) -> str:
    return re.sub(r"([-,])(?=\1)", r"\1{}", cell(value).translate(str.maketrans(_ESCAPES)))


def _number(value: float, places: int | None, sign: str = "") -> str:
    if not math.isfinite(value):
        return r"\mathrm{NaN}" if math.isnan(value) else "-" * (value < 0) + r"\infty"
    if places is not None:
        return f"{value:{sign}.{places}f}"
    digits, _, power = f"{value:{sign}.2e}".partition("e")
    return rf"{digits} \cdot 10^{{{int(power)}}}"


def _places(groups: Sequence[Group]) -> int | None:
    """Decimals that give the usual deviation two digits, or else the usual mean four. None for powers of ten."""

    def sizes(key: str) -> list[float]:
        return [abs(size) for group in groups if (size := group.summary[key]) and math.isfinite(size)]

    means = sizes("mean") or [1]
    mean = statistics.median(means)
    spreads = [each for each in sizes("std") if each > 1e-6 * mean]
    usual, digits = (statistics.median(spreads), 2) if spreads else (mean, 4)
    return max(digits - 1 - math.floor(math.log10(usual)), 0) if mean >= 1e-4 and max(means) < 1e9 else None


def _scores(groups: Sequence[Group | None]) -> list[str]:
    """The best is bold, if the groups have one metric and one direction."""
    known = [group for group in groups if group]
    places, means = _places(known), [g.summary["mean"] for g in known if not math.isnan(g.summary["mean"])]
    ((_, mode), *others) = {(group.metric, group.mode) for group in known}
    best = (max if mode == "max" else min)(means) if mode and not others and len(known) > 1 and means else None

    def score(group: Group) -> str:
        mean, std = _number(group.summary["mean"], places), group.summary["std"]
        spread = rf" \pm {_number(std, places)}" if std is not None and math.isfinite(std) else ""
        return rf"$\mathbf{{{mean}}}{spread}$" if group.summary["mean"] == best else f"${mean}{spread}$"

    return [score(group) if group else _NONE for group in groups]


def _differences(found: Sequence[Difference], places: int | None) -> list[tuple[str, list[str]]]:
    def span(each: Difference) -> str:
        if each.low is None or each.high is None:
            return each.test
        return f"$[{_number(each.low, places)}, {_number(each.high, places)}]$"

    return [
        (r"$\Delta$", [_NONE if each.diff is None else f"${_number(each.diff, places, '+')}$" for each in found]),
        (r"95\% CI", list(map(span, found))),
        ("$p$", [_NONE if e.p is None else "$<0.001$" if e.p < 0.001 else f"${e.p:.3f}$" for e in found]),
    ]


def tabular(comparison: Comparison) -> str:
    ranking, groups = comparison.ranking, comparison.ranking.groups
    names = [group.runs[0].name for group in groups]
    about = [*ranking.settings.columns.items(), *ranking.context().items()]
    about = [("name", names), *about] if len(set(names)) > 1 or not about else about
    left = [(_text(heading), [_text(each) or _NONE for each in column]) for heading, column in about]
    metric = groups[0].metric if len({group.metric for group in groups}) == 1 else "score"
    right = [("$n$", [str(group.summary["n"]) for group in groups]), (_text(metric), _scores(groups))]
    right += _differences(comparison.differences, _places(groups)) if comparison.differences else []
    right += [(_text(next(g.metric for g in each if g)), _scores(each)) for each in comparison.further.values()]
    rows = zip(*([heading, *column] for heading, column in left + right), strict=True)
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    layout = "l" * len(left) + "r" * len(right)
    return "\n".join(
        [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    )
