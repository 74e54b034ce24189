"""Reads a given set of a stream's lanes, with any number of workers. It knows nothing of ranks."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.loader.options import Options
from runner.loader.pool import Message
from runner.loader.rereading import Replay, mark_as_changed
from runner.loader.source import Failed, Say, attempt
from runner.loader.streams.hosts import Here, States, Workers
from runner.loader.streams.lane import Piece, position
from runner.loader.streams.rows import Recipe
from runner.loader.workers import may_be_the_workers, warn_of_no_workers


@dataclass
class _Queue:
    given: int
    ended: bool
    """Whether `ready` is all that is left."""
    ordered: int = 0
    ready: deque[Any] = field(default_factory=deque)


class LaneReader:
    """One pass of `lanes`, each from its entry in `states` or else from its start. Other entries are ignored."""

    def __init__(self, recipe: Recipe, lanes: Iterable[int], states: States, options: Options, say: Say) -> None:
        self.recipe, self._options, self._say = recipe, options, say
        self._start = {lane: states.get(lane) or position(0) for lane in lanes}
        self._host: Here | Workers | None = None
        self._ahead = options.prefetch
        self._answers: dict[tuple[str, int], Any] = {}
        live = {lane: state for lane, state in self._start.items() if not state["ended"]}
        self.workers = min(options.num_workers, len(live))
        try:
            failure = self._open(live)
            if failure and self.workers and may_be_the_workers(failure.error, options):
                self.close()
                self.workers, first = 0, failure
                if not (failure := self._open(live)):
                    warn_of_no_workers(recipe.name, first.error)
            if failure and not any(failure is batch for queue in self._queues.values() for batch in queue.ready):
                raise failure.error
        except BaseException:
            self.close()
            raise

    def _open(self, live: States) -> Failed | None:
        """Waits for the first batch of each lane. Gives what went wrong, be it only one of those batches."""
        self._queues = {lane: _Queue(state["batches"], state["ended"]) for lane, state in self._start.items()}
        self.checksums: dict[int, dict[int, int]] = {lane: {} for lane in live}
        """The checksums of each lane's first rows, by their place in it."""
        self.whole = False
        """Whether the stream ignores the lanes, so that each reads all of it. Their checksums are then equal."""
        self.counted = False
        self._replay = Replay(self.recipe.name, sum(state["batches"] for state in live.values()))
        failure = attempt(self._first_batches, live)
        self._replay.close()
        batches = (batch for queue in self._queues.values() for batch in queue.ready)
        return failure or next((batch for batch in batches if type(batch) is Failed), None)

    def _first_batches(self, live: States) -> None:
        if self.workers:
            self._host = Workers(self.recipe, live, self._receive, self.workers, self._options)
            for ahead in range(self._ahead):
                for lane in live:
                    self._order(lane, ahead + 1)
        else:
            self._host = Here(self.recipe, live, self._receive)
        for lane in live:
            self.has(lane, self.given(lane))

    def _receive(self, message: Message) -> None:
        kind, lane, value = message
        if kind == "next":
            self._queues[lane].ordered -= 1
            self._queues[lane].ended |= value is None
            if isinstance(value, Piece):
                self._queues[lane].ready.append(value.batch)
                self.whole |= value.whole
                self.counted |= value.counted
                self.checksums[lane] |= value.checksums
        elif kind in ("state", "rows"):
            self._answers[kind, lane] = value
        elif kind == "replayed":
            self._replay.add(value)
        else:
            mark_as_changed(self.recipe.name)

    def _order(self, lane: int, ahead: int) -> None:
        queue = self._queues[lane]
        while self._host and not queue.ended and len(queue.ready) + queue.ordered < ahead:
            self._host.order(("next", lane, queue.given))
            queue.ordered += 1

    def given(self, lane: int) -> int:
        """How many batches have been taken from the lane in this pass."""
        return self._queues[lane].given

    def has(self, lane: int, index: int) -> bool:
        """Whether the lane has a batch `index`, which is one that has not been taken. It waits for that batch."""
        queue = self._queues[lane]
        while len(queue.ready) <= index - queue.given and not queue.ended:
            assert self._host is not None, "the reader is closed"
            self._order(lane, index - queue.given + self._ahead if self.workers else len(queue.ready) + 1)
            self._host.wait()
        return len(queue.ready) > index - queue.given

    def ready(self, lane: int) -> Sequence[Any]:
        """The lane's batches that have come, and have not been taken."""
        return self._queues[lane].ready

    def take(self, lane: int) -> Any:
        """The lane's next batch, which it must have. One that could not be loaded is a `Failed`."""
        queue = self._queues[lane]
        self.has(lane, queue.given)
        batch = queue.ready.popleft()
        queue.given += 1
        if self.workers:
            self._order(lane, self._ahead)
        return batch

    def _ask(self, kind: str, lanes: list[int]) -> dict[int, Any]:
        assert self._host is not None, "the reader is closed"
        self._answers.clear()
        for lane in lanes:
            self._host.order((kind, lane, self.given(lane)))
        for lane in lanes:
            while (kind, lane) not in self._answers:
                self._host.wait()
        return {lane: self._answers.pop((kind, lane)) for lane in lanes}

    def rows(self, lane: int) -> list[bytes | None]:
        """The encoded rows of each batch that the lane has made, and that has not been taken."""
        return list(self._ask("rows", [lane])[lane])

    def state_dict(self) -> States:
        """Each lane as of the batches taken, whatever has been read ahead. After `close`, only the positions."""
        if self._host is None:
            return {lane: position(self.given(lane), state["ended"]) for lane, state in self._start.items()}
        ended = {lane: state for lane, state in self._start.items() if state["ended"]}
        states = dict(sorted((ended | self._ask("state", [lane for lane in self._start if lane not in ended])).items()))
        if any(state["anchor"] and not (state["stream"] and state["buffer"]) for state in states.values()):
            self._say(
                logging.WARNING,
                "A checkpoint cannot hold the state or the buffered rows of loader %r, so a resume will read the pass\n"
                "  again. To let it seek, yield and keep tensors, arrays, strings, numbers and containers of them.",
            )
        return states

    def close(self) -> None:
        host, self._host = self._host, None
        if host is not None:
            host.close()
