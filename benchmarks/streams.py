"""A stream in lanes beside `DataLoader` and torchdata's `StatefulDataLoader`: a pass, a resume, and memory."""

import functools
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.rounds import compare
from runner import Run
from runner.loader import seeded_loader

WORKERS, LANES, BATCH, BUFFER = 4, 8, 32, 1000
TEXT = json.dumps(list(range(512)))


def waits(index: int) -> torch.Tensor:
    time.sleep(0.001)
    return torch.full((512,), index)


def computes(index: int) -> torch.Tensor:
    return torch.tensor([sum(token * each % 7 for each in range(12)) for token in json.loads(TEXT)]) + index


def nothing(index: int) -> int:
    return index


class Rows(IterableDataset[Any]):
    """Splits itself among workers, and has state."""

    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self.count, self.make, self.done = count, make, 0

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        for index in range(info.id, self.count, info.num_workers)[self.done :]:
            self.done += 1
            yield self.make(index)

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def one_pass(loader: Callable[..., Any], stream: Rows) -> float:
    """From making the loader until its workers have gone."""
    began = time.perf_counter()
    assert sum(len(batch) for batch in loader(stream, BATCH, num_workers=WORKERS)) == stream.count
    return time.perf_counter() - began


def attempt(folder: Path, steps: int | None) -> float:
    """Reads `steps` batches and saves, or with None resumes: the milliseconds from a new `Run` to its first batch."""
    began, run = time.perf_counter(), Run(folder)
    train = run.loader("train", Rows(10**9, nothing), BATCH, True, lanes=LANES, buffer=BUFFER, num_workers=WORKERS)
    run.track(model=torch.nn.Linear(64, 10))
    try:
        for _ in run.steps(steps or 10**9):
            train.next()
            if steps is None:
                raise StopIteration((time.perf_counter() - began) * 1e3)  # A `break` would save.
    except StopIteration as stop:
        return float(stop.value)
    finally:
        train.close()
    return 0


def stateful(state: dict[str, Any] | None) -> Any:
    loader = StatefulDataLoader(Rows(10**9, nothing), BATCH, num_workers=WORKERS)
    loader.load_state_dict(state or {})
    return loader


def stateful_after(steps: int) -> dict[str, Any]:
    for _ in zip(range(steps), loader := stateful(None), strict=False):
        pass
    return dict(loader.state_dict())


def resume_stateful(state: dict[str, Any]) -> float:
    began = time.perf_counter()
    next(batches := iter(stateful(state)))
    took = time.perf_counter() - began
    del batches
    return took * 1e3


def memory() -> None:
    """The resident memory of the process and its workers, summed."""
    loader = seeded_loader(Rows(10**9, nothing), BATCH, True, lanes=LANES, buffer=BUFFER, num_workers=WORKERS)
    found, own = [], psutil.Process()
    for step in range(1, 50_001):
        loader.next()
        if step in (5_000, 50_000):
            found.append(sum(each.memory_info().rss for each in (own, *own.children())) / 2**20)
    loader.close()
    print(f"Memory: {found[0]:.1f} MiB at batch 5,000 and {found[1]:.1f} at 50,000: ratio {found[1] / found[0]:.3f}")


def main() -> None:
    warnings.simplefilter("ignore")  # That there are fewer CPUs than workers.
    logging.disable(logging.WARNING)
    loaders: dict[str, Callable[..., Any]] = {
        "DataLoader": DataLoader,
        "StatefulDataLoader": StatefulDataLoader,
        f"lanes={LANES}": functools.partial(seeded_loader, lanes=LANES),
        f"lanes={LANES}, buffer={BUFFER}": functools.partial(seeded_loader, lanes=LANES, shuffle=True, buffer=BUFFER),
    }
    for title, stream in (("waits", Rows(10_240, waits)), ("computes", Rows(10_240, computes))):
        passes = {name: functools.partial(one_pass, loader, stream) for name, loader in loaders.items()}
        compare(f"A pass of a stream that {title}, with {WORKERS} workers", passes, 5, "s")
    with tempfile.TemporaryDirectory() as name:
        resumes: dict[str, Callable[[], float]] = {}
        for steps in (10, 10_000):
            attempt(Path(name, str(steps)), steps)
            resumes[f"lanes, at batch {steps:,}"] = functools.partial(attempt, Path(name, str(steps)), None)
        for steps in (10, 10_000):
            resumes[f"StatefulDataLoader, at {steps:,}"] = functools.partial(resume_stateful, stateful_after(steps))
        compare("Resume", resumes, 11, "ms")
    memory()


if __name__ == "__main__":
    main()
