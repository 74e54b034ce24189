"""What a run's row opens to, and the other facts about a run that take reading its folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.concealing import Concealer
from runner.directory.names import CONFIG
from runner.directory.replacing import standing
from runner.results import listing, typed
from runner.results.report.run_files import read_inside
from runner.results.stored_run import StoredRun
from runner.results.tables import cell, printable, printable_lines, spell

_SECONDS_FOR_A_SIZE = 120


class Details(NamedTuple):
    size: int
    parts: list[tuple[str, str, list[str]]]
    """The title, the kind and the lines of each."""


def _commands(run: StoredRun) -> list[tuple[str, str, str | None]]:
    """Each works from any folder, and none that is offered for copying trains a duplicate."""
    if not run.has_begun:
        return []
    resuming = typed.resuming_command(run, anywhere=True)
    if typed.is_found_again(run):
        return [("Command", "copy", typed.reproducing_command(run, anywhere=True)), ("Resume", "copy", resuming)]
    overrides = " ".join(map(str, run.record.command or ()))
    return [("Command", "copy", typed.naming_command(run, anywhere=True)), ("Started with", "text", overrides)]


def _read(run: StoredRun) -> Details:
    try:
        config = read_inside(standing(run.dir), CONFIG).decode(errors="replace")
    except OSError:
        config = ""
    parts = [
        ("State", "text", listing.trouble(run)),
        ("Error", "block", listing.error_text(run)),
        ("Not exact", "text", "\n".join(listing.inexact(run))),
        ("Result", "text", cell(run.result)),
        ("Tags", "text", ", ".join(run.tags)),
        ("Note", "text", run.note),
        ("Folder", "copy", typed.whole_place(run)),
        *_commands(run),
        ("Parameters", "block", "\n".join(printable(f"{key}={spell(value)}") for key, value in run.params.items())),
        ("Config", "block", Concealer().yaml(config)),
    ]
    lines = [(title, kind, printable_lines(text).split("\n")) for title, kind, text in parts if text]
    return Details(listing.disk_size(run), lines)


def _version(run: StoredRun) -> Any:
    """A running run's record changes every few seconds, and its details hardly ever."""
    if run.status != "running":
        return run
    record, period = run.record, (time.monotonic() + hash(run.id) % _SECONDS_FOR_A_SIZE) // _SECONDS_FOR_A_SIZE
    return record.uid, record.pid, record.card, record.inexact, record.nonfinite, run.tags, run.note, period


class DetailsCache:
    def __init__(self) -> None:
        self._known: dict[Path, tuple[Any, Details]] = {}

    def of(self, runs: Sequence[StoredRun]) -> dict[Path, Details]:
        before, self._known = self._known, {}
        for run in runs:
            known, version = before.get(run.dir), _version(run)
            self._known[run.dir] = known if known and known[0] == version else (version, _read(run))
        return {folder: details for folder, (_, details) in self._known.items()}
