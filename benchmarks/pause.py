"""How long the loop stands still for a checkpoint of 512 MiB."""

import gc
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.rounds import compare, wait_for_saves
from runner import Run
from runner.checkpoint import BestAndLatest


def main() -> None:
    warnings.simplefilter("ignore")
    state = {f"layer{number}": torch.randn(2**21) for number in range(64)}
    gc.collect()  # Python owes the imports one full collection, which would fall on whoever allocates next.
    policy = BestAndLatest(every_steps=2)
    with tempfile.TemporaryDirectory(dir=".") as name, Run(name, checkpoint=policy) as run:
        folder, pauses = Path(name), []
        run.track(model=state)
        loop = run.steps(1000)
        next(loop)

        def iterate() -> float:
            began = time.perf_counter()
            next(loop)
            elapsed = time.perf_counter() - began
            wait_for_saves()  # Training would go on meanwhile, but would disturb the others.
            return elapsed * 1e3

        def plain() -> float:
            began = time.perf_counter()
            with open(folder / "plain.pt", "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            elapsed = time.perf_counter() - began
            (folder / "plain.pt").unlink()
            return elapsed * 1e3

        def asynchronous() -> float:
            began = time.perf_counter()
            future: Any = dcp.async_save(state, checkpoint_id=folder / "dcp")
            elapsed = time.perf_counter() - began
            future.result()
            shutil.rmtree(folder / "dcp")
            return elapsed * 1e3

        def ours() -> float:
            pauses.append(iterate() + iterate())
            return pauses[-1]

        compare("Pause", {"ours": ours, "torch.save + fsync": plain, "async_save": asynchronous}, 9, "ms")
        print(f"  Our first save: {pauses[0]:.0f} ms")


if __name__ == "__main__":
    main()
