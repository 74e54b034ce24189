"""One of the report's charts, drawn by matplotlib. A user's text stays text."""

import argparse
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from runner.errors import RunnerError
from runner.results.ranking import count, rank
from runner.results.report.experiment import Experiment
from runner.results.report.histories import Histories, not_logged
from runner.results.stored_run import StoredRun
from runner.results.tables import printable

_STYLE = {"font.size": 9, "pdf.fonttype": 42, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "runner"}
_INCHES = 5.5, 3.3


class Drawn(NamedTuple):
    content: bytes
    curves: int
    notes: list[str]


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")


def draw(runs: Sequence[StoredRun], options: argparse.Namespace, kind: str) -> Drawn:
    (ranking,) = rank([runs], options)
    name, experiment = options.curve, Experiment("", runs, ranking, options.top)
    reader = Histories(0, options.x)
    reader.read({run: [name] for members in experiment.drawn.values() for run in members})
    histories = {index: reader.of(members) for index, members in experiment.drawn.items()}
    for message in not_logged(list(histories.values()), [name], options.x):
        raise RunnerError(message)
    logged = {index: history.metrics[name] for index, history in histories.items() if name in history.metrics}
    found = [(experiment.series_labels[index], experiment.drawn[index], curves) for index, curves in logged.items()]
    units = set(map(experiment.unit_of, logged))
    if len(units) > 1 and options.x in (None, "step"):
        raise RunnerError(
            "Some of these runs count epochs, and some steps. Give --x KEY, a counter that all have logged."
        )
    if not found:
        raise RunnerError(printable(f"No run has logged {name} within the steps at which it logged {options.x}."))

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(_INCHES, layout="constrained")
        axes, lines = figure.subplots(), []
        for _, members, curves in found:
            curve, is_finished = curves.mean, members[0].status == "finished"
            x = (curve.first + curve.last) / 2
            lines += axes.plot(x, curve.mean, "o" if len(x) == 1 else "-" if is_finished else "--", linewidth=1.3)
            low, high = (np.where(np.isnan(curve.mean), np.nan, each) for each in (curve.low, curve.high))
            axes.fill_between(x, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        axes.set(
            xlabel=_plain(options.x or units.pop()), ylabel=_plain(name), yscale="log" if options.log else "linear"
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(which="both", alpha=0.25, linewidth=0.5)
        legend = axes.legend(lines, ["-"] * len(lines), frameon=False, fontsize=8)
        for text, (label, _, _) in zip(legend.get_texts(), found, strict=True):
            text.set_text(_plain(label))  # A legend would leave out a label that begins with an underscore.
        figure.savefig(content := io.BytesIO(), format=kind, dpi=300, bbox_inches="tight")

    notes = list(ranking.cautions)
    if more := len(experiment.series) - len(experiment.drawn):
        notes.append(f"Left out {count(more, 'more group')}; --top sets how many are drawn.")
    if lacking := sum(map(len, experiment.drawn.values())) - sum(len(curves.members) for _, _, curves in found):
        notes.append(f"Left out {count(lacking, 'run')} with no {name}{f' or no {options.x}' * bool(options.x)}.")
    return Drawn(content.getvalue(), len(found), notes)
