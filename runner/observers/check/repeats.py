"""Rows that a killed attempt logged past its checkpoint. An exact resume logs them again, the same."""

import itertools
import json
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.files import strict

_MOST_ROWS = 2000


class Repeats:
    def __init__(self, path: Path, offset: int) -> None:
        self.rows: deque[dict[str, Any]] = deque()
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                self.rows.extend(map(json.loads, itertools.islice(file, _MOST_ROWS)))
        except (OSError, ValueError):  # The last may be torn.
            pass

    def difference(self, row: dict[str, Any], may_differ: Callable[[str], bool]) -> str | None:
        """How the next row differs from the one that stood in its place."""
        before, row = self.rows.popleft(), strict(row)
        if before.keys() - {"time"} != row.keys() or before["step"] != row["step"]:
            self.rows.clear()  # It logs by the clock, perhaps. The rows no longer pair up.
            return None
        for key in (key for key in row if repr(row[key]) != repr(before[key]) and not may_differ(key)):
            self.rows.clear()
            return f"{key} at step {row['step']} was {before[key]!r:.60} before the stop, and is now {row[key]!r:.60}"
        return None
