"""Batches of a stream with no lanes, read in this process: how workers split one depends on their number."""

import copy
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader import rereading
from runner.loader.options import Options
from runner.loader.source import Failed, Request, Say, attempt
from runner.loader.streams import libraries
from runner.loader.streams.sharing import Read, Reader, Sharing
from runner.loader.workers import like_a_worker
from runner.seeding import derive
from runner.state.digest import digest
from runner.state.graph.parts import has_state


class Stream:
    """Resumes by reading the last delivered batch again, which also proves that the stream is the same.

    With `state_dict` the dataset seeks to that batch. Without, or if its state proves incomplete, the
    pass is replayed from its start.
    """

    workers = 0

    def __init__(self, request: Request, options: Options, say: Say) -> None:
        self._request, self._options = request, options
        self._sharing = Sharing(request, say)
        self.gives_part = request.world_size > 1
        self._loaded: libraries.Loaded | None = None
        self._stateful = has_state(request.dataset)
        self._mark: dict[str, Any] = {}
        self._reopened: Iterator[Read] | None = None
        if options.num_workers:
            say(logging.INFO, "Loader %r reads its stream without workers. To use them, give run.loader lanes=8.")
        held = [request.dataset, *getattr(request.dataset, "__dict__", {}).values()]
        self._read_once = any(isinstance(value, Iterator) for value in held)
        """Whether a look at its first batch could use that up."""

    def __len__(self) -> int:
        if not hasattr(self._request.dataset, "__len__"):
            raise TypeError(f"Loader {self._request.name!r} has no length, as its IterableDataset has none")
        ranks = self._request.world_size  # Also if it splits itself: its length is taken to be that of all parts.
        whole, rest = divmod(len(self._request.dataset), (self._request.batch_size or 1) * ranks)
        return whole + (rest >= (ranks if whole else 1) and not self._options.drop_last)

    def _take(self, items: Iterator[Any]) -> list[Any]:
        size, sharing = self._request.batch_size or 1, self._sharing
        rows = list(itertools.islice(items, size))
        if sharing.way is None:
            sharing.decide(rows)
        return rows + list(itertools.islice(items, size * (sharing.stride - 1) if len(rows) == size else 0))

    def _chunks(self, number: int, start: int) -> Iterator[tuple[int, list[Any], Any]]:
        """The items for each batch of the ranks that take turns, and the dataset's state before them."""
        request, items = self._request, None
        seed = derive(request.seed, request.name, number)
        block = libraries.pass_block(request.dataset, request.seed, seed)
        for index in itertools.count(start):
            state = copy.deepcopy(request.dataset.state_dict()) if self._stateful else None
            with block():
                if items is None:
                    items = like_a_worker(seed, iter, request.dataset)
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

    def _reader(self, number: int, start: int, epochs: dict[str, list[int]] | None) -> Iterator[Read]:
        """A pass that an earlier release began has no `epochs`."""
        request, chunks = self._request, self._chunks(number, start)
        if epochs is not None:
            like_a_worker(derive(request.seed, request.name, number), libraries.set_epochs, request.dataset, epochs)
        current, ranks = next(chunks, None), self._sharing.stride
        while current is not None:
            (index, items, state), current = current, next(chunks, None)
            if current is not None and len(current[1]) < ranks:  # Too few to go round.
                items, current = items + current[1], None
            if not request.batch_size and len(items) not in (1, ranks) and type(items[0]) is not Failed:
                self._sharing.leave_out(len(items) - ranks if len(items) > ranks else len(items) - 1)
            own = items[request.rank % ranks :: ranks] if len(items) >= ranks else items  # That changes no mean.
            place = {"pass": number, "epochs": epochs, "ended": current is None}
            rows = own if request.batch_size and type(own[0]) is not Failed else None
            yield Read(rows, current is None, functools.partial(self._give, place, index, state, own))

    def _collate(self, number: int, index: int | str, rows: list[Any]) -> Any:
        request = self._request
        seed = derive(request.seed, request.name, number, index, request.rank)
        return attempt(like_a_worker, seed, self._options.collate_fn, rows if request.batch_size else rows[0])

    def _give(self, place: dict[str, Any], index: int, state: Any, rows: list[Any]) -> Any:
        batch = rows[0] if type(rows[0]) is Failed else self._collate(place["pass"], index, rows)
        here = {"index": index, "state": state, "check": 0 if type(batch) is Failed else digest(batch)}
        self._mark = place | {"first": self._mark["first"] if index else here, "last": here}
        self._mark |= {"way": self._sharing.way, "together": self._sharing.together}
        return batch

    def _skip(self, reader: Iterator[Read], batches: int) -> int:
        return rereading.skip(self._request.name, (read.take() for read in reader), batches)

    def _settle(self) -> None:
        if self._loaded is not None:
            self._loaded.settle(everywhere=True)

    @rereading.seeking()
    def _reread(self, mark: dict[str, Any], origin: str, goal: str) -> Iterator[Read] | None:
        """Reads from one marked batch through another. Gives the reader if that batch is as it was."""
        if self._stateful:
            self._settle()
            self._loaded = libraries.Loaded(self._request.dataset, copy.deepcopy(mark[origin]["state"]))
            if mark[origin]["index"] == 0:  # Hugging Face's state before a pass is the end of the one before.
                self._settle()
        self._mark = mark
        reader = self._reader(mark["pass"], mark[origin]["index"], mark.get("epochs"))
        count = self._skip(reader, mark[goal]["index"] - mark[origin]["index"] + 1)
        self._reopened = reader if goal == "last" else None
        same = count and all(self._mark["last"][key] == mark[goal][key] for key in ("index", "check"))
        return reader if same else None

    def read(self, number: int, start: int) -> Reader:
        reader, self._reopened = self._reopened, None
        given = self._sharing.taken.get(number, start) if start else 0
        if start == 0:
            self._settle()
            self._sharing.meet(number)
            reader = self._reader(number, 0, libraries.epochs_for(self._request.dataset, number))
        elif reader is None or self._mark["pass"] != number:
            mark, self._sharing.way = self._mark, self._sharing.way or "untold"
            is_marked = mark.get("pass") == number
            epochs = mark.get("epochs") if is_marked else libraries.epochs_for(self._request.dataset, number)
            reader = self._reader(number, 0, epochs)
            self._skip(reader, given)
            if is_marked and self._mark["last"]["check"] != mark["last"]["check"]:
                rereading.mark_as_changed(self._request.name)
        first = next(reader, None)
        if first is None and start == 0:
            raise RunnerError(
                f"Loader {self._request.name!r}: pass {number} of the dataset is empty.\n"
                "  Check its source, and that every __iter__ starts afresh."
            )
        collate = None if self._options.drop_last else functools.partial(self._collate, number, "tail")
        yield from self._sharing.in_step(itertools.chain([first] if first else [], reader), number, given, collate)

    def state_dict(self) -> dict[str, Any]:
        return self._mark | {"taken": dict(self._sharing.taken), "released": self._sharing.released}

    def load_state_dict(self, mark: dict[str, Any]) -> None:
        dataset, sharing = self._request.dataset, self._sharing
        sharing.taken, sharing.released = dict(mark.get("taken", {})), mark.get("released", True)
        if "released" not in mark:
            libraries.mark_if_mended(self._request.name, dataset, 0, False)
        if mark.get("way") == "unsure":
            inexact(f"An earlier release took the ranks' streams of loader {self._request.name!r} for the same one")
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
        elif self._read_once:
            same = self._reread(mark, "first", "last")
        else:
            same, self._mark = self._reread(mark, "first", "first"), mark
        if not same:
            rereading.mark_as_changed(self._request.name)
