"""Batches of an `IterableDataset`, read in this process: how workers split one depends on their number."""

import copy
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from runner.errors import RunnerError
from runner.loader.options import Options
from runner.loader.source import Failed, Request, attempt
from runner.loader.workers import like_a_worker
from runner.seeding import derive
from runner.state.kinds import has_state
from runner.state.marks import fingerprint

log = logging.getLogger("runner")
Reader = Iterator[tuple[Any, bool]]


class Stream:
    """Resumes by reading the last delivered batch again, which also proves that the stream is the same.

    With `state_dict` the dataset seeks to that batch. Without, or if its state proves incomplete, the
    pass is replayed from its start.
    """

    workers = 0

    def __init__(self, request: Request, options: Options) -> None:
        self._request, self._options = request, options
        self._size = (request.batch_size or 1) * request.world_size
        self._stateful = has_state(request.dataset)
        self._mark: dict[str, Any] = {}
        self._reopened: Reader | None = None
        self._warned = False
        if options.num_workers:
            log.info("Loader %r reads its IterableDataset without workers, to keep one order.", request.name)
        held = [request.dataset, *getattr(request.dataset, "__dict__", {}).values()]
        if not self._stateful and any(isinstance(value, Iterator) for value in held):
            self._warn("is or holds an iterator, so it may not give the same items again")

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The IterableDataset of loader %r %s. Exact resume is not promised: a resumed run may see other "
                "batches. Give it state_dict() and load_state_dict(), or let every __iter__ start afresh.",
                *(self._request.name, cause),
            )

    def __len__(self) -> int:
        if not hasattr(self._request.dataset, "__len__"):
            raise TypeError(f"Loader {self._request.name!r} has no length, as its IterableDataset has none")
        whole, rest = divmod(len(self._request.dataset), self._size)
        return whole + (rest >= self._request.world_size and not self._options.drop_last)

    def _chunks(self, number: int, start: int) -> Iterator[tuple[int, list[Any], Any]]:
        """The items of all ranks for each batch, and the dataset's state before them."""
        request, items = self._request, None
        for index in itertools.count(start):
            state = copy.deepcopy(request.dataset.state_dict()) if self._stateful else None
            if items is None:
                items = like_a_worker(derive(request.seed, request.name, number), iter, request.dataset)
            seed = derive(request.seed, request.name, number, index)
            chunk = attempt(like_a_worker, seed, list, itertools.islice(items, self._size))
            chunk = [chunk] * self._size if type(chunk) is Failed else chunk
            if chunk and (len(chunk) == self._size or not self._options.drop_last):
                yield index, chunk, state
            if len(chunk) < self._size:
                return

    def _reader(self, number: int, start: int) -> Reader:
        request, chunks = self._request, self._chunks(number, start)
        current = next(chunks, None)
        while current is not None and len(current[1]) >= request.world_size:
            (index, items, state), current = current, next(chunks, None)
            if current is not None and len(current[1]) < request.world_size:  # Too few to go round.
                items, current = items + current[1], None
            own = items[request.rank :: request.world_size]
            seed = derive(request.seed, request.name, number, index, request.rank)
            batch = own[0]
            if type(batch) is not Failed:
                batch = attempt(like_a_worker, seed, self._options.collate_fn, own if request.batch_size else own[0])
            here = {"index": index, "state": state, "check": 0 if type(batch) is Failed else fingerprint(batch)}
            self._mark = {"pass": number, "first": self._mark["first"] if index else here, "last": here}
            yield batch, current is None

    def _reread(self, mark: dict[str, Any], origin: str, goal: str) -> Reader | None:
        """Reads from one marked batch through another. Gives the reader if that batch is as it was."""
        if self._stateful:
            self._request.dataset.load_state_dict(copy.deepcopy(mark[origin]["state"]))
        self._mark = mark
        reader = self._reader(mark["pass"], mark[origin]["index"])
        count = sum(1 for _ in itertools.islice(reader, mark[goal]["index"] - mark[origin]["index"] + 1))
        self._reopened = reader
        same = count and all(self._mark["last"][key] == mark[goal][key] for key in ("index", "check"))
        return reader if same else None

    def read(self, number: int, start: int) -> Reader:
        reader, self._reopened = self._reopened, None
        if start == 0:
            reader = self._reader(number, 0)
        elif reader is None or not self._stateful:
            mark, reader = self._mark, self._reader(number, 0)
            for _ in itertools.islice(reader, start):
                pass
            if mark.get("pass") == number and self._mark["last"]["check"] != mark["last"]["check"]:
                self._warn("gave other items when it was replayed")
        first = next(reader, None)
        if first is None and start == 0:
            raise RunnerError(
                f"Loader {self._request.name!r}: pass {number} of the dataset is empty.\n"
                "  Check its source, and that every __iter__ starts afresh."
            )
        yield from itertools.chain([first] if first else [], reader)

    def state_dict(self) -> dict[str, Any]:
        return self._mark

    def load_state_dict(self, mark: dict[str, Any]) -> None:
        if not mark:
            return
        if self._stateful:
            same = self._reread(mark, "last", "last") or self._reread(mark, "first", "last")
        else:
            same, self._mark = self._warned or self._reread(mark, "first", "first"), mark  # type: ignore[assignment]
        if not same:
            self._warn("gave other items when it was read again")
