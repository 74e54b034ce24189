"""The record of an attached trainer: the files that it has written, each with its step, and its choices."""

from pathlib import Path
from typing import Any

from runner.directory.names import JOURNAL
from runner.directory.store import RunStore
from runner.files import read_json, write_json

EARLIER = 2**62
"""The step of a file that an overwritten run has left. It lies ahead of every other, so no trainer goes on from it."""


def read(folder: Path) -> dict[str, dict[str, Any]]:
    return {"written": {}, "choices": {}} | (read_json(folder / JOURNAL) or {})


def write(folder: Path, record: dict[str, dict[str, Any]]) -> None:
    RunStore(folder).keep(JOURNAL)
    write_json(folder / JOURNAL, record)
