"""Imports the project's modules from a run's saved code, and records which ones the run has used.

A module keeps its `__file__` in the project, so data that lies beside it and breakpoints set in it are
found. Only its text comes from the copy, which an edit made while the run goes on cannot reach.
"""

import contextlib
import importlib.util
import json
import linecache
import multiprocessing
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from runner.directory.names import CODE, IMPORTS
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import patiently
from runner.snapshot.imports import Imported, note_imports, read_imports, syntax_of
from runner.snapshot.sources import Sources, digest
from runner.spelling import KEY

_FOR_CHILDREN = "runner.importer"


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, importer: "Importer") -> None:
        super().__init__(name, str(importer.sources.project / file))
        self._file, self._importer = file, importer

    def get_code(self, fullname: str) -> CodeType:
        return self._importer.compiled(self.name, self._file)


class Importer:
    def __init__(
        self, sources: Sources, run: Path | None = None, ownership: Ownership | None = None, copies: bool = False
    ) -> None:
        """With a `ownership` on the run, what is imported is recorded there."""
        self.sources, self._run, self._ownership, self._copies = sources, run, ownership, copies
        self._known = read_imports(run) if run else {}
        self._served: set[str] = set()
        self._stores: dict[int, RunStore] = {}

    def __enter__(self) -> Self:
        self.sources.enter_path()
        sys.meta_path.insert(0, self)
        # A spawned process unpickles this table before its target, so it too imports the saved code.
        multiprocessing.current_process()._config[_FOR_CHILDREN] = self  # type: ignore[attr-defined]
        return self

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)
        multiprocessing.current_process()._config.pop(_FOR_CHILDREN, None)  # type: ignore[attr-defined]
        for name in self._served:  # The next job of this process may have other code.
            sys.modules.pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self.sources, self._run, self._ownership, self._copies)

    def _places(self, file: Path) -> list[Path]:
        return ([self._run / CODE / file] if self._run else []) + self.sources.places(file)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._known:
            return self._spec(name, self._known[name].file)
        others = (
            finder for finder in sys.meta_path if not isinstance(finder, Importer) and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.origin is not None:
            ours = type(spec.loader) is SourceFileLoader and spec.origin.startswith(str(self.sources.project))
            file = self.sources.relative(spec.origin) if ours else None
            return spec if file is None else self._spec(name, file)
        # Not in the project as it is now, but it may be saved, frozen or bundled.
        folders = (self.sources.relative(entry) for entry in path or sys.path if isinstance(entry, str))
        for base in (folder / name.rpartition(".")[2] for folder in folders if folder is not None):
            for file in (base / "__init__.py", base.with_name(f"{base.name}.py")):
                if any(place.is_file() for place in self._places(file)):
                    return self._spec(name, file)
            if any(place.is_dir() for place in self._places(base)) and (spec is None or name == "experiments"):
                spec = ModuleSpec(name, None, is_package=True)
                spec.submodule_search_locations = [str(self.sources.project / base)]
                self._served.add(name)
                break
        return spec

    def _spec(self, name: str, file: Path) -> ModuleSpec | None:
        self._served.add(name)
        return importlib.util.spec_from_file_location(
            name, self.sources.project / file, loader=_Loader(name, file, self)
        )

    def compiled(self, name: str, file: Path) -> CodeType:
        origin, content = self.read(name, file)  # Never a .pyc, which can miss an edit made within the same second.
        return compile(content, origin, "exec", dont_inherit=True)

    def read(self, name: str, file: Path) -> tuple[str, bytes]:
        """A module's text, and the path of a file that holds it: the project's own, if that is the same."""
        known = self._known.get(name)
        versions = {place: patiently(Path.read_bytes, place) for place in self._places(file) if place.is_file()}
        content = next((text for text in versions.values() if known is None or known.sha256 == digest(text)), None)
        if content is None and known is not None:
            content = next((text for text in versions.values() if known.syntax == syntax_of(text)), None)
        if content is None:
            raise RunnerError(f"The version of {file} that this run imported is gone. Go on with {KEY}code=current.")
        if self._run and self._ownership and known is None and not self._ownership.loss():
            self._record(self._run, name, file, content)
        same = [place for place, text in versions.items() if text == content]
        own = self.sources.project / file
        origin = str(own if own in same else same[0])
        with contextlib.suppress(SyntaxError, UnicodeError):  # Compiling it tells the user.
            lines = importlib.util.decode_source(content).splitlines(keepends=True)
            for path in (origin, str(own)):  # Tracebacks and `inspect` show the text that runs.
                linecache.cache[path] = (len(content), None, lines, path)
        return origin, content

    def _record(self, run: Path, name: str, file: Path, content: bytes) -> None:
        store = self._stores.setdefault(os.getpid(), RunStore(run))  # A forked worker may get here.
        if self._copies:
            store.write({f"{CODE}/{file.as_posix()}": content})
        self._known[name] = known = Imported(file, digest(content), None if self._copies else syntax_of(content))
        entry = {"module": name, "file": file.as_posix(), "sha256": known.sha256}
        entry |= {"syntax": known.syntax} if known.syntax else {}
        with open(run / IMPORTS, "a+b", buffering=0) as imports:
            torn = imports.tell() and imports.seek(-1, 2) >= 0 and imports.read(1) != b"\n"
            imports.write(b"\n" * bool(torn) + json.dumps(entry).encode() + b"\n")
        note_imports(store)


def _install(*arguments: Any) -> Importer:
    return Importer(*arguments).__enter__()
