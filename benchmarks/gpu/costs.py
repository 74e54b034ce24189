"""What the runner costs a model of real size: in each step, and for each save."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.gpu import zoo
from benchmarks.rounds import wait_for_saves
from runner import Run
from runner.checkpoint import BestAndLatest

Row = tuple[str, float, float]
"""The name, and the milliseconds of the baseline and of ours."""


class Stock(torch.utils.data.Dataset[Tensor]):
    def __init__(self, side: int) -> None:
        self._images = torch.randint(255, (64, 3, side, side), dtype=torch.uint8)

    def __len__(self) -> int:
        return 2**18

    def __getitem__(self, index: int) -> Tensor:
        return self._images[index % 64].flip(-1)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16):
        loss = model((images / 255).contiguous(memory_format=torch.channels_last))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()  # type: ignore[no-any-return]


def milliseconds(device: torch.device, step: Callable[[], object], count: int) -> float:
    """Until the device has done the work, and not only been given it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - began) * 1e3


def in_turns(device: torch.device, steps: Iterable[Callable[[], object]], count: int, rounds: int) -> list[float]:
    """The median milliseconds of one call of each. One round warms up."""
    turns, found = list(steps), []
    for _ in range(rounds + 1):
        found.append([milliseconds(device, each, count) / count for each in turns])
        wait_for_saves()
    return list(map(statistics.median, zip(*found[1:], strict=True)))


def step(name: str, device: torch.device, model: nn.Module, side: int, batch: int, workers: int, count: int) -> Row:
    """A plain loop and the runner's take turns, with the same model and kernels."""
    optimizer, data = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True), Stock(side)
    batches = iter(DataLoader(data, batch, True, num_workers=workers, pin_memory=device.type == "cuda"))
    with tempfile.TemporaryDirectory() as folder, Run(folder, device=device) as run:
        train = run.loader("train", data, batch, True, num_workers=workers)
        run.track(model=model, optimizer=optimizer)
        loop = run.steps(10**6)

        def plain() -> None:
            update(model, optimizer, next(batches).to(device, non_blocking=True))

        def ours() -> None:
            next(loop)
            run.average(loss=update(model, optimizer, train.next()))

        baseline, own = in_turns(device, (plain, ours), count, rounds=4)
        run.stop()
        next(loop)
    return f"a step of {name}, beside a plain loop", baseline, own


class Asked(BestAndLatest):
    wanted = False

    def due(self, *_: object) -> bool:
        wanted, self.wanted = self.wanted, False
        return wanted


def saves(device: torch.device, model: nn.Module, side: int, batch: int, count: int) -> Row:
    """Some steps with a save after the second, beside as many with none. The file is written meanwhile."""
    optimizer, policy = torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True), Asked(keep_last=1)
    images = torch.randint(255, (batch, 3, side, side), dtype=torch.uint8, device=device)
    size = f"{3 * sum(p.nbytes for p in model.parameters()) / 2**30:.1f} GiB"
    with tempfile.TemporaryDirectory() as folder, Run(folder, device=device, checkpoint=policy) as run:
        run.track(model=model, optimizer=optimizer)
        loop = run.steps(10**6)

        def steps(saving: bool) -> None:
            for number in range(count):
                policy.wanted = saving and number == 2
                next(loop)
                update(model, optimizer, images)

        baseline, own = in_turns(device, (functools.partial(steps, saving) for saving in (False, True)), 1, rounds=3)
        run.stop()
        next(loop)
    return f"{count} steps with a save of {size}", baseline, own


def measure(device: torch.device, small: bool) -> Iterator[Row]:
    if small:
        yield step("a small GPT", device, zoo.Gpt(1, 64, 100, 16), 8, 2, 0, 2)
        yield saves(device, zoo.Gpt(1, 64, 100, 16), 8, 2, 3)
        return
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30
    batch = max(int(16 * min(memory / 48, 1)), 1)
    yield step("GPT-2", device, zoo.Gpt(), 20, batch, 0, 15)
    resnet = zoo.resnet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    yield step("ResNet-50", device, resnet, 224, 8 * batch, 4, 25)
    yield saves(device, zoo.Gpt(), 20, batch, 6)
