"""What each shortcut through the internals of CPython, NumPy or Hydra gains: the time without it, over that with it."""

import logging
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.rounds import compare, seconds_of, write
from benchmarks.step import microseconds, ours
from benchmarks.workload import Rows, tensors
from runner.seeding import generators

WITHOUT = """
    import runpy, runner.sweep.jobs
    runner.sweep.jobs.QuickLoader = lambda loader: loader
    runpy.run_module("runner", run_name="__main__")
"""


def main() -> None:
    logging.disable(logging.WARNING)
    dataset = Rows(*tensors())

    def step_without(name: str) -> float:
        with mock.patch.object(generators, name, lambda *_: None):
            return microseconds(ours, dataset, 0)

    steps = {
        "with both": lambda: microseconds(ours, dataset, 0),
        "random.getstate": lambda: step_without("_python_words"),
        "np.random.get_state": lambda: step_without("_numpy_words"),
    }
    compare("A step on a map-style dataset, copying the generators' words", steps, 121, "µs")

    with tempfile.TemporaryDirectory() as name:
        project, sweep = Path(name), ["-m", "+exp=x", "seed=range(60)"]
        files = {"x.py": "def main(run): pass", "configs/exp/x.yaml": "entry: x:main", "without.py": WITHOUT}
        write(project, files | {"with.py": WITHOUT.replace("QuickLoader =", "unused =")})
        seconds_of(project, "with.py", *sweep)
        repeats = {each: lambda each=each: seconds_of(project, f"{each}.py", *sweep) for each in ("with", "without")}
        compare("Repeating a finished sweep of 60 jobs, composing the config once", repeats, 3, "s")  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
