"""What the `loader` group is asked for, and what it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from runner.process.ranks import Ranks

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Request:
    """The arguments of one `run.loader` call, and the run's part in it."""

    name: str
    dataset: Any
    batch_size: int | None
    shuffle: bool
    seed: int
    device: "torch.device"
    cpus: int
    """The CPUs that are this process's to use."""
    rank: int = 0
    world_size: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    ranks: Ranks = field(default_factory=Ranks)
    """The way to the other ranks."""


@dataclass(frozen=True)
class Failed:
    """Stands in a reader for a batch that could not be loaded, so that the pass can go on after it."""

    error: Exception


class Parts(NamedTuple):
    """One step's batch, as a rank holds it."""

    own: dict[int, Any]
    """By the number of each microbatch."""
    sizes: list[int]
    """The samples in every microbatch, on any rank."""
    seed: int

    @property
    def first(self) -> int:
        """The first microbatch that has samples. A stream's earlier ones may have run out."""
        return next(number for number, size in enumerate(self.sizes) if size)


def held_by(rank: int, world_size: int, microbatches: int) -> range:
    """Neighbours, so that most of the sum over them needs no other rank. Rank 0 always has number 0."""
    return range(rank * microbatches // world_size, (rank + 1) * microbatches // world_size)


def attempt(load: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return load(*arguments)
    except Exception as error:
        return Failed(error)


class Say(Protocol):
    def __call__(self, level: int, message: str, *values: object) -> None:
        """Logs a message once for each loader, whose name is the first of the values to be filled in."""


class Source(Protocol):
    """Batches by position. It may also have `state_dict`, `load_state_dict` and `close`."""

    def __len__(self) -> int: ...

    def read(self, number: int, start: int) -> Iterator[tuple[Any, bool]]:
        """Each batch of pass `number` from batch `start` on, and whether it is the last."""


class Loaders(Protocol):
    def source(self, request: Request) -> Source: ...
