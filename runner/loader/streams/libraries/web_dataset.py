"""The habits of WebDataset, which it does not tell through a public call."""

import itertools
import random
import sys
from typing import Any

from runner.loader.streams.copies import parts
from runner.seeding import derive

_NOT_IN_LANES = {"check_empty", "single_node_only", "split_by_node"}
"""A lane may get no shard. The other two ask which worker they are in, and would pass for a split among lanes."""
_SEEDED = ("_shuffle", "detshuffle", "ResampledShards", "SimpleShardList")


def _name(stage: Any) -> str:
    """Of a stage, which is a function, a function with its arguments, or an object."""
    function = getattr(stage, "f", getattr(stage, "func", stage))
    known = function is itertools.islice or str(getattr(function, "__module__", "")).startswith("webdataset")
    return getattr(function, "__name__", type(function).__name__) if known else ""


def _found(stream: Any, *classes: str) -> list[Any]:
    library = sys.modules.get("webdataset")
    kinds = tuple(getattr(library, name) for name in classes) if library else ()
    return [part for part in parts(stream) if isinstance(part, kinds)] if kinds else []


def stages(stream: Any, *names: str) -> list[Any]:
    return [stage for each in _found(stream, "DataPipeline") for stage in each.pipeline if _name(stage) in names]


def _before_a_slice(stream: Any) -> set[int]:
    """The ids of all that decides which rows a `slice` chooses."""
    pipelines = (each.pipeline for each in _found(stream, "DataPipeline"))
    heads = [line[:place] for line in pipelines for place, stage in enumerate(line) if _name(stage) == "islice"]
    return set(map(id, parts(heads)))


def _repeats(stream: Any) -> list[int]:
    return [each.repetitions for each in _found(stream, "DataPipeline") if each.repetitions != 1]


def _lasts_in_each_lane(source: Any, longest: bool, lanes: int) -> bool:
    """Whether a lane's part of this source of a mix stands for all of it."""
    if stages(source, "ResampledShards"):
        return True
    if sys.maxsize in _repeats(source):
        return all(len(shards) >= lanes for shards in stages(source, "SimpleShardList"))
    return longest


def why_whole(stream: Any, lanes: int) -> str:
    """What would choose other rows if the shards were dealt to lanes, and what to do about it. Else nothing."""
    if stages(stream, "islice"):
        return "its slice counts the rows of all shards. Hold out whole files instead"
    for mix in _found(stream, "RandomMix", "RoundRobin"):
        if not all(_lasts_in_each_lane(source, mix.longest, lanes) for source in mix.datasets):
            return (
                "a lane's part of one source would end its mix early. Give the mix longest=True, or resampled sources"
            )
    return ""


def splits_cleanly(stream: Any) -> bool:
    names = list(map(_name, stream.pipeline)) if any(each is stream for each in _found(stream, "DataPipeline")) else []
    return names[:1] == ["SimpleShardList"] and "split_by_worker" in itertools.takewhile(bool, names)


def _buffers(stream: Any) -> list[Any]:
    """`shardshuffle=False` leaves a shuffle of that size in the pipeline."""
    return [stage for stage in stages(stream, "_shuffle") if stage.args != (False,)]


def shuffles(stream: Any) -> bool:
    return bool(_buffers(stream) or stages(stream, "ResampledShards")) or any(
        stage.bufsize for stage in stages(stream, "detshuffle")
    )


def shuffles_and_repeats(stream: Any) -> bool:
    return bool(_buffers(stream) and _repeats(stream))


def _is_unseeded(stage: Any) -> bool:
    return _name(stage) == "_shuffle" and len(stage.args) < 3 and stage.kw.get("seed") is stage.kw.get("rng") is None


def seeds_for_clocks(stream: Any, seed: int) -> list[tuple[Any, str, Any]]:
    """Each shuffle that would be seeded by the clock, with the attribute and the value that seed it by `seed`."""
    unseeded = enumerate(filter(_is_unseeded, stages(stream, "_shuffle")))
    return [(stage, "kw", stage.kw | {"rng": random.Random(derive(seed, index))}) for index, stage in unseeded]


def prepare_lane(stream: Any, seed: int) -> None:
    for each in _found(stream, "DataPipeline"):
        each.pipeline[:] = [stage for stage in each.pipeline if _name(stage) not in _NOT_IN_LANES]
    choosing = _before_a_slice(stream)
    for index, stage in enumerate(stages(stream, *_SEEDED)):
        own = derive(seed, index) % 2**31  # Theirs come from the clock, or are the same in every pass.
        if _name(stage) == "ResampledShards":
            stage.seed, stage.deterministic = own, True
        elif id(stage) in choosing and not _is_unseeded(stage):
            continue
        elif _name(stage) == "_shuffle":
            stage.kw = stage.kw | {"seed": None, "rng": random.Random(own)}  # It goes on through a repeat.
        elif stage.seed is not None:
            stage.seed = own
