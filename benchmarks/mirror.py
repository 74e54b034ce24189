"""What a mirror costs. It needs the tests' S3 server: `make bench-s3`."""

import functools
import itertools
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obstore.store import from_url

from benchmarks.rounds import compare, seconds_of, write
from runner import find_runs
from runner.directory.lease import describe_self
from runner.directory.ownership import Ownership
from runner.mirror import agent, uploader
from runner.mirror.address import INDEX, Address

URL, RUNS, MIB = "s3://runs/bench", 1000, 512
RUNNER = ("-m", "runner")
EXPERIMENT = """
    import time, torch
    from torch import nn

    def main(run):
        model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
        optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(64, 256)
        began = time.perf_counter()
        for step in run.steps(run.cfg.steps):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            if step % 20 == 0:
                run.log(loss=loss)
        return (time.perf_counter() - began) / run.cfg.steps * 1e6
"""
CONFIG = '# @package _global_\n{entry: "mlp:main", steps: 2000, device: {threads: 1}, checkpoint: {every_seconds: 2}}'
_numbers = itertools.count()


def step(project: Path) -> None:
    """It saves every 2 s, which is more often than by default."""

    def microseconds(*more: str) -> float:
        name = f"step{next(_numbers)}"
        seconds_of(project, *RUNNER, "+exp=mlp", "device=cpu", f"name={name}", *more)
        return float(find_runs(project / "runs" / name)[0].result)

    mirrored = f"directory.mirror={URL}/step"
    compare("A step", {"no mirror": microseconds, "mirrored": lambda: microseconds(mirrored)}, 9, "µs")


def upload(folder: Path) -> None:
    """From the end of a save until its copy is committed."""
    store, path = from_url(URL), folder / "checkpoints/large.pt"
    job = uploader.Job(Address(URL, "upload"), folder, json.loads(describe_self(None)), Ownership(), False, True)
    agent.call(uploader.begin, job)

    def seconds(mirrors: bool) -> float:
        path.unlink(missing_ok=True)
        path.write_bytes(os.urandom(2**20) * MIB)
        os.sync()
        began = time.perf_counter()
        agent.call(uploader.step, job, True, False) if mirrors else store.put("alone", path)
        return time.perf_counter() - began

    compare(f"Uploading {MIB} MiB", {"obstore alone": lambda: seconds(False), "mirror": lambda: seconds(True)}, 7, "s")
    path.unlink()


def listing(project: Path, folder: Path) -> None:
    """Copies of one run. `ls` reads only their entries in the index."""
    store, local = from_url(URL), project / "many"
    entry = json.loads(store.get(store.list(f"step/{INDEX}").collect()[-2]["path"]).bytes().to_bytes())

    def add(number: int) -> None:
        record = entry["record"] | {"id": f"{number:08x}" * 8, "params": entry["record"]["params"] | {"seed": number}}
        name = f"mlp/seed={number}-{number:08x}"
        store.put(f"many/{INDEX}/{name}/{1:012d}.json", json.dumps(entry | {"record": record}).encode())
        shutil.copytree(folder, local / name, ignore=shutil.ignore_patterns("*.pt"))
        (local / name / "run.json").write_text(json.dumps(record))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(RUNS)))
    places = {"folders": str(local), "the mirror": f"{URL}/many"}
    assert len(find_runs(places["the mirror"], want=None)) == RUNS
    contenders = {name: functools.partial(seconds_of, project, *RUNNER, "ls", place) for name, place in places.items()}
    compare(f"ls of {RUNS} runs", contenders, 5, "s")


def main() -> None:
    if "S3_SERVER_PID" not in os.environ:
        raise SystemExit("This needs its own server and network namespace: make bench-s3")
    with tempfile.TemporaryDirectory() as name:
        write(project := Path(name), {"mlp.py": EXPERIMENT, "configs/exp/mlp.yaml": CONFIG})
        step(project)
        folder = find_runs(project / "runs/step0")[0].dir
        listing(project, folder)
        upload(folder)


if __name__ == "__main__":
    main()
