"""What the runs of one group logged: a curve for the group and for each run, and where the media are."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from runner.device import available_cpus
from runner.directory.media import Pointer
from runner.directory.names import METRICS, SYSTEM
from runner.errors import RunnerError, suggest
from runner.results.report.columns import read_columns
from runner.results.report.curves import Curve, is_counter, merge
from runner.results.tables import printable

RESOURCES = {
    "steps_per_second": ("Iterations a second", 1),
    "samples_per_second": ("Samples a second", 1),
    "data_wait": ("Waiting for data, %", 100),
    "cpu_percent": ("CPU, %", 1),
    "memory": ("Memory, MiB", 2**-20),
    "worker_private": ("Workers' private memory, MiB", 2**-20),
    "gpu_utilization": ("GPU, %", 1),
    "gpu_memory": ("GPU memory, MiB", 2**-20),
}
MOST_POINTS = 2000
_FEWEST_SAMPLES = 3
_BYTES_FOR_A_PROCESS, _MOST_PROCESSES = 30_000_000, 4


@dataclass
class Curves:
    mean: Curve
    members: dict[int, Curve]
    """By the run's place in its group."""

    def thinned(self, points: int) -> "Curves":
        return Curves(self.mean.thinned(points), {place: each.thinned(points) for place, each in self.members.items()})


@dataclass
class History:
    metrics: dict[str, Curves] = field(default_factory=dict)
    resources: dict[str, Curves] = field(default_factory=dict)
    media: list[dict[str, list[tuple[int, Pointer]]]] = field(default_factory=list)
    """For each run."""
    names: dict[str, None] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)


def _curves(lines: dict[int, np.ndarray]) -> Curves:
    members = {place: merge([line]).thinned(MOST_POINTS) for place, line in lines.items()}
    mean = merge(list(lines.values())).thinned(MOST_POINTS) if len(lines) > 1 else next(iter(members.values()))
    return Curves(mean, members)


def _read_history(folders: Sequence[Path], wanted: Collection[str], others: int, x: str | None) -> History:
    history = History()
    metrics: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    resources: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    is_counting: dict[str, bool] = defaultdict(lambda: True)
    for place, folder in enumerate(folders):
        columns = read_columns(folder / METRICS, wanted, others, x)
        history.names |= columns.names
        history.media.append(columns.media)
        for name, line in columns.lines.items():
            is_counting[name] &= is_counter(name, line)
            if (drawn := line if x is None else columns.against(name, x)).size:
                metrics[name][place] = drawn
        for name, line in read_columns(folder / SYSTEM, RESOURCES, 0).lines.items():
            # A run without loaders reports zeros for them. An idle card is worth seeing.
            if name in RESOURCES and line.shape[1] >= _FEWEST_SAMPLES and (line[1].any() or name == "gpu_utilization"):
                resources[name][place] = line * [[1], [RESOURCES[name][1]]]
    history.counters = {name for name, counts in is_counting.items() if counts or name == x}
    history.metrics = {name: _curves(lines) for name, lines in metrics.items()}
    history.resources = {name: _curves(lines) for name, lines in resources.items()}
    return history


def read_histories(
    groups: Sequence[Sequence[Path]], wanted: Collection[str], others: int, x: str | None
) -> list[History]:
    """Of each group of folders, the `wanted` metrics and the first `others`. Long ones are read side by side."""
    read, size = partial(_read_history, wanted=wanted, others=others, x=None if x == "step" else x), 0
    for folder in (folder for group in groups for folder in group):
        with contextlib.suppress(OSError):
            size += (folder / METRICS).stat().st_size
    processes = min(size // _BYTES_FOR_A_PROCESS, len(groups), available_cpus(), _MOST_PROCESSES)
    if processes > 1:
        # A login node may allow no more processes.
        with contextlib.suppress(OSError, NotImplementedError), ProcessPoolExecutor(processes) as pool:
            return list(pool.map(read, groups))
    return list(map(read, groups))


def check_logged(histories: Sequence[History], names: Sequence[str], x: str | None) -> None:
    known = {name for history in histories for name in history.names}
    for name in (name for name in [*names, *[x] * (x not in (None, "step"))] if name not in known):
        raise RunnerError(printable(f"No run logged a number called {name}. {suggest(str(name), known)}"))
