"""Which of the project's modules a run has imported, and whether they have been edited since."""

import ast
import json
import warnings
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import CODE, IMPORTS
from runner.files import exists, patiently
from runner.snapshot.sources import Sources, digest


class Imported(NamedTuple):
    file: Path
    sha256: str
    syntax: str | None = None
    """Recorded when the run keeps no copy to compare with."""


def syntax_of(content: bytes) -> str:
    """The same for texts that differ in comments, formatting and docstrings, unless the code reads those."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):
        return digest(content)
    dumped = ast.dump(tree)
    reads_docs = "'__doc__'" in dumped or "'getdoc'" in dumped
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.kind = None
        elif isinstance(body := getattr(node, "body", None), list) and not reads_docs:
            body[:] = [line for line in body if not _is_idle(line)]
    return digest(ast.dump(tree).encode(errors="backslashreplace"))


def _is_idle(line: ast.stmt) -> bool:
    return isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))


def read_imports(run: Path) -> dict[str, Imported]:
    """By the module's name."""
    imports, path = {}, run / IMPORTS
    for line in patiently(Path.read_bytes, path).splitlines() if exists(path) else []:
        try:
            entry = json.loads(line)
            imports[entry["module"]] = Imported(Path(entry["file"]), entry["sha256"], entry.get("syntax"))
        except (ValueError, KeyError, TypeError):  # Torn by a kill.
            continue
    return imports


class RunCode:
    def __init__(self, run: Path) -> None:
        self._saved = Sources(run / CODE)
        self.files = {each.file: each for each in read_imports(run).values()}

    def _copy(self, file: Path) -> bytes | None:
        content = _content(self._saved, file)
        return content if content is not None and digest(content) == self.files[file].sha256 else None

    def meaning(self, file: Path) -> str:
        """Equal in two runs whose versions of `file` are the same code."""
        copy = self._copy(file)
        return syntax_of(copy) if copy is not None else self.files[file].syntax or self.files[file].sha256

    def retouched(self, sources: Sources) -> list[Path]:
        """The files that differ today in any byte."""
        today = {file: _content(sources, file) for file in self.files}
        return sorted(file for file, text in today.items() if text is None or digest(text) != self.files[file].sha256)

    def edited(self, sources: Sources) -> list[Path]:
        """Those that are other code today."""
        today = {file: _content(sources, file) for file in self.retouched(sources)}
        return [file for file, text in today.items() if text is None or syntax_of(text) != self.meaning(file)]

    def lost(self, sources: Sources) -> list[Path]:
        """Those that are edited, and of which the run has no copy."""
        return [file for file in self.edited(sources) if self._copy(file) is None]


def _content(sources: Sources, file: Path) -> bytes | None:
    path = sources.find(file)
    return None if path is None else patiently(Path.read_bytes, path)
