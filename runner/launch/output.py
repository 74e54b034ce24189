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

from runner.config.secrets import Secrets

_CLEAR_BAR = "\r\x1b[J"
_LOGGERS = ("runner", "runner.rank")
_SILENCED = "runner.silenced"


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
    def __init__(self, descriptor: int, secrets: Secrets) -> None:
        super().__init__()
        self._descriptor, self._secrets = descriptor, secrets
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        _write(self._descriptor, self._secrets.hide(self.format(record)) + "\n")


class _Tee:
    def __init__(self, stream: TextIO, descriptor: int | None, secrets: Secrets, in_logs: Secrets) -> None:
        self._stream, self.descriptor, self._secrets, self._in_logs = stream, descriptor, secrets, in_logs
        self._clears, self._line_start = stream.isatty(), True

    def write(self, given: str) -> int:
        text = self._secrets.hide(given)
        if self.descriptor is not None and not text.startswith("\r"):  # Not the redraws of a progress bar.
            _write(self.descriptor, self._in_logs.hide(text))
        with contextlib.suppress(OSError):
            self._stream.write(_CLEAR_BAR + text if self._clears and self._line_start and text.strip() else text)
            self._line_start = text.endswith("\n") or (self._line_start and not text)
            if self._line_start:
                self._stream.flush()
        return len(given)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _home() -> logging.Logger:
    """The logger whose handlers get the runner's messages."""
    own = logging.getLogger("runner")
    return logging.getLogger() if own.propagate else own


def stand_apart() -> None:
    """Under `runner.main`, logging is the project's to configure, and must not silence the runner."""
    own = logging.getLogger("runner")
    if own.propagate:
        silenced = any(handler.name == _SILENCED for handler in logging.getLogger().handlers)
        own.propagate = False
        own.setLevel(logging.INFO)
        own.addHandler(logging.NullHandler() if silenced else _Console())
    revive_logger()


def revive_logger() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).disabled = False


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
    handler = logging.NullHandler()
    handler.name = _SILENCED
    for logger in (logging.getLogger(), _home()):
        logger.handlers[:] = [handler]


@contextlib.contextmanager
def _hidden_from_records(secrets: Secrets) -> Iterator[None]:
    """Whichever handlers the project sets up."""
    usual = logging.getLogRecordFactory()

    def make(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = usual(*arguments, **keywords)
        with contextlib.suppress(Exception):  # A handler reports what cannot be formatted.
            record.msg, record.args = secrets.hide(record.getMessage()), None
            if record.exc_info:
                record.exc_text = secrets.hide(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(make if secrets else usual)
    try:
        yield
    finally:
        logging.setLogRecordFactory(usual)


@contextlib.contextmanager
def captured(path: Path | None, quiet: bool, secrets: Secrets, in_logs: Secrets) -> Iterator[None]:
    """A rank that has no `path` to write to only has its secrets hidden."""
    secrets = in_logs if quiet else secrets
    with contextlib.ExitStack() as stack:
        stack.enter_context(_hidden_from_records(secrets))
        descriptor = None if path is None else stack.enter_context(_log_file(path, quiet, in_logs))
        streams, copy = (sys.stdout, sys.stderr), None if quiet else descriptor
        tees = [_Tee(stream, copy, secrets, in_logs) for stream in streams] if secrets or copy is not None else []
        sys.stdout, sys.stderr = tees or streams  # type: ignore[assignment]
        try:
            yield
        finally:
            sys.stdout, sys.stderr = streams
            for tee in tees:  # A library may have kept one.
                tee.descriptor = None


@contextlib.contextmanager
def _log_file(path: Path, quiet: bool, secrets: Secrets) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    handler, logger = _File(descriptor, secrets), _home()
    if quiet:  # What C code and subprocesses print then goes there too.
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            os.dup2(descriptor, number)
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logger.addHandler(handler)
    watches_faults = not faulthandler.is_enabled()
    if watches_faults:
        faulthandler.enable(descriptor)
    try:
        yield descriptor
    finally:
        if watches_faults:
            faulthandler.disable()
        logger.removeHandler(handler)
        os.close(descriptor)
