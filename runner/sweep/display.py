"""What a sweep shows: a live view on a terminal or plain lines, and a closing table."""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from runner.config.concealing import Concealer
from runner.directory.lock import is_locked
from runner.directory.names import LOG
from runner.directory.record import RUNGS, RunRecord, last_written
from runner.errors import RunnerError, UnreadableError
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.results.listing import NONFINITE_MARK, has_diverged, headings
from runner.results.live.board import Board, Row
from runner.results.live.lines import Lines, describe
from runner.results.settings import Settings
from runner.results.shown import shown
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, print_columns, printable
from runner.spelling import KEY
from runner.sweep.jobs import Job

log = logging.getLogger("runner")
_MOST_MESSAGES = 10
_LOOK_SECONDS = 1.0


class Display:
    def __init__(self, may_be_live: bool = True) -> None:
        self._may_be_live, self._concealer = may_be_live, Concealer()
        self._common: set[str] = set()
        self._queued = 0
        self._running: dict[Job, Plan] = {}
        self._held: set[Job] = set()
        self._ended: Counter[str] = Counter()
        self._live: Any = None
        self._board, self._lines, self._looked = Board(), Lines(), time.monotonic()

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

    def follow(self, job: Job, plan: Plan) -> None:
        self._running[job] = dataclasses.replace(plan)
        self._held.discard(job)

    def started(self, job: Job, plan: Plan) -> None:
        self.follow(job, plan)
        if self._live is None:
            log.info("%s: started, %s", self.name(job), plan.folder / LOG)

    def waits(self, job: Job, reason: str) -> None:
        self._running.pop(job, None)
        if self._live is None and job not in self._held:
            log.info("%s: waiting, as %s", self.name(job), printable(reason.partition("\n")[0]))
        self._held.add(job)

    def ended(self, job: Job, outcome: Outcome, says: bool) -> None:
        if plan := self._running.pop(job, None):
            self._board.forget(plan.folder)
        self._held.discard(job)
        self._lines.gone(self._running)
        self._ended[outcome.status] += 1
        if self._live is None and says and not outcome.skipped:
            log.info("%s: %s %s", self.name(job), _marked(outcome), cell(outcome.result))

    def _rows(self) -> dict[Job, Row]:
        # A timestamped run names its folder when it begins.
        folders = {job: plan.folder if plan.folder.exists() else plan.locate() for job, plan in self._running.items()}
        held = {job: StoredRun(folder, _record(folder)) for job, folder in folders.items() if is_locked(folder)}
        pairs = zip(held, shown(list(held.values())), strict=True)
        return {job: self._board.row(run, self.name(job)) for job, run in pairs if run.status == "running"}

    def refresh(self) -> None:
        if time.monotonic() - self._looked < _LOOK_SECONDS * (1 + len(self._running) / 50):
            return
        self._looked, rows = time.monotonic(), dict[Job, Row]()
        with contextlib.suppress(RunnerError, OSError):  # A folder that cannot be read must not end the sweep.
            rows = self._rows()
        if self._live is None:
            for job, row in rows.items():
                if (row.metrics or row.speed) and self._lines.is_due(job, row):
                    log.info("%s: %s", row.setting, describe(row))
            return
        from rich.segment import SegmentLines

        from runner.results.live import layout

        counts = {**self._ended, "running": len(self._running), "waiting for another run": len(self._held)}
        counts["waiting"] = self._queued - sum(counts.values())
        width = self._live.console.width
        table = layout.table([row._replace(run="", status="") for row in rows.values()], width)
        lines = [layout.text_line(tally(counts), width, "bold"), *(line for row in table for line in row)]
        with contextlib.suppress(OSError):
            self._live.update(SegmentLines(lines, new_lines=True), refresh=True)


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


def _marked(outcome: Outcome) -> str:
    is_sound = outcome.status != "finished" or not has_diverged(StoredRun(Path(), _record(outcome.folder)))
    return outcome.status + NONFINITE_MARK * (not is_sound)


def _table(outcomes: Sequence[Outcome]) -> dict[str, list[Any]]:
    """A job that was refused before it had a folder has only its overrides, so it decides on no column."""
    placed = [o for o in outcomes if o.folder] or outcomes
    runs = [StoredRun(o.folder or Path(os.devnull), _record(o.folder).but(params=o.params, name="")) for o in placed]
    settings, rows = Settings(runs).columns, {id(outcome): row for row, outcome in enumerate(placed)}
    columns: dict[str, list[Any]] = {"result": [o.result for o in outcomes]}
    for heading, (key, column) in zip(headings(settings, ("result", "status", "dir")), settings.items(), strict=True):
        columns[heading] = [column[rows[id(o)]] if id(o) in rows else o.params.get(key) for o in outcomes]
    return columns | {"status": list(map(_marked, outcomes)), "dir": [str(o.folder or "") for o in outcomes]}


def summarise(outcomes: Sequence[Outcome], overwrites: bool) -> None:
    conceal = Concealer().value
    known = [dataclasses.replace(o, params=conceal(o.params), result=conceal(o.result)) for o in outcomes if o.params]
    with contextlib.suppress(OSError):
        print()
        print_columns(table := _table(known))
        if any(status.endswith(NONFINITE_MARK) for status in table["status"]):
            print(f"{NONFINITE_MARK} A value became NaN or infinite.")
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
