"""The loader that users hold: passes, a position, and batches on the device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from runner.errors import MisuseError, RunnerError
from runner.inexact import inexact
from runner.loader import migrations
from runner.loader.accumulation import is_accumulating, lost_update
from runner.loader.options import is_stream
from runner.loader.pinning import pinned
from runner.loader.source import Batches, BatchSource, Failed, Loaders, Parts, Request, source_for
from runner.loader.streams.edits import Edits
from runner.loader.workers import on_the_cpu
from runner.migrations import FORMAT
from runner.process.ranks import Ranks
from runner.tensors import to_device


@dataclass
class Usage:
    """What the loaders of one run share."""

    clock: Callable[[], int] = int
    """Differs from one iteration of the run's loops to the next."""
    observe: Callable[[str, Any], None] | None = None
    split: Callable[[str, Parts, Callable[[Any], Any]], Any] | None = None
    """Makes the batch that the experiment gets of a step's microbatches, given a way to move one to the device."""
    used: dict[str, int] = field(default_factory=dict)
    """For each loader, the clock at its latest batch."""
    passed: set[str] = field(default_factory=set)
    """The loaders that a plain `for` has read to the end, and that gave only this rank's part."""
    samples: int = 0
    waited: float = 0.0
    """Seconds that the loop has stood still for batches."""

    def reading(self) -> tuple[set[str], set[str]]:
        """For `check_read_together`."""
        return self.passed, set(self.used)


def check_read_together(by_rank: Sequence[tuple[set[str], set[str]]]) -> None:
    """Refuses what one rank has taken for a whole pass, while another has never read its part."""
    for name in sorted(set().union(*(passed for passed, _ in by_rank))):
        if idle := [rank for rank, (_, used) in enumerate(by_rank) if name not in used]:
            raise RunnerError(
                f"Loader {name!r} gives each rank a part of its data, and rank {idle[0]} has not read its part.\n"
                "  Read it on all ranks, and score with run.average. For one rank to read all of it, give it\n"
                "  sampler=DistributedSampler(dataset, 1, 0, shuffle=False), or read a stream with torch's DataLoader."
            )


@dataclass
class _Place:
    """How far a pass has been read."""

    number: int
    index: int = 0
    ended: bool = False
    reader: Batches | None = None
    updated: bool = False
    """Whether any of its batches began with no accumulation under way. If none did, it only interrupts one."""


class Loader:
    """`for` makes a new pass. `next()` keeps a position of its own, and runs on into the next pass."""

    def __init__(self, request: Request, source: BatchSource, usage: Usage | None = None, passes: int = 0) -> None:
        self.dataset = request.dataset
        self.batch_size = request.batch_size
        self.sampler, self.batch_sampler = request.options.get("sampler"), request.options.get("batch_sampler")
        self.pass_ended = False
        """Whether the latest batch was the last of its pass."""
        self._request, self._source, self._usage = request, source, usage or Usage()
        self._stays = request.device.type == "cpu" or request.options.get("to_device") is False
        self._passes = passes
        self._running: _Place | None = None
        """Where `next` is."""
        self._looped: list[_Place] = []
        """Where each open `run.enumerate` is, outermost first."""
        self._first_length = self._shape()[0]
        self._edits = Edits(self.dataset) if is_stream(self.dataset) and not source.reads_copies else None
        self._reading = self._edits or contextlib.nullcontext()

    def __len__(self) -> int:
        with on_the_cpu():
            return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return _Iterator(self)

    def _new_place(self) -> _Place:
        self._passes += 1
        return _Place(self._passes - 1)

    def next(self) -> Any:
        while True:
            if self._running is None or self._running.ended:
                self._running = self._new_place()
            if (batch := self._advance(self._running)) is not self._running:
                return batch

    # For an attached trainer, which begins each pass itself.

    @property
    def passes(self) -> int:
        return self._passes

    @property
    def is_between_passes(self) -> bool:
        return self._running is None or self._running.ended

    def begin_pass(self, at_least: int = 0) -> None:
        """That of `next`, with that number or a higher one. One that has given no batch yet is new enough."""
        if self._running is None or self._running.ended or self._running.index or self._running.number < at_least:
            self._passes = max(self._passes, at_least)
            self._running = self._new_place()

    def next_in_pass(self) -> Any:
        if self._running is None or self._running.ended or (batch := self._advance(self._running)) is self._running:
            raise StopIteration
        return batch

    def _advance(self, place: _Place) -> Any:
        """The pass's next batch, or `place` itself when it has no more. A batch that raises is consumed."""
        began, usage = perf_counter(), self._usage
        with on_the_cpu(), self._reading:
            reader, place.reader = place.reader or self._open(place), None
            taken = next(reader, None)
        if taken is None:
            if place.index == 0 and place is self._running:
                raise RunnerError(f"Loader {self._request.name!r}: the dataset is empty. Check its source.")
            place.ended = True
            return place
        batch, last = taken
        place.index, place.ended, place.reader, self.pass_ended = place.index + 1, last, None if last else reader, last
        place.updated = place.updated or not is_accumulating()
        usage.used[self._request.name] = usage.clock()
        usage.waited += perf_counter() - began
        if type(batch) is Failed:
            raise batch.error
        usage.samples += self.batch_size or 1
        if usage.observe is not None:
            usage.observe(self._request.name, batch)
        if type(batch) is Parts and usage.split is not None:
            return usage.split(self._request.name, batch, (lambda each: each) if self._stays else self._move)
        return batch if self._stays else self._move(batch)

    def _check_end(self, place: _Place) -> None:
        """Once the experiment has dealt with a pass's last batch."""
        if place.updated and is_accumulating():
            raise lost_update(self._request.name)
        place.updated = False

    def _open(self, place: _Place) -> Batches:
        reader = self._source.read(place.number, place.index)
        self._source.keep_open([each.number for each in (self._running, *self._looped) if each])
        return reader

    def _move(self, batch: Any) -> Any:
        device = self._request.device
        if device.type == "cuda":
            batch = pinned(batch, self._request.options.get("pin_memory", True))
        return to_device(batch, device, non_blocking=device.type == "cuda")

    def _shape(self) -> list[int | None]:
        try:
            return [len(self.dataset), self.batch_size]
        except TypeError:  # `a + b` has a `__len__`, whether or not its streams do.
            return [None, self.batch_size]

    def state_dict(self) -> dict[str, Any]:
        running = self._running
        with self._reading:
            source = self._source.state_dict()
        return {
            "format": FORMAT,
            "passes": self._passes,
            "position": [running.number, running.index] if running and not running.ended else None,
            "looped": [[place.number, place.index, place.ended] for place in self._looped],
            "pass_ended": self.pass_ended,
            "shape": self._shape(),
            "first_length": self._first_length,
            "source": source,
            "edited": sorted(self._edits.paths) if self._edits else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with on_the_cpu(), self._reading:
            self._load(migrations.upgraded(state, self._request, self._source))

    def _load(self, state: dict[str, Any]) -> None:
        self._passes, self.pass_ended = state["passes"], state["pass_ended"]
        if self._edits:
            self._edits.paths.update(state["edited"])
            self._source.is_edited = bool(self._edits.paths)
        self._running = _Place(*state["position"]) if state["position"] else None
        for depth, place in enumerate(state["looped"][: len(self._looped)]):
            self._looped[depth] = _Place(*place)
        # A dataset that began at the same length, and that the loop makes longer, is the same dataset.
        if self._shape() != state["shape"] and (self._first_length, self.batch_size) != (
            state["first_length"],
            state["shape"][1],
        ):
            # Another batch size between passes is a child run's new setting, and no more.
            if self._shape()[0] != state["shape"][0] or any(self._places().values()):
                was, now = (f"{size} samples in batches of {batch}" for size, batch in (state["shape"], self._shape()))
                inexact(f"Loader {self._request.name!r} had {was}, and now has {now}. It begins a new pass.")
            self._begin_again()
        elif "sources" in state and (self._request.options.get("microbatches") or not state["alike"]):
            self._take_over(state["sources"])
        else:
            self._source.load_state_dict(state["source"])

    def _places(self) -> dict[int, int]:
        return {each.number: each.index for each in (self._running, *self._looped) if each and not each.ended}

    def _begin_again(self) -> None:
        self._running = None
        self._looped = [place if place.ended else self._new_place() for place in self._looped]

    def _take_over(self, states: list[Any]) -> None:
        """From another number of ranks."""
        places = self._places()
        if not self._source.take_over(states, places) and any(places.values()):
            inexact(f"Loader {self._request.name!r} cannot share its open pass among other ranks. It begins a new one.")
            self._begin_again()

    def close(self) -> None:
        """Ends the workers. They start again if the loader is used again."""
        for place in filter(None, [self._running, *self._looped]):
            place.reader = None
        self._source.close()


class _Iterator:
    """A plain `for` over a loader. No checkpoint holds its place, so it must end within its iteration."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._place, self._clock = loader, loader._new_place(), loader._usage.clock
        self._born = self._clock()

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        place = self._place
        if self._clock() != self._born:
            raise MisuseError(
                f"An iterator of loader {self._loader._request.name!r} was held open across iterations of the loop,\n"
                "  and a resume could not put it back. Call loader.next() instead, which runs on into the next pass."
            )
        if place.ended or (batch := self._loader._advance(place)) is place:
            self._loader._check_end(place)
            if place.index and self._loader._source.gives_part:
                self._loader._usage.passed.add(self._loader._request.name)
            raise StopIteration
        return batch

    def close(self) -> None:
        self._place.ended, self._place.reader, self._place.updated = True, None, False


class Pass:
    """One pass of a loader, as the feed of `run.enumerate`. Its place is part of the loader's state."""

    def __init__(self, loader: Loader, skipped: int = 0) -> None:
        self._loader, self._depth, self._skipped = loader, 0, skipped

    def length(self) -> int | None:
        try:
            return len(self._loader) - self._skipped
        except TypeError:
            return None

    def open(self) -> None:
        self._depth = len(self._loader._looped)
        self._loader._looped.append(place := self._loader._new_place())
        if self._skipped and not is_stream(self._loader.dataset) and self._skipped < len(self._loader):
            place.index = self._skipped
        while place.index < self._skipped and not place.ended:
            self._loader._advance(place)

    def seek(self, count: int) -> int:
        place = self._loader._looped[self._depth]
        return count if place.ended else place.index - self._skipped

    def has(self, count: int) -> bool:
        if (place := self._loader._looped[self._depth]).ended:
            self._loader._check_end(place)
        return not place.ended

    def take(self, count: int) -> Any:
        place = self._loader._looped[self._depth]
        if (batch := self._loader._advance(place)) is place:
            raise RunnerError(
                f"Pass {place.number} of loader {self._loader._request.name!r} ended before its last batch.\n"
                "  Its data has changed since the run was saved, or its source never marks a batch as the last."
            )
        return batch

    def close(self) -> None:
        del self._loader._looped[self._depth :]


def parts_of(loader: Loader) -> dict[str, Any]:
    """The experiment's own objects that a loader calls."""
    options = loader._request.options
    return {"dataset": loader.dataset} | {
        key: options[key] for key in ("sampler", "batch_sampler", "collate_fn") if options.get(key) is not None
    }


def edits_of(loader: Loader) -> Edits | None:
    """None unless reading changes the loader's dataset."""
    return loader._edits


def make_whole(loader: Loader, option: Loaders) -> None:
    """Has a loader give all of its batches on this rank, from its next pass on."""
    loader.close()
    loader._request = whole(loader._request)
    loader._source = source_for(option, loader._request)


def whole(request: Request) -> Request:
    return replace(request, rank=0, world_size=1, ranks=Ranks())
