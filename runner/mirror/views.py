"""Mirrored runs as temporary folders that hold only what a reader needs."""

import atexit
import functools
import hashlib
import json
import os
import posixpath
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import CHECKPOINTS, RECORD, TAGS
from runner.errors import RunnerError
from runner.mirror import agent, index
from runner.mirror.address import Address, is_inside, normalised
from runner.mirror.bucket import pool
from runner.mirror.copies import Copy, Want, read_copy, seals_of
from runner.mirror.receiving import damage_error, download, following


class View(NamedTuple):
    address: Address
    entry: index.Entry
    checkpoints: Copy
    fault: str = ""
    """Why its files could not be fetched."""


_views: dict[Path, View] = {}


def view_at(folder: Path) -> View | None:
    return _views.get(folder) if _views else None


@functools.cache
def _scratch(owner: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="runner-mirror-")).resolve()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def _make(address: Address, entry: index.Entry, folder: Path, want: Want | None) -> View:
    def fetch(entry: index.Entry) -> View:
        copy = read_copy(address, entry) if want else {}
        for name in download(address, entry, copy, want(seals_of(copy)), folder) if want else ():
            raise damage_error(address, name)
        return View(address, entry, {name: file for name, file in copy.items() if name.startswith(f"{CHECKPOINTS}/")})

    try:
        view = following(address, entry, fetch)
    except RunnerError as error:
        return View(address, entry, {}, str(error))
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ((RECORD, view.entry.record), (TAGS, view.entry.tags)):
        if content:
            (folder / name).write_text(json.dumps(content))
    return view


def _look(text: str, scratch: Path, want: Want | None, only_top: bool) -> dict[Path, View]:
    below, entries = index.find(text)
    entries = {below.name: entries[below.name]} if only_top and below.name in entries else entries
    root = scratch / hashlib.sha256(below.mirror.encode()).hexdigest()[:8]
    want = None if only_top and len(entries) > 1 else want

    def make(name: str) -> View:
        return _make(Address(below.mirror, name), entries[name], root / name, want)

    views = pool("views").map(make, entries) if want else map(make, entries)
    return {root / name: view for name, view in zip(entries, views, strict=True)}


def look(text: str, want: Want | None, only_top: bool = False) -> dict[Path, View]:
    """The runs at or below a URL. With no `want` they have just their record and their tags."""
    found = agent.call(_look, normalised(text), _scratch(os.getpid()), want, only_top)
    _views.update(found)
    return found


def beside(address: Address, relative: str) -> Address | None:
    """Where a path leads from a run's folder, if that is in the mirror."""
    name = posixpath.normpath(posixpath.join(address.name, relative))
    return Address(address.mirror, name) if is_inside(name) else None
