"""Where lanes run: in this process, or in a worker. Both take orders and answer with messages."""

import gc
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import get_temp_dir
from time import monotonic
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from runner.errors import RunnerError
from runner.loader import rereading
from runner.loader.lanes.lane import Lane, Piece
from runner.loader.lanes.rows import Recipe
from runner.loader.options import Options
from runner.loader.portable import check_sendable
from runner.loader.source import Failed, attempt
from runner.loader.workers import Context, for_sending, start_worker
from runner.process.signals import blocked
from runner.seeding.generators import Borrowed

States = dict[int, dict[str, Any]]
Message = tuple[str, int, Any]
"""Its kind, its lane and a value. An order is `next`, `state` or `rows`, with the count of batches taken.

The answers have those kinds too, or are `replayed` (a count), `differs` (from what was saved) and `error`.
"""
_REPORT_SECONDS = 0.1
_SEEK_SECONDS = 0.5
"""How often a worker says that it is still seeking."""
_BY_VALUE_BYTES = 2**20
"""Up to here, copying a tensor through the socket is quicker than handing over shared memory."""


class _Served:
    """Some lanes, each taken to its saved state when its first batch is wanted."""

    def __init__(self, recipe: Recipe, states: States, send: Callable[[Message], None]) -> None:
        self._lanes = {lane: Lane(recipe, lane) for lane in states}
        self._unrestored, self._send = dict(states), send
        self._replayed, self._reported = 0, monotonic()

    def _report(self, batches: int) -> None:
        self._replayed += batches
        if self._replayed and (not batches or monotonic() > self._reported + _REPORT_SECONDS):
            self._send(("replayed", 0, self._replayed))
            self._replayed, self._reported = 0, monotonic()

    def serve(self, kind: str, lane: int, given: int) -> None:
        own = self._lanes[lane]
        if (state := self._unrestored.pop(lane, None)) and state["batches"]:
            if not own.restore(state, self._report):
                self._send(("differs", lane, None))
            self._report(0)
        own.forget(given)
        self._send((kind, lane, own.next() if kind == "next" else own.rows() if kind == "rows" else own.state(given)))


class Here:
    """Does nothing ahead of time: an order is carried out when its answer is waited for."""

    def __init__(self, recipe: Recipe, states: States, receive: Callable[[Message], None]) -> None:
        self._served = _Served(recipe, states, receive)
        self._orders: deque[Message] = deque()

    def order(self, order: Message) -> None:
        self._orders.append(order)

    def wait(self, lane: int) -> None:
        self._served.serve(*self._orders.popleft())

    def close(self) -> None:
        del self._served


def _wrapped(error: Exception, lane: int) -> ExceptionWrapper:
    return ExceptionWrapper((type(error), error, error.__traceback__), f"in the worker of lane {lane}")


def _unwrapped(wrapper: ExceptionWrapper) -> Failed:
    return attempt(wrapper.reraise)  # type: ignore[no-any-return]


def _work(recipe: Recipe, states: States, connection: Connection, parent: int) -> None:
    gc.freeze()  # A collection would write to all that the worker inherited, and so copy it.
    start_worker(parent, None, 0)
    torch.set_num_threads(1)
    outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    unchecked = set(states)

    def post() -> None:  # In a thread, so that a full pipe does not hold up the next batch.
        seen = rereading.progress()
        while True:
            try:
                connection.send_bytes(outbox.get(timeout=_SEEK_SECONDS))
            except queue.Empty:
                if seen != (seen := rereading.progress()):
                    connection.send(("replayed", 0, 0))

    def send(message: Message) -> None:
        _, lane, piece = message
        if isinstance(piece, Piece) and type(piece.batch) is Failed:
            piece.batch = _wrapped(piece.batch.error, lane)
        elif isinstance(piece, Piece):
            if lane in unchecked:
                check_sendable(piece.batch)
                unchecked.remove(lane)
            piece.batch = for_sending(piece.batch, _BY_VALUE_BYTES)
        outbox.put(ForkingPickler.dumps(message))

    threading.Thread(target=post, daemon=True).start()
    orders: deque[Message] = deque()
    lane = min(states)
    try:
        served = _Served(recipe, states, send)
        while True:
            while not orders or connection.poll():
                order = connection.recv()
                orders.appendleft(order) if order[0] != "next" else orders.append(order)  # The loop is waiting.
            kind, lane, given = orders.popleft()
            served.serve(kind, lane, given)
    except Exception as error:
        send(("error", lane, error if isinstance(error, RunnerError) else _wrapped(error, lane)))
        threading.Event().wait()


def _stop(processes: list[Any], connections: list[Connection], owner: int) -> None:
    if os.getpid() == owner:
        started = [process for process in processes if process.pid is not None]
        for process in started:
            process.kill()
        for process in started:
            process.join()
            process.close()
        for connection in connections:
            connection.close()


class Workers:
    """Processes that share the lanes, and work through their orders ahead of the loop."""

    def __init__(
        self, recipe: Recipe, states: States, receive: Callable[[Message], None], count: int, options: Options
    ) -> None:
        context = Context(options.multiprocessing_context)
        self._name, self._receive, self._timeout = recipe.name, receive, options.timeout or None
        self._processes = context.processes
        self._connections: list[Connection] = []
        self._worker = {lane: index % count for index, lane in enumerate(states)}
        self.close = weakref.finalize(self, _stop, self._processes, self._connections, os.getpid())
        get_temp_dir()  # They share this one. A worker that is killed would leave its own behind.
        with Borrowed(), blocked():  # They are born with the stop signals blocked, until they have their handlers.
            for worker in range(count):
                own = {lane: state for lane, state in states.items() if self._worker[lane] == worker}
                ours, theirs = context.Pipe()
                self._connections.append(ours)  # type: ignore[arg-type]
                with theirs:
                    process = context.Process(_work, (recipe, own, theirs, os.getpid()))
                    process.daemon = True
                    process.start()

    def order(self, order: Message) -> None:
        try:
            self._connections[self._worker[order[1]]].send(order)
        except OSError:
            raise self._died(self._worker[order[1]]) from None

    def wait(self, lane: int) -> None:
        """Passes on at least one message, from whichever worker has any."""
        sentinel = self._processes[self._worker[lane]].sentinel
        ready = wait([*self._connections, sentinel], self._timeout)
        if not ready:
            raise TimeoutError(f"Loader {self._name!r} waited {self._timeout} seconds for a batch of lane {lane}")
        if sentinel in ready:
            raise self._died(self._worker[lane])
        for worker, connection in enumerate(self._connections):
            if connection in ready:
                try:
                    kind, source, value = connection.recv()
                except (EOFError, OSError):
                    raise self._died(worker) from None
                if kind == "error":
                    raise value if isinstance(value, Exception) else _unwrapped(value).error
                if isinstance(value, Piece) and isinstance(value.batch, ExceptionWrapper):
                    value.batch = _unwrapped(value.batch)
                self._receive((kind, source, value))

    def _died(self, worker: int) -> RuntimeError:
        self._processes[worker].join(1)
        return RuntimeError(
            f"A worker of loader {self._name!r} ended with status {self._processes[worker].exitcode}.\n"
            "  Status -9 often means that memory ran out: use fewer workers or lanes, or a smaller buffer."
        )
