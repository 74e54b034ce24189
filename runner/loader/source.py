"""What the `loader` group is asked for, and what it gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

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


class Source(Protocol):
    """Batches by position. It may also have `state_dict`, `load_state_dict` and `close`."""

    def __len__(self) -> int: ...

    def read(self, number: int, start: int) -> Iterator[tuple[Any, bool]]:
        """Each batch of pass `number` from batch `start` on, and whether it is the last."""


class Loaders(Protocol):
    def source(self, request: Request) -> Source: ...
