"""Batches of a map-style dataset, each a function of its position alone."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loader.indexed.changes import Changes, QuickChanges
from runner.loader.indexed.loading import Loading
from runner.loader.indexed.prefetching import Prefetcher, Task
from runner.loader.indexed.rank_shares import Shares
from runner.loader.options import Options, in_memory
from runner.loader.order import Order, bounds_of, draw, is_distributed, rest_of_pass
from runner.loader.source import Batches, BatchSource, Failed, Request, attempt
from runner.loader.workers import may_be_the_workers, warn_of_no_workers

# A training step empties the processor's caches, so small work costs several times less in one go.
_AT_ONCE = 32
_AT_ONCE_BYTES = 2**19
_CALM_BATCHES = 20


def _gather(data: Any, order: Order, start: int) -> Iterator[Any]:
    """Batches of in-memory tensors, by one indexing operation for each tensor."""
    tensors = getattr(data, "tensors", [data])
    size = sum(tensor[0].nbytes for tensor in tensors) * len(order.batch(0))
    watched = not any(tensor.is_inference() for tensor in tensors)
    ahead = min(max(_AT_ONCE_BYTES // max(size, 1), 1), _AT_ONCE) if watched else 1
    while start < order.length:
        keys = [order.batch(index) for index in range(start, min(start + ahead, order.length))]
        columns = [[t.index_select(0, each if t.is_cpu else each.to(t.device)) for each in keys] for t in tensors]
        versions = ahead > 1 and [tensor._version for tensor in tensors]
        for batch in columns[0] if type(data) is torch.Tensor else list(map(list, zip(*columns, strict=True))):
            yield batch
            start += 1
            if versions and versions != [tensor._version for tensor in tensors]:
                ahead = 1  # The experiment writes to its data, so batches made ahead would be stale.
                break


def _tasks_from(order: Order, start: int, runs_on: bool) -> Iterator[Task]:
    while True:
        yield from map(order.task, range(start, order.length))
        if not runs_on:
            return
        order, start = order.following(), 0


class IndexedSource(BatchSource):
    _kind = Order

    def __init__(self, request: Request, options: Options) -> None:
        self._request, self._options = request, options
        self._batched = request.batch_size is not None or options.batch_sampler is not None
        self._sampled = options.any_sampler is not None
        self._prefetcher: Prefetcher | None = None
        self._expected: tuple[int, int] | None = None
        """The pass and the batch that the workers have next."""
        self._loading = Loading(request.dataset, options.collate_fn, self._batched, options.worker_init_fn)
        self._quick: QuickChanges | None = None
        self._changes: Changes | None = None
        """Since the workers got their copies."""
        self._unproven = False
        """Whether the workers have given a batch for which only the quick comparison was made."""
        self._missed, self._refused = "", False
        self._calm, self._restless = _CALM_BATCHES, False
        self._open: dict[int, Any] = {}
        self.workers = options.num_workers
        self._length = 0
        self._extra: int | None = None
        """See `Order`."""
        self._first = None
        if request.is_own_share and hasattr(options.any_sampler, "__len__"):  # A draw would count as one of its epochs.
            self._length = len(options.any_sampler)
            if options.batch_sampler is None:
                self._length = len(bounds_of(request, options, self._length, None)) - 1
        elif self._sampled:
            self._first = draw(request, options, 0)
        self._shares: Shares | None = None
        if request.ranks.world_size > 1 and not is_distributed(request, options):
            keys, sizes = self._first or (None, None)
            batches = 0 if keys is None else len(bounds_of(request, options, len(keys), sizes)) - 1
            self._shares = Shares(request, keys, batches, options.drop_last)
        if self._shares is None or not self._sampled:
            self._settle()

    def _settle(self) -> None:
        """Finds out how the ranks share the data, and so how long a pass is."""
        if self._length:
            return
        self._extra = self._compare(self._shares) if self._shares else None
        if self._first is None:
            self._length = self._order(0).steps
        else:
            self._length = self._kind(self._request, self._options, 0, (*self._first, self._extra)).steps
        self._first = None

    def _compare(self, shares: Shares) -> int | None:
        return shares.compare()

    def __len__(self) -> int:
        self._settle()
        return self._length

    def has_own_share(self) -> bool:
        """Whether this rank's sampler gives its share, and not the whole pass."""
        self._settle()
        return self._extra is not None

    def has_generators(self) -> bool:
        self._loading.look()
        return bool(self._loading.generators)

    def _order(self, number: int) -> Order:
        return self._kind(self._request, self._options, number, extra=self._extra)

    def read(self, number: int, start: int) -> Batches:
        order = self._begin(number, start)
        ends = itertools.chain(itertools.repeat(False, order.length - start - 1), self._end(number))
        return zip(self._from(order, start), ends, strict=False)

    def _begin(self, number: int, start: int) -> Order:
        self._settle()
        drawn = self._open.pop(number, None) if start else None
        usual = drawn is None or (isinstance(drawn, int) and drawn == len(self._request.dataset))
        order = self._order(number) if usual else self._kind(self._request, self._options, number, drawn)
        self._open[number], self._length = order.drawn, order.steps
        self.gives_part = order.is_shared and self._request.world_size > 1 and not self._options.microbatches
        return order

    def _from(self, order: Order, start: int) -> Iterator[Any]:
        if not self.workers:
            return self._gathered(order, start) or self._loaded(order, start)
        if self._options.persistent_workers is False:
            self.close()
        return self._fetched(order, start)

    def _end(self, number: int) -> Iterator[bool]:
        self._open.pop(number, None)
        yield True

    def keep_open(self, numbers: list[int]) -> None:
        self._open = {number: drawn for number, drawn in self._open.items() if number in numbers}

    def state_dict(self) -> dict[int, Any]:
        """What the open passes were drawn from. A replay buffer or a sampler's weights may have changed since."""
        self._prove()  # A resume would start new workers, and so hide the edit.
        self._refuse_missed_edits()
        return dict(self._open)

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._settle()
        self._open = dict(state)
        for number, drawn in state.items():
            if isinstance(drawn, dict | tuple):
                self._length = self._kind(self._request, self._options, number, drawn).steps

    def take_over(self, states: list[Any], places: dict[int, int]) -> bool:
        request, options = self._request, self._options
        drawn = {number: [state.get(number) for state in states] for number, taken in places.items() if taken}
        rests = {number: rest_of_pass(request, options, number, places[number], each) for number, each in drawn.items()}
        if shared := None not in rests.values():
            self.load_state_dict(rests)
        return shared

    def _gathered(self, order: Order, start: int) -> Iterator[Any] | None:
        found = in_memory(self._request.dataset)
        usual = self._batched and self._options.collate_fn is default_collate
        if found is None or not usual or isinstance(order.keys, list):
            return None
        data, subsets = found
        for indices in subsets:
            table = indices.cpu() if isinstance(indices, torch.Tensor) else torch.from_numpy(np.asarray(indices))
            order.keys = table.long()[order.keys]
        if order.keys.min() < 0:
            order.keys = torch.where(order.keys < 0, order.keys + len(data), order.keys)
        return _gather(data, order, start)

    def _loaded(self, order: Order, start: int) -> Iterator[Any]:
        self._loading.look()
        for first in range(start, order.length, _AT_ONCE):
            tasks = [order.task(index) for index in range(first, min(first + _AT_ONCE, order.length))]
            yield from itertools.starmap(self._loading.load, tasks)

    def _load_here(self, order: Order, index: int) -> Any:
        return self._loading.load(*order.task(index))

    def _fetched(self, order: Order, start: int) -> Iterator[Any]:
        try:
            for index in range(start, order.length):
                wanted = self.workers and self._watch(index == start, index + 1 == order.length)
                yield self._fetch(order, index) if wanted else self._load_here(order, index)
        except GeneratorExit:  # The loop has left the pass early. An edit from here on is in time for the next.
            if not sys.is_finalizing():
                self._prove()
            raise

    def _watch(self, first: bool, last: bool) -> bool:
        """Ends workers whose copies are out of date. Says whether the next batch is to come from workers."""
        changed = self._quick is None or self._quick.found()
        if changed and self._unproven:
            self._compare_whole(self._quick)
        elif not changed and (first or last):
            changed = self._compare_whole()
        self._refuse_missed_edits()
        if changed:
            self._stop_workers()
            self._restless, self._calm = not first and self._calm < _CALM_BATCHES, 0
        self._calm += 1
        if self._restless and self._calm <= _CALM_BATCHES:  # It changes too often to start new workers each time.
            if first:
                self._loading.look()
            return False
        self._unproven = self._prefetcher is not None and not (first or last)
        if self._prefetcher is None:
            self._take_stock(thorough=True)
        return True

    def _take_stock(self, thorough: bool) -> None:
        reach = self._loading.look(thorough)
        self._quick, self._changes = QuickChanges(reach), Changes(self._loading.roots, reach)

    def _compare_whole(self, quick: QuickChanges | None = None) -> bool:
        changed, missed = self._changes.found(quick) if self._changes else (False, [])
        if missed and self._unproven:
            self._missed = (
                f"Loader {self._request.name!r}: {', '.join(missed)} changed in the middle of a pass, "
                "and its workers may have gone on with the old data."
            )
        self._unproven = False
        return changed

    def _prove(self) -> None:
        """Finds out whether the batches so far were up to date."""
        if self._unproven and self._quick is not None:
            noticed = self._quick.found()
            if self._compare_whole(self._quick if noticed else None) or noticed:
                self._quick = None

    def _refuse_missed_edits(self) -> None:
        if self._missed:
            self._refused = True
            raise RunnerError(
                f"{self._missed}\n"
                "  Such an edit cannot be looked for at each batch. Make it between passes, assign an edited copy,\n"
                "  write to a tensor in place, or give the loader num_workers=0."
            )

    def _fetch(self, order: Order, index: int) -> Any:
        batch = attempt(self._from_workers, order, index)
        if type(batch) is not Failed:
            return batch
        if self._expected is None:  # As after a timeout, or when one has died.
            self._prove()
            self._stop_workers()
        if may_be_the_workers(batch.error, self._options) and type(own := self._load_here(order, index)) is not Failed:
            warn_of_no_workers(self._request.name, batch.error)
            self._stop_workers()
            self.workers = 0
            return own
        return batch

    def _from_workers(self, order: Order, index: int) -> Any:
        runs_on = not self._sampled and self._options.persistent_workers is not False
        expected, self._expected = self._expected, None
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(self._request, self._options, self._loading)
            if self._prefetcher.pool.has_pickled:
                self._take_stock(thorough=False)
        if expected != (order.number, index):
            self._prefetcher.begin(_tasks_from(order, index, runs_on))
        batch = self._prefetcher.next()
        self._expected = (order.number + 1, 0) if runs_on and index + 1 == order.length else (order.number, index + 1)
        return batch

    def _stop_workers(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.pool.close()
        self._prefetcher = self._expected = self._changes = None

    def close(self) -> None:
        self._prove()
        self._stop_workers()
        if self._missed and not self._refused:  # The run is ending, with no batch or save left to refuse.
            inexact(self._missed)
