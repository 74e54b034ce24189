"""Saving and resuming a replay buffer of 50,000 small transitions, over `pickle`, and the cost of the run's check."""

import collections
import contextlib
import dataclasses
import functools
import logging
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from runner.observers.check.checker import Checker

from benchmarks.rounds import compare
from experiments import foo
from runner import Run
from runner.checkpoint import BestAndLatest

COUNT = 50_000
Transition = collections.namedtuple("Transition", "state action next_state reward")


@dataclasses.dataclass
class Record:
    state: Any
    action: int
    reward: float


KINDS: dict[str, Callable[[int], Any]] = {
    "tuples of arrays": lambda n: (np.full(4, n, np.float32), n % 2, 1.0, np.full(4, n + 1, np.float32), False),
    "named tuples of 4 tensors": lambda n: Transition(
        torch.ones(1, 4), torch.tensor([[n]]), torch.ones(1, 4), torch.ones(1)
    ),
    "dataclasses": lambda n: Record(np.full(4, n, np.float32), n % 2, 1.0),
}


def save_and_resume(items: list[Any], part: int) -> float:
    """The seconds until the checkpoint is on disk, or with `part` 1, from a new `Run` to its first iteration."""
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        for attempt in range(2):
            began = time.perf_counter()
            with Run(folder) as run:
                run.track(buffer=(buffer := collections.deque[Any](maxlen=COUNT)))
                for _ in run.steps(3):
                    if attempt:
                        assert len(buffer) == COUNT
                        return [*times, time.perf_counter() - began][part]
                    buffer.extend(items)
                    run.stop()
                    began = time.perf_counter()
            times.append(time.perf_counter() - began)
    raise AssertionError


def pickled(items: list[Any]) -> float:
    began = time.perf_counter()
    pickle.dumps(items)
    return time.perf_counter() - began


def check_share(epochs: int) -> None:
    spent, looking = [0.0], Checker._looking

    @contextlib.contextmanager
    def timed(checker: Checker) -> Iterator[None]:
        began = time.perf_counter()
        with looking(checker):
            yield
        spent.append(spent[-1] + time.perf_counter() - began)

    config = {"epochs": epochs, "lr": 3e-3, "width": 128, "batch_size": 32}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Checker, "_looking", timed):
        began = time.perf_counter()
        with Run(folder, config, checkpoint=BestAndLatest("val_acc", "max")) as run:
            foo.main(run)
        seconds = time.perf_counter() - began
    print(f"  foo for {epochs} epochs: {spent[-1] * 1e3:.0f} ms of {seconds:.1f} s, {spent[-1] / seconds:.2%}")


def main() -> None:
    logging.disable(logging.WARNING)
    for title, make in KINDS.items():
        items = [make(n) for n in range(COUNT)]
        ours = {name: functools.partial(save_and_resume, items, part) for part, name in enumerate(("save", "resume"))}
        compare(title, {"pickle.dumps": functools.partial(pickled, items), **ours}, 3, "s")
    print("The check's share of a run")
    for epochs in (20, 500):
        check_share(epochs)


if __name__ == "__main__":
    main()
