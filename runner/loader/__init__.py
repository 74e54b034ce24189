"""The `loader` group: where a run's batches come from."""

import functools
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.errors import RunnerError
from runner.loader.shared import SharedList
from runner.loader.source import BatchSource, Loaders, Request
from runner.spelling import GROUP, KEY

if TYPE_CHECKING:
    import torch

    from runner.loader.cursor import Loader

__all__ = ["BatchSource", "Loaders", "Plain", "Seeded", "SharedList", "seeded_loader"]


@dataclass
class _Workers:
    num_workers: int | str = "auto"
    insists: bool = field(default=True, init=False, repr=False)
    """Whether a number of workers holds even for a loader that works only without them."""
    _said: set[tuple[str, str]] = field(default_factory=set, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        count = self.num_workers
        if count != "auto" and (isinstance(count, bool) or not isinstance(count, int) or count < 0):
            raise RunnerError(f"{KEY}loader.num_workers must be auto or a whole number of at least 0, not {count!r}")


class Seeded(_Workers):
    """Randomness is keyed by position, so batches are the same at any worker count and a resume seeks."""

    def source(self, request: Request) -> BatchSource:
        from runner.loader.indexed.microbatches import IndexedMicrobatches
        from runner.loader.indexed.source import IndexedSource
        from runner.loader.options import Options, is_stream
        from runner.loader.streams.microbatches import StreamMicrobatches
        from runner.loader.streams.one_lane import OneLane
        from runner.loader.streams.source import StreamSource

        options = Options.of(request, self.num_workers, self.insists)
        if not is_stream(request.dataset):
            return (IndexedMicrobatches if options.microbatches else IndexedSource)(request, options)
        say = functools.partial(self._say_once, request.name)
        kind = StreamMicrobatches if options.microbatches else StreamSource if options.lanes else OneLane
        return kind(request, options, say)

    def _say_once(self, name: str, level: int, message: str, *values: object) -> None:
        """Once for each loader's name, also if the loader is made anew in each epoch."""
        if (name, message) not in self._said:
            self._said.add((name, message))
            logging.getLogger("runner").log(level, message, name, *values)


class Plain(_Workers):
    """torch's own `DataLoader`, seeded for each pass. Draws in the dataset depend on the worker count."""

    def source(self, request: Request) -> BatchSource:
        from runner.loader.options import Options
        from runner.loader.plain import PlainSource

        options = Options.of(request, self.num_workers, self.insists)
        if options.lanes or options.microbatches:
            lacks = "microbatches" if options.microbatches else "lanes and no buffer"
            raise RunnerError(f"Loader {request.name!r}: {GROUP}loader=plain has no {lacks}. Use {GROUP}loader=seeded.")
        return PlainSource(request, options)


def seeded_loader(
    dataset: Any,
    batch_size: int | None = 1,
    shuffle: bool = False,
    *,
    seed: int = 0,
    name: str = "data",
    device: "torch.device | str" = "cpu",
    **kw: Any,
) -> "Loader":
    """The loader of `run.loader`, for a script with no `Run`. Its `state_dict` is its position."""
    import torch

    from runner.device import available_cpus
    from runner.loader.cursor import Loader
    from runner.seeding import numpy_bits

    if kw.get("microbatches") is not None:
        raise RunnerError("Microbatches sum the gradients of what a run tracks, so they need run.loader.")
    numpy_bits.install()
    request = Request(name, dataset, batch_size, shuffle, seed, torch.device(device), available_cpus(), options=kw)
    return Loader(request, Seeded().source(request))
