"""Where a project's file is read from, and copying such files."""

import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runner.errors import RunnerError
from runner.files import atomic_write, patiently
from runner.spelling import GROUP, KEY

PACKAGE = Path(__file__).resolve().parent.parent
BUNDLED = PACKAGE if (PACKAGE / "configs").is_dir() else PACKAGE.parent
"""Holds `configs` and `experiments`: the package in a wheel, and the folder above it in a checkout."""

MOST_FILE_BYTES = 20 * 2**20
MOST_BYTES = 200 * 2**20
MOST_FILES = 20_000


def _remedy() -> str:
    return (
        f"  Leave files out with {KEY}snapshot.exclude=[PATTERN], or use {GROUP}snapshot=script, "
        "or run from the project's folder."
    )


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Sources:
    """Today's code: the project, seen through the copy that a sweep froze, over the bundled experiments."""

    project: Path
    sweep_copy: Path | None = None
    script_folder: Path | None = None
    """Under `runner.main`, where Python looks for the script's imports."""

    def enter_path(self) -> None:
        first, src = str(self.script_folder or self.project), self.project / "src"
        if first not in sys.path:
            sys.path.insert(0, first)
        if self.script_folder is None and str(src) not in sys.path and src.is_dir():
            sys.path.append(str(src))

    def places(self, file: Path) -> list[Path]:
        roots = [self.sweep_copy, self.project, BUNDLED if file.parts[:1] == ("experiments",) else None]
        return [root / file for root in roots if root is not None]

    def find(self, file: Path) -> Path | None:
        return next((path for path in self.places(file) if path.is_file()), None)

    def is_bundled(self, file: Path) -> bool:
        """Whether it comes with the installed runner. In a clone such files are the project's own."""
        return self.find(file) == BUNDLED / file and self.project.resolve() != BUNDLED

    def relative(self, location: str) -> Path | None:
        """A path as the project's own, or None for one outside it, installed in it, or the runner's."""
        path = Path(os.path.abspath(location))
        if not path.is_relative_to(self.project) or path.is_relative_to(PACKAGE):
            return None
        installed = (Path(prefix) for prefix in (sys.prefix, sys.base_prefix))
        if any(path.is_relative_to(prefix) and not self.project.is_relative_to(prefix) for prefix in installed):
            return None
        inner = path.relative_to(self.project)
        return None if {"site-packages", "dist-packages"} & set(inner.parts) else inner

    def module_file(self, module: str) -> Path | None:
        for entry in (self.relative(entry) for entry in (str(self.project), *sys.path)):
            if entry is not None:
                base = entry.joinpath(*module.split("."))
                for file in (base / "__init__.py", base.with_name(f"{base.name}.py")):
                    if self.find(file):
                        return file
        return None

    def read(self, files: Iterable[Path]) -> dict[Path, bytes]:
        """The contents of a snapshot, within its limits."""
        contents: dict[Path, bytes] = {}
        total = 0
        for file in map(Path, files):
            if file.is_absolute() or ".." in file.parts:
                raise RunnerError(f"The snapshot lists {file}, which is not a relative path inside the project.")
            path = self.find(file)
            if path is None or not os.access(path, os.R_OK):
                continue
            size = path.stat().st_size
            total += size
            if size > MOST_FILE_BYTES:
                raise RunnerError(
                    f"{file} has {size >> 20} MiB, and a snapshot takes files of at most 20 MiB.\n{_remedy()}"
                )
            if total > MOST_BYTES or len(contents) >= MOST_FILES:
                raise RunnerError(
                    f"The code in {self.project} is past a snapshot's 200 MiB or 20,000 files.\n{_remedy()}"
                )
            contents[file] = patiently(Path.read_bytes, path)
        return contents


def store(contents: dict[Path, bytes], folder: Path) -> None:
    for file, content in contents.items():
        path = folder / file
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, sync=False) as copy:
                copy.write(content)
