"""What 10,000 stored runs of the same experiment add to the start of a new one."""

import itertools
import shutil
import tempfile
from pathlib import Path

from benchmarks.results import write_run
from benchmarks.rounds import compare, seconds_of, write

RUNS = 10_000
CONFIG = f"entry: bench:main\nlr: 0.5\nwidth: 16\nfixed: { {f'key{n}': n for n in range(12)} }"
RULES = ("directory.ignore=[fixed.key0]", "++directory.assume.dropout=0", "+dropout=0")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        project, seeds = Path(name), itertools.count(100)
        write(project, {"bench.py": "def main(run):\n    return 0", "configs/exp/bench.yaml": CONFIG})
        for index in range(RUNS):
            write_run(project, index, seeds=5, rows=1)

        def start(*overrides: str) -> float:
            shutil.rmtree(project / "empty", ignore_errors=True)
            return seconds_of(project, "-m", "runner", "+exp=bench", f"seed={next(seeds)}", *overrides)

        contenders = {
            "no other run": lambda: start("directory.root=empty"),
            f"among {RUNS:,}": start,
            "the same, with ignore and assume": lambda: start(*RULES),
        }
        compare("A new run that does nothing", contenders, 7, "s")


if __name__ == "__main__":
    main()
