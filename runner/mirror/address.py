"""Where a mirror is, and where a run is in it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from runner.errors import RunnerError
from runner.spelling import KEY

INDEX, PARTS = ".runner-index", ".runner-parts"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


class Address(NamedTuple):
    mirror: str
    """A URL, or an absolute path."""
    name: str = ""
    """The path of a run's folder below `directory.root`, or of a folder of runs."""

    def __str__(self) -> str:
        return f"{self.mirror}/{self.name}".rstrip("/")


def is_url(text: object) -> bool:
    return bool(_URL.match(str(text)))


def is_mirrored(text: str | os.PathLike[str]) -> bool:
    """Whether it leads into a mirror."""
    if is_url(text):
        return True
    path = Path(os.path.abspath(os.path.expanduser(text)))
    return any(os.path.isdir(above / INDEX / path.relative_to(above)) for above in (path, *path.parents))


def normalised(text: str) -> str:
    if not is_url(text):
        return os.path.abspath(os.path.expanduser(text))
    if re.search(r"^\w+://[^/]*:[^/]*@|\?", text):
        raise RunnerError("A mirror's URL is stored with its runs, so it takes no credentials. Put them in variables.")
    if not re.fullmatch(r"(s3|gs|az)://[^/]+(/.*)?", text):
        raise RunnerError(
            f"{text} is no mirror. Give s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH or a path."
        )
    return text.rstrip("/")


def configured(directory: object) -> str | None:
    """The mirror of the config's `directory` node."""
    if not isinstance(directory, dict) or (text := directory.get("mirror")) is None:
        return None
    if not isinstance(text, str) or not text:
        raise RunnerError(f"{KEY}directory.mirror must be a URL, a path or null, not {text!r}")
    mirror = normalised(text)
    root, place = (Path(each).expanduser().resolve() for each in (str(directory.get("root", "runs")), mirror))
    if not is_url(mirror) and (root.is_relative_to(place) or place.is_relative_to(root)):
        raise RunnerError(f"{KEY}directory.mirror and {KEY}directory.root lie one in the other. Use another disk.")
    return mirror


def splits(text: str) -> list[Address]:
    """The ways to read it as a mirror and a name there, the longest mirror first."""
    whole = normalised(text)
    ends = [match.start() for match in re.finditer("(?<![:/])/", whole) if match.start()]
    return [Address(whole[:end], whole[end + 1 :]) for end in [len(whole), *reversed(ends)]]


def is_inside(name: object) -> bool:
    """Whether a relative path from the mirror stays below the folder that it starts in."""
    return isinstance(name, str) and "\0" not in name and not {"", ".", ".."} & {*name.split("/")}
