"""Keeps the record for one attempt at a run."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from runner.config.keys import Config, theirs
from runner.config.secrets import Secrets
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.inexact import inexact
from runner.inputs import audit
from runner.inputs.background import Background
from runner.inputs.packages import version_of
from runner.inputs.record import PACKAGE, note_inputs
from runner.inputs.recorder import Recorder, Scope
from runner.process.ranks import Ranks

_FOR_CHILDREN = "runner.inputs"
_BEFORE_LOOP_SECONDS = 0.2
_AT_STOP_SECONDS = 2.0
_LONGEST_PATH = 4096
_IN_RUN_JSON = ("torch", "numpy")
"""A change to these is reported together with the hardware's."""


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str | os.PathLike) and 0 < len(text := os.fspath(value)) < _LONGEST_PATH:
        yield from [text] * ("\0" not in text)


class Recording:
    def __init__(
        self, project: Path, run: Path, config: Config, secrets: Secrets, ownership: Ownership, ranks: Ranks
    ) -> None:
        named = {os.path.abspath(os.path.expanduser(text)): text for text in _texts(theirs(config))}
        self._scope, self._ranks = Scope(project, run, named, secrets, ownership, ranks.rank, time.time_ns()), ranks
        self._background: Background | None = None
        self._has_waited = False
        self._versions: dict[str, str] = {}
        """Those of earlier attempts that have yet to be compared with today's."""

    def __enter__(self) -> Self:
        recorder = Recorder(self._scope)
        if self._ranks.rank == 0:
            self._versions = {name: each.digest for name, each in recorder.record.inputs() if each.kind == PACKAGE}
            recorder.note_loaded_modules()
        self._background = Background(recorder, self._ranks.world_size)
        audit.listen(recorder)
        # A spawned process unpickles this table before its target, so it too records what it opens.
        multiprocessing.current_process()._config[_FOR_CHILDREN] = recorder  # type: ignore[attr-defined]
        return self

    def mark_new_versions(self) -> None:
        """A package that is not on `sys.path` yet is left for the next call."""
        with audit.unheard():
            today = {name: version for name in self._versions if (version := version_of(name))}
        pairs = [(name, self._versions.pop(name), version) for name, version in today.items()]
        if changes := [f"{name} {old} -> {new}" for name, old, new in pairs if old != new and name not in _IN_RUN_JSON]:
            inexact(f"These packages have changed since the run began: {'; '.join(changes)}.")

    def before_loop(self) -> None:
        """Gives the hashing a moment, so that a small data set has its digests before there is any checkpoint."""
        if self._background is not None and not self._has_waited:
            self._has_waited = True
            self.mark_new_versions()
            self._background.wait(_BEFORE_LOOP_SECONDS)

    def close(self, seconds: float | None = None) -> None:
        """Waits for the hashing to end, for at most `seconds`."""
        background, self._background = self._background, None
        if background is not None:
            audit.listen(None)
            multiprocessing.current_process()._config.pop(_FOR_CHILDREN, None)  # type: ignore[attr-defined]
            background.close(seconds)
            with contextlib.suppress(OSError, RunnerError):
                if self._ranks.rank == 0 and not self._scope.ownership.loss():
                    note_inputs(RunStore(self._scope.run))

    def __exit__(self, *error: object) -> None:
        self.close(_AT_STOP_SECONDS)
