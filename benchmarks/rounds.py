"""Contenders take turns in each round, so that a machine whose speed drifts favours none of them."""

import statistics
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def compare(title: str, contenders: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> None:
    """Prints each contender's median, and the median of its ratios to the first. One round warms up."""
    names = list(contenders)
    values: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            values[name].append(contenders[name]())
    print(f"{title} ({rounds} rounds)")
    for name, own in values.items():
        ratios = [value / base for value, base in zip(own[1:], values[names[0]][1:], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"  {name:34} {statistics.median(own[1:]):9.2f} {unit}  ratio {middle:.3f}  ({low:.3f} to {high:.3f})")


def write(project: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text))


def seconds_of(project: Path, *arguments: str) -> float:
    """The time that a Python process takes from start to exit."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - began


def wait_for_saves() -> None:
    for thread in threading.enumerate():
        if thread.name == "runner-checkpoint":
            thread.join()
