"""Which installed release a file is part of. `importlib.metadata.packages_distributions` would take seconds."""

import contextlib
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata

from runner.inputs.places import site_folders, upward
from runner.snapshot.sources import PACKAGE

_TOP = re.compile(r"\n([^/,.\n]+)")
inherited: dict[str, tuple[str, str]] = {}
"""The release of each installed module that a sweep's launcher has loaded, and so each job that it forks."""


def other_modules() -> Iterator[tuple[str, str]]:
    """The name and the file of each loaded module that is not `inherited`."""
    for name in [name for name in list(sys.modules) if name not in inherited]:
        with contextlib.suppress(KeyError, AttributeError):
            file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]  # A lazy module stays unloaded.
            if isinstance(file, str):
                yield name, file


@functools.cache
def look_up_for_forks() -> None:
    """Once for all jobs: torch alone has thousands of modules."""
    for name, file in other_modules():
        path = os.path.abspath(file)
        with contextlib.suppress(OSError):
            if not path.startswith(f"{PACKAGE}/") and (release := release_of(path)):
                inherited[name] = release
    _releases.cache_clear()  # What a job imports itself may be installed or upgraded until then.


def release_of(path: str) -> tuple[str, str] | None:
    """The name and the version. An editable install's files are not where its metadata is, so they have none."""
    roots = _roots(*sys.path)
    root = next((place for place in upward(path) if place in roots), None)
    if root is None:
        return None
    inner = path[len(root) + 1 :]
    found = _releases(root).get(re.split("[/.]", inner, maxsplit=1)[0], [])
    if len(found) > 1:  # They share a namespace.
        found = [each for each in found if f"\n{inner}," in _files(each)] or found
    return _described(found[0]) if found else None


def version_of(name: str) -> str | None:
    found = next(iter(metadata.distributions(name=name)), None)
    return None if found is None else _described(found)[1]


@functools.lru_cache(maxsize=1)
def _roots(*search_path: str) -> set[str]:
    return {*map(os.path.abspath, search_path), *site_folders()}


@functools.cache
def _described(release: metadata.Distribution) -> tuple[str, str]:
    head = (release.read_text("METADATA") or release.read_text("PKG-INFO") or "").partition("\n\n")[0]
    fields = dict(re.findall(r"^(Name|Version): *(\S+)", head, re.MULTILINE))
    commit = re.search(r'"commit_id": *"(\w{12})', release.read_text("direct_url.json") or "")
    return fields.get("Name", "").lower(), fields.get("Version", "") + (f"@{commit[1]}" if commit else "")


@functools.cache
def _files(release: metadata.Distribution) -> str:
    return "\n" + (release.read_text("RECORD") or "")


@functools.cache
def _releases(root: str) -> dict[str, list[metadata.Distribution]]:
    """By each name that they put at the top of `root`."""
    found: dict[str, list[metadata.Distribution]] = defaultdict(list)
    endings = (".dist-info", *[".egg-info"] * (root in site_folders()))  # A checkout has an egg-info too.
    for name in sorted(os.listdir(root)) if os.path.isdir(root) else ():
        if name.endswith(endings):
            release = metadata.Distribution.at(os.path.join(root, name))
            tops = (release.read_text("top_level.txt") or "").split()
            tops = tops or _TOP.findall("\n" + (release.read_text("RECORD") or "")) or [re.split("[-.]", name)[0]]
            for top in set(tops):
                found[top].append(release)
    return found
