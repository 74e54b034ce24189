"""The worker processes of a loader. Each carries out its orders in turn, and sends messages back."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.util import get_temp_dir
from typing import Any

import torch

from runner.errors import RunnerError
from runner.loader import rereading
from runner.loader.generators import globals_by_name
from runner.loader.options import Options
from runner.loader.pinning import pinned_for_the_loop
from runner.loader.sending import pickled
from runner.loader.source import Failed
from runner.loader.workers import Context, start_worker
from runner.process.signals import blocked
from runner.seeding.generators import Borrowed

Message = tuple[Any, ...]
Send = Callable[[Message], None]
Server = Callable[[Send], Callable[..., None]]
"""Is called once in a worker, with the way to send. Gives what is then called with the items of each order."""
_SEEK_SECONDS = 0.5
"""How often a worker says that it is still seeking."""


def _post(outbox: queue.SimpleQueue[bytes], connection: Connection) -> None:
    """In a thread, so that a full pipe does not hold up the next batch."""
    seen = rereading.progress()
    while True:
        try:
            connection.send_bytes(outbox.get(timeout=_SEEK_SECONDS))
        except queue.Empty:
            if seen != (seen := rereading.progress()):
                connection.send(None)


def _work(server: Server, connection: Connection, parent: int, cpu_only: bool) -> None:
    gc.freeze()  # A collection would write to all that the worker inherited, and so copy it.
    start_worker(parent, None, 0)
    torch.multiprocessing._set_thread_name("pt_data_worker")  # As torch does. The diagnostics look for it.
    torch.set_num_threads(1)
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_post, args=(outbox, connection), daemon=True).start()

    def send(message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()  # A worker ends by being killed.
        outbox.put(pickled(message, cpu_only))

    orders: deque[Message] = deque()
    try:
        serve = server(send)
        while True:
            while not orders or connection.poll():
                order, is_urgent = connection.recv()
                orders.appendleft(order) if is_urgent else orders.append(order)
            serve(*orders.popleft())
    except Exception as error:
        send(error if isinstance(error, RunnerError) else Failed(error))
        threading.Event().wait()


class _Line:
    """The run's end of the connection to one worker."""

    def __init__(self, name: str, process: Any, connection: Connection) -> None:
        self._name, self.process, self.connection = name, process, connection

    def send(self, order: Any) -> None:
        try:
            self.connection.send(order)
        except OSError:
            raise self.death() from None

    def receive(self) -> Any:
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self.process.join(1)
            if self.process.exitcode is None:
                raise
            raise self.death() from None

    def death(self) -> RuntimeError:
        self.process.join(1)
        status = self.process.exitcode or 0
        how = f"is killed by signal: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
        return RuntimeError(f"Loader {self._name!r}: its worker (pid {self.process.pid}) {how}")


def _arrivals(lines: list[_Line], timeout: float | None) -> Iterator[Message | None]:
    """One from each worker that has sent any, once one has. None says that a worker is still seeking."""
    ready = wait([each for line in lines for each in (line.connection, line.process.sentinel)], timeout)
    for line in lines:
        if line.connection in ready:
            if isinstance(message := line.receive(), Failed | RunnerError):
                raise message.error if isinstance(message, Failed) else message
            yield message
        elif line.process.sentinel in ready:
            raise line.death()


def _pin(lines: list[_Line], inbox: queue.SimpleQueue[Any], device: int) -> None:
    """In a thread, so that the loop does not wait for it. It ends with the first worker that does."""
    try:
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(device)
        while True:
            for message in _arrivals(lines, None):
                inbox.put(message and (*message[:-1], pinned_for_the_loop(message[-1])))
    except Exception as error:
        inbox.put(Failed(error))


def _stop(lines: list[_Line], threads: list[threading.Thread], owner: int) -> None:
    if os.getpid() != owner:
        return
    for line in lines:
        line.process.kill()
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(5)
    for line in lines:
        line.process.join()
        line.process.close()
        line.connection.close()


class Pool:
    """One worker for each of the `servers`.

    With `cpu_only`, sending a tensor on a card is an error. With `pins`, the last item of a message arrives pinned.
    """

    def __init__(
        self, name: str, servers: Sequence[Server], options: Options, cpu_only: bool, pins: bool = False
    ) -> None:
        context, threads = Context(options.multiprocessing_context), list[threading.Thread]()
        self.has_pickled = context.get_start_method() != "fork"
        """Whether the servers were sent to the workers, which moves their tensors to shared memory."""
        self._name, self._timeout = name, options.timeout or None
        self._lines: list[_Line] = []
        self._inbox: queue.SimpleQueue[Any] | None = None
        self.close = weakref.finalize(self, _stop, self._lines, threads, os.getpid())
        get_temp_dir()  # They share this one. A worker that is killed would leave its own behind.
        # They are born with the stop signals blocked, until they have their handlers.
        with Borrowed(), blocked(), globals_by_name() if self.has_pickled else contextlib.nullcontext():
            for server in servers:
                ours, theirs = context.Pipe()
                with theirs:
                    process = context.Process(_work, (server, theirs, os.getpid(), cpu_only))
                    process.daemon = True
                    process.start()
                self._lines.append(_Line(name, process, ours))  # type: ignore[arg-type]
        if pins:
            self._inbox = queue.SimpleQueue()
            arguments = (self._lines, self._inbox, torch.accelerator.current_device_index())
            threads.append(threading.Thread(target=_pin, args=arguments, name="runner-pinning", daemon=True))
            threads[0].start()

    def order(self, worker: int, order: Message, is_urgent: bool = False) -> None:
        """An urgent one comes before those that the worker has not begun."""
        self._lines[worker].send((order, is_urgent))

    def _pinned(self, inbox: queue.SimpleQueue[Any]) -> Iterator[Message | None]:
        try:
            message = inbox.get(timeout=self._timeout)
        except queue.Empty:
            return
        if type(message) is Failed:
            raise message.error
        yield message

    def messages(self) -> Iterator[Message]:
        """Waits for any worker, and gives what has come. After an error other than a timeout, close the pool."""
        has_come = False
        for message in _arrivals(self._lines, self._timeout) if self._inbox is None else self._pinned(self._inbox):
            has_come = True
            if message is None:
                rereading.note_progress()
            else:
                yield message
        if not has_come:
            raise TimeoutError(f"Loader {self._name!r} waited {self._timeout} seconds for its workers")
