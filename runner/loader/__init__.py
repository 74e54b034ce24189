"""The `loader` group: where a run's batches come from."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.errors import RunnerError
from runner.loader.shared import SharedList
from runner.loader.source import Loaders, Request, Source

if TYPE_CHECKING:
    import torch

    from runner.loader.cursor import Loader

__all__ = ["Loaders", "Plain", "Request", "Seeded", "SharedList", "Source", "seeded_loader"]


@dataclass
class _Workers:
    num_workers: int | str = "auto"
    insists: bool = field(default=True, init=False, repr=False)
    """Whether a number of workers holds even for a loader that works only without them."""

    def __post_init__(self) -> None:
        count = self.num_workers
        if count != "auto" and (isinstance(count, bool) or not isinstance(count, int) or count < 0):
            raise RunnerError(f"loader.num_workers must be auto or a whole number of at least 0, not {count!r}")


class Seeded(_Workers):
    """Randomness is keyed by position, so batches are the same at any worker count and a resume seeks."""

    def source(self, request: Request) -> Source:
        from runner.loader.indexed import Indexed
        from runner.loader.options import Options, is_stream
        from runner.loader.stream import Stream

        kind = Stream if is_stream(request.dataset) else Indexed
        return kind(request, Options.of(request, self.num_workers, self.insists))


class Plain(_Workers):
    """torch's own `DataLoader`, seeded for each pass. Draws in the dataset depend on the worker count."""

    def source(self, request: Request) -> Source:
        from runner.loader.options import Options
        from runner.loader.torch_loader import Replayed

        return Replayed(request, Options.of(request, self.num_workers, self.insists))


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

    request = Request(name, dataset, batch_size, shuffle, seed, torch.device(device), available_cpus(), options=kw)
    return Loader(request, Seeded().source(request))
