"""The `directory` group: where a run's folder is."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runner.directory.names import listing
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.spelling import KEY

__all__ = ["Directory", "Hashed", "Named", "Timestamped"]


class Directory(Protocol):
    def locate(self, name: str, label: str, digest: str) -> Path:
        """The folder of the run whose identity hashes to `digest`, whether or not it exists. Writes nothing.

        `name` is a safe relative path, and `label` a short shell-safe summary of the overrides.
        """


def check_is_local(root: str) -> None:
    if re.match(r"[A-Za-z][A-Za-z0-9+]+://", root):
        raise RunnerError(
            f"{KEY}directory.root is {root}, and a run needs a filesystem, with locks and renames.\n"
            f"  Give a local or shared folder, and keep a copy in the bucket with {KEY}directory.mirror={root}"
        )


@dataclass
class _Rooted:
    root: str = "runs"

    def __post_init__(self) -> None:
        if isinstance(self.root, bool) or not isinstance(self.root, str | int | os.PathLike) or self.root == "":
            raise RunnerError(f"{KEY}directory.root must be a path, not {self.root!r}")
        check_is_local(str(self.root))

    def _home(self, name: str) -> Path:
        return Path(os.path.expanduser(str(self.root)), name)

    def _earlier(self, name: str, digest: str) -> list[Path]:
        """Folders of this identity. Labels do not count: the same config can be asked for in several ways."""
        home = self._home(name)
        names = sorted(n for n in listing(home) if n.endswith(f"-{digest[:8]}"))
        return [home / n for n in names if (record := read_record(home / n)) is None or record.id == digest]

    def _unused(self, name: str, start: str, digest: str) -> Path:
        folder, count = self._home(name) / f"{start}-{digest[:8]}", 1
        while folder.exists() and read_record(folder) is not None:
            count += 1
            folder = folder.with_name(f"{start}.{count}-{digest[:8]}")
        return folder


class Hashed(_Rooted):
    """`<root>/<name>/<label>-<hash>`."""

    def locate(self, name: str, label: str, digest: str) -> Path:
        return next(iter(self._earlier(name, digest)), None) or self._unused(name, label, digest)


class Named(_Rooted):
    """`<root>/<name>`. Another config under the same name is refused."""

    def locate(self, name: str, label: str, digest: str) -> Path:
        return self._home(name)


class Timestamped(_Rooted):
    """`<root>/<name>/<time>-<hash>`. An unfinished run is resumed, and a finished one is run anew."""

    def locate(self, name: str, label: str, digest: str) -> Path:
        for folder in reversed(self._earlier(name, digest)):
            if (record := read_record(folder)) is None or record.status != "finished":
                return folder
        return self._unused(name, time.strftime("%Y-%m-%d_%H-%M-%S"), digest)
