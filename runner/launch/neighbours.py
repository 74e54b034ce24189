"""The parameters of the runs in one folder, read quickly enough to do so at each start."""

import json
import os
from pathlib import Path
from typing import Any

from runner.directory.names import RECORD, listing

_START = b'\n  "params": '
_decode = json.JSONDecoder().raw_decode


def _params(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read()
        params = _decode(content[content.index(_START) + len(_START) :].decode())[0]
    except (OSError, ValueError):
        return None
    return params if isinstance(params, dict) else None


class Neighbours:
    """Remembers what it has read, for the next job of a sweep. Read a run's record before you rely on it."""

    def __init__(self) -> None:
        self._home: Path | None = None
        self._known: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Neighbours, ()

    def params(self, home: Path) -> dict[str, dict[str, Any]]:
        """By the name of each run's folder."""
        known, start = self._known if home == self._home else {}, str(home)
        names = listing(home) if os.access(home, os.R_OK) else []
        found = ((name, known.get(name) or _params(f"{start}/{name}/{RECORD}")) for name in names)
        self._home, self._known = home, {name: params for name, params in found if params is not None}
        return self._known
