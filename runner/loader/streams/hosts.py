"""Where lanes run: in this process, or in a worker. Both take orders and answer with messages.

Each is a kind, a lane and a value. An order is `next`, `state` or `rows`, with the count of batches taken.
The answers have those kinds too, or are `replayed` (a count) and `differs` (from what was saved).
"""

import functools
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from runner.loader.options import Options
from runner.loader.pool import Message, Pool, Send
from runner.loader.streams.lane import Lane
from runner.loader.streams.rows import Recipe

States = dict[int, dict[str, Any]]
_REPORT_SECONDS = 0.1


class _Served:
    """Some lanes, each taken to its saved state when its first batch is wanted."""

    def __init__(self, recipe: Recipe, states: States, send: Send) -> None:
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

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()


class Here:
    """Does nothing ahead of time: an order is carried out when its answer is waited for."""

    def __init__(self, recipe: Recipe, states: States, receive: Send) -> None:
        self._served = _Served(recipe, states, receive)
        self._orders: deque[Message] = deque()

    def order(self, order: Message) -> None:
        self._orders.append(order)

    def wait(self) -> None:
        self._served.serve(*self._orders.popleft())

    def close(self) -> None:
        self._served.close()


def _server(recipe: Recipe, states: States, send: Send) -> Callable[..., None]:
    return _Served(recipe, states, send).serve


class Workers:
    """Processes that share the lanes, and work through their orders ahead of the loop."""

    def __init__(self, recipe: Recipe, states: States, receive: Send, count: int, options: Options) -> None:
        lanes, self._receive = list(states), receive
        self._worker = {lane: index % count for index, lane in enumerate(lanes)}
        shares = [{lane: states[lane] for lane in lanes[worker::count]} for worker in range(count)]
        servers = [functools.partial(_server, recipe, share) for share in shares]
        self._pool = Pool(recipe.name, servers, options, cpu_only=True)

    def order(self, order: Message) -> None:
        self._pool.order(self._worker[order[1]], order, is_urgent=order[0] != "next")  # The loop is waiting.

    def wait(self) -> None:
        for message in self._pool.messages():
            self._receive(message)

    def close(self) -> None:
        self._pool.close()
