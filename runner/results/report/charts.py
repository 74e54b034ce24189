"""Charts as inline SVG. What belongs to series 3 is drawn in a `<g data-series="3">`."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from runner.results.ranking import Group
from runner.results.report.curves import LIMIT, Curve
from runner.results.scores import number
from runner.results.stored_run import StoredRun
from runner.results.tables import fingerprint, printable, spell

COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#7c3aed", "#65a30d")
_INK = "#5b6472"
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, in any script.
    "svg.hashsalt": "runner",
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.edgecolor": "#c9ced6",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Series:
    """Runs that are drawn as one: a group of seeds, or one unfinished run."""

    index: int
    runs: Sequence[StoredRun]

    @property
    def colour(self) -> str:
        return COLOURS[self.index] if self.index < len(COLOURS) else "#a8b0bc"

    @property
    def look(self) -> dict[str, Any]:
        """The better a series ranks, the nearer the front it is."""
        return {"color": self.colour, "gid": f"series-{self.index}", "zorder": 2 + 1 / (1 + self.index)}


def _tick(value: float, _: int) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


@contextlib.contextmanager
def _chart(label: str) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Its font only measures the text.
        figure = Figure(figsize=(4.4, 2.7))
        figure.subplots_adjust(left=0.125, right=0.97, top=0.96, bottom=0.16)
        axes = figure.add_subplot()
        axes.set_xlabel(_short(label, 60))
        yield axes


def _short(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else "…" + text[1 - length :]


def _spans_decades(values: Sequence[float] | np.ndarray, factor: float) -> bool:
    return bool(len(values) and np.min(values) >= 1 / LIMIT and np.max(values) >= factor * np.min(values))


def _svg(axes: Axes, values: Sequence[float] | np.ndarray) -> str:
    if _spans_decades(values, 100):
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    buffer = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    svg = re.sub(r'<g id="series-(\d+)"', r'<g data-series="\1"', svg[svg.index("<svg") :])
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)

    def shorten(path: re.Match[str]) -> str:
        # Two decimals of a point are finer than any screen, and halve the page.
        return '<path d="' + re.sub(r"(\.\d\d)\d+|\s+(?=[A-Za-z])|(?<=[ML]) ", r"\1", path[1])

    return re.sub(r'<path d="([^"]*)', shorten, svg)


def draw_curves(curves: Sequence[tuple[Series, Curve]], unit: str, scale: float = 1) -> str:
    with _chart(unit) as axes:
        for series, curve in curves:
            steps, values = curve.mean
            if curve.has_band:
                outline = np.concatenate([curve.low, curve.high[:, ::-1]], axis=1)
                # A spike is too narrow to show as a fill, so the band has an edge.
                shades: dict[str, Any] = {"facecolor": (series.colour, 0.13), "edgecolor": (series.colour, 0.4)}
                axes.fill(outline[0], outline[1] * scale, linewidth=0.4, gid=series.look["gid"], **shades)
            dashes = "-" if series.runs[0].status == "finished" else "--"
            marker = "o" if len(steps) == 1 else ""
            axes.plot(steps, values * scale, linestyle=dashes, linewidth=1.3, marker=marker, **series.look)
            if len(curve.broken):
                top = np.full(len(curve.broken), 0.98)
                axes.plot(curve.broken, top, "x", markersize=5, transform=axes.get_xaxis_transform(), **series.look)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        return _svg(axes, np.concatenate([edge[1] for _, curve in curves for edge in (curve.low, curve.high)]))


def _place(axes: Axes, settings: Mapping[str, Any]) -> tuple[dict[str, float], bool]:
    """Sets up the x axis. Gives each setting's position, and whether the settings are numbers."""
    numbers = {key: x for key, value in settings.items() if (x := number(value)) is not None and abs(x) < LIMIT}
    numeric = len(numbers) == len(settings)
    if numeric:
        places = numbers
        if _spans_decades(list(numbers.values()), 8):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        if len(places) <= 7:
            axes.set_xticks(list(places.values()))
    else:
        order = sorted(settings, key=lambda key: (numbers.get(key, math.inf), spell(settings[key])))
        places = {key: float(index) for index, key in enumerate(order)}
        shown = order[:: math.ceil(len(order) / 10)]
        labels = [_short(spell(settings[key]), 50 // len(shown)) for key in shown]
        axes.set_xticks([places[key] for key in shown], labels)
        axes.set_xlim(-0.5, len(order) - 0.5)
    return places, numeric


def draw_sweep(groups: Sequence[tuple[Series, Group]], key: str) -> str:
    """A dot for each run, and a mark at the best mean for each setting. `groups` come best first."""
    with _chart(key) as axes:
        places, numeric = _place(axes, {fingerprint(group.params[key]): group.params[key] for _, group in groups})
        best: dict[float, float] = {}
        drawn: list[float] = []
        crowd: list[tuple[float, float]] = []
        for series, group in groups:
            x = places[fingerprint(group.params[key])]
            values = [value for value in group.values if abs(value) < LIMIT]
            drawn += values
            if abs(group.summary["mean"]) < LIMIT:
                best.setdefault(x, group.summary["mean"])
            if series.index < 100:
                axes.plot([x] * len(values), values, "o", markersize=5, alpha=0.8, mew=0, **series.look)
            else:
                crowd += [(x, value) for value in values]
        if crowd:  # As one picture, whose size does not grow with the sweep.
            axes.plot(*np.array(crowd).T, ".", color=groups[-1][0].colour, zorder=1, rasterized=True)
        xs, line = sorted(best), "-" if numeric else ""
        axes.plot(xs, [best[x] for x in xs], linestyle=line, marker="_", ms=12, lw=0.9, color=_INK, zorder=1)
        return _svg(axes, drawn)
