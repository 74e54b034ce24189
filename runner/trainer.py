"""The stock trainer: supervised learning from config alone. It uses only the public API, so copy it freely."""

import contextlib
import math
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset

from runner import Run, RunnerError, build
from runner.models import init_weights

__all__ = ["main"]


def main(run: Run) -> float:
    cfg, monitor, mode = run.cfg, run.cfg.checkpoint.get("monitor"), run.cfg.checkpoint.get("mode", "min")
    train, valid, test = loaders(run)
    model = build(cfg.model, input_shape=input_shape(train.dataset))
    if cfg.get("init_weights", False):
        init_weights(model)
    model.to(run.device)
    split, shards = cfg.get("microbatches"), cfg.get("fsdp", False) and run.world_size > 1
    if shards:
        shard(model, run)
    accumulate = cfg.get("accumulate", 1)
    per_epoch = math.ceil(len(train) / accumulate)
    total = cfg.get("epochs", 10) * per_epoch
    optimizer = build(cfg.optimizer, model.parameters())
    scaler = torch.GradScaler(run.device.type, enabled=cfg.get("precision") == "float16")
    scheduler = None
    if cfg.get("scheduler"):
        scheduler = build(cfg.scheduler, optimizer, T_max=total, total_steps=total, total_iters=total)
    best, waited = -math.inf, 0
    parallel = model if split or shards else run.parallel(model)
    # With dynamic shapes, a batch's kernels would depend on which shapes this process had met before it.
    forward = torch.compile(parallel, dynamic=False) if cfg.get("compile", False) else parallel

    for step in run.steps(total):  # A step is one update of the weights.
        batches = [train.next()]
        while len(batches) < accumulate and not train.pass_ended:
            batches.append(train.next())
        samples = None if split else sum(len(y) for _, y in batches)
        for number, (x, y) in enumerate(batches[0] if split else batches, 1):
            with parallel.no_sync() if parallel is not model and number < len(batches) else contextlib.nullcontext():
                loss = score(run, forward, x, y, "")
                scaler.scale(loss * (len(y) / samples) if samples else loss).backward()
        if cfg.get("clip_grad_norm") is not None:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), cfg.clip_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        lr = optimizer.param_groups[0]["lr"]
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
        if not train.pass_ended:
            continue
        evaluate(run, parallel, valid, "val_")
        row = run.log(epoch=step // per_epoch, lr=lr)
        if monitor and monitor not in row:
            raise RunnerError(f"checkpoint.monitor is {monitor}, but this data and loss give only {', '.join(row)}.")
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(row.get("val_loss", row["loss"]))
        if cfg.get("patience") is not None:
            merit = row[monitor] if mode == "max" else -row[monitor]
            waited = 0 if merit > best else waited + 1
            best = max(best, merit)
            if waited >= cfg.patience:
                break

    if monitor:
        run.load_best()
    final = next(loader for loader in (test, valid, train) if loader is not None)
    evaluate(run, parallel, final, "test_" if final is test else "final_")
    row = {key.partition("_")[2]: value for key, value in run.log().items()}
    return float(row.get("acc", row["loss"]))


def loaders(run: Run) -> list[Any]:
    sets = build(run.cfg.data)
    if isinstance(sets, dict):
        sets = [sets.get(name) for name in ("train", "valid", "test")]
    train, valid, test = [*sets, None, None][:3] if isinstance(sets, tuple | list) else (sets, None, None)
    if not hasattr(train, "__len__"):
        raise RunnerError("data must give (train, valid, test) or a dict of those, and train must have a length.")
    size, shuffle = run.cfg.get("batch_size", 64), not isinstance(train, IterableDataset)
    split = {"microbatches": run.cfg.get("microbatches")} if run.cfg.get("microbatches") else {}
    others = (
        None if s is None else run.loader(name, s, size, **split) for name, s in (("valid", valid), ("test", test))
    )
    return [run.loader("train", train, size, shuffle, **split), *others]


def shard(model: nn.Module, run: Run) -> None:
    """Each block that has layers of its own is gathered by itself, and the rest with the whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(run.device.type, (run.world_size,))
    containers = (each for each in model.modules() if isinstance(each, nn.Sequential | nn.ModuleList))
    blocks = [
        block for each in containers for block in each if block._modules and any(True for _ in block.parameters())
    ]
    for block in (*reversed([each for each in blocks if not isinstance(each, nn.ModuleList)]), model):
        fully_shard(block, mesh=mesh)


def input_shape(dataset: Any) -> tuple[int, ...]:
    """Empty for a stream, which a look at its first sample could use up."""
    sample = (None, None) if isinstance(dataset, IterableDataset) else dataset[0]
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise RunnerError("The stock trainer needs samples that are (input, target) pairs. For others, write an entry.")
    return tuple(getattr(sample[0], "shape", ()))


def score(run: Run, model: Any, x: Any, y: torch.Tensor, prefix: str) -> torch.Tensor:
    """The loss of one batch, which joins the running means, as does a classifier's accuracy."""
    precision, name = run.cfg.get("precision", "float32"), run.cfg.get("loss", "cross_entropy")
    mixed = precision != "float32"
    with torch.autocast(run.device.type, getattr(torch, precision)) if mixed else contextlib.nullcontext():
        output = model(x)
        if name != "cross_entropy":  # Outputs of (n, 1) against targets of (n,) would broadcast to (n, n).
            y = y.reshape(output.shape).to(torch.promote_types(output.dtype, torch.float32))
        loss: torch.Tensor = getattr(nn.functional, name)(output, y)
    values = {f"{prefix}loss": loss}
    if name == "cross_entropy" and not y.is_floating_point():
        values[f"{prefix}acc"] = (output.argmax(1) == y).float().mean()
    run.average(len(y), **values)
    return loss


@torch.no_grad()
def evaluate(run: Run, model: Any, loader: Any, prefix: str) -> None:
    model.eval()
    for batch in loader if loader is not None else ():
        for x, y in batch if run.cfg.get("microbatches") else [batch]:
            score(run, model, x, y, prefix)
    model.train()
