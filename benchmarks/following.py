"""What it costs to follow live runs, with `watch` and with `report --serve`.

    python -m benchmarks.following [--runs 100] [--rows 1000 1000000] [--seconds 60]

The runs are synthetic folders that this process holds. Each logs 10 rows a second, rewrites its record every 3 s and
samples its resources every 5 s. Their histories are hard links to one file, which no reader can tell.
The baseline is `ls`, given once a second.
"""

import argparse
import contextlib
import json
import os
import pty
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.results import write_run
from benchmarks.rounds import seconds_of
from runner.directory.lock import Lock
from runner.files import write_json

ROWS_A_SECOND, WARM_UP_SECONDS = 10, 15


def make_runs(root: Path, count: int, rows: int) -> list[Path]:
    for index in range(count):
        write_run(root, index, seeds=2, rows=3 if index else rows)
    first, *others = sorted(root.glob("runs/*/*"), key=lambda folder: int(folder.name.partition("-")[0]))
    for folder in others:
        for name in ("metrics.jsonl", "system.jsonl"):
            (folder / name).unlink()
            os.link(first / name, folder / name)
    return [first, *others]


class Training:
    def __init__(self, folders: list[Path], step: int) -> None:
        self.folders, self.step, self.written, self.seconds = folders, step, 0, 0
        self._records = [json.loads((folder / "run.json").read_text()) for folder in folders]
        self.locks = [Lock(folder) for folder in folders]
        for place in range(len(folders)):
            self._report(place)

    def _report(self, place: int) -> None:
        pace = {"steps_per_second": ROWS_A_SECOND + random.random(), "seconds_left": 5000 - self.seconds}
        live = {"status": "running", "result": None, "step": self.step, "total": 2_000_000, "pace": pace}
        live["times"] = self._records[place]["times"] | {"updated": time.time()}
        write_json(self.folders[place] / "run.json", self._records[place] | live | {"card": "gpu 0"}, sync=False)
        self.written += (self.folders[place] / "run.json").stat().st_size

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with open(self.folders[0] / name, "a") as file:
            self.written += len(self.folders) * file.write("".join(json.dumps(row) + "\n" for row in rows))

    def one_second(self) -> None:
        began, first = time.monotonic(), self.step
        self.step, self.seconds = first + ROWS_A_SECOND, self.seconds + 1
        values = ({name: random.random() for name in ("loss", "grad_norm", "val_acc")} for _ in range(ROWS_A_SECOND))
        self._append(
            "metrics.jsonl", [{"step": n, "time": time.time(), **each} for n, each in enumerate(values, first)]
        )
        if self.seconds % 5 == 0:
            self._append("system.jsonl", [{"step": first, "steps_per_second": random.random(), "memory": 2**30}])
        for place in range(self.seconds % 3, len(self.folders), 3):
            self._report(place)
        time.sleep(max(began + 1 - time.monotonic(), 0))


class Follower:
    """A command, and a thread that reads what it shows and notes when."""

    def __init__(self, root: Path, words: list[str], read: Callable[["Follower", IO[bytes]], None], tty: bool) -> None:
        ours, theirs = pty.openpty() if tty else os.pipe()
        env = os.environ | {"COLUMNS": "160", "LINES": "110", "TERM": "xterm"}
        self.began, self.updates = time.monotonic(), list[float]()
        command = [sys.executable, "-m", "runner", *words]
        self.process = psutil.Popen(command, cwd=root, env=env, stdin=subprocess.DEVNULL, stdout=theirs)
        os.close(theirs)

        def follow() -> None:
            with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as output:
                read(self, output)

        threading.Thread(target=follow, daemon=True).start()

    def usage(self) -> tuple[float, int]:
        return sum(self.process.cpu_times()[:2]), self.process.io_counters().read_chars


def read_screens(follower: Follower, output: IO[bytes]) -> None:
    while chunk := output.read(1 << 16):
        follower.updates += [time.monotonic()] * (b"q quits" in chunk)


def read_lines(follower: Follower, output: IO[bytes]) -> None:
    while output.read(1 << 16):
        follower.updates = follower.updates or [time.monotonic()]


def read_pages(follower: Follower, output: IO[bytes]) -> None:
    (address,), version = re.findall(r"http://\S+", output.read(1 << 16).decode()), 0
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        with opener.open(f"{address}after/{version}") as response:
            if response.status == 200:
                version = json.load(response)["version"]
                follower.updates.append(time.monotonic())


def share_of_ls(root: Path) -> float:
    def once() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds_of(root, "-m", "runner", "ls")
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)

    return statistics.median(once() for _ in range(5))


def measure(root: Path, count: int, rows: int, seconds: int) -> None:
    training = Training(make_runs(root, count, rows), rows)
    baseline, followers = share_of_ls(root), {}
    commands = {
        "watch": (["watch"], read_screens, True),
        "watch, piped": (["watch"], read_lines, False),
        "report --serve": (["report", "--serve"], read_pages, False),
    }
    try:
        for name, command in commands.items():
            followers[name] = follower = Follower(root, *command)
            while not follower.updates:
                assert follower.process.poll() is None
                time.sleep(0.02)
        for _ in range(WARM_UP_SECONDS):
            training.one_second()
        began, written, before = time.monotonic(), training.written, [each.usage() for each in followers.values()]
        for _ in range(seconds):
            training.one_second()
        elapsed, written = time.monotonic() - began, training.written - written
        print(f"| {rows:,} | ls each second | | {baseline:.1%} | 1 | | | |")
        for (name, each), (cpu, read) in zip(followers.items(), before, strict=True):
            share, updates = (each.usage()[0] - cpu) / elapsed, sum(at > began for at in each.updates)
            pause = f"{elapsed / updates:.1f} s" if updates else ""
            figures = f"{share:.1%} | {share / baseline:.2f} | {(each.usage()[1] - read) / written:.2f} | {pause}"
            memory = f"{each.process.memory_info().rss / 2**20:.0f} MiB"
            print(f"| {rows:,} | {name} | {each.updates[0] - each.began:.1f} s | {figures} | {memory} |", flush=True)
    finally:
        for each in followers.values():
            each.process.kill()
        for lock in training.locks:
            lock.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, nargs="*", default=[1000, 1_000_000])
    parser.add_argument("--seconds", type=int, default=60)
    args = parser.parse_args()
    print("| Rows | Command | First view | Of a core | Over ls | Bytes read over written | Updates every | Memory |")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), args.runs, rows, args.seconds)


if __name__ == "__main__":
    main()
