"""Streams of Hugging Face's `datasets`."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

from datasets import iterable_dataset as library

from runner.errors import MisuseError
from runner.loader.streams.copies import parts
from runner.loader.streams.libraries import hugging_face_steps as steps
from runner.loader.streams.libraries.library import Library, Swap, epoch_for
from runner.seeding import derive

_BUFFERED = "BufferShuffledExamplesIterable"
_RANDOM = {_BUFFERED, "RandomlyCyclingMultiSourcesExamplesIterable"}
_THREADED = {*_RANDOM, "CyclingMultiSourcesExamplesIterable"}
_CALLS_THE_USER = {"MappedExamplesIterable", "FilteredExamplesIterable", "GeneratorConfig"}


def _classes_in(value: Any) -> set[str]:
    return {type(part).__name__ for part in parts(value)}


class _NoThreads(Executor):
    def __init__(self, *sizes: Any, **names: Any) -> None:
        """Takes what a pool of threads does."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **named))
        except Exception as error:
            future.set_exception(error)
        return future


class HuggingFace(Library):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._is_outermost = isinstance(stream, library.IterableDataset)
        self._loaded: list[tuple[Any, Any, Any]] = []

    def _datasets(self) -> list[Any]:
        return [part for part in parts(self.stream) if isinstance(part, library.IterableDataset)]

    def _shuffled(self, shuffle: bool = False) -> list[Any]:
        return [each for each in self._datasets() if shuffle or _RANDOM & _classes_in(each)]

    def has_whole_state(self) -> bool:
        """The state leaves out the rows in the shuffle buffer."""
        return _BUFFERED not in _classes_in(self.stream)

    def starts_afresh(self) -> bool:
        return self._is_outermost

    def splits_by_rank(self) -> bool:
        return any(getattr(each._distributed, "world_size", 1) > 1 for each in self._datasets())

    def splits_cleanly(self) -> bool:
        return self._is_outermost and not steps.is_read_by_all(self.stream)

    def shuffles(self) -> bool:
        return bool(self._shuffled())

    def counts_rows(self) -> bool:
        return any(map(steps.counts_rows, self._datasets()))

    def why_whole(self, lanes: int) -> str:
        if any(map(steps.ends_with_a_source, self._datasets())):
            return "a lane's part of one source would end its mix early. Interleave with another stopping_strategy"
        return ""

    def why_slow(self) -> str:
        if any(map(steps.is_read_by_all, self._datasets())):
            return "take, skip or with_indices counts the rows of all shards. Map and shuffle after it"
        return ""

    def _arranged(self, lanes: int, shuffle: bool, run_seed: int) -> list[Swap]:
        """The loader's name is not in the seed, so that two streams which were shuffled alike stay in step."""
        seeds = {id(each): derive(run_seed, "shards") for each in self._shuffled(shuffle)}
        found = ((each, steps.arranged(each, lanes, seeds.get(id(each)))) for each in self._datasets())
        return [(each, *swap) for each, attributes in found for swap in attributes.items()]

    def swaps_for_lanes(self, lanes: int, world_size: int, shuffle: bool, run_seed: int) -> list[Swap]:
        swaps = self._arranged(lanes, shuffle, run_seed)
        for each in self._datasets():
            ranks = getattr(each._distributed, "world_size", 1)
            if ranks > 1 and steps.cuts_after_split(each):
                raise MisuseError(
                    "A take or skip after split_dataset_by_node counts each rank's rows, and with lanes it would "
                    "choose\n  other ones. Leave split_dataset_by_node out, or call it last."
                )
            if ranks == world_size > 1:
                swaps.append((each, "_distributed", None))
        return swaps

    def _epoch_takers(self, shuffle: bool = False) -> list[Any]:
        """After epoch 0, the library shuffles the shards even of a stream that nobody has shuffled."""
        return self._shuffled(shuffle) if self._is_outermost or not hasattr(self.stream, "set_epoch") else []

    def prepare_lane(self, number: int, pass_seed: int, shuffle: bool) -> None:
        for each in self._epoch_takers(shuffle):
            each.set_epoch(number)
        for part in parts(self.stream):
            if getattr(part, "__dict__", {}).get("_sleep_on_threads_shutdown"):
                part._sleep_on_threads_shutdown = False  # Each lane would sleep 5 s at the end of a pass, or a stop.

    def swaps_while_reading(self) -> list[Swap]:
        """The library reads what it shuffles or interleaves in threads.

        The user's code would draw there at any moment, from generators that are not seeded for it.
        """
        threaded = (part for part in parts(self.stream) if type(part).__name__ in _THREADED)
        if not hasattr(library, "concurrent") or not any(_CALLS_THE_USER & _classes_in(part) for part in threaded):
            return []
        return [(library, "concurrent", SimpleNamespace(futures=SimpleNamespace(ThreadPoolExecutor=_NoThreads)))]

    def swaps_in_place(self, run_seed: int, pass_seed: int) -> list[Swap]:
        return self._arranged(0, False, run_seed)

    def owns_set_epoch(self) -> bool:
        return self._is_outermost

    def epochs(self, number: int) -> list[int]:
        """A tensor counts the writes to it, which shows whether the experiment has set the epoch."""
        takers = self._epoch_takers()
        return [int(each.epoch) if getattr(each._epoch, "_version", 0) else epoch_for(each, number) for each in takers]

    def set_epochs(self, epochs: list[int]) -> None:
        for each, epoch in zip(self._epoch_takers(), epochs, strict=False):
            if hasattr(each._epoch, "data"):
                each._epoch.data.fill_(epoch)  # What its `set_epoch` does, as a write that is not counted.
            else:
                each.set_epoch(epoch)

    def before_load(self) -> None:
        self._loaded = [(each, each._starting_state_dict, each._state_dict) for each in self._datasets()]

    def forget_load(self, everywhere: bool) -> None:
        loaded, self._loaded = self._loaded, []
        for each, earlier, idle in loaded:
            if everywhere or each._state_dict is not idle:
                each.load_state_dict(earlier)
            else:
                self._loaded.append((each, earlier, idle))
