"""Charts of a score against each setting that varies."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.results.report.columns import LIMIT
from runner.results.tables import printable


class Scored(NamedTuple):
    series: int
    values: Sequence[float | None]
    """For each run of that series."""
    mean: float | None = None


def numbers_of(settings: Sequence[str]) -> dict[str, float]:
    """A setting is spelt out as text. These are the ones that are numbers."""
    found = {}
    for text in settings:
        with contextlib.suppress(ValueError):
            found[text] = float(text)
    return {text: size for text, size in found.items() if abs(size) < LIMIT}


def parameter_charts(
    metric: str, scored: Mapping[int, Scored], columns: Mapping[str, Sequence[str | None]]
) -> list[dict[str, Any]]:
    """`scored` are by their place in the `columns` of settings."""
    charts = []
    for key, column in columns.items():
        own = {place: text for place in scored if (text := column[place]) is not None}
        if len(set(own.values())) < 2:
            continue
        numbers = numbers_of(list(own.values()))
        order = sorted(set(own.values()), key=lambda text: (numbers.get(text, math.inf), text))
        places = {text: place for place, text in enumerate(order)}
        charts.append(
            {
                "title": printable(f"{metric} against {key}"),
                "key": printable(key),
                "settings": list(map(printable, order)),
                "numbers": [numbers[text] for text in order] if len(numbers) == len(order) else None,
                "points": [scored[place]._asdict() | {"setting": places[text]} for place, text in own.items()],
            }
        )
    return charts
