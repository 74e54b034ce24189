"""Globs in which `key=value` stands for a run's stored parameter.

A folder's name shows only what was typed, and only as much as fits, so `*seed=0-*` cannot be matched against it.
"""

import contextlib
import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from runner.directory.names import listing
from runner.directory.record import RunRecord, read_record

_TERM = re.compile(r"([\w.]+)=(.*?)(?=[,*]+[\w.]+=|,\*?$|$)")


def matches(start: Path, pattern: Path) -> list[Path]:
    found = [start]
    for part in pattern.parts:
        if glob.has_magic(part):
            paths = (folder / name for folder in found for name in sorted(listing(folder)))
            found = [path for path in paths if (part[0] == "." or path.name[0] != ".") and _is_stored_match(path, part)]
        else:
            found = [folder / part for folder in found if (folder / part).exists()]
    return found


def _is_stored_match(path: Path, pattern: str) -> bool:
    return is_match(path, pattern, read_record(path) if _TERM.search(pattern) else None)


def is_match(path: Path, pattern: str, record: RunRecord | None) -> bool:
    """Of one name in a path. `record` is that of the run which lies there, or is going to."""
    terms = list(_TERM.finditer(pattern))
    if not terms or record is None:
        return fnmatchcase(path.name, pattern)
    start = pattern[: terms[0].start()].rstrip(",")
    return fnmatchcase(path.name, f"{start}*") and all(
        any(_is(value, term[2], record.id[:8]) for value in _values(path, record, term[1])) for term in terms
    )


def _values(folder: Path, record: RunRecord, key: str) -> list[Any]:
    """What the run has under `key`, or else under the keys that end so. A name may spell text in its own way."""
    label = dict(_TERM.findall(re.sub(r"-[0-9a-f]{8}$", "", folder.name)))
    stored = record.choices | record.params
    known = label | stored
    keys = [key] if key in known else [each for each in known if each.endswith(f".{key}")]
    keys = keys or [each for each in label if each.endswith(key)]
    spelt = [label[each] for each in keys if each in label and not isinstance(known[each], int | float)]
    return [known[each] for each in keys] + spelt


def _is(value: Any, pattern: str, digest: str) -> bool:
    wanted = pattern.removesuffix("-*")  # That stands for the hash, so the value ends there.
    if type(value) in (int, float):
        wanted = wanted.removesuffix("*") or wanted  # `seed=1*` is not meant for 10.
        with contextlib.suppress(ValueError):
            return bool(value == (int(wanted) if wanted.isdecimal() else float(wanted)))
    texts = {str(value), "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)}
    return any(
        fnmatchcase(text, wanted) or (not pattern.endswith("-*") and fnmatchcase(f"{text}-{digest}", pattern))
        for text in texts
    )
