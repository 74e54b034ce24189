"""Has workers load the batches of a dataset with indices ahead of the loop."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from runner.loader.indexed.loading import Loading
from runner.loader.options import Options
from runner.loader.pool import Pool, Send
from runner.loader.source import Failed, Request, attempt
from runner.loader.workers import WorkerInfo
from runner.seeding import derive

Task = tuple[int, list[Any]]
"""The seed and the keys of a batch."""


def _server(loading: Loading, info: WorkerInfo, send: Send) -> Callable[..., None]:
    def serve(ticket: int, seed: int, keys: list[Any]) -> None:
        if type(unsent := attempt(send, (ticket, loading.load(seed, keys)))) is Failed:
            send((ticket, unsent))

    loading.start_worker(info)
    return serve


class Prefetcher:
    """The workers take the tasks in turn."""

    def __init__(self, request: Request, options: Options, loading: Loading) -> None:
        self._workers, self._ahead = options.num_workers, options.num_workers * options.prefetch
        seed = derive(request.seed, request.name, request.rank, "workers")
        infos = [WorkerInfo(worker, self._workers, seed, request.dataset) for worker in range(self._workers)]
        servers = [functools.partial(_server, loading, info) for info in infos]
        self.pool = Pool(request.name, servers, options, cpu_only=options.optional_workers, pins=options.pin_memory)
        self._tickets = itertools.count()
        self._tasks: Iterator[Task] = iter(())
        self._awaited: deque[int] = deque()
        self._come: dict[int, Any] = {}

    def begin(self, tasks: Iterator[Task]) -> None:
        """Batches that were ordered before are thrown away."""
        self._tasks, self._awaited, self._come = tasks, deque(), {}
        self._order()

    def _order(self) -> None:
        for task in itertools.islice(self._tasks, self._ahead - len(self._awaited)):
            self._awaited.append(ticket := next(self._tickets))
            self.pool.order(ticket % self._workers, (ticket, *task))

    def next(self) -> Any:
        while self._awaited[0] not in self._come:
            self._come.update(message for message in self.pool.messages() if message[0] >= self._awaited[0])
        batch = self._come.pop(self._awaited.popleft())
        self._order()
        return batch
