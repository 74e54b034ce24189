"""On 2 ranks: a step with microbatches over DDP's, its memory, and the pause for a sharded checkpoint."""

import contextlib
import functools
import gc
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.rounds import compare, wait_for_saves
from runner import Run
from runner.checkpoint import BestAndLatest, Checkpoints, Nothing
from runner.diagnostics import live_tensors
from runner.drivers.context import Context
from runner.drivers.training import Training
from runner.process.ranks import Ranks

MICROBATCH, STEPS = 64, 3


@contextlib.contextmanager
def shared_run(ranks: Ranks, policy: Checkpoints) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(dir=".") as own:
        drive = functools.partial(Training, context=Context(ranks=ranks))
        with Run(ranks.gather("the folder", own)[0], checkpoint=policy, _drive=drive) as run:
            yield run
        dist.barrier()


def learner(width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())))
    return model, torch.optim.AdamW(model.parameters())


def timed(step: Callable[[], object]) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - began) / STEPS * 1e3


def steps(ranks: Ranks, width: int, each: int) -> None:
    data = TensorDataset(torch.randn(8 * MICROBATCH * each, width, generator=torch.Generator().manual_seed(0)))
    model, optimizer = learner(width)
    parallel = nn.parallel.DistributedDataParallel(model)
    batches = (x for _ in iter(int, 1) for (x,) in DataLoader(data, MICROBATCH, shuffle=True))

    def ddp() -> None:
        for number in range(each):
            with parallel.no_sync() if number + 1 < each else contextlib.nullcontext():
                (parallel(next(batches)).square().mean() / each).backward()
        optimizer.step()
        optimizer.zero_grad()

    with shared_run(ranks, Nothing()) as run:
        (own, own_optimizer), count = learner(width), each * ranks.world_size
        train = run.loader("train", data, MICROBATCH * count, shuffle=True, microbatches=count)
        run.track(model=own, optimizer=own_optimizer)
        loop = run.steps(10**6)

        def ours() -> None:
            next(loop)
            for (x,) in train.next():
                own(x).square().mean().backward()
            own_optimizer.step()
            own_optimizer.zero_grad()

        size = sum(p.numel() for p in model.parameters()) / 1e6
        contenders = {"DDP with no_sync": lambda: timed(ddp), "microbatches": lambda: timed(ours)}
        compare(f"Step, {size:.1f} M parameters, {each} microbatch(es) a rank", contenders, 21, "ms")


def memory(ranks: Ranks, each: int) -> float:
    """The most that live tensors grow by in a step, in sizes of the gradient."""
    with shared_run(ranks, Nothing()) as run:
        (model, _), count = learner(512), each * ranks.world_size
        train = run.loader("train", torch.randn(count, 512), count, microbatches=count)
        run.track(model=model)
        gc.collect()  # An earlier run's tensors would count as the start.
        before = peak = live_tensors().totals["cpu"]
        for _ in run.steps(2):
            for x in train.next():
                model(x).sum().backward()
                peak = max(peak, live_tensors().totals["cpu"])
            model.zero_grad()
        return (peak - before) / sum(p.nbytes for p in model.parameters())


def pause(ranks: Ranks) -> None:
    mesh, group = init_device_mesh("cpu", (ranks.world_size,)), dist.new_group(backend="gloo")
    state = {f"layer{number}": DTensor.from_local(torch.randn(2**20), mesh, [Shard(0)]) for number in range(64)}
    with shared_run(ranks, BestAndLatest(every_steps=1)) as run:
        run.track(model=state)
        loop = run.steps(1000)
        next(loop)

        def paused(begin: Callable[[], Any], end: Callable[[Any], object]) -> float:
            dist.barrier()
            began = time.perf_counter()
            started = begin()
            elapsed = time.perf_counter() - began
            end(started)
            return max(ranks.gather("a pause", elapsed * 1e3))

        def cleared(future: Any) -> None:
            future.result()
            shutil.rmtree(run.dir / "dcp", ignore_errors=True)

        asynchronous = functools.partial(dcp.async_save, state, checkpoint_id=run.dir / "dcp", process_group=group)
        contenders = {
            "async_save": lambda: paused(asynchronous, cleared),
            "ours": lambda: paused(lambda: next(loop), lambda _: wait_for_saves()),
        }
        compare("Pause for 512 MiB in shards", contenders, 9, "ms")


def main() -> None:
    ranks = Ranks.from_environment()
    if ranks.world_size == 1:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        raise SystemExit(subprocess.call([*command, "--nproc-per-node=2", "-m", "benchmarks.ranks"]))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with ranks.joined(default_group=True), contextlib.redirect_stdout(None if ranks.rank else sys.stdout):
        for width, each in ((512, 1), (512, 4), (1536, 1)):
            steps(ranks, width, each)
        for each in (1, 4, 16):
            print(f"Memory with {each} microbatch(es) a rank: {memory(ranks, each):.1f} gradients")
        pause(ranks)


if __name__ == "__main__":
    main()
