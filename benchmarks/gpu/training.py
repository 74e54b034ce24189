"""The experiment that trains the zoo's models side by side. Its result is a digest of each one's weights."""

import hashlib
import os
import signal

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.gpu import zoo
from runner import Run


class Images(torch.utils.data.Dataset[Tensor]):
    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> Tensor:
        return torch.randn(3, 32, 32) + index / 32


def digest(module: nn.Module) -> str:
    parts = (each.cpu().contiguous().view(-1).view(torch.uint8).numpy() for each in module.state_dict().values())
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def main(run: Run) -> dict[str, str]:
    cfg, kind = run.cfg, run.device.type
    models = {name: model.to(run.device) for name, model in zoo.models().items() if name in (cfg.only or [name])}
    forwards = [torch.compile(model, mode=cfg.compile) if cfg.compile else model for model in models.values()]
    together = nn.ModuleList(models.values())
    optimizers = [torch.optim.AdamW([p for p in m.parameters() if p.requires_grad], fused=True) for m in together]
    scaler = torch.amp.GradScaler(kind, 2.0**4, enabled=cfg.precision == "float16")
    average = AveragedModel(together, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    streams = torch.get_device_module(kind)
    side = streams.Stream()
    train = run.loader("train", Images(), 8, shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
    run.track(models=together, optimizers=optimizers, scaler=scaler, average=average)
    for step in run.steps(8):
        images = train.next()
        streams.current_stream().wait_stream(side)
        torch.compiler.cudagraph_mark_step_begin()
        for forward, optimizer in zip(forwards, optimizers, strict=True):
            with torch.autocast(kind, getattr(torch, cfg.precision), enabled=cfg.precision != "float32"):
                loss = forward(images)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        side.wait_stream(streams.current_stream())
        with streams.stream(side):
            average.update_parameters(together)
        if name := os.environ.get(f"AT_{step}"):
            os.kill(os.getpid(), getattr(signal, name))
    streams.synchronize()
    pairs = zip(models, together, average.module.children(), strict=True)
    return {name: digest(model) + digest(mean) for name, model, mean in pairs}
