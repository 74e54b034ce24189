"""What the runs of one group logged: a curve for the group and for each run, and where the media are."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.device import available_cpus
from runner.directory.media import Pointer
from runner.directory.names import METRICS, SYSTEM
from runner.directory.replacing import standing
from runner.errors import suggest
from runner.results.report.curves import Curve, merge
from runner.results.report.growing import Growing
from runner.results.stored_run import StoredRun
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
_FEWEST_SAMPLES = 3
_BYTES_FOR_A_PROCESS, _MOST_PROCESSES = 30_000_000, 4


@dataclass(eq=False)
class Curves:
    mean: Curve
    members: dict[int, Curve]
    """By the run's place in its group."""
    scale: float = 1
    packed: tuple[int, Any] | None = None
    """As a page last had it, with so many points."""


@dataclass
class History:
    metrics: dict[str, Curves] = field(default_factory=dict)
    resources: dict[str, Curves] = field(default_factory=dict)
    media: list[dict[str, list[tuple[int, Pointer]]]] = field(default_factory=list)
    """For each run."""
    names: dict[str, None] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)


@dataclass
class _Files:
    run: StoredRun | None
    """As it was when they were last read."""
    metrics: Growing
    system: Growing


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def _is_worth_drawing(name: str, curve: Curve) -> bool:
    """A run without loaders reports zeros for them. An idle card is worth seeing."""
    has_samples = name in RESOURCES and len(curve.first) >= _FEWEST_SAMPLES
    return has_samples and (name == "gpu_utilization" or bool(curve.high.any()))


class Histories:
    """Keeps what it has read, so that asking again costs only the new rows."""

    def __init__(self, others: int, x: str | None) -> None:
        """Beside the wanted metrics, it reads the first `others`."""
        self._others, self._x = others, None if x == "step" else x
        self._files: dict[Path, _Files] = {}
        self._merged: dict[tuple[Any, ...], Curves] = {}
        self._merged_before: dict[tuple[Any, ...], Curves] = {}
        self._is_first = True

    def read(self, wanted: Mapping[StoredRun, Collection[str]]) -> None:
        """Catches up with these runs, and forgets all others."""
        before, self._files, behind = self._files, {}, []
        for run, names in wanted.items():
            files = before.get(run.dir)
            is_known = files is not None and files.run is run
            folder = files.metrics.path.parent if files and is_known else standing(run.dir)
            if files is None or files.metrics.path.parent != folder:
                metrics = Growing(folder / METRICS, names, self._others, self._x)
                files = _Files(None, metrics, Growing(folder / SYSTEM, RESOURCES, 0))
            files.metrics.want(names)
            self._files[run.dir] = files
            behind += [(run, files)] * (not is_known or run.status == "running" or not files.metrics.tail.place)
        if self._is_first:  # Later there may be threads, which a fork does not go with.
            self._read_side_by_side([files for _, files in behind])
        for run, files in behind:
            files.metrics.update()
            files.system.update()
            files.run = run
        self._is_first, self._merged_before, self._merged = False, self._merged, {}

    def _read_side_by_side(self, unread: list[_Files]) -> None:
        size = sum(_size(files.metrics.path) for files in unread)
        processes = min(size // _BYTES_FOR_A_PROCESS, len(unread), available_cpus(), _MOST_PROCESSES)
        if processes > 1:
            # A login node may allow no more processes.
            with contextlib.suppress(OSError, NotImplementedError), ProcessPoolExecutor(processes) as pool:
                for files, read in zip(unread, pool.map(Growing.update, [f.metrics for f in unread]), strict=True):
                    files.metrics = read

    def _curves(self, members: dict[int, Curve], scale: float = 1) -> Curves:
        key = (scale, *members, *map(id, members.values()))  # What is kept holds the members, so no id comes again.
        if (curves := self._merged_before.get(key)) is None:
            own = list(members.values())
            curves = Curves(merge(own) if len(own) > 1 else own[0], members, scale)
        self._merged[key] = curves
        return curves

    def of(self, runs: Sequence[StoredRun]) -> History:
        """For a group of those that were last read."""
        history, counts = History(), defaultdict[str, bool](lambda: True)
        metrics: dict[str, dict[int, Curve]] = defaultdict(dict)
        resources: dict[str, dict[int, Curve]] = defaultdict(dict)
        for place, files in enumerate(self._files[run.dir] for run in runs):
            read = files.metrics
            history.names |= read.columns.names
            history.media.append(read.columns.media)
            for name in (name for name in read.columns.followed if name in read.curves):
                metrics[name][place] = read.curves[name]
                counts[name] &= read.counters[name]
            for name, curve in files.system.curves.items():
                if _is_worth_drawing(name, curve):
                    resources[name][place] = curve
        history.counters = {name for name, is_counter in counts.items() if is_counter or name == self._x}
        history.metrics = {name: self._curves(members) for name, members in metrics.items()}
        history.resources = {name: self._curves(members, RESOURCES[name][1]) for name, members in resources.items()}
        return history


def not_logged(histories: Sequence[History], names: Sequence[str], x: str | None) -> list[str]:
    """A message for each name that no run has."""
    known = {name for history in histories for name in history.names}
    lacking = (name for name in [*names, *[x] * (x not in (None, "step"))] if name not in known)
    return [printable(f"No run logged a number called {name}. {suggest(str(name), known)}") for name in lacking]
