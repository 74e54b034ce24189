"""`make test-gpu`: exact resume of the bundled experiments on one card, and what the runner costs there."""

import argparse
import functools
import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.rounds import compare, write
from benchmarks.workload import BATCH, STEPS, Rows, learner, tensors, update
from runner import Run, models
from runner.checkpoint import BestAndLatest
from runner.device import available_cpus, cuda, parse_device
from runner.seeding import Exact, Fast, Seeding

VERIFY_SECONDS = 360
# These experiments have no precision key, so their whole function runs under autocast.
MIXED = """
    import importlib, torch

    def main(run):
        torch.backends.mkldnn.enabled = run.cfg.module != "char_lm"  # It has no bfloat16 LSTM on many CPUs.
        # The cache would keep the first step's weights for as long as the block lasts.
        with torch.autocast(run.device.type, torch.bfloat16, cache_enabled=False):
            return importlib.import_module(f"experiments.{run.cfg.module}").main(run)
"""
OWN_LOOPS = {"foo": [], "gan": ["sample_every=2"]} | {name: ["eval_every=2", "width=16"] for name in ("char_lm", "gpt")}
if importlib.util.find_spec("gymnasium"):
    OWN_LOOPS["dqn"] = ["batch_size=2", "eval_every=2", "episodes=1"]
CHECKS = {
    **{f"{name}, float32": [f"+exp={name}", *keys] for name, keys in OWN_LOOPS.items()},
    **{
        f"{name}, bfloat16": [f"+exp={name}", f"+module={name}", "entry=mixed:main", *keys]
        for name, keys in OWN_LOOPS.items()
    },
    **{
        f"digits, {precision}": ["+exp=digits", "model=cnn", f"precision={precision}", "batch_size=512"]
        for precision in ("float32", "bfloat16", "float16")
    },
}


def resumes_exactly(device: str, steps: int, names: list[str]) -> bool:
    deadline = time.monotonic() + VERIFY_SECONDS

    def verify(name: str) -> bool:
        command = [sys.executable, "-m", "runner", "verify", *CHECKS[name], f"device={device}", f"--steps={steps}"]
        command.append(f"--inner={steps}")
        try:
            done = subprocess.run(
                command, cwd=project, capture_output=True, text=True, timeout=max(deadline - time.monotonic(), 1)
            )
            fault = f"FAILED\n{done.stdout}{done.stderr}" if done.returncode else None
        except subprocess.TimeoutExpired:
            fault = f"NOT CHECKED within {VERIFY_SECONDS} s. Is the card or the machine busy?"
        print(f"  {name:34} {fault or 'exact'}", flush=True)
        return fault is None

    print("Resume after SIGKILL at each boundary", flush=True)
    # Most of a check's time goes to starting processes, so several share the card.
    with tempfile.TemporaryDirectory() as project, ThreadPoolExecutor(min(available_cpus(), 3)) as pool:
        write(Path(project), {"mixed.py": MIXED})
        return all(list(pool.map(verify, names)))


def seconds(device: torch.device, work: Callable[[], object]) -> float:
    """Until the device has done the work, and not only been given it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def step_by_hand(device: torch.device, dataset: Any) -> float:
    model, optimizer = learner()
    model.to(device)
    batches = DataLoader(dataset, BATCH, shuffle=True, pin_memory=device.type == "cuda")

    def epoch() -> None:
        for x, y in batches:
            update(model, optimizer, x.to(device, non_blocking=True), y.to(device, non_blocking=True))

    Fast().apply(0)
    return seconds(device, epoch) / STEPS * 1e6


def step_of_ours(device: torch.device, dataset: Any) -> float:
    with tempfile.TemporaryDirectory() as folder, Run(folder, device=device) as run:
        (model, optimizer), batches = learner(), run.loader("train", dataset, BATCH, True, num_workers=0)
        run.track(model=model.to(device), optimizer=optimizer)
        loop = run.steps(STEPS + 1)

        def epoch() -> None:
            for _ in range(STEPS):
                run.average(loss=update(model, optimizer, *batches.next()))
                next(loop)

        next(loop)
        elapsed = seconds(device, epoch)
        next(loop, None)
    return elapsed / STEPS * 1e6


def conv_net(size: int) -> tuple[nn.Module, torch.Tensor]:
    return models.cnn((3, 64, 64), [8 * size, 16 * size, 32 * size], 10), torch.randn(8 * size, 3, 64, 64)


def transformer(size: int) -> tuple[nn.Module, torch.Tensor]:
    width, length = 64 * size, 32 * size
    layers = [nn.TransformerEncoderLayer(width, size, 4 * width, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, width), *layers, nn.Flatten(), nn.Linear(width * length, 10))
    return model, torch.randint(1000, (2 * size, length))


def step_under(seeding: Seeding, model: nn.Module, x: torch.Tensor) -> float:
    seeding.apply(0)
    optimizer, y = torch.optim.SGD(model.parameters(), lr=1e-4), torch.zeros(len(x), dtype=torch.long, device=x.device)
    return seconds(x.device, lambda: [update(model, optimizer, x, y).detach() for _ in range(10)]) / 10 * 1e3


def pause(device: torch.device, mebibytes: int, rounds: int) -> None:
    state = {f"layer{number}": torch.randn(2**21, device=device) for number in range(mebibytes // 8)}
    policy = BestAndLatest(every_steps=1)
    with tempfile.TemporaryDirectory(dir=".") as folder, Run(folder, device=device, checkpoint=policy) as run:
        run.track(model=state)
        loop = run.steps(rounds + 2)
        next(loop)

        def ours() -> float:
            elapsed = seconds(device, lambda: next(loop))
            for writer in [thread for thread in threading.enumerate() if thread.name == "runner-checkpoint"]:
                writer.join()
            return elapsed * 1e3

        def save() -> None:
            with tempfile.TemporaryFile(dir=folder) as file:
                torch.save(state, file)
                os.fsync(file.fileno())

        contenders = {"torch.save + fsync": lambda: seconds(device, save) * 1e3, "ours": ours}
        compare(f"Pause for a checkpoint of {mebibytes} MiB", contenders, rounds, "ms")
        next(loop, None)


def measure(device: torch.device, small: bool) -> None:
    rounds, size = (2, 1) if small else (7, 8)
    x, y = tensors()
    for title, dataset in (("TensorDataset", TensorDataset(x, y)), ("map-style dataset", Rows(x, y))):
        steps = {"hand-written": step_by_hand, "ours": step_of_ours}
        compare(f"Step, {title}", {n: functools.partial(f, device, dataset) for n, f in steps.items()}, rounds, "µs")
    for title, make in (("conv net", conv_net), ("transformer", transformer)):
        model, batch = make(size)
        model, batch = model.to(device), batch.to(device)
        options: dict[str, Seeding] = {"seeding=fast": Fast(), "seeding=exact": Exact()}
        timed = {name: functools.partial(step_under, option, model, batch) for name, option in options.items()}
        compare(f"Step of a {title}", timed, rounds, "ms")
    pause(device, 8 * size**2, rounds)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same code on the CPU, at a small size")
    parser.add_argument("--only", default="", metavar="TEXT", help="verify only the checks with this in their names")
    arguments, began = parser.parse_args(), time.monotonic()
    on_cpu, names = arguments.cpu, [name for name in CHECKS if arguments.only in name]
    if not names:
        parser.error(f"no check has {arguments.only!r} in its name: {'; '.join(CHECKS)}")
    logging.disable(logging.WARNING)
    Exact().apply(0)  # cuBLAS reads its variable once.
    if not on_cpu and (problem := cuda.why_unavailable()):
        print(f"There is no card, so nothing was checked or measured: {problem}.", file=sys.stderr)
        print("  make test-gpu GPU_ARGS=--cpu runs the same code on the CPU.", file=sys.stderr)
        return 2
    exact = resumes_exactly("cpu" if on_cpu else "cuda", 2 if on_cpu else 4, names)
    device = parse_device("cpu" if on_cpu else "cuda")
    name = "the CPU, so none of this is a GPU's figure" if on_cpu else torch.cuda.get_device_name(device)
    print(f"torch {torch.__version__} on {name}")
    measure(device, small=on_cpu)
    print(f"{'Passed' if exact else 'FAILED'} in {time.monotonic() - began:.0f} s")
    return 0 if exact else 1


if __name__ == "__main__":
    sys.exit(main())
