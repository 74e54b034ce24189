"""How each run stands, as a row of texts."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import METRICS
from runner.directory.record import Pace
from runner.directory.replacing import standing
from runner.errors import UnreadableError
from runner.results import listing
from runner.results.live.glance import Glance
from runner.results.scores import monitor_of
from runner.results.settings import Settings
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable

UNDER_WAY = ("running", "queued")
_SILENT_SECONDS = 60


class Row(NamedTuple):
    run: str
    status: str
    setting: str
    progress: str
    speed: str
    left: str
    card: str
    curve: str
    """Of the first metric that `metrics` has a latest value of."""
    metrics: str


def tally(runs: Sequence[StoredRun]) -> str:
    counts = Counter(run.status for run in runs)
    order = sorted(counts, key=lambda status: ([*UNDER_WAY, status].index(status), -counts[status]))
    return printable(", ".join(f"{counts[status]:,} {status}" for status in order))


def share_done(run: StoredRun) -> float | None:
    """Of its top-level loop."""
    record = run.record
    share = (record.pace or {}).get("share")
    with contextlib.suppress(KeyError, TypeError):
        inner = 0.0
        for loop in reversed((record.position or [{"count": record.step, "total": record.total}])[:2]):
            inner = min((loop["count"] + inner) / loop["total"], 1) if loop["total"] else 0.0
        return max(share or 0, inner) if loop["total"] else None
    return None


def _caught_up(run: StoredRun, logged: int) -> StoredRun:
    """The record is up to 3 s older than the rows. In a loop with no other inside it, their step says how far it is."""
    record = run.record
    with contextlib.suppress(KeyError, TypeError, ValueError):
        (loop,), more = record.position or [], logged - record.step
        if run.status in ("running", "died") and 0 < more <= loop["total"] - loop["count"] and record.total:
            return StoredRun(run.dir, record.but(position=[loop | {"count": loop["count"] + more}]))
    return run


def _progress(run: StoredRun) -> str:
    record = run.record
    if not record.position and not record.step:
        return "starting" if run.status == "running" and record.takes_run else ""
    text, share = f"{record.unit or 'step'} {listing.format_progress(run)}", share_done(run)
    with contextlib.suppress(KeyError, TypeError, IndexError):
        top = (record.position or [])[0]
        text = "{unit} {count}/{total}".format_map(top) if top["total"] else f"{record.unit} {record.step}"
    return text if share is None or run.status == "finished" else f"{text} {int(share * 100)}%"


def _silence(run: StoredRun) -> float:
    """For how long a run in its loop has not reported, if that is long: its process is suspended, or hangs."""
    seconds = time.time() - (run.record.times.get("updated") or 0)
    return seconds if run.status == "running" and run.record.pace and seconds > _SILENT_SECONDS else 0


def pace_of(run: StoredRun) -> Pace:
    return (run.record.pace if run.status == "running" and not _silence(run) else None) or Pace()


def _speed(run: StoredRun) -> str:
    pace, unit = pace_of(run), run.record.unit or "step"
    if silence := _silence(run):
        return f"silent for {listing.format_duration(silence)}"
    if idle := pace.get("seconds_idle"):
        return f"no {unit} for {listing.format_duration(idle)}"
    if (per_second := pace.get("steps_per_second") or 0) <= 0:
        return ""
    if per_second < 0.5:
        return f"{listing.format_duration(1 / per_second)}/{unit}"
    return f"{per_second:.{0 if per_second >= 10 else 1}f} {unit}s/s"


class Board:
    """It keeps what it has read, so a later row costs only the new bytes."""

    def __init__(self, curve: str | None = None) -> None:
        self._curve = curve
        self._glances: dict[Path, Glance] = {}
        self._rows: dict[Path, tuple[StoredRun, int, Row]] = {}
        self._labels: dict[str, tuple[list[tuple[Path, str, str]], dict[Path, str]]] = {}

    def labelled(self, runs: Sequence[StoredRun], among: Sequence[StoredRun]) -> list[Row]:
        """Each with the settings that tell it from the other runs of its name."""
        by_name, names = defaultdict(list), {run.name for run in runs}
        for run in among:
            by_name[run.name].append(run)
        for name in names:
            members = [(run.dir, run.id, run.record.uid) for run in by_name[name]]
            if name not in self._labels or self._labels[name][0] != members:
                labels = zip(by_name[name], Settings(by_name[name]).labels(), strict=True)
                self._labels[name] = members, {run.dir: label for run, label in labels}
        return [self.row(run, f"{run.name} {self._labels[run.name][1][run.dir]}".strip()) for run in runs]

    def row(self, run: StoredRun, setting: str) -> Row:
        before, place, row = self._rows.get(run.dir, (None, 0, None))
        if row is None or run is not before or run.status == "running":
            glance = self._glance(run)
            if row is None or run is not before or glance.tail.place != place or _silence(run):
                row = Row(*map(printable, self._cells(run, glance)))
                self._rows[run.dir] = run, glance.tail.place, row
        return row._replace(setting=printable(setting))

    def forget(self, folder: Path) -> None:
        self._glances.pop(folder, None)
        self._rows.pop(folder, None)

    def _glance(self, run: StoredRun) -> Glance:
        path = (run.dir if run.status == "running" else standing(run.dir)) / METRICS
        if (glance := self._glances.get(run.dir)) is None or glance.tail.path != path:
            glance = self._glances[run.dir] = Glance(path)
        with contextlib.suppress(UnreadableError):  # The next look tries again.
            glance.update((self._curve, monitor_of(run)[0]))
        if run.status != "running":  # There may be thousands, and their rows are all that is needed again.
            del self._glances[run.dir]
        return glance

    def _cells(self, run: StoredRun, glance: Glance) -> Row:
        record, is_running, monitor = run.record, run.status == "running", monitor_of(run)[0]
        drawn = self._curve or glance.to_draw(monitor)
        names = sorted(glance.latest, key=lambda name: (name != drawn, name != monitor))
        values = {name: glance.latest[name] for name in names}
        if run.best and monitor not in values:
            values[f"best:{monitor}"] = run.best["score"]
        result = f"result: {cell(run.result)}" if run.status == "finished" and run.result is not None else ""
        card = " ".join(filter(None, [(record.host or "").partition(".")[0], record.card])) if is_running else ""
        return Row(
            run=run.id[:8],
            status=listing.marked_status(run),
            setting="",
            progress=_progress(_caught_up(run, glance.step)),
            speed=_speed(run),
            left=listing.format_duration(pace_of(run).get("seconds_left")),
            card=f"job {record.job}" if run.status == "queued" and record.job else card,
            curve=glance.curve(drawn) if drawn in values else "",
            metrics="  ".join(filter(None, [listing.trouble(run), result, cell(values)])),
        )
