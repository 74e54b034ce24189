"""Checks exact resume on one card, measures what the runner costs there, and prints one table for a bug report."""

import argparse
import logging
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu import costs, kernels
from benchmarks.gpu.exactness import Checks, Outcome
from runner.device import available_cpus, cuda, parse_device
from runner.seeding import Exact

CHECK_SECONDS = 420


def outcome_of(name: str, check: Callable[[], Outcome]) -> Outcome:
    began = time.monotonic()
    try:
        outcome = check()
    except subprocess.TimeoutExpired:
        outcome = Outcome("NOT CHECKED", f"The checks had {CHECK_SECONDS} s in all. Is the card or the machine busy?")
    print(f"{name}: {outcome.verdict} ({time.monotonic() - began:.0f} s)\n{outcome.fault}".strip(), file=sys.stderr)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same code on the CPU, at a small size")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the checks with this in their names")
    parser.add_argument("--no-timings", action="store_true", help="only the checks")
    arguments, began = parser.parse_args(), time.monotonic()
    logging.disable(logging.WARNING)
    Exact().apply(0)  # cuBLAS reads its variable once.
    kind = "cpu" if arguments.cpu else "cuda"
    if kind == "cuda" and (problem := cuda.why_unavailable()):
        print(f"There is no card, so nothing was checked or measured: {problem}.", file=sys.stderr)
        print("  make test-gpu GPU_ARGS=--cpu runs the same code on the CPU.", file=sys.stderr)
        return 2
    # Most of a check's time goes to starting processes, so several share the card.
    with tempfile.TemporaryDirectory() as project, ThreadPoolExecutor(min(available_cpus() // 2 + 1, 9)) as pool:
        every = Checks(kind, Path(project), CHECK_SECONDS).all()
        if not (checks := {name: check for name, check in every.items() if arguments.only in name}):
            parser.error(f"no check has {arguments.only!r} in its name: {'; '.join(every)}")
        outcomes = dict(zip(checks, pool.map(outcome_of, checks, checks.values()), strict=True))
    device = parse_device(kind)
    card = "the CPU, so none of this is a GPU's figure" if arguments.cpu else torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__} and Python {platform.python_version()} on {card}\n")
    print(f"| {'Check or timing':58} | {'Result':42} |\n|{'-' * 60}|{'-' * 44}|")
    for name, outcome in outcomes.items():
        print(f"| {name:58} | {outcome.verdict:42} |", flush=True)
    for measure in () if arguments.no_timings else (kernels.measure, costs.measure):
        for name, baseline, ours in measure(device, arguments.cpu):
            print(f"| {name:58} | {f'{ours / baseline:.3f}: {ours:.2f} ms for {baseline:.2f}':42} |", flush=True)
    failed = any(outcome.fault for outcome in outcomes.values())
    print(f"\n{'FAILED' if failed else 'Passed'} in {time.monotonic() - began:.0f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
