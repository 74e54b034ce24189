"""`.manifest`: the files that the runner has made in a run's folder. Lines are appended; a name's last one counts."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from runner.files import MISSING, atomic_write, patiently

ANY = "any"
"""For a file or a folder that the runner goes on changing."""
BEGUN = "begun"
"""Listed ahead of its write. It is the runner's if it is a link, or ends as only the runner's checkpoints do."""
UNKNOWN = "unknown"
"""It has a checkpoint's name, and lay there when the manifest was missing. It is read, but not deleted."""
HYDRAS = "hydra"
"""The note on what Hydra writes for a job."""
FROM_LATER = "later"
"""The note on a child's artifact that its parent saved after the step at which the child begins. Any other artifact's
note is the step at which it was saved."""
_HEAD = b'"manifest"\n'


class Listed(NamedTuple):
    seal: str
    note: str = ""


Entries = dict[str, Listed]
"""By the path in the run's folder."""


def _lines(entries: Mapping[str, Listed | None]) -> bytes:
    return "".join(json.dumps([name, *(entry or ())]) + "\n" for name, entry in entries.items()).encode()


class Manifest:
    """Several processes may append to it, so each look reads what has been added since the last."""

    def __init__(self, path: Path, only: str | None = None) -> None:
        """With `only`, it skips the lines of other names."""
        self.path, self.lines = path, 0
        self._start = json.dumps([only])[:-1].encode() if only else b""
        self._entries: Entries = {}
        self._read = b""

    def read(self) -> Entries | None:
        """None if it is missing, or its start is. A damaged line lists nothing."""
        try:
            content = patiently(Path.read_bytes, self.path)
        except (*MISSING, IsADirectoryError):
            return None
        if not content.startswith(_HEAD):
            return None
        if not self._read or not content.startswith(self._read):
            self._entries, self._read, self.lines = {}, _HEAD, 0
        content = content[: content.rfind(b"\n") + 1]
        for line in content[len(self._read) :].splitlines():
            if line.startswith(self._start):
                self._take(line)
        self._read = content
        return self._entries

    def _take(self, line: bytes) -> None:
        self.lines += 1
        try:
            name, *rest = json.loads(line)
            if not rest:
                self._entries.pop(name, None)
            elif name[0] != "/" and not {"..", ".", ""} & {*name.split("/")}:
                self._entries[name] = Listed(*map(str, rest))
        except (ValueError, TypeError, LookupError, AttributeError):
            pass

    def write(self, entries: Mapping[str, Listed]) -> None:
        with atomic_write(self.path) as file:
            file.write(_HEAD + _lines(entries))

    def append(self, changes: Mapping[str, Listed | None], sync: bool) -> None:
        with open(os.open(self.path, os.O_RDWR | os.O_APPEND), "r+b") as file:
            torn = file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n"
            file.write(b"\n" * torn + _lines(changes))
            file.flush()
            if sync:
                os.fsync(file.fileno())
