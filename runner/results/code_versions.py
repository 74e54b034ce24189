"""Which runs were made by the same code."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runner.directory.aside import standing
from runner.errors import RunnerError
from runner.results.stored_run import StoredRun
from runner.snapshot.imports import RunCode

CODE = "code"
"""What `--over` and the tables call it."""
_Files = dict[Path, str]


class CodeVersions:
    """Of one experiment's runs. Comments and formatting make no other version."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._files: dict[StoredRun, _Files] = {}
        meanings: dict[str, str] = {}
        versions: dict[Path, set[str]] = defaultdict(set)
        for run in runs:
            self._files[run] = {}
            with contextlib.suppress(OSError, RunnerError):
                code = RunCode(standing(run.dir))
                for file, each in code.files.items():
                    meaning = meanings.get(each.sha256) or meanings.setdefault(each.sha256, code.meaning(file))
                    self._files[run][file] = meaning
                    versions[file].add(meaning)
        self.edited = sorted(file for file, each in versions.items() if len(each) > 1)
        """The files of which the runs have imported more than one version."""

    def split(self, runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
        """By a short hash of their code. A run need not have imported all that the others of its version have."""
        if not self.edited:
            return {"": list(runs)}
        versions: list[_Files] = []
        own: dict[StoredRun, _Files] = {}
        for run in sorted(runs, key=lambda run: -len(self._files[run])):
            files = self._files[run]
            fitting = (each for each in versions if files and all(each.get(f, m) == m for f, m in files.items()))
            own[run] = next(fitting, {})
            if files and not own[run]:
                versions.append(own[run])
            own[run] |= files
        found = defaultdict(list)
        for run in runs:
            found[self._name(own[run])].append(run)
        return found

    def _name(self, files: _Files) -> str:
        return hashlib.sha256(repr(list(map(files.get, self.edited))).encode()).hexdigest()[:6] if files else "unknown"

    def pair(self) -> tuple[StoredRun, StoredRun]:
        """Two runs with different versions of the first edited file."""
        by_version = {files[self.edited[0]]: run for run, files in self._files.items() if self.edited[0] in files}
        first, second, *_ = by_version.values()
        return first, second
