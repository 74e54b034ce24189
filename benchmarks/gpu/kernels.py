"""Each deterministic stand-in beside torch's own kernel, forward and backward, at a size that a real model has."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.costs import in_turns
from runner import kernels

aten = torch.ops.aten
Case = tuple[str, Callable[..., Tensor], list[Tensor]]


def cases(device: torch.device, small: bool) -> Iterator[Case]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(*(min(each, 24) if small else each for each in shape), device=device).requires_grad_()

    def resized(mode: str, *size: int, antialias: bool = False) -> Callable[[Tensor], Tensor]:
        return lambda x: functional.interpolate(
            x, [min(n, 30) if small else n for n in size], mode=mode, antialias=antialias
        )

    def flow(batch: int, *sizes: int) -> Tensor:
        grid = normal(batch, *sizes, len(sizes)).detach()
        same = torch.eye(len(sizes), len(sizes) + 1, device=device).expand(len(grid), -1, -1)
        return (functional.affine_grid(same, [len(grid), 1, *grid.shape[1:-1]], False) + grid / 20).requires_grad_()

    def sampled(x: Tensor, grid: Tensor) -> Tensor:
        return functional.grid_sample(x, grid, align_corners=False)

    logits = normal(16, 21, 512, 512)
    labels = torch.randint(21, logits[:, 0].shape, device=device)
    yield "cross_entropy, 16x21x512x512", lambda x: functional.cross_entropy(x, labels, ignore_index=3), [logits]
    yield "adaptive average, 14 to 6", lambda x: functional.adaptive_avg_pool2d(x, 6), [normal(64, 512, 14, 14)]
    yield "adaptive average, VGG's 7 to 7", lambda x: functional.adaptive_avg_pool2d(x, 7), [normal(128, 512, 7, 7)]
    yield "adaptive maximum, 14 to 6", lambda x: functional.adaptive_max_pool2d(x, 6), [normal(64, 512, 14, 14)]
    yield "bicubic, DINOv2's 37 to 16", resized("bicubic", 16, 16), [normal(1, 768, 37, 37)]
    yield "bicubic, 64 to 256", resized("bicubic", 256, 256), [normal(16, 64, 64, 64)]
    yield "antialiased, 512 to 224", resized("bilinear", 224, 224, antialias=True), [normal(32, 3, 512, 512)]
    yield "linear, 500 to 2,000", lambda x: aten.upsample_linear1d(x, [2000], False), [normal(16, 256, 500)]
    yield "linear, 8,000 to 32,000", lambda x: aten.upsample_linear1d(x, None, False, [4.0]), [normal(16, 64, 8000)]
    yield (
        "trilinear, 32 to 64",
        lambda x: aten.upsample_trilinear3d(x, None, False, [2.0] * 3),
        [normal(2, 64, 32, 32, 32)],
    )
    yield "reflection, 16,000 samples", lambda x: functional.pad(x, (7, 7), "reflect"), [normal(16, 128, 16000)]
    yield "grid_sample, 64 channels", sampled, [normal(16, 64, 128, 128), flow(16, 128, 128)]
    yield "grid_sample, 3 channels", sampled, [normal(16, 3, 256, 256), flow(16, 256, 256)]
    yield "grid_sample, a volume", sampled, [normal(2, 16, 64, 64, 64), flow(2, 64, 64, 64)]
    scores = normal(500, 32, 1024)
    frames, batch, classes = scores.shape
    targets = torch.randint(1, classes, (batch, frames // 5), device=device)
    lengths: list[Any] = [[frames - n % 5 for n in range(batch)], [frames // 5] * batch]
    yield "CTC, 500 frames", lambda x: functional.ctc_loss(x.log_softmax(2), targets, *lengths), [scores]
    yield "cumprod, a row of 100,000", lambda x: (1 + x / 999).cumprod(0), [normal(100_000)]
    nodes = normal(100_000, 64)
    edges = torch.randint(len(nodes), (2, 20 * len(nodes)), device=device)
    graph = torch.sparse_coo_tensor(edges, edges[0] / len(nodes), (len(nodes),) * 2, check_invariants=True).coalesce()
    yield "sparse product, 2 million edges", lambda x: graph @ x, [nodes]
    values = normal(2**22).detach()
    yield "histc, 4 million", lambda: torch.histc(values), []
    bins = torch.randint(1000, values.shape, device=device)
    yield "weighted bincount, 4 million", lambda: torch.bincount(bins, values), []


def milliseconds(device: torch.device, function: Callable[..., Tensor], inputs: list[Tensor], calls: int) -> float:
    grad = torch.randn_like(function(*inputs))

    def call() -> None:
        result = function(*inputs)
        if inputs:
            torch.autograd.grad(result, inputs, grad)

    return in_turns(device, [call], calls, rounds=3)[0]


def measure(device: torch.device, small: bool) -> Iterator[tuple[str, float, float]]:
    """The name, and the milliseconds of torch's kernel and of the stand-in."""
    mode, calls = torch.get_deterministic_debug_mode(), 1 if small else 10
    for name, function, inputs in cases(device, small):
        torch.set_deterministic_debug_mode("default")
        native = milliseconds(device, function, inputs, calls)
        torch.set_deterministic_debug_mode("error")
        library = kernels.register(kernels.STAND_INS, device.type.upper())
        yield f"stand-in: {name}", native, milliseconds(device, function, inputs, calls)
        library._destroy()
    torch.set_deterministic_debug_mode(mode)
