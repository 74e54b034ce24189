"""Rebuilds the steps of a Hugging Face stream, so that they choose the same rows however it is split or shuffled.

`take`, `skip` and a step with `with_indices` count rows. The library counts within each worker's part, and shuffles
what comes before them anew in each epoch, so rows that were held out would be trained on.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from datasets import iterable_dataset as library

from runner.loader import rereading
from runner.loader.encode import checksum
from runner.loader.source import attempt
from runner.loader.streams.copies import private_copy
from runner.loader.workers import like_a_worker

_CUTS = (library.TakeExamplesIterable, library.SkipExamplesIterable)
_SHUFFLE = library.BufferShuffledExamplesIterable
_MIXES = (_SHUFFLE, library.CyclingMultiSourcesExamplesIterable)
_measured: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _sources(step: Any) -> list[Any]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def _steps(last: Any) -> Iterator[Any]:
    yield last
    for source in _sources(last):
        yield from _steps(source)


def _with_sources(step: Any, change: Callable[[Any], Any]) -> Any:
    step = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = change(step.ex_iterable)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = list(map(change, step.ex_iterables))
    return step


def _copied(step: Any) -> Any:
    return _with_sources(step, _copied)


def _counts(step: Any) -> bool:
    return isinstance(step, _CUTS) or bool(getattr(step, "with_indices", False))


def counts_rows(stream: Any) -> bool:
    return any(map(_counts, _steps(stream._ex_iterable)))


def _counts_on_each_rank(step: Any) -> bool:
    return isinstance(step, _CUTS) and not step.split_when_sharding


def cuts_after_split(stream: Any) -> bool:
    """Whether it has a `take` or `skip` that comes after `split_dataset_by_node`."""
    return any(map(_counts_on_each_rank, _steps(stream._ex_iterable)))


def _stops_at_first(step: Any) -> bool:
    return getattr(step, "stopping_strategy", None) == "first_exhausted"


def _is_endless(step: Any) -> bool:
    if isinstance(step, library.RepeatExamplesIterable) and step.num_times is None:
        return True
    sources = [] if isinstance(step, library.TakeExamplesIterable) else _sources(step)
    return (all if _stops_at_first(step) else any)(map(_is_endless, sources))


def _ends_with_a_source(step: Any) -> bool:
    if _stops_at_first(step) and sum(not _is_endless(source) for source in _sources(step)) > 1:
        return True
    return not _counts(step) and any(map(_ends_with_a_source, _sources(step)))


def ends_with_a_source(stream: Any) -> bool:
    """Whether it has a mix that ends with whichever source ends first, which need not be the same one in each lane."""
    return _ends_with_a_source(stream._ex_iterable)


class Reshuffled(library.RepeatExamplesIterable):  # type: ignore[misc]
    """Repeats a shuffled source in a new order each time. Such a stream never seeks, so it keeps no state."""

    def _read(self, rows_of: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        for turn in itertools.count() if self.num_times is None else range(self.num_times):
            source = self.ex_iterable.shuffle_data_sources(np.random.default_rng(turn)) if turn else self.ex_iterable
            source, row = _reseeded(source, turn), None
            source._init_state_dict()
            for row in rows_of(source):
                yield row
            if row is None:
                return

    def __iter__(self) -> Iterator[Any]:
        return self._read(iter)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._read(lambda source: source.iter_arrow())

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Reshuffled":
        return Reshuffled(self.ex_iterable.shuffle_data_sources(generator), self.num_times)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Reshuffled":
        return Reshuffled(self.ex_iterable.shard_data_sources(num_shards, index, contiguous), self.num_times)


class Pinned(library._BaseExamplesIterable):  # type: ignore[misc]
    """Some of the `count` parts of a source. The library can deal and shuffle those, and cannot reach the source.

    With `skipped`, a part is a shard less that many of its first rows. Without, it is every `count`-th row.
    """

    def __init__(self, source: Any, count: int, skipped: dict[int, int] | None, own: list[int] | None = None) -> None:
        super().__init__()
        self.source, self.count, self.skipped = source, count, skipped
        self.own = list(range(count)) if own is None else own
        self._sleep_on_threads_shutdown = getattr(source, "sleep_on_threads_shutdown", False)

    def _part(self, index: int) -> Any:
        source = _copied(self.source)
        if self.skipped is None:
            return library.StepExamplesIterable(source, self.count, index) if self.count > 1 else source
        shard = source.shard_data_sources(self.count, index, contiguous=False)
        return library.SkipExamplesIterable(shard, self.skipped[index]) if index in self.skipped else shard

    def _read(self, rows_of: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        state = self._state_dict or {"done": 0, "part": None}
        for index in self.own[state["done"] :]:
            part = self._part(index)
            state["part"] = part.load_state_dict(state["part"]) if state["part"] else part._init_state_dict()
            yield from rows_of(part)
            state.update(done=state["done"] + 1, part=None)

    def __iter__(self) -> Iterator[Any]:
        return self._read(iter)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._read(lambda part: part.iter_arrow())

    @property
    def iter_arrow(self) -> Any:
        source = self.source
        part = (
            library.StepExamplesIterable(source, 1, 0)
            if self.skipped is None
            else library.SkipExamplesIterable(source, 0)
        )
        return self._iter_arrow if part.iter_arrow else None

    @property
    def is_typed(self) -> Any:
        return self.source.is_typed

    @property
    def features(self) -> Any:
        return self.source.features

    @property
    def num_shards(self) -> int:
        return len(self.own)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict: dict[str, Any] = {"done": 0, "part": None}
        return self._state_dict

    def _only(self, places: Any) -> "Pinned":
        return Pinned(self.source, self.count, self.skipped, [self.own[place] for place in places])

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Pinned":
        return self._only(copy.deepcopy(generator).permutation(len(self.own)))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Pinned":
        return self._only(self.split_shard_indices_by_worker(num_shards, index, contiguous))

    def reshard_data_sources(self) -> "Pinned":
        return self


def _first_rows(source: Any, count: int) -> list[int]:
    return [checksum(row) for _, row in rereading.counted(itertools.islice(source, count))]


def _measure(skip: Any) -> dict[int, int] | None:
    source, skipped, rows = skip.ex_iterable, {}, list[int]()
    for index in range(source.num_shards):
        if len(rows) == skip.n:
            break
        shard = private_copy(source).shard_data_sources(source.num_shards, index, contiguous=False)
        rows += (first := _first_rows(shard, skip.n - len(rows)))
        skipped[index] = len(first)
    whole = private_copy(source).shard_data_sources(1, 0)
    return skipped if rows == _first_rows(whole, skip.n) else None


def _skipped_by_shard(step: Any) -> dict[int, int] | None:
    """How many rows a `skip` leaves out of each shard, if those are the first rows of the shards, one after another."""
    before = list(_steps(step))[1:]
    if not isinstance(step, library.SkipExamplesIterable) or any(_counts(s) or isinstance(s, _MIXES) for s in before):
        return None
    if step not in _measured:
        _measured[step] = attempt(like_a_worker, 0, _measure, step)
    return _measured[step] if isinstance(_measured[step], dict) else None


def _pinned(step: Any, readers: int, by_shard: bool, by_rank: bool) -> Any:
    if not _counts(step):
        return _with_sources(step, lambda source: _pinned(source, readers, by_shard, by_rank))
    if by_rank and any(map(_counts_on_each_rank, _steps(step))):
        pinned = Pinned(step, readers, {})
    elif by_shard and (skipped := _skipped_by_shard(step)) is not None:
        pinned = Pinned(step.ex_iterable, step.ex_iterable.num_shards, skipped)
    else:
        pinned = Pinned(step, readers, None)
    # A shuffle that comes first now gives one order for good, so the chosen rows go through another.
    shuffle = next((each for each in _steps(step) if isinstance(each, _SHUFFLE)), None)
    return _SHUFFLE(pinned, shuffle.buffer_size, shuffle.generator) if shuffle else pinned


def _reseeded(step: Any, seed: int) -> Any:
    step = _with_sources(step, lambda source: _reseeded(source, seed))
    if isinstance(getattr(step, "generator", None), np.random.Generator):
        step.generator = np.random.default_rng([seed, int(copy.deepcopy(step.generator).integers(2**63))])
    if isinstance(step, library.RepeatExamplesIterable) and any(isinstance(each, _SHUFFLE) for each in _steps(step)):
        return Reshuffled(step.ex_iterable, step.num_times)
    return step


def arranged(stream: Any, lanes: int, seed: int | None) -> dict[str, Any]:
    """New attributes of a stream that is to be read in `lanes`, or 0. A `seed` shuffles its shards."""
    last, later = stream._ex_iterable, getattr(stream, "_shuffling", None)  # Older versions shuffle only as they read.
    if counts_rows(stream):
        last = last.shuffle_data_sources(copy.deepcopy(later.generator)) if later else last
        by_rank = not lanes and bool(stream._distributed) and stream.num_shards < last.num_shards
        readers = stream._distributed.world_size if by_rank else lanes or 1
        last = _pinned(last, readers, by_shard=readers > 1 or seed is not None, by_rank=by_rank)
    if seed is None:
        return {"_ex_iterable": last}
    last = _reseeded(last.shuffle_data_sources(np.random.default_rng(seed)), seed)
    return {"_ex_iterable": last} | ({"_shuffling": _reseeded(later, seed)} if later else {})


def is_read_by_all(stream: Any) -> bool:
    """Whether each lane of an arranged stream reads all of some source."""
    return any(isinstance(step, Pinned) and step.skipped is None for step in _steps(stream._ex_iterable))
