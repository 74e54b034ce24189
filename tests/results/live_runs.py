"""Runs that a test keeps alive and writes to, and commands that follow them."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from test_results import store

from runner.directory.lock import Lock
from runner.files import strict, write_json


def log(folder, *rows):
    with open(folder / "metrics.jsonl", "a") as file:
        file.writelines(json.dumps(strict({"time": time.time()} | row)) + "\n" for row in rows)


def change(folder, **fields):
    write_json(folder / "run.json", json.loads((folder / "run.json").read_text()) | fields, sync=False)


def lengthen(folder, rows):
    """A long history of a loss of 2."""
    with open(folder / "metrics.jsonl", "a") as file:
        file.writelines(f'{{"step": {step}, "time": 1700000000.123, "loss": 2.0}}\n' for step in range(rows))


def bytes_read(process):
    if not hasattr(psutil.Process, "io_counters"):
        pytest.skip("needs Linux")
    return psutil.Process(process.pid).io_counters().read_chars


class Live:
    def __init__(self):
        self.locks, self.processes = {}, []

    def run(self, *arguments, **fields):
        folder = store(*arguments, **{"status": "running", "step": 1} | fields)
        change(folder, times=json.loads((folder / "run.json").read_text())["times"] | {"updated": time.time()})
        self.locks[folder] = Lock(folder)
        return folder

    def end(self, folder, **fields):
        """With no status, as a kill does."""
        if fields:
            change(folder, **fields)
        self.locks.pop(folder).release()

    def start(self, *words, **options):
        """Its `text()` is what it has printed."""
        output = Path(f"output-{len(self.processes)}").absolute()
        with open(output, "w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "runner", *map(str, words)],
                **{"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL} | options,
            )
        process.text = output.read_text
        self.processes.append(process)
        return process

    def close(self):
        for process in self.processes:
            with process:
                process.kill()
        for lock in self.locks.values():
            lock.release()
