"""The step benchmark's loop with all the guards of a long run, over the same with none."""

import functools
import logging
import tempfile
import time

import torch
from torch.utils.data import TensorDataset

from benchmarks.rounds import compare
from benchmarks.workload import BATCH, STEPS, learner, tensors, update
from runner import Run
from runner.checkpoint import BestAndLatest
from runner.drivers.context import Context
from runner.drivers.training import Training


def microseconds(guarded: bool) -> float:
    policy = BestAndLatest(keep_every=10**6, stop_after_seconds=1e6, frozen="skip") if guarded else BestAndLatest()
    drive = functools.partial(Training, context=Context(stops_on_nan=guarded, hang_seconds=600 if guarded else None))
    with tempfile.TemporaryDirectory() as folder, Run(folder, checkpoint=policy, _drive=drive) as run:
        (model, optimizer), batches = learner(), run.loader("train", TensorDataset(*tensors()), BATCH, True)
        run.track(model=model, optimizer=optimizer)
        ticks = []
        for _ in run.epochs(3):
            for _, (x, y) in run.enumerate(batches):
                run.average(loss=update(model, optimizer, x, y))
            run.log()
            ticks.append(time.perf_counter())
    return (ticks[-1] - ticks[0]) / (2 * STEPS) * 1e6


def main() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    compare("Step", {"no guards": lambda: microseconds(False), "all guards": lambda: microseconds(True)}, 101, "µs")


if __name__ == "__main__":
    main()
