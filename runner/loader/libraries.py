"""The habits of Hugging Face's streams and of WebDataset, which neither tells through a public call."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from types import SimpleNamespace
from typing import Any

from runner.loader.copies import parts
from runner.seeding import derive
from runner.state.kinds import has_state

_BUFFERED = "BufferShuffledExamplesIterable"
_RANDOM = {_BUFFERED, "RandomlyCyclingMultiSourcesExamplesIterable"}
_THREADED = {*_RANDOM, "CyclingMultiSourcesExamplesIterable"}
_CUTS = {"TakeExamplesIterable": "take", "SkipExamplesIterable": "skip"}
_NOT_IN_LANES = {"check_empty", "single_node_only", "split_by_node"}
"""A lane may get no shard. The other two ask which worker they are in, and would pass for a split among lanes."""
_CALLS_THE_USER = {"MappedExamplesIterable", "FilteredExamplesIterable", "GeneratorConfig"}


def _is_hugging_face(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


def _hugging_face(stream: Any) -> list[Any]:
    return list(filter(_is_hugging_face, parts(stream))) if "datasets" in sys.modules else []


def _steps(stream: Any) -> set[str]:
    return {type(part).__name__ for part in parts(stream)}


def _name(stage: Any) -> str:
    """Of a WebDataset stage, which is a function, a function with its arguments, or an object."""
    function = getattr(stage, "f", getattr(stage, "func", stage))
    known = str(getattr(function, "__module__", "")).startswith("webdataset")
    return getattr(function, "__name__", type(function).__name__) if known else ""


def _pipelines(stream: Any) -> list[list[Any]]:
    kind = getattr(sys.modules.get("webdataset"), "DataPipeline", None)
    return [part.pipeline for part in parts(stream) if isinstance(part, kind)] if kind else []


def _stages(stream: Any, *names: str) -> list[Any]:
    return [stage for pipeline in _pipelines(stream) for stage in pipeline if _name(stage) in names]


def can_seek(stream: Any) -> bool:
    """Hugging Face's state leaves out the rows in its shuffle buffer."""
    return has_state(stream) and _BUFFERED not in _steps(stream)


def starts_afresh(stream: Any) -> bool:
    """Whether it is known that a pass owes nothing to the one before."""
    return _is_hugging_face(stream)


def splits_by_rank(stream: Any) -> bool:
    """False says only that no library's splitter is in it."""
    splits = [getattr(each, "_distributed", None) for each in _hugging_face(stream)]
    return any(split and split.world_size > 1 for split in splits) or bool(_stages(stream, "split_by_node"))


def cuts(stream: Any, lanes: int) -> list[tuple[str, int, int]]:
    """Each `take` and `skip` of Hugging Face's, with its count and the number of lanes that this is divided among."""
    found = ((_CUTS.get(type(part).__name__), part) for part in (parts(stream) if _hugging_face(stream) else ()))
    return [(cut, part.n, min(lanes, part.num_shards) if part.split_when_sharding else 1) for cut, part in found if cut]


def repeats_by_design(stream: Any) -> bool:
    return bool(_stages(stream, "ResampledShards"))


def _epoch_takers(stream: Any, shuffle: bool) -> list[Any]:
    if hasattr(stream, "set_epoch") and not _is_hugging_face(stream):
        return [stream]
    # After epoch 0, Hugging Face shuffles the shards even of a stream that nobody has shuffled.
    return [each for each in _hugging_face(stream) if shuffle or _RANDOM & _steps(each)]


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
        "counted": [stage.epoch for stage in _stages(stream, "detshuffle", "ResampledShards")],
    }


def set_epochs(stream: Any, epochs: dict[str, list[int]]) -> None:
    for each, epoch in zip(_epoch_takers(stream, False), epochs["set"], strict=False):
        if _is_hugging_face(each) and hasattr(each._epoch, "data"):
            each._epoch.data.fill_(epoch)  # What its `set_epoch` does, as a write that is not counted.
        else:
            each.set_epoch(epoch)
    for stage, epoch in zip(_stages(stream, "detshuffle", "ResampledShards"), epochs["counted"], strict=False):
        stage.epoch = epoch


def prepare_lane(stream: Any, number: int, seed: int, shuffle: bool) -> None:
    """Sets a lane's copy to pass `number`. `seed` is the same in all lanes, as shards may be shuffled first."""
    for each in _epoch_takers(stream, shuffle):
        each.set_epoch(number)
    for part in parts(stream) if "datasets" in sys.modules else ():
        if getattr(part, "__dict__", {}).get("_sleep_on_threads_shutdown"):
            part._sleep_on_threads_shutdown = False  # Each lane would sleep 5 s at the end of a pass, and at a stop.
    for pipeline in _pipelines(stream):
        pipeline[:] = [stage for stage in pipeline if _name(stage) not in _NOT_IN_LANES]
    for index, stage in enumerate(_stages(stream, "_shuffle", "detshuffle", "ResampledShards", "SimpleShardList")):
        own = derive(seed, index) % 2**31  # Theirs come from the clock, or are the same in every pass.
        if _name(stage) == "_shuffle":
            stage.kw = stage.kw | {"seed": own, "rng": None}
        elif stage.seed is not None:
            stage.seed = own
        if _name(stage) == "ResampledShards":
            stage.deterministic = True


def undo_rank_split(stream: Any, world_size: int) -> None:
    """Takes `split_dataset_by_node` off a copy."""
    for each in _hugging_face(stream):
        if getattr(each, "_distributed", None) and each._distributed.world_size == world_size:
            each._distributed = None


def reading_block(stream: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """What to read the stream in.

    Hugging Face reads what it shuffles or interleaves in threads. The user's code would draw there at any moment,
    from generators that are not seeded for it, or are the training's. So such a stream is kept off them.
    """
    threaded = [part for part in parts(stream) if type(part).__name__ in _THREADED] if _hugging_face(stream) else []
    return _without_threads if any(_CALLS_THE_USER & _steps(part) for part in threaded) else contextlib.nullcontext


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


@contextlib.contextmanager
def _without_threads() -> Iterator[None]:
    module: Any = sys.modules["datasets.iterable_dataset"]
    real = getattr(module, "concurrent", None)
    module.concurrent = SimpleNamespace(futures=SimpleNamespace(ThreadPoolExecutor=_NoThreads))
    try:
        yield
    finally:
        module.concurrent = real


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
