"""Logging and prints, to the console and to `run.log`.

Both are written without a buffer: a kill loses nothing, and a forked worker inherits no held lock.
"""

import contextlib
import faulthandler
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_CLEAR_BAR = "\r\x1b[J"


def _write(descriptor: int, text: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or a full disk must not end the run.
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(descriptor, data) :]


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        descriptor = 2 if record.levelno >= logging.WARNING else 1
        start = "Warning: " if record.levelno == logging.WARNING else ""
        _write(descriptor, f"{_CLEAR_BAR if os.isatty(descriptor) else ''}{start}{self.format(record)}\n")


class _File(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        _write(self._descriptor, self.format(record) + "\n")


class _Tee:
    def __init__(self, stream: TextIO, descriptor: int) -> None:
        self._stream = stream
        self.descriptor: int | None = descriptor
        self._clears, self._line_start = stream.isatty(), True

    def write(self, text: str) -> int:
        if self.descriptor is not None and not text.startswith("\r"):  # Not the redraws of a progress bar.
            _write(self.descriptor, text)
        with contextlib.suppress(OSError):
            self._stream.write(_CLEAR_BAR + text if self._clears and self._line_start and text.strip() else text)
            self._line_start = text.endswith("\n") or (self._line_start and not text)
            if self._line_start:
                self._stream.flush()
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def log_to_console() -> None:
    """Shows INFO and above, as Hydra does, unless logging is set up already."""
    root = logging.getLogger()
    if not root.handlers:
        root.addHandler(_Console())
        root.setLevel(logging.INFO)
        for name in ("alembic", "httpx", "httpx2"):  # These log every plugin and every request.
            logging.getLogger(name).setLevel(logging.WARNING)


def append(path: Path, text: str) -> None:
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def silence() -> None:
    """Cuts a sweep's job off from the terminal, which is the sweep's."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    logging.getLogger().handlers[:] = [logging.NullHandler()]


@contextlib.contextmanager
def captured(path: Path, quiet: bool) -> Iterator[None]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    handler, streams = _File(descriptor), (sys.stdout, sys.stderr)
    tees = [] if quiet else [_Tee(stream, descriptor) for stream in streams]
    if quiet:  # What C code and subprocesses print then goes there too.
        for stream, number in zip(streams, (1, 2), strict=True):
            os.dup2(descriptor, number)
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    else:
        sys.stdout, sys.stderr = tees  # type: ignore[assignment]
    logging.getLogger().addHandler(handler)
    watches_faults = not faulthandler.is_enabled()
    if watches_faults:
        faulthandler.enable(descriptor)
    try:
        yield
    finally:
        if watches_faults:
            faulthandler.disable()
        logging.getLogger().removeHandler(handler)
        sys.stdout, sys.stderr = streams
        for tee in tees:  # A library may have kept one.
            tee.descriptor = None
        os.close(descriptor)
