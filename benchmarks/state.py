"""Saving and resuming many small objects, and the share of a run that goes to finding state and to witnesses."""

import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.rounds import compare, seconds_of, write
from experiments import foo
from runner import Run
from runner.checkpoint import BestAndLatest
from runner.drivers.witness import Witness
from runner.state.changes import Changes

COUNT, MILLION = 50_000, 1_000_000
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
            gc.collect()
            began = time.perf_counter()
            with Run(folder) as run:
                run.ignore("began", "times", "items")
                run.track(buffer=(buffer := collections.deque[Any](maxlen=COUNT)))
                for _ in run.steps(3):
                    if buffer and not attempt:  # The witness of the stop.
                        continue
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


FLOATS = """
    import sys, numpy as np, runner
    with runner.Run(sys.argv[1]) as run:
        data = np.arange(1_000_000) / 7
        run.track(data=data.tolist() if sys.argv[2] == "list" else data)
        for step in run.steps(3):
            if step == 0:
                run.stop()
"""


def with_floats(kind: str) -> float:
    """The seconds of a process that stops and of one that resumes."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), {"floats.py": FLOATS})
        return sum(seconds_of(Path(folder), "floats.py", "run", kind) for _ in range(2))


def with_untouched_records() -> None:
    records, seen, times = [{"id": n, "text": str(n), "tags": [n]} for n in range(MILLION)], 0, []
    with tempfile.TemporaryDirectory() as folder:
        with Run(folder) as run:
            times.append(time.perf_counter())
            for step in run.steps(3):
                seen += len(records[step])
                if step == 0:
                    times.append(time.perf_counter())
                    run.stop()
        stop, size = time.perf_counter() - times[1], (Path(folder) / "checkpoints/latest.pt").stat().st_size
    print(f"A million untouched records: entering the loop {times[1] - times[0]:.1f} s, a stop {stop:.1f} s, {size} B")


def share_of_a_run(epochs: int) -> None:
    spent = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            found = function(*arguments, **keywords)
            spent[0] += time.perf_counter() - began
            return found

        return call

    config = {"epochs": epochs, "lr": 3e-3, "width": 128, "batch_size": 32}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for owner, name in (*((Changes, each) for each in ("enter", "begin", "look", "capture")), (Witness, "record")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        began = time.perf_counter()
        with Run(folder, config, checkpoint=BestAndLatest("val_acc", "max")) as run:
            foo.main(run)
        seconds = time.perf_counter() - began
    print(f"  foo for {epochs} epochs: {spent[0] * 1e3:.0f} ms of {seconds:.1f} s, {spent[0] / seconds:.2%}")


def main() -> None:
    logging.disable(logging.WARNING)
    for title, make in KINDS.items():
        items = [make(n) for n in range(COUNT)]
        ours = {name: functools.partial(save_and_resume, items, part) for part, name in enumerate(("save", "resume"))}
        compare(title, {"pickle.dumps": functools.partial(pickled, items), **ours}, 5, "s")
    compare("A million floats", {kind: functools.partial(with_floats, kind) for kind in ("array", "list")}, 3, "s")
    with_untouched_records()
    print("Finding state, and witnesses")
    for epochs in (20, 3500):
        share_of_a_run(epochs)


if __name__ == "__main__":
    main()
