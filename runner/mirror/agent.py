"""The process that talks to the store.

Once obstore has made a request, it hangs in every process that is forked from that one, as a sweep's jobs and a
loader's workers are. Apart, it also takes no time from a step, and the files that it reads are not the run's inputs.
"""

import contextlib
import importlib.util
import logging
import os
import pickle
import resource
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from runner.errors import MirrorError, RunnerError
from runner.process.signals import blocked, die_with_parent

log = logging.getLogger("runner")
P = ParamSpec("P")
T = TypeVar("T")
_START = "import sys; sys.path.insert(0, sys.argv[1]); from runner.mirror.agent import serve; serve(int(sys.argv[2]))"


class Agent:
    def __init__(self) -> None:
        self.halts: Callable[[], object] = bool
        """Asked while a call is under way, which it can end."""
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def _start(self) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise RunnerError("A mirror needs the `mirror` extra. In a clone of the runner: pip install '.[mirror]'")
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2]), str(theirs.fileno())]
        with theirs, blocked():  # For good: Slurm signals every process of a job, and this one has the last save.
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._pipe = Connection(ours.detach())

    def call(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
        """Paths must be absolute. What the function logs is logged here."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            try:
                self._pipe.send((function, arguments, options))
                kind, value = self._answer()
            except BaseException as error:
                self.close()
                if isinstance(error, EOFError | OSError):
                    raise MirrorError("The process that talks to the mirror has died.") from None
                raise
        if kind == "raised":
            raise value
        return value  # type: ignore[no-any-return]

    def _answer(self) -> tuple[str, Any]:
        while True:
            if self._pipe.poll(0.1):
                kind, value = self._pipe.recv()
                if kind != "logged":
                    return kind, value
                log.log(value[0], "%s", value[1])
            elif self.halts():
                raise MirrorError("Stopped while waiting for the mirror.")

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()


_shared: dict[int, Agent] = {}


def shared() -> Agent:
    """This process's own, which a forked one does not inherit."""
    return _shared.setdefault(os.getpid(), Agent())


def call(function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    return shared().call(function, *arguments, **options)


def take_shared() -> Agent:
    """For a caller that is going to keep it busy."""
    return _shared.pop(os.getpid(), None) or Agent()


@contextlib.contextmanager
def halted_by(halts: Callable[[], object]) -> Iterator[None]:
    """For a process that only takes note of signals."""
    agent = shared()
    agent.halts = halts
    try:
        yield
    finally:
        agent.halts = bool


class _Relay(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(("logged", (record.levelno, record.getMessage())))


def serve(descriptor: int) -> None:
    die_with_parent()
    with contextlib.suppress(ValueError, OSError):  # A run may have thousands of checkpoints, which are held open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    pipe = Connection(descriptor)
    log.addHandler(_Relay(pipe))
    log.setLevel(logging.INFO)
    with contextlib.suppress(EOFError, OSError):
        while True:
            function, arguments, options = pipe.recv()
            try:
                answer = pickle.dumps(("returned", function(*arguments, **options)))
            except (RunnerError, OSError) as error:
                answer = pickle.dumps(("raised", error))
            except Exception:
                answer = pickle.dumps(("raised", RuntimeError(traceback.format_exc())))
            pipe.send_bytes(answer)
    os._exit(0)
