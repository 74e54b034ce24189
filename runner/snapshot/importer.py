"""Imports the project's modules from a run's saved code, and records which ones the run has used.

A module keeps its `__file__` in the project, so data that lies beside it and breakpoints set in it are
found. Only its text comes from the copy, which an edit made while the run goes on cannot reach.
"""

import contextlib
import importlib.util
import json
import linecache
import multiprocessing
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from runner.directory.hold import Hold
from runner.directory.names import CODE, IMPORTS
from runner.errors import RunnerError
from runner.files import patiently
from runner.snapshot.sources import Sources, digest, read_imports, store

_FOR_CHILDREN = "runner.importer"


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: Path, importer: "Importer") -> None:
        super().__init__(name, str(importer.sources.project / file))
        self._file, self._importer = file, importer

    def get_code(self, fullname: str) -> CodeType:
        # Never from a .pyc, which can miss an edit made within the same second.
        origin, content = self._importer.read(self.name, self._file)
        code = compile(content, origin, "exec", dont_inherit=True)
        lines = importlib.util.decode_source(content).splitlines(keepends=True)
        for path in (origin, self.path):  # Tracebacks and `inspect` show the text that runs.
            linecache.cache[path] = (len(content), None, lines, path)
        return code


class Importer:
    def __init__(
        self, sources: Sources, run: Path | None = None, hold: Hold | None = None, copies: bool = False
    ) -> None:
        """With a `hold` on the run, what is imported is recorded there."""
        self.sources, self._run, self._hold, self._copies = sources, run, hold, copies
        self._known = read_imports(run / IMPORTS) if run else {}
        self._served: set[str] = set()

    def __enter__(self) -> Self:
        if str(self.sources.project) not in sys.path:
            sys.path.insert(0, str(self.sources.project))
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
        return _install, (self.sources, self._run, self._hold, self._copies)

    def _places(self, file: Path) -> list[Path]:
        return ([self._run / CODE / file] if self._run else []) + self.sources.places(file)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._known:
            return self._spec(name, self._known[name][0])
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

    def read(self, name: str, file: Path) -> tuple[str, bytes]:
        """A module's text, and the path of a file that holds it: the project's own, if that is the same."""
        wanted = self._known.get(name, (file, None))[1]
        versions = {place: patiently(Path.read_bytes, place) for place in self._places(file) if place.is_file()}
        content = next((text for text in versions.values() if wanted in (None, digest(text))), None)
        if content is None:
            raise RunnerError(f"The version of {file} that this run imported is gone. Go on with code=current.")
        if self._run and self._hold and wanted is None and not self._hold.loss():
            if self._copies:
                store({file: content}, self._run / CODE)
            self._known[name] = (file, digest(content))
            with contextlib.suppress(OSError), open(self._run / IMPORTS, "a+b", buffering=0) as imports:
                torn = imports.tell() and imports.seek(-1, 2) >= 0 and imports.read(1) != b"\n"
                entry = json.dumps({"module": name, "file": file.as_posix(), "sha256": digest(content)})
                imports.write(b"\n" * bool(torn) + entry.encode() + b"\n")
        same = [place for place, text in versions.items() if text == content]
        own = self.sources.project / file
        return str(own if own in same else same[0]), content


def _install(*arguments: Any) -> Importer:
    return Importer(*arguments).__enter__()
