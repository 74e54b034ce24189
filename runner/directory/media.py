"""The files under `media/`, and the values by which rows point to them.

A file is named `media/<metric>/<step>-<row>-<hash>`. The row's number says which files a resume takes back, and the
hash lets `verify` and the check of a resume compare pictures by comparing rows.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from runner.directory.names import MEDIA, listing

SUFFIXES = {"image": ".png", "histogram": ".json"}
_NAME = r"\d+-(\d+)-[0-9a-f]{8}\.(?:png|json)"
_FILE = re.compile(rf"{MEDIA}/[^/]+/{_NAME}")
_PATH = re.compile(rf"(?:eval/)?{MEDIA}/\w[\w-]*/{_NAME}")


class Pointer(NamedTuple):
    kind: str
    path: str
    """Relative to the run's folder."""


def new_pointer(kind: str, metric: str, step: int, row: int, digest: str, below: str) -> dict[str, str]:
    """The value for a row."""
    folder = re.sub(r"^-|[^A-Za-z0-9-]+", "_", metric)[:100] or "_"
    return {"media": kind, "path": f"{below}{MEDIA}/{folder}/{step}-{row}-{digest[:8]}{SUFFIXES[kind]}"}


def pointer_in(value: Any) -> Pointer | None:
    """What a row's value points to, if it does. The path cannot lead out of the folder."""
    if type(value) is not dict or value.keys() != {"media", "path"}:
        return None
    kind, path = str(value["media"]), str(value["path"])
    return Pointer(kind, path) if _PATH.fullmatch(path) and Path(path).suffix == SUFFIXES.get(kind) else None


def row_of(name: str) -> int:
    """The number of the row that a file in a run's folder is named for, or 0."""
    return int(match[1]) if (match := _FILE.fullmatch(name)) else 0


def media_files(folder: Path) -> list[str]:
    """The files that are named as `run.log` names them, relative to `folder`."""
    names = (f"{MEDIA}/{each}/{name}" for each in listing(folder / MEDIA) for name in listing(folder / MEDIA / each))
    return list(filter(row_of, names))
