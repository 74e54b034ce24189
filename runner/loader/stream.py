"""Batches of a stream with no lanes, read in this process: how workers split one depends on their number."""

import copy
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from runner.errors import RunnerError
from runner.loader import libraries
from runner.loader.options import Options
from runner.loader.sharing import Reader, Sharing
from runner.loader.source import Failed, Request, Say, attempt
from runner.loader.workers import like_a_worker
from runner.seeding import derive
from runner.state.kinds import has_state
from runner.state.marks import fingerprint

log = logging.getLogger("runner")


class Stream:
    """Resumes by reading the last delivered batch again, which also proves that the stream is the same.

    With `state_dict` the dataset seeks to that batch. Without, or if its state proves incomplete, the
    pass is replayed from its start.
    """

    workers = 0

    def __init__(self, request: Request, options: Options, say: Say) -> None:
        self._request, self._options = request, options
        self._sharing = Sharing(request, say)
        self._loaded: libraries.Loaded | None = None
        self._stateful = has_state(request.dataset)
        self._mark: dict[str, Any] = {}
        self._reopened: Reader | None = None
        self._warned = False
        if options.num_workers:
            say(logging.INFO, "Loader %r reads its stream without workers. To use them, give run.loader lanes=8.")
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
        ranks = self._request.world_size  # Also if it splits itself: its length is taken to be that of all parts.
        whole, rest = divmod(len(self._request.dataset), (self._request.batch_size or 1) * ranks)
        return whole + (rest >= ranks and not self._options.drop_last)

    def _take(self, items: Iterator[Any]) -> list[Any]:
        size, sharing = self._request.batch_size or 1, self._sharing
        rows = list(itertools.islice(items, size))
        if sharing.way is None:
            sharing.decide(rows)
        return rows + list(itertools.islice(items, size * (sharing.stride - 1) if len(rows) == size else 0))

    def _chunks(self, number: int, start: int) -> Iterator[tuple[int, list[Any], Any]]:
        """The items for each batch of the ranks that take turns, and the dataset's state before them."""
        request, items, block = self._request, None, libraries.reading_block(self._request.dataset)
        for index in itertools.count(start):
            state = copy.deepcopy(request.dataset.state_dict()) if self._stateful else None
            if items is None:
                items = like_a_worker(derive(request.seed, request.name, number), iter, request.dataset)
            with block():
                chunk = attempt(like_a_worker, derive(request.seed, request.name, number, index), self._take, items)
            if self._loaded is not None:
                self._loaded.settle()
            size = (request.batch_size or 1) * self._sharing.stride
            if type(chunk) is Failed:
                chunk = [chunk] * size
            else:
                self._sharing.see(number, start, index, chunk, len(chunk) < size)
            if chunk and (len(chunk) == size or not self._options.drop_last):
                yield index, chunk, state
            if len(chunk) < size:
                return

    def _reader(self, number: int, start: int, epochs: dict[str, list[int]] | None) -> Reader:
        """A pass that an earlier release began has no `epochs`."""
        request, chunks = self._request, self._chunks(number, start)
        if epochs is not None:
            like_a_worker(derive(request.seed, request.name, number), libraries.set_epochs, request.dataset, epochs)
        current, ranks = next(chunks, None), self._sharing.stride
        while current is not None and len(current[1]) >= ranks:
            (index, items, state), current = current, next(chunks, None)
            if current is not None and len(current[1]) < ranks:  # Too few to go round.
                items, current = items + current[1], None
            own = items[request.rank % ranks :: ranks]
            seed = derive(request.seed, request.name, number, index, request.rank)
            batch = own[0]
            if type(batch) is not Failed:
                batch = attempt(like_a_worker, seed, self._options.collate_fn, own if request.batch_size else own[0])
            here = {"index": index, "state": state, "check": 0 if type(batch) is Failed else fingerprint(batch)}
            self._mark = {"pass": number, "first": self._mark["first"] if index else here, "last": here}
            self._mark |= {"epochs": epochs, "ended": current is None}
            self._mark |= {"way": self._sharing.way, "together": self._sharing.together}
            yield batch, current is None

    def _settle(self) -> None:
        if self._loaded is not None:
            self._loaded.settle(everywhere=True)

    def _reread(self, mark: dict[str, Any], origin: str, goal: str) -> Reader | None:
        """Reads from one marked batch through another. Gives the reader if that batch is as it was."""
        if self._stateful:
            self._settle()
            self._loaded = libraries.Loaded(self._request.dataset, copy.deepcopy(mark[origin]["state"]))
            if mark[origin]["index"] == 0:  # Hugging Face's state before a pass is the end of the one before.
                self._settle()
        self._mark = mark
        reader = self._reader(mark["pass"], mark[origin]["index"], mark.get("epochs"))
        count = sum(1 for _ in itertools.islice(reader, mark[goal]["index"] - mark[origin]["index"] + 1))
        self._reopened = reader
        same = count and all(self._mark["last"][key] == mark[goal][key] for key in ("index", "check"))
        return reader if same else None

    def read(self, number: int, start: int) -> Reader:
        reader, self._reopened = self._reopened, None
        if start == 0:
            self._settle()
            self._sharing.meet(number)
            reader = self._reader(number, 0, libraries.epochs_for(self._request.dataset, number))
        elif reader is None or not self._stateful:
            mark, self._sharing.way = self._mark, self._sharing.way or "untold"
            is_marked = mark.get("pass") == number
            epochs = mark.get("epochs") if is_marked else libraries.epochs_for(self._request.dataset, number)
            reader = self._reader(number, 0, epochs)
            for _ in itertools.islice(reader, start):
                pass
            if is_marked and self._mark["last"]["check"] != mark["last"]["check"]:
                self._warn("gave other items when it was replayed")
        first = next(reader, None)
        if first is None and start == 0:
            raise RunnerError(
                f"Loader {self._request.name!r}: pass {number} of the dataset is empty.\n"
                "  Check its source, and that every __iter__ starts afresh."
            )
        yield from self._sharing.in_step(itertools.chain([first] if first else [], reader))

    def state_dict(self) -> dict[str, Any]:
        return self._mark

    def load_state_dict(self, mark: dict[str, Any]) -> None:
        dataset, sharing = self._request.dataset, self._sharing
        if "pass" not in mark:
            return
        # An earlier release took turns, whatever the stream did. Its pass goes on so, and the next is looked at.
        sharing.way, sharing.together = mark.get("way", sharing.way or "untold"), mark.get("together", False)
        if mark.get("ended") and libraries.starts_afresh(dataset):
            self._mark = mark
            return
        if self._stateful:
            sought = libraries.can_seek(dataset) and self._reread(mark, "last", "last")
            same = sought or self._reread(mark, "first", "last")
        else:
            same, self._mark = self._warned or self._reread(mark, "first", "first"), mark  # type: ignore[assignment]
        if not same:
            self._warn("gave other items when it was read again")
