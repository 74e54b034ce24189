"""What the shortcut through Hydra's internals gains: the time without it, over that with it."""

import tempfile
from pathlib import Path

from benchmarks.rounds import compare, seconds_of, write

WITHOUT = """
    import runpy, runner.sweep.jobs
    runner.sweep.jobs.QuickLoader = lambda loader: loader
    runpy.run_module("runner", run_name="__main__")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        project, sweep = Path(name), ["-m", "+exp=x", "seed=range(60)"]
        files = {"x.py": "def main(run): pass", "configs/exp/x.yaml": "entry: x:main", "without.py": WITHOUT}
        write(project, files | {"with.py": WITHOUT.replace("QuickLoader =", "unused =")})
        seconds_of(project, "with.py", *sweep)
        repeats = {each: lambda each=each: seconds_of(project, f"{each}.py", *sweep) for each in ("with", "without")}
        compare("Repeating a finished sweep of 60 jobs, composing the config once", repeats, 3, "s")  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
