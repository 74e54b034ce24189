"""A step through `run.enumerate`, over one through a plain `for` inside `run.epochs`."""

import functools
import logging

from torch.utils.data import TensorDataset

from benchmarks.rounds import compare
from benchmarks.step import microseconds, ours
from benchmarks.workload import Rows, tensors


def main() -> None:
    logging.disable(logging.WARNING)
    forms = {"plain for": "epochs", "run.enumerate": "enumerate"}
    for title, dataset in (("TensorDataset", TensorDataset(*tensors())), ("Map-style dataset", Rows(*tensors()))):
        trainers = {name: functools.partial(ours, form=form) for name, form in forms.items()}
        timed = {name: functools.partial(microseconds, train, dataset, 0) for name, train in trainers.items()}
        compare(title, timed, 81, "µs")


if __name__ == "__main__":
    main()
