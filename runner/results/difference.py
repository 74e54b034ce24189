"""How two runs differ in config, environment and code."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.keys import leaves
from runner.directory.replacing import standing
from runner.files import patiently
from runner.results.stored_run import StoredRun
from runner.results.tables import differing


def environment(run: StoredRun) -> dict[str, Any]:
    return dict(leaves({key: part for key in ("versions", "hardware", "git") if (part := getattr(run.record, key))}))


def changed(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each key that differs, its value under `a` and under `b`. A side that lacks it is left out."""
    sides = {"a": first, "b": second}
    return {
        key: {side: values[key] for side, values in sides.items() if key in values}
        for key in differing([first, second])
    }


def _files(code: Path) -> set[Path]:
    paths = (path.relative_to(code) for path in code.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def _content(path: Path) -> bytes | None:
    try:
        return patiently(Path.read_bytes, path)
    except OSError:
        return None


def code_difference(first: StoredRun, second: StoredRun) -> dict[str, str] | None:
    """A unified diff for each file that differs, or None when a run has no saved code."""
    folders = standing(first.dir) / "code", standing(second.dir) / "code"
    files = [_files(folder) for folder in folders]
    if not all(files):
        return None
    diffs = {}
    for path in sorted(files[0] | files[1]):
        old, new = (_content(folder / path) for folder in folders)
        if old == new:
            continue
        before, after = ((data or b"").decode(errors="backslashreplace").splitlines() for data in (old, new))
        names = "/dev/null" if old is None else f"a/{path}", "/dev/null" if new is None else f"b/{path}"
        binary = any(b"\0" in (data or b"") for data in (old, new))
        lines = [] if binary else list(difflib.unified_diff(before, after, *names, lineterm=""))
        diffs[str(path)] = "\n".join(lines) or f"Files {names[0]} and {names[1]} differ"
    return diffs
