"""What the loaders ask of a stream that Hugging Face or WebDataset may have made, at any depth."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

from runner.errors import MisuseError
from runner.inexact import inexact
from runner.loader.streams.copies import parts, private_copy
from runner.loader.streams.libraries import web_dataset
from runner.seeding import derive
from runner.state.graph.parts import has_state

Swap = tuple[Any, str, Any]
"""An object, one of its attributes, and a value for that."""
Block = Callable[[], contextlib.AbstractContextManager[None]]
_BUFFERED = "BufferShuffledExamplesIterable"
_RANDOM = {_BUFFERED, "RandomlyCyclingMultiSourcesExamplesIterable"}
_THREADED = {*_RANDOM, "CyclingMultiSourcesExamplesIterable"}
_CALLS_THE_USER = {"MappedExamplesIterable", "FilteredExamplesIterable", "GeneratorConfig"}


def _is_hugging_face(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def _hugging_face(stream: Any) -> list[Any]:
    return list(filter(_is_hugging_face, parts(stream))) if "datasets" in sys.modules else []


def _steps(stream: Any) -> set[str]:
    return {type(part).__name__ for part in parts(stream)}


def can_seek(stream: Any) -> bool:
    """Hugging Face's state leaves out the rows in its shuffle buffer."""
    return has_state(stream) and _BUFFERED not in _steps(stream)


def starts_afresh(stream: Any) -> bool:
    """Whether it is known that a pass owes nothing to the one before."""
    return _is_hugging_face(stream)


def splits_by_rank(stream: Any) -> bool:
    """False says only that no library's splitter is in it."""
    splits = [getattr(each, "_distributed", None) for each in _hugging_face(stream)]
    return any(split and split.world_size > 1 for split in splits) or bool(web_dataset.stages(stream, "split_by_node"))


def splits_cleanly(stream: Any) -> bool:
    """Whether it is known that the lanes get other shards, so that a row which comes twice is in the data twice."""
    if not _is_hugging_face(stream):
        return web_dataset.splits_cleanly(stream)
    from runner.loader.streams.libraries import hugging_face_steps as hugging_face

    return not hugging_face.is_read_by_all(stream)


def repeats_by_design(stream: Any) -> bool:
    return bool(web_dataset.stages(stream, "ResampledShards"))


def shuffles(stream: Any) -> bool:
    return bool(_shuffled(stream, False)) or web_dataset.shuffles(stream)


def why_whole(stream: Any, lanes: int) -> str:
    """What would choose other rows if the shards were dealt to lanes, and what to do about it. Else nothing."""
    if lanes > 1 and (found := _hugging_face(stream)):
        from runner.loader.streams.libraries import hugging_face_steps as hugging_face

        if any(map(hugging_face.ends_with_a_source, found)):
            return "a lane's part of one source would end its mix early. Interleave with another stopping_strategy"
    return web_dataset.why_whole(stream, lanes) if lanes > 1 else ""


def _shuffled(stream: Any, shuffle: bool) -> list[Any]:
    return [each for each in _hugging_face(stream) if shuffle or _RANDOM & _steps(each)]


def _epoch_takers(stream: Any, shuffle: bool) -> list[Any]:
    if hasattr(stream, "set_epoch") and not _is_hugging_face(stream):
        return [stream]
    # After epoch 0, Hugging Face shuffles the shards even of a stream that nobody has shuffled.
    return _shuffled(stream, shuffle)


def _epoch_for(taker: Any, number: int) -> int:
    """An epoch that the experiment has set stands, as far as that can be told."""
    epoch: Any = getattr(taker, "epoch", getattr(taker, "_epoch", None))
    if _is_hugging_face(taker) and getattr(taker._epoch, "_version", 0) > 0:  # A tensor counts the writes to it.
        return int(epoch)
    return max(int(epoch), number) if hasattr(epoch, "__index__") else number


def epochs_for(stream: Any, number: int) -> dict[str, list[int]]:
    """What `set_epochs` takes to begin pass `number`."""
    return {
        "set": [_epoch_for(each, number) for each in _epoch_takers(stream, False)],
        "counted": [stage.epoch for stage in web_dataset.stages(stream, "detshuffle", "ResampledShards")],
    }


def set_epochs(stream: Any, epochs: dict[str, list[int]]) -> None:
    for each, epoch in zip(_epoch_takers(stream, False), epochs["set"], strict=False):
        if _is_hugging_face(each) and hasattr(each._epoch, "data"):
            each._epoch.data.fill_(epoch)  # What its `set_epoch` does, as a write that is not counted.
        else:
            each.set_epoch(epoch)
    for stage, epoch in zip(
        web_dataset.stages(stream, "detshuffle", "ResampledShards"), epochs["counted"], strict=False
    ):
        stage.epoch = epoch


def _arranged(stream: Any, lanes: int, shuffle: bool, seed: int) -> list[Swap]:
    """The loader's name is not in the seed, so that two streams which were shuffled alike stay in step."""
    if not (found := _hugging_face(stream)):
        return []
    from runner.loader.streams.libraries import hugging_face_steps as hugging_face

    seeds = {id(each): derive(seed, "shards") for each in _shuffled(stream, shuffle)}
    return [(each, *swap) for each in found for swap in hugging_face.arranged(each, lanes, seeds.get(id(each))).items()]


def for_lanes(stream: Any, lanes: int, world_size: int, shuffle: bool, seed: int) -> tuple[Any, str]:
    """The stream as lanes are to read it, and why each of them reads all of a source, if it does."""
    if not _hugging_face(stream):
        return stream, ""
    from runner.loader.streams.libraries import hugging_face_steps as hugging_face

    with _swapped(_arranged(stream, lanes, shuffle, seed)):
        own = private_copy(stream)
    for before, each in zip(_hugging_face(stream), _hugging_face(own), strict=True):
        ranks = getattr(each._distributed, "world_size", 1)
        if ranks > 1 and hugging_face.cuts_after_split(before):
            raise MisuseError(
                "A take or skip after split_dataset_by_node counts each rank's rows, and with lanes it would choose\n"
                "  other ones. Leave split_dataset_by_node out, or call it last."
            )
        if ranks == world_size > 1:
            each._distributed = None
    slow = any(map(hugging_face.is_read_by_all, _hugging_face(own)))
    return own, slow * "take, skip or with_indices counts the rows of all shards. Map and shuffle after it"


def mark_if_mended(name: str, stream: Any, lanes: int, shuffle: bool) -> None:
    """For a run that was saved before these streams were given the rows and the order that they have now."""
    reasons = ["the run's seed now counts in its order of shards"] * bool(_shuffled(stream, shuffle))
    if found := [each for each in _hugging_face(stream) if lanes > 1 or splits_by_rank(each)]:
        from runner.loader.streams.libraries import hugging_face_steps as hugging_face

        reasons += ["it now counts rows as it does when read alone"] * any(map(hugging_face.counts_rows, found))
    if why_whole(stream, lanes):
        reasons.append("it now gives the rows that it gives without lanes")
    if lanes and web_dataset.shuffles_and_repeats(stream):
        reasons.append("each repeat now has a new order")
    if reasons:
        inexact(f"The stream of loader {name!r} was saved by an earlier release, and {reasons[0]}")


def prepare_lane(stream: Any, number: int, seed: int, shuffle: bool) -> None:
    """Sets a lane's copy to pass `number`. `seed` is the same in all lanes, as shards may be shuffled first."""
    for each in _epoch_takers(stream, shuffle):
        each.set_epoch(number)
    for part in parts(stream) if "datasets" in sys.modules else ():
        if getattr(part, "__dict__", {}).get("_sleep_on_threads_shutdown"):
            part._sleep_on_threads_shutdown = False  # Each lane would sleep 5 s at the end of a pass, and at a stop.
    web_dataset.prepare_lane(stream, seed)


@contextlib.contextmanager
def _swapped(swaps: list[Swap]) -> Iterator[None]:
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in swaps]
    try:
        for swap in swaps:
            setattr(*swap)
        yield
    finally:
        for swap in before:
            setattr(*swap)


def _without_threads(stream: Any) -> list[Swap]:
    """Hugging Face reads what it shuffles or interleaves in threads.

    The user's code would draw there at any moment, from generators that are not seeded for it, or are the training's.
    """
    threaded = [part for part in parts(stream) if type(part).__name__ in _THREADED] if _hugging_face(stream) else []
    if not any(_CALLS_THE_USER & _steps(part) for part in threaded):
        return []
    module, futures = sys.modules["datasets.iterable_dataset"], SimpleNamespace(ThreadPoolExecutor=_NoThreads)
    return [(module, "concurrent", SimpleNamespace(futures=futures))] if hasattr(module, "concurrent") else []


def lane_block(stream: Any) -> Block:
    """What to read a lane's copy in."""
    swaps = _without_threads(stream)
    return functools.partial(_swapped, swaps) if swaps else contextlib.nullcontext


def pass_block(stream: Any, run_seed: int, pass_seed: int) -> Block:
    """What to read a pass of the user's own object in. Outside of it, that is as they made it."""
    swaps = _without_threads(stream) + _arranged(stream, 0, False, run_seed)
    swaps += web_dataset.seeds_for_clocks(stream, pass_seed)
    return functools.partial(_swapped, swaps) if swaps else contextlib.nullcontext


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


class Loaded:
    """Loads a stream's state for one `iter`. Hugging Face would apply it again at each later one."""

    def __init__(self, stream: Any, state: Any) -> None:
        self._waiting = [(each, each._starting_state_dict, each._state_dict) for each in _hugging_face(stream)]
        stream.load_state_dict(state)

    def settle(self, everywhere: bool = False) -> None:
        """Takes the state from those that have begun to read."""
        waiting, self._waiting = self._waiting, []
        for each, earlier, idle in waiting:
            if everywhere or each._state_dict is not idle:
                each.load_state_dict(earlier)
            else:
                self._waiting.append((each, earlier, idle))
