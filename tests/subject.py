"""An experiment with everything that a resume can get wrong, which stops when its environment says so.

STOP="SIGKILL@3" signals the process in the middle of iteration 3 ("SIGKILL@3@1": only on rank 1), and
HOLD=3 waits there, once the file `held` exists, until the file `go` does.
"""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 4)
        self.y = (self.x.sum(1) > 0).long()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(4) + random.gauss(0, 1) + np.random.randn()), self.y[index]


def interfere(run, step):
    name, _, where = os.environ.get("STOP", "").partition("@")
    if where in (str(step), f"{step}@{run.rank}"):
        for thread in threading.enumerate():  # So that the test knows which checkpoint is the newest.
            if thread.name == "runner-checkpoint":
                thread.join()
        if name == "raise":
            raise ValueError("asked to fail")
        os.kill(os.getpid(), getattr(signal, name))
    if os.environ.get("HOLD") == str(step):
        Path(f"held-{os.getpid()}").touch()
        Path("held").touch()
        while not Path("go").exists():
            time.sleep(0.02)
    time.sleep(float(os.environ.get("PAUSE", 0)))


def main(run):
    cfg, options = run.cfg, {"multiprocessing_context": os.environ.get("START")}
    train = run.loader("train", Noisy(30), batch_size=6, shuffle=True, **options)
    valid = run.loader("valid", Noisy(11), batch_size=4, num_workers=0)
    model = nn.Sequential(nn.Linear(4, cfg.width), nn.BatchNorm1d(cfg.width), nn.Dropout(0.3), nn.Linear(cfg.width, 2))
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), lr=cfg.lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    state = run.state(batches=0)
    forward = run.parallel(model)

    def update(x, y):
        noise = torch.randn_like(x) + random.gauss(0, 1) + np.random.randn()
        loss = nn.functional.cross_entropy(forward(x + 0.1 * noise), y)
        loss.backward()
        run.average(batch_size=len(y), loss=loss)
        state.batches += 1
        if state.batches % 2 == 0:  # Gradients accumulate across iterations, and across passes.
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    @torch.no_grad()
    def validate():
        model.eval()
        for x, y in valid:
            run.average(batch_size=len(y), score=-nn.functional.cross_entropy(forward(x), y))
        model.train()
        return run.log(lr=optimizer.param_groups[0]["lr"])["score"]

    if cfg.form == "steps":
        for step in run.steps(cfg.length):
            update(*train.next())
            if train.pass_ended:
                validate()
            interfere(run, step)
    elif cfg.form == "nested":
        for length in (cfg.length // 2, cfg.length - cfg.length // 2):
            for _ in run.epochs(length):
                for _, (x, y) in run.enumerate(train):
                    update(x, y)
                    interfere(run, run.step)
                validate()
            run.load_best()
    else:
        for epoch in run.epochs(cfg.length):
            for x, y in train:
                update(x, y)
            validate()
            interfere(run, epoch)
    interfere(run, "end")
    run.load_best()
    return validate()
