"""What the `loader` group is asked for, and what it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from runner.errors import MisuseError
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
    is_own_share: bool = False
    """Whether the sampler is known to give what this rank is to read."""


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


Batches = Iterator[tuple[Any, bool]]
"""Each with whether it is the last of its pass."""


class Readable(Protocol):
    """The least that the `loader` group has to give."""

    def __len__(self) -> int: ...

    def read(self, number: int, start: int) -> Batches:
        """Pass `number`, from batch `start` on."""


class BatchSource(Readable):
    """Batches by position. What it does not override is that of a source with no state and no workers."""

    workers: int | str = "?"
    gives_part = False
    """Whether the latest pass was shared out among several ranks."""
    reads_copies = False
    """Whether reading leaves a stream as it is."""
    is_edited = False
    """Whether the loop changes a stream that is read in place. A resume may then load a state before it has done so."""

    def keep_open(self, numbers: list[int]) -> None:
        """A resume will go on with none but these passes."""

    def state_dict(self) -> dict[Any, Any]:
        return {}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        pass

    def take_over(self, states: list[Any], places: dict[int, int]) -> bool:
        """From the states of another number of ranks, which had taken `places` batches of each open pass, if it can."""
        return False

    def close(self) -> None:
        """Ends the workers. They start again if it is read again."""


class Loaders(Protocol):
    def source(self, request: Request) -> Readable: ...


class _Stateless(BatchSource):
    def __init__(self, source: Readable) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def read(self, number: int, start: int) -> Batches:
        return self._source.read(number, start)


def source_for(option: Loaders, request: Request) -> BatchSource:
    if isinstance(source := option.source(request), BatchSource):
        return source
    if hasattr(source, "state_dict"):
        raise MisuseError(f"{type(source).__name__} has a state_dict. Derive it from runner.loader.BatchSource.")
    return _Stateless(source)
