"""Two costs that the step benchmarks are too short or too small to show: the system sampler, and a witness."""

import json
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.rounds import compare
from runner.diagnostics.sampler import Sampler
from runner.loader import seeded_loader
from runner.state.digest import device_digest

SECONDS, RECORDS = 40, 3_500_000


def sampler_share() -> None:
    """The process sleeps, so all its CPU time is the sampler's."""
    records = [{"id": n, "text": str(n)} for n in range(RECORDS)]
    loader = seeded_loader([torch.zeros(1)] * 64, 1, num_workers=4)
    next(iter(loader))
    with tempfile.TemporaryDirectory() as folder:
        sampler = Sampler(path := Path(folder, "system.jsonl"), lambda: (0, 0, 0.0), torch.device("cpu"), 5)
        sampler.start()
        began = time.process_time()
        time.sleep(SECONDS)
        spent, times = time.process_time() - began, [json.loads(line)["time"] for line in path.read_text().splitlines()]
        sampler.stop()
    process, pause = psutil.Process(), (times[-1] - times[0]) / (len(times) - 1)
    print(f"{len(records):,} records, {process.memory_info().rss / 2**30:.1f} GiB, {len(process.children())} workers")
    print(f"  a row takes {spent / len(times) * 1e3:.0f} ms, every {pause:.1f} s: {spent / len(times) / pause:.2%}")


def witness_time() -> None:
    weights = [torch.randn(2**21) for _ in range(64)]

    def milliseconds(is_digest: bool) -> float:
        began = time.perf_counter()
        for each in weights:
            device_digest(each) if is_digest else each.sum()
        return (time.perf_counter() - began) * 1e3

    compare("Reading 512 MiB", {"sum": lambda: milliseconds(False), "witness": lambda: milliseconds(True)}, 9, "ms")


if __name__ == "__main__":
    sampler_share()
    witness_time()
