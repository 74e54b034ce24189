"""The rows of `metrics.jsonl`, with their media and the loggers that follow them."""

import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.directory.names import METRICS
from runner.directory.ownership import Ownership
from runner.directory.rows import read_rows
from runner.errors import LostError, SaveError
from runner.files import strict
from runner.inexact import inexact
from runner.logger import Logger, RunInfo
from runner.logger.delivery import Delivery, named
from runner.outputs.media import MediaFiles

log = logging.getLogger("runner")


class History:
    def __init__(self, folder: Path, loggers: Sequence[Logger], writes: bool, ownership: Ownership) -> None:
        self.length = 0
        """Bytes of the file that stand."""
        self.rows = 0
        self.names: dict[str, None] = {}
        self.latest: dict[str, Any] = {}
        self._path, self._writes = folder / METRICS, writes
        self._media = MediaFiles(folder, ownership)
        self._loggers = named(loggers)
        self._delivery: Delivery | None = None
        self._descriptor: int | None = None
        self._unwritten = b""
        self.opened = False
        self.held: list[tuple[int, dict[str, Any]]] | None = None
        """Rows that wait for `open`, while a resume is on trial."""

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.length, "rows": self.rows, "names": list(self.names)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.length, self.rows, self.names = saved["length"], saved["rows"], dict.fromkeys(saved["names"])

    def open(self, **info: Any) -> None:
        """Cuts the file back to where a checkpoint left it, or to nothing. Until then, rows are only counted."""
        self.opened, held, self.held = True, self.held or [], None
        self.rows -= len(held)
        if self._writes:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            if self.length and os.pread(self._descriptor, 1, self.length - 1) != b"\n":
                inexact(f"{METRICS} has lost rows from before the checkpoint, and the run goes on without them.")
                self.length = self._path.read_bytes()[: self.length].rfind(b"\n") + 1
            os.ftruncate(self._descriptor, self.length)
            self._media.rewind(self.rows)
            run = RunInfo(history=lambda: read_rows(self._path), **info)
            self._delivery = Delivery(self._loggers, run, self.length)
        for step, values in held:
            self.append(step, values)

    def append(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        """Gives `values` as the row holds them, with pointers for media."""
        self.rows += 1
        if self.held is not None:
            self.held.append((step, values))
        values = self._media.add(values, step, self.rows, writes=self._descriptor is not None)
        self.latest.update(values)
        self.names.update(dict.fromkeys(values))
        if self._descriptor is not None:
            row = strict({"step": step, "time": round(time.time(), 3), **values})
            line = json.dumps(row, allow_nan=False).encode() + b"\n"
            self.length += len(line)
            behind, self._unwritten = bool(self._unwritten), self._unwritten + line
            try:
                self._write()
            except LostError:
                raise
            except SaveError as error:
                if not behind:
                    log.warning("%s. The rows are kept, and written when there is room.", error)
            if self._delivery is not None:
                self._delivery.send(self.length - len(line), self.length, step, values)
        return values

    def flush(self) -> None:
        """Before a checkpoint, whose writer then calls `sync`."""
        if self._delivery is not None:
            self._delivery.count()
        self._write()

    def _write(self) -> None:
        try:
            self._media.flush()  # First, so that no row points to nothing.
            while self._unwritten and self._descriptor is not None:
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
        except OSError as error:
            raise SaveError(f"Could not write {self._path}: {error}") from None

    def sync(self) -> None:
        if self._descriptor is not None:
            self._media.sync()
            os.fsync(self._descriptor)
        if self._delivery is not None:
            self._delivery.note()

    def close(self, status: str) -> None:
        if self._delivery is not None:
            self._delivery.close(status)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
