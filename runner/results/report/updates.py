"""The versions of a served page's data."""

import argparse
from collections import deque
from typing import Any

from runner.errors import RunnerError
from runner.results.live.following import Following
from runner.results.report.contents import Contents
from runner.results.report.page import as_json
from runner.results.tables import printable

_PAUSE = 0.5
_REMEMBERED = 4
"""So many versions back, a page is sent only the curves and images that it lacks."""


class Updates:
    def __init__(self, options: argparse.Namespace) -> None:
        self.following, self._contents = Following(options.paths, options.where, _PAUSE), Contents(options)
        self._sent: deque[tuple[int, dict[str, int]]] = deque(maxlen=_REMEMBERED)
        self.data: dict[str, Any] = {}
        self.version = 0
        self._runs: list[Any] = []
        self.look()

    def look(self) -> None:
        following = self.following
        with following.looking():
            runs, data, fault = following.runs, self.data, []
            try:
                if not data or runs != self._runs or any(run.status == "running" for run in runs):
                    data, self._runs = self._contents.of(runs), runs
            except RunnerError as error:
                if not data:
                    raise
                fault = [printable(f"Not up to date: {' '.join(str(error).split())}")]
            data = data | {"notes": [*following.notes, *fault], "version": self.version}
            if data != self.data:
                self.version += 1
                self.data = data | {"version": self.version}
                self._sent.append((self.version, {text: place for place, text in enumerate(data["arrays"])}))

    def after(self, version: int) -> bytes:
        """In the place of a string that the page has stands its index there."""
        known = dict(self._sent).get(version, {})
        return as_json(self.data | {"arrays": [known.get(text, text) for text in self.data["arrays"]]})
