"""The loader that users hold: passes, a position, and batches on the device."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from runner.errors import MisuseError, RunnerError
from runner.loader.source import Request, Source
from runner.tensors import map_tensors, to_device

log = logging.getLogger("runner")


@dataclass
class Usage:
    """What the loaders of one run share."""

    clock: Callable[[], int] = int
    """Differs from one iteration of the run's loop to the next."""
    observe: Callable[[str, Any], None] | None = None
    samples: int = 0
    waited: float = 0.0
    """Seconds that the loop has stood still for batches."""


class Loader:
    """`for` makes a new pass. `next()` keeps a position of its own, and runs on into the next pass."""

    def __init__(self, request: Request, source: Source, usage: Usage | None = None, passes: int = 0) -> None:
        self.dataset = request.dataset
        self.batch_size = request.batch_size
        self.pass_ended = False
        """Whether the latest batch was the last of its pass."""
        self._request, self._source, self._usage = request, source, usage or Usage()
        self._on_cpu = request.device.type == "cpu"
        self._passes = passes
        self._position: list[int] | None = None
        self._reader: Iterator[tuple[Any, bool]] | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        return self._pass(self._passes - 1, self._usage.clock())

    def _pass(self, number: int, born: int) -> Iterator[Any]:
        reader = self._source.read(number, 0)
        while self._usage.clock() == born:
            batch = self._take(reader)
            if batch is reader:
                return
            yield batch
        raise MisuseError(
            f"An iterator of loader {self._request.name!r} was held open across iterations of the loop, and a\n"
            "  resume could not put it back. Call loader.next() instead, which runs on into the next pass."
        )

    def next(self) -> Any:
        if self._position is None:
            self._position, self._reader = [self._passes, 0], None
            self._passes += 1
        position = self._position
        if self._reader is None:
            self._reader = self._source.read(*position)
        reader, self._reader = self._reader, None  # One that raises is spent.
        batch = self._take(reader)
        if batch is reader:
            if position[1] == 0:
                raise RunnerError(f"Loader {self._request.name!r}: the dataset is empty. Check its source.")
            self._position = None
            return self.next()
        position[1] += 1
        if self.pass_ended:
            self._position = None
        else:
            self._reader = reader
        return batch

    def _take(self, reader: Iterator[tuple[Any, bool]]) -> Any:
        """The next batch, or the reader itself when it has no more."""
        began = perf_counter()
        taken = next(reader, None)
        if taken is None:
            return reader
        batch, self.pass_ended = taken
        usage = self._usage
        if usage.observe is not None:
            usage.observe(self._request.name, batch)
        usage.samples += self.batch_size or 1
        usage.waited += perf_counter() - began
        return batch if self._on_cpu else self._move(batch)

    def _move(self, batch: Any) -> Any:
        device = self._request.device
        if device.type == "cuda" and self._request.options.get("pin_memory", True):
            batch = map_tensors(lambda t: t.pin_memory() if t.is_cpu and not t.is_sparse else t, batch)
        return to_device(batch, device, non_blocking=device.type == "cuda")

    def _shape(self) -> list[int | None]:
        return [len(self.dataset) if hasattr(self.dataset, "__len__") else None, self.batch_size]

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes": self._passes,
            "position": self._position and list(self._position),
            "pass_ended": self.pass_ended,
            "shape": self._shape(),
            "source": getattr(self._source, "state_dict", dict)(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes, self.pass_ended = state["passes"], state["pass_ended"]
        self._position, self._reader = state["position"] and list(state["position"]), None
        if state["shape"] != self._shape():
            log.warning(
                "Loader %r had %s samples in batches of %s, and now has %s in batches of %s. It begins a new pass.",
                *(self._request.name, *state["shape"], *self._shape()),
            )
            self._position = None
        elif hasattr(self._source, "load_state_dict"):
            self._source.load_state_dict(state["source"])

    def close(self) -> None:
        """Ends the workers. They start again if the loader is used again."""
        self._reader = None
        if hasattr(self._source, "close"):
            self._source.close()
