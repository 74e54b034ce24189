"""A fresh process for one job."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from runner.device.driver import driver_started
from runner.inputs.packages import look_up_for_forks
from runner.launch.environment import import_torch
from runner.launch.output import silence
from runner.process.signals import STOP_SIGNALS, blocked, catchable, die_with_parent
from runner.process.start import starting_folder


def safe_start_method() -> str:
    unsafe = sys.platform != "linux" or threading.active_count() > 1 or driver_started()
    return "spawn" if unsafe else "fork"


def _main(pipe: Connection, folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.chdir(folder)
    for number in catchable():
        signal.signal(number, signal.SIG_DFL)
    die_with_parent(signal.SIGTERM)  # So that it saves.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    multiprocessing.set_start_method(None, force=True)  # The job's own workers start as they would alone.
    silence()
    pipe.send(function(*arguments))


class Child:
    def __init__(self, method: str, function: Callable[..., Any], *arguments: Any) -> None:
        if method == "fork":
            import_torch("torch._dynamo")  # Which the first optimizer of every job would import.
            look_up_for_forks()
        else:
            resource_tracker.ensure_running()
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_main, args=(theirs, os.getcwd(), function, arguments))
        self.value: Any = None
        with blocked(), contextlib.chdir(starting_folder()):  # A spawned process runs the script's top first.
            self.process.start()
        theirs.close()

    @property
    def waitable(self) -> Any:
        return self.process.sentinel if self.pipe.closed else self.pipe

    def done(self) -> bool:
        ended = not self.process.is_alive()
        if not self.pipe.closed and (ended or self.pipe.poll()):
            with self.pipe:
                try:
                    self.value = self.pipe.recv() if self.pipe.poll() else None
                except (EOFError, OSError):
                    self.value = None
        return ended
