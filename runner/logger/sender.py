"""Runs a logger's library in a helper process, which follows the run's rows."""

import contextlib
import importlib.util
import json
import logging
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.errors import RunnerError, require_number
from runner.files import OWNED, revive
from runner.logger import RunInfo

POLL_SECONDS = 0.1
STOP_SECONDS = 10.0  # A scheduler is about to kill a stopped run, and its resume sends what is missing.


def require(extra: str, *modules: str) -> None:
    """Refuses the run when a module of the extra is missing, without importing any."""
    for module in modules:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:  # A mere folder named `wandb` imports too.
            raise RunnerError(
                f"logger={extra} needs the {extra} extra of exact-runner: {module} is not installed.\n"
                f"  pip install {' '.join(modules)}"
            )


class Sender:
    """A logger whose library runs in a helper process.

    These libraries wait on the network, and draw from the global generators in threads of their own, where
    no shield can reach. So the run only appends rows to a nameless file, which never blocks, and the helper
    follows it. The file starts with the history that stands, so `send` always sees the run from its first
    row and passes on what its service lacks. That one rule covers a resume, a child run and a retry.
    """

    def __init__(self, library: str, send: Callable[["Feed"], None], timeout: float, **options: object) -> None:
        require(library, library)
        require_number(f"logger.{library}.timeout", timeout, 0)
        self._library, self._send, self._timeout, self._options = library, send, timeout, options
        self._helper: subprocess.Popen[bytes] | None = None

    def open(self, run: RunInfo) -> None:
        folder = run.dir.absolute() / self._library
        if not folder.exists():
            folder.mkdir()
            (folder / OWNED).touch()
        self._output = folder / "sender.log"
        # The loggers' own keys are left out, since an address can hold a password.
        config = {key: value for key, value in run.config.items() if key != "logger"}
        with contextlib.ExitStack() as stack:
            self._spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            self._unwritten = bytearray()
            header = {"folder": folder, "name": run.name, "uid": run.uid, "config": config}
            self._write({**header, "options": self._options})
            for row in run.history():
                self._write(row)
            self._messages, theirs = os.pipe()
            stack.callback(os.close, self._messages)
            os.set_blocking(self._messages, False)
            send = f"{self._send.__module__}:{self._send.__name__}"
            arguments = [send, *map(str, (os.getpid(), self._spool.fileno(), theirs))]
            with open(theirs, "wb"), open(self._output, "ab") as output:
                self._helper = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=(self._spool.fileno(), theirs),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,
                )
            self._files = stack.pop_all()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._helper is not None:
            with contextlib.suppress(OSError):  # The row is written with the next one.
                self._write({**values, "step": step, "time": time.time()})
            self._relay()

    def close(self, status: str) -> None:
        helper, self._helper = self._helper, None
        if helper is None:
            return
        seconds = min(self._timeout, STOP_SECONDS) if status == "stopped" else self._timeout
        with self._files:
            try:
                self._write(status)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    helper.wait(seconds)
            finally:
                code = helper.poll()
                helper.kill()
                helper.wait()
            self._relay()
        if code != 0:
            late = f" within {seconds:g} s (logger.{self._library}.timeout)" if code is None else ""
            raise ConnectionError(f"not every row was delivered{late}. See {self._output}")

    def _write(self, value: object) -> None:
        self._unwritten += json.dumps(value, default=_plain).encode() + b"\n"
        while self._unwritten:
            del self._unwritten[: self._spool.write(self._unwritten)]

    def _relay(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in os.read(self._messages, 1 << 20).splitlines():
                self._say(*json.loads(line))

    def _say(self, level: int, text: str) -> None:
        logging.getLogger("runner").log(level, "logger %s: %s", self._library, text)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else str(value)


class Feed:
    """The helper's view of its run."""

    def __init__(self, pid: int, spool: int, messages: int) -> None:
        self.pid, self._spool, self._messages = pid, spool, messages
        header = next(self._follow())[0]
        self.folder = Path(header["folder"])
        self.name: str = header["name"]
        self.uid: str = header["uid"]
        self.config: dict[str, Any] = header["config"]
        self.options: dict[str, Any] = header["options"]
        self.status = "running"
        self._said: set[str] = set()

    def batches(self) -> Iterator[list[dict[str, Any]]]:
        """Every row from the run's first, as it arrives. At the end, `status` is the run's last."""
        for number, lines in enumerate(self._follow()):
            rows = lines if number else lines[1:]  # The first line is the header.
            if isinstance(lines[-1], str):
                self.status = rows.pop()
                yield revive(rows)
                return
            yield revive(rows)

    def take_media(self, row: dict[str, Any]) -> list[tuple[str, str, Path]]:
        """Takes the pointers out of a row, and gives the name, kind and file of each whose file is there."""
        from runner.directory.media import pointer_in

        found = [(name, pointer) for name, value in row.items() if (pointer := pointer_in(value))]
        for name, _ in found:
            del row[name]
        files = [(name, kind, self.folder.parent / path) for name, (kind, path) in found]
        return [(name, kind, path) for name, kind, path in files if path.is_file()]

    def closed(self) -> bool:
        """Whether the run has written its status, the one line that is a string."""
        return os.pread(self._spool, 2, os.fstat(self._spool).st_size - 2) == b'"\n'

    def say(self, level: int, text: str) -> None:
        """Shows a message in the run's log, once."""
        if text not in self._said:
            self._said.add(text)
            # Short enough for a pipe to carry in one piece, however it is escaped.
            os.write(
                self._messages, json.dumps([level, text[:600]], ensure_ascii=False).encode(errors="replace") + b"\n"
            )

    def _follow(self) -> Iterator[list[Any]]:
        position, rest = 0, b""
        while True:
            block = os.pread(self._spool, 1 << 18, position)
            position += len(block)
            *lines, rest = (rest + block).split(b"\n")
            if lines:
                yield [json.loads(line) for line in lines]
            elif not block:
                time.sleep(POLL_SECONDS)


def serve() -> None:
    """The helper's main function. It tries until it succeeds, or fails once more after the run's end."""
    # Slurm signals every process of a job. The helper ends when its run tells it to, or is gone.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    feed = Feed(*map(int, sys.argv[2:]))
    threading.Thread(target=_end_with, args=(feed.pid,), daemon=True).start()
    send = pkgutil.resolve_name(sys.argv[1])
    pause = 0.0
    while True:
        last = feed.closed()
        try:
            send(feed)
            return
        except Exception as error:
            print(_without_passwords(traceback.format_exc()), file=sys.stderr)
            if not pause:
                feed.say(
                    logging.WARNING, _without_passwords(f"failed, and will try again. {type(error).__name__}: {error}")
                )
        if last:
            sys.exit(1)
        pause = min(2 * pause + 1, 300)
        retry = time.monotonic() + pause
        while time.monotonic() < retry and not feed.closed():
            time.sleep(POLL_SECONDS)


def _without_passwords(text: str) -> str:
    """A client's errors quote the service's address."""
    return re.sub(r"(://[^\s:/@]*:)[^\s/]+@", r"\1***@", text)


def _end_with(pid: int) -> None:
    # At once, so that this helper cannot race the one that a resume starts.
    while os.getppid() == pid:
        time.sleep(POLL_SECONDS)
    os._exit(1)
