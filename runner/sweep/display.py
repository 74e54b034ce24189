"""What a sweep shows: a live view on a terminal or a line per event, and a closing table."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from runner.config.concealing import Concealer
from runner.directory.names import LOG
from runner.directory.record import RUNGS, RunRecord, last_written
from runner.errors import UnreadableError
from runner.launch.spec import Outcome
from runner.position import describe
from runner.results.listing import headings
from runner.results.settings import Settings
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, print_columns, printable
from runner.spelling import KEY
from runner.sweep.jobs import Job

log = logging.getLogger("runner")
_MOST_MESSAGES = 10


class Display:
    def __init__(self, may_be_live: bool = True) -> None:
        self._may_be_live, self._concealer = may_be_live, Concealer()
        self._common: set[str] = set()
        self._queued = 0
        self._running: dict[Job, Path] = {}
        self._held: set[Job] = set()
        self._ended: Counter[str] = Counter()
        self._live: Any = None

    def __enter__(self) -> Self:
        if self._may_be_live and sys.stdout.isatty():
            from rich.live import Live

            # No thread and no redirection: jobs are forked from this process.
            self._live = Live(auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live is not None:
            with contextlib.suppress(OSError):
                self._live.stop()

    def name(self, job: Job) -> str:
        own = (each for each in job.overrides if self._queued < 2 or each not in self._common)
        rung = "" if job.rung is None else f" (to 1/{RUNGS[job.rung]})" if job.rung < len(RUNGS) else " (to its end)"
        return printable(f"#{job.number} {' '.join(map(self._concealer.override, own))}{rung}")

    def queued(self, job: Job) -> None:
        self._common = self._common.intersection(job.overrides) if self._queued else set(job.overrides)
        self._queued += 1

    def started(self, job: Job, folder: Path) -> None:
        self._running[job] = folder
        self._held.discard(job)
        if self._live is None:
            log.info("%s: started, %s", self.name(job), folder / LOG)

    def waits(self, job: Job, reason: str) -> None:
        self._running.pop(job, None)
        if self._live is None and job not in self._held:
            log.info("%s: waiting, as %s", self.name(job), printable(reason.partition("\n")[0]))
        self._held.add(job)

    def ended(self, job: Job, outcome: Outcome, says: bool) -> None:
        self._running.pop(job, None)
        self._held.discard(job)
        self._ended[outcome.status] += 1
        if self._live is None and says and not outcome.skipped:
            log.info("%s: %s %s", self.name(job), outcome.status, cell(outcome.result))

    def refresh(self) -> None:
        if self._live is None:
            return
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for job, folder in self._running.items():
            record = _record(folder)
            step, total, best = record.step, record.total, record.best
            score = f"best {best['monitor']}={cell(best['score'])}" if best else ""
            progress = f"{record.unit} {step}/{total}" if total else "starting"
            if not total and (position := record.position):
                step, total, progress = position[0]["count"], position[0]["total"], describe(position, totals=True)
            table.add_row(
                Text(self.name(job)), ProgressBar(total or 1, step, width=20), progress, Text(printable(score))
            )
        counts = {**self._ended, "running": len(self._running), "waiting for another run": len(self._held)}
        counts["waiting"] = self._queued - sum(counts.values())
        with contextlib.suppress(OSError):
            self._live.update(Group(Text(tally(counts), "bold"), table), refresh=True)


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count)


def _go_on_after_overwrite() -> str:
    return (
        f"To go on, repeat the command without {KEY}overwrite=true, which would start every job again.\n"
        "  A job that had not begun its loop still has its earlier run: overwrite those by themselves."
    )


def _record(folder: Path | None) -> RunRecord:
    with contextlib.suppress(UnreadableError):
        if folder and (record := last_written(folder)):
            return record
    return RunRecord("", "not started")


def _table(outcomes: Sequence[Outcome]) -> dict[str, list[Any]]:
    """A job that was refused before it had a folder has only its overrides, so it decides on no column."""
    placed = [o for o in outcomes if o.folder] or outcomes
    runs = [StoredRun(o.folder or Path(os.devnull), _record(o.folder).but(params=o.params, name="")) for o in placed]
    settings, rows = Settings(runs).columns, {id(outcome): row for row, outcome in enumerate(placed)}
    columns: dict[str, list[Any]] = {"result": [o.result for o in outcomes]}
    for heading, (key, column) in zip(headings(settings, ("result", "status", "dir")), settings.items(), strict=True):
        columns[heading] = [column[rows[id(o)]] if id(o) in rows else o.params.get(key) for o in outcomes]
    return columns | {"status": [o.status for o in outcomes], "dir": [str(o.folder or "") for o in outcomes]}


def summarise(outcomes: Sequence[Outcome], overwrites: bool) -> None:
    conceal = Concealer().value
    known = [dataclasses.replace(o, params=conceal(o.params), result=conceal(o.result)) for o in outcomes if o.params]
    with contextlib.suppress(OSError):
        print()
        print_columns(_table(known))
        skipped = sum(outcome.skipped for outcome in outcomes)
        before = f" ({skipped} had finished before)" if skipped else ""
        print(f"\n{tally(Counter(outcome.status for outcome in outcomes))}{before}", flush=True)
    tell_causes(outcomes)
    if any(outcome.status in ("stopped", "not started") for outcome in outcomes):
        log.error(_go_on_after_overwrite() if overwrites else "Repeat the command to go on.")


def tell_causes(outcomes: Sequence[Outcome]) -> None:
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    for text in list(dict.fromkeys(filter(None, warnings)))[:_MOST_MESSAGES]:
        log.warning("%s", text)
    causes = dict.fromkeys(
        o.message
        if o.status in ("refused", "running", "not mirrored", "not started") or not o.folder
        else f"{o.folder / LOG}: {o.message}"
        for o in outcomes
        if o.code and o.message
    )
    for cause in list(causes)[:_MOST_MESSAGES]:
        log.error("%s", cause)
