"""Streams of WebDataset."""

import itertools
import random
import sys
from typing import Any

import webdataset

from runner.loader.streams.copies import parts
from runner.loader.streams.libraries.library import Library, Swap
from runner.seeding import derive

_NOT_IN_LANES = {"check_empty", "single_node_only", "split_by_node"}
"""A lane may get no shard. The other two ask which worker they are in, and would pass for a split among lanes."""
_SEEDED = ("_shuffle", "detshuffle", "ResampledShards", "SimpleShardList")
_COUNTING = ("detshuffle", "ResampledShards")
"""These count their own epochs."""


def _name(stage: Any) -> str:
    """Of a stage, which is a function, a function with its arguments, or an object."""
    function = getattr(stage, "f", getattr(stage, "func", stage))
    known = function is itertools.islice or str(getattr(function, "__module__", "")).startswith("webdataset")
    return getattr(function, "__name__", type(function).__name__) if known else ""


def _found(stream: Any, *classes: str) -> list[Any]:
    kinds = tuple(getattr(webdataset, name) for name in classes)
    return [part for part in parts(stream) if isinstance(part, kinds)]


def _stages(stream: Any, *names: str) -> list[Any]:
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
    if _stages(source, "ResampledShards"):
        return True
    if sys.maxsize in _repeats(source):
        return all(len(shards) >= lanes for shards in _stages(source, "SimpleShardList"))
    return longest


def _buffers(stream: Any) -> list[Any]:
    """`shardshuffle=False` leaves a shuffle of that size in the pipeline."""
    return [stage for stage in _stages(stream, "_shuffle") if stage.args != (False,)]


def _is_unseeded(stage: Any) -> bool:
    return _name(stage) == "_shuffle" and len(stage.args) < 3 and stage.kw.get("seed") is stage.kw.get("rng") is None


class WebDataset(Library):
    def splits_by_rank(self) -> bool:
        return bool(_stages(self.stream, "split_by_node"))

    def splits_cleanly(self) -> bool:
        names = list(map(_name, self.stream.pipeline)) if isinstance(self.stream, webdataset.DataPipeline) else []
        return names[:1] == ["SimpleShardList"] and "split_by_worker" in itertools.takewhile(bool, names)

    def repeats_by_design(self) -> bool:
        return bool(_stages(self.stream, "ResampledShards"))

    def shuffles(self) -> bool:
        has_buffer = _buffers(self.stream) or any(stage.bufsize for stage in _stages(self.stream, "detshuffle"))
        return bool(has_buffer) or self.repeats_by_design()

    def shuffles_and_repeats(self) -> bool:
        return bool(_buffers(self.stream) and _repeats(self.stream))

    def why_whole(self, lanes: int) -> str:
        if _stages(self.stream, "islice"):
            return "its slice counts the rows of all shards. Hold out whole files instead"
        mixes = _found(self.stream, "RandomMix", "RoundRobin")
        if all(_lasts_in_each_lane(source, mix.longest, lanes) for mix in mixes for source in mix.datasets):
            return ""
        return "a lane's part of one source would end its mix early. Give the mix longest=True, or resampled sources"

    def prepare_lane(self, number: int, pass_seed: int, shuffle: bool) -> None:
        for each in _found(self.stream, "DataPipeline"):
            each.pipeline[:] = [stage for stage in each.pipeline if _name(stage) not in _NOT_IN_LANES]
        choosing = _before_a_slice(self.stream)
        for index, stage in enumerate(_stages(self.stream, *_SEEDED)):
            own = derive(pass_seed, index) % 2**31  # Theirs come from the clock, or are the same in every pass.
            if _name(stage) == "ResampledShards":
                stage.seed, stage.deterministic = own, True
            elif id(stage) in choosing and not _is_unseeded(stage):
                continue
            elif _name(stage) == "_shuffle":
                stage.kw = stage.kw | {"seed": None, "rng": random.Random(own)}  # It goes on through a repeat.
            elif stage.seed is not None:
                stage.seed = own

    def swaps_in_place(self, run_seed: int, pass_seed: int) -> list[Swap]:
        """Seeds each shuffle that the clock would."""
        unseeded = enumerate(filter(_is_unseeded, _stages(self.stream, "_shuffle")))
        return [(stage, "kw", stage.kw | {"rng": random.Random(derive(pass_seed, at))}) for at, stage in unseeded]

    def epochs(self, number: int) -> list[int]:
        return [stage.epoch for stage in _stages(self.stream, *_COUNTING)]

    def set_epochs(self, epochs: list[int]) -> None:
        for stage, epoch in zip(_stages(self.stream, *_COUNTING), epochs, strict=False):
            stage.epoch = epoch
