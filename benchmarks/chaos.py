"""Stops runs at seeded random moments, with mixed signals and worker counts, and compares how they end.

python -m benchmarks.chaos [--stops 60] [--seed 0] [--form nested] [--batches 120]
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import runner
from benchmarks.rounds import write
from runner.state.digest import digest

SUBJECT = Path(__file__).parent.parent / "tests/subject.py"
# A wide model saved at every step, so that many stops land inside a save.
CONFIG = """
entry: experiments.subject:main
lr: 0.001
width: 20000
device: {threads: 1}
checkpoint: {monitor: score, mode: max, every_steps: 1}
"""
FORMS = {"nested": 5, "steps": 1}
"""The batches in an iteration of each."""
SIGNALS = [signal.SIGKILL] * 5 + [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


def start(project: Path, root: str, workers: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "runner", "+exp=x", f"directory.root={root}", f"loader.num_workers={workers}"]
    with open(project / "output", "wb") as output:
        return subprocess.Popen(command, cwd=project, stdout=output, stderr=output, start_new_session=True)


def wait_for_loop(project: Path, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None and b"workers " not in (project / "output").read_bytes():
        time.sleep(0.005)


def ending(root: Path) -> Any:
    (run,) = runner.find_runs(root)
    files = [torch.load(run.checkpoints[name]) | {"_runner": None} for name in ("latest", "best")]
    return digest(files), [row | {"time": None} for row in run.metrics], run.result


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--form", choices=FORMS, default="nested")
    parser.add_argument("--batches", type=int, default=120)
    arguments = parser.parse_args(argv)
    draw, landed, differing, runs = random.Random(arguments.seed), Counter[str](), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        config = f"{CONFIG}form: {arguments.form}\nlength: {arguments.batches // FORMS[arguments.form]}"
        write(project, {"experiments/subject.py": SUBJECT.read_text(), "configs/exp/x.yaml": config})
        began, process = time.monotonic(), start(project, "reference", 0)
        wait_for_loop(project, process)
        start_up = time.monotonic() - began
        if process.wait():
            raise SystemExit((project / "output").read_text())
        training, expected = time.monotonic() - began - start_up, ending(project / "reference")
        while True:
            process = start(project, "runs", draw.choice([0, 1, 2]))
            stopping, early = landed.total() < arguments.stops, draw.random() < 0.3
            if stopping:
                if not early:
                    wait_for_loop(project, process)
                time.sleep(draw.uniform(0, start_up if early else training / 3))
                number, send = draw.choice(SIGNALS), draw.choice([os.kill, os.killpg])
                with contextlib.suppress(ProcessLookupError):
                    send(process.pid, number)
            code = process.wait(300)
            if stopping and code in (-number, 128 + number):
                torn = any(project.glob("runs/*/*/checkpoints/.*.partial"))
                landed["in start-up" if early else "inside a save" if torn else "elsewhere"] += 1
                continue
            if code:
                raise SystemExit(f"A run ended with status {code}:\n{(project / 'output').read_text()}")
            runs, differing = runs + 1, differing + (ending(project / "runs") != expected)
            shutil.rmtree(project / "runs")
            if landed.total() >= arguments.stops:
                break
    places = ", ".join(f"{count} {place}" for place, count in sorted(landed.items()))
    print(f"{landed.total()} stops ({places}) over {runs} runs: {differing} differ from the reference")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
