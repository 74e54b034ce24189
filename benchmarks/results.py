"""How `ls` and `compare` grow with the number of runs, and a report's size and its times to write and to open.

    python -m benchmarks.results [--runs 1000 10000] [--report-runs 100] [--rows 100000] [--repeats 5]
                                 [--long-rows 1000000]

The runs are synthetic folders. Each time is the median of whole processes, with a warm file cache, and is
given as a multiple of a process that only parses every run.json.
"""

import argparse
import hashlib
import json
import math
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.rounds import seconds_of
from runner.directory.store import RunStore
from runner.migrations import FORMAT
from runner.snapshot.imports import note_imports

BASELINE = "import glob, json; [json.load(open(p, 'rb')) for p in glob.glob('runs/*/*/run.json')]"
WIDE_KEYS = 20_000


def write_run(root: Path, index: int, seeds: int, rows: int) -> None:
    """A finished run with the files that a real one has."""
    rng, point = random.Random(index), index // seeds
    params = {"lr": 10 ** -(1 + point % 10 / 3), "width": 16 * (1 + point // 10), "seed": index % seeds}
    params |= {f"fixed.key{n}": n for n in range(12)}
    identity = hashlib.sha256(str(index).encode()).hexdigest()
    folder = root / "runs" / "bench" / f"{index}-{identity[:8]}"
    score, now = rng.random(), time.time()
    record = {
        **{"format": FORMAT, "id": identity, "uid": identity[:32], "name": "bench", "exp": "bench"},
        **{"status": "finished", "step": rows, "total": rows, "unit": "step", "result": score},
        "best": {"monitor": "val_acc", "mode": "max", "score": score, "step": 1, "file": "best-1-1.pt"},
        "params": params | {"entry": "experiments.bench:main"},
        **{"parent": None, "command": ["+exp=bench"], "project": "../../..", "error": None, "git": None},
        "versions": {"python": "3.11.0", "torch": "2.6.0", "numpy": "2.0.0", "runner": "0.1.0"},
        "hardware": {"device": "cpu", "model": "synthetic", "threads": 2, "world_size": 1},
        "times": {"created": now, "updated": now, "finished": now, "seconds": 60.0},
    }
    small = ("config.yaml", "run.log", "code/experiments/bench.py", "code/experiments/__init__.py")
    for name in (*small, "checkpoints/step-1.pt", "checkpoints/step-2.pt", "checkpoints/best-1-1.pt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "checkpoints/latest.pt").symlink_to("step-2.pt")
    (folder / "checkpoints/best.pt").symlink_to("best-1-1.pt")
    for name in ("run.json", "origin.json"):
        (folder / name).write_text(json.dumps(record, indent=2))
    imported = {"module": "experiments.bench", "file": "experiments/bench.py", "sha256": "0" * 64}
    (folder / "imports.jsonl").write_text(json.dumps(imported) + "\n")
    (store := RunStore(folder)).seal(*small)
    note_imports(store)
    with open(folder / "metrics.jsonl", "w") as metrics, open(folder / "system.jsonl", "w") as system:
        for step in range(rows):
            # Noise is the hard case for size: no stretch of the curve can be drawn as a straight line.
            loss = math.exp(-3 * step / rows) + 0.3 * rng.random()
            values = f'"loss":{loss:.6f},"grad_norm":{rng.expovariate(1):.5f},"val_acc":{1 - loss / 2:.5f}'
            metrics.write(f'{{"step":{step},"time":{now + step:.3f},{values}}}\n')
            if step % 100 == 0:
                sample = {"steps_per_second": 20 + rng.random(), "memory": 2**30 * (1 + rng.random())}
                system.write(json.dumps({"step": step, "time": now + step, **sample}) + "\n")


def measure_listing(counts: list[int], repeats: int) -> None:
    commands = {"baseline": ["-c", BASELINE]} | {name: ["-m", "runner", name] for name in ("ls", "compare")}
    print("| Runs | Command | Seconds | Times the baseline | Milliseconds a run |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, written = Path(name), 0
        for count in sorted(counts):
            for index in range(written, count):
                write_run(folder, index, seeds=5, rows=3)
            written = count
            # In turns, so that a busy moment on the machine falls on all three.
            rounds = [[seconds_of(folder, *words) for words in commands.values()] for _ in range(repeats)]
            medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
            for command, median in zip(commands, medians, strict=True):
                figures = f"{median:.2f} | {median / medians[0]:.1f} | {1000 * median / count:.2f}"
                print(f"| {count:,} | {command} | {figures} |", flush=True)


def seconds_to_open(page: Path, repeats: int) -> str:
    """From the request until every chart on or near a 1280 by 900 screen is drawn, in a new browser each time."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        return "not opened, as chromium is not on PATH"
    drawn = """() => document.querySelector('.main-svg') && [...document.querySelectorAll('[aria-busy=true]')]
        .every(chart => chart.getBoundingClientRect().top > innerHeight + 200)"""
    times = []
    with sync_playwright() as playwright:
        for _ in range(repeats):
            browser = playwright.chromium.launch(
                executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
            )
            tab = browser.new_page(viewport={"width": 1280, "height": 900})
            began = time.perf_counter()
            tab.goto(page.as_uri())
            while not tab.evaluate(drawn):
                time.sleep(0.02)
            times.append(time.perf_counter() - began)
            browser.close()
    return f"opened in {statistics.median(times):.2f} s"


def measure_report(count: int, rows: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index in range(count):
            write_run(folder, index, seeds=2, rows=rows)  # Pairs: the most curves that each have a band.
        source = sum(path.stat().st_size for path in folder.glob("runs/*/*/*.jsonl"))
        elapsed = seconds_of(folder, "-m", "runner", "report", "-o", "report.html")
        size = (folder / "report.html").stat().st_size
        opening = seconds_to_open(folder / "report.html", repeats)
    print(f"\nreport over {count:,} runs of {rows:,} rows ({source / 1e6:,.0f} MB of rows): ", end="")
    print(f"{size / 1e6:.2f} MB, written in {elapsed:.1f} s, {opening}")


def measure_wide_row(rows: int, repeats: int) -> None:
    """One long history, before and after a row of many keys is added, as a score for each class would be."""
    commands = {"show": ["show", "."], "compare": ["compare", ".", "--metric", "loss", "--reduce", "min"]}
    commands["report"] = ["report", ".", "-o", "../report.html"]
    print(f"\n| {rows:,} rows | {' | '.join(commands)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_run(Path(name), 0, seeds=1, rows=rows)
        (folder,) = Path(name).glob("runs/*/*")
        for keys in (0, WIDE_KEYS):
            with open(folder / "metrics.jsonl", "a") as metrics:
                metrics.write(json.dumps({"step": rows} | {f"class{n}": n / keys for n in range(keys)}) + "\n")
            times = [
                [seconds_of(folder, "-m", "runner", *words) for _ in range(repeats)] for words in commands.values()
            ]
            figures = " | ".join(f"{statistics.median(each):.2f} s" for each in times)
            print(f"| and one of {keys:,} keys | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--report-runs", type=int, default=100, help="0 leaves the report out")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long-rows", type=int, default=1_000_000, help="0 leaves the wide row out")
    args = parser.parse_args()
    if args.runs:
        measure_listing(args.runs, args.repeats)
    if args.report_runs:
        measure_report(args.report_runs, args.rows, args.repeats)
    if args.long_rows:
        measure_wide_row(args.long_rows, args.repeats)


if __name__ == "__main__":
    main()
