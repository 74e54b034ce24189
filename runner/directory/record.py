"""Reading `run.json`. The format is described in docs/formats.md."""

from pathlib import Path
from typing import Any

from runner.directory.aside import RENAMED, standing
from runner.directory.lock import is_locked
from runner.directory.names import ORIGIN, RECORD
from runner.errors import RunnerError
from runner.files import read_json

FORMAT = 3
_ONLY_IN_ORIGIN = ("template", "home", "schemas", "hydra")


def check_format(number: object, path: Path) -> None:
    if not isinstance(number, int) or number > FORMAT:
        raise RunnerError(
            f"{path} has format {number}, and this release reads formats up to {FORMAT}.\n"
            "  Upgrade exact-runner to open it."
        )


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run's record with its true status, or None when the folder is not a run.

    A torn `run.json` is replaced by `origin.json`, the record as it was when the run began.
    An overwrite that was killed before its loop has replaced nothing, so the record is the earlier run's.
    """
    record = _read(folder)
    if (record is None or record["status"] == "died") and (place := standing(folder)) != folder:
        return _read(place, RENAMED)
    return record


def has_sound_record(folder: Path) -> bool:
    """Whether the status that `read_record` gives is the run's own last word."""
    return (read_json(folder / RECORD) or {}).get("status") in ("running", "finished", "stopped", "failed")


def _read(folder: Path, suffix: str = "") -> dict[str, Any] | None:
    for name in (RECORD + suffix, ORIGIN + suffix):
        record = read_json(folder / name)
        if record is None or "format" not in record:
            continue
        if isinstance(record["format"], int):
            check_format(record["format"], folder / name)
        if "id" not in record or "status" not in record:
            continue
        for key in _ONLY_IN_ORIGIN:
            record.pop(key, None)
        if record["status"] == "running" and not is_locked(folder):
            again = read_json(folder / RECORD)  # It may have ended between the two looks.
            return again if again and again.get("status", "running") != "running" else record | {"status": "died"}
        return record
    return None
