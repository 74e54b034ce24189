"""The `snapshot` group: which of the project's files are copied into a run."""

import fnmatch
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from runner.directory.names import LOCK
from runner.errors import RunnerError
from runner.snapshot.sources import PACKAGE, Sources
from runner.spelling import KEY

__all__ = ["Nothing", "Project", "Script", "Snapshot"]

_SKIPPED = {"__pycache__", "node_modules", "build", "dist"}
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", "run.json", LOCK}
_OUTPUTS = {*_SKIPPED, "outputs", "multirun", "runs", "wandb"}
_LARGEST_FOLDER = 20_000
_MOST_CONFIG_FOLDERS = 1_000


class Snapshot(Protocol):
    def files(self, project: Path, script: Path | None) -> Iterable[Path]:
        """Paths relative to `project`. `script` is the entry's file, when that is the project's own."""


@dataclass
class Project:
    """The Python files and the configs, and any other module of the project once it is imported."""

    exclude: list[str] = field(default_factory=list)
    follows_imports = True

    def __post_init__(self) -> None:
        if not isinstance(self.exclude, list) or not all(isinstance(item, str) for item in self.exclude):
            raise RunnerError(f"{KEY}snapshot.exclude must be a list of patterns, as in [old/*], not {self.exclude!r}")

    def files(self, project: Path, script: Path | None) -> Iterator[Path]:
        yield from self._walk(project, Path(), 0, {PACKAGE})

    def _walk(self, project: Path, place: Path, barren: int, seen: set[Path]) -> Iterator[Path]:
        """Gives up after two levels with no source, so that a data set of a million files costs nothing."""
        real = (project / place).resolve()
        try:
            with os.scandir(real) as listing:
                entries = {entry.name: entry for entry in itertools.islice(listing, _LARGEST_FOLDER)}
        except OSError:
            return
        if place.parts and (real in seen or entries.keys() & _NOT_SOURCE):
            return
        seen.add(real)
        is_config = place.parts[:1] == ("configs",)
        suffixes = (".py", ".yaml", ".yml") if is_config else (".py",)
        has_source = is_config or not place.parts or any(name.endswith(suffixes) for name in entries)
        barren = 0 if has_source else barren + 1
        for name, entry in sorted(entries.items()):
            path = place / name
            if name.startswith(".") or any(fnmatch.fnmatch(path.as_posix(), p.rstrip("/")) for p in self.exclude):
                continue
            if name.endswith(suffixes) and entry.is_file():
                yield path
            elif barren < 2 and (is_config or (name.isidentifier() and name not in _SKIPPED)) and os.path.isdir(entry):
                yield from self._walk(project, path, barren, seen)


def config_files(sources: Sources, folders: Iterable[Path]) -> list[Path]:
    """The YAML files of a script's config folders. One may be the project's own folder, with data and outputs in it."""
    root, found = sources.sweep_copy or sources.project, []
    for folder in folders:
        for place, below, names in itertools.islice(os.walk(root / folder), _MOST_CONFIG_FOLDERS):
            is_source = Path(place) == root / folder or not _NOT_SOURCE & {*names, *below}
            found += [Path(place, n).relative_to(root) for n in names if is_source and n.endswith((".yaml", ".yml"))]
            below[:] = [name for name in sorted(below) if is_source and name[0] != "." and name not in _OUTPUTS]
    return sorted(found)


class Script:
    """The entry's file alone."""

    def files(self, project: Path, script: Path | None) -> list[Path]:
        return [script] if script else []


class Nothing:
    """No copy. An edit to imported code is still noticed, but `code=saved` has nothing to run."""

    def files(self, project: Path, script: Path | None) -> list[Path]:
        return []
