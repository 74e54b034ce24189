"""Which of the project's modules a run has imported, and whether they have been edited since."""

import ast
import json
import warnings
from pathlib import Path
from typing import NamedTuple

from runner.directory.names import CODE, IMPORTS
from runner.directory.record import read_record
from runner.directory.seals import seal_of_bytes
from runner.directory.store import RunStore
from runner.files import MISSING, patiently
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


def _recorded(run: Path) -> bytes:
    try:
        return patiently(Path.read_bytes, run / IMPORTS)
    except MISSING:
        return b""


def note_imports(store: RunStore) -> None:
    """Puts into the manifest how the record begins, so that a loss of any part of it shows."""
    store.keep(IMPORTS, note=seal_of_bytes(_recorded(store.folder)))


def _parsed(content: bytes) -> dict[str, Imported]:
    imports = {}
    for line in content.splitlines():
        try:
            entry = json.loads(line)
            imports[entry["module"]] = Imported(Path(entry["file"]), entry["sha256"], entry.get("syntax"))
        except (ValueError, KeyError, TypeError):  # Torn by a kill.
            continue
    return imports


def _sound(run: Path) -> dict[str, Imported] | None:
    """None if the record is damaged."""
    content, note = _recorded(run), RunStore(run).note(IMPORTS)
    imports = _parsed(content)
    if (size := note.partition(":")[0]).isdecimal():
        return imports if seal_of_bytes(content[: int(size)]) == note else None
    if content:  # Nothing vouches for it.
        return imports if len(imports) >= len(set(content.splitlines())) else None
    params = record.params if (record := read_record(run)) else {}
    # Only an entry that is not the project's own imports none of its files.
    module = str(params.get("runner.entry") or params.get("runner_.entry") or params.get("entry") or "runner.")
    return imports if module.startswith("runner.") else None


def read_imports(run: Path) -> dict[str, Imported]:
    """By the module's name. A damaged record tells nothing."""
    return _sound(run) or {}


class RunCode:
    def __init__(self, run: Path) -> None:
        imports = _sound(run)
        self._saved, self.is_damaged = Sources(run / CODE), imports is None
        self.files = {each.file: each for each in (imports or {}).values()}
        for path in (run / CODE).rglob("*.py") if self.is_damaged else ():  # The run may have imported any of them.
            file = path.relative_to(run / CODE)
            self.files[file] = Imported(file, digest(patiently(Path.read_bytes, path)))

    def record(self) -> bytes:
        """One to take a damaged record's place. It names no module, as it knows only files."""
        entries = (
            {"module": f"/{file}", "file": str(file), "sha256": each.sha256} for file, each in self.files.items()
        )
        return "".join(json.dumps(entry) + "\n" for entry in entries).encode()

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
