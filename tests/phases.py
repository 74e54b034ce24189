"""A script as people write it: two phases, a helper with a meter, accumulation, a `break`, and copies of the weights.

`tick(run)` is called in every batch, and is where tests stop it.
"""

import copy
import os
import random
import signal
import threading

import torch
from torch import nn


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y


def signal_at_step(run):
    """STOP=SIGKILL@7 or STOP=stop@7, with @RANK to follow if only one is meant."""
    name, _, where = os.environ.get("STOP", "").partition("@")
    with open(f"../ran-{os.getpid()}", "a") as file:
        print(run.step, file=file)
    if where in (str(run.step), f"{run.step}@{run.rank}"):
        for thread in threading.enumerate():
            if thread.name == "runner-checkpoint":
                thread.join()
        run.stop() if name == "stop" else os.kill(os.getpid(), getattr(signal, name))


def train_one_epoch(run, model, forward, optimizer, train, before, weight, tick):
    losses = Meter()
    run.track(losses=losses)
    model.train()
    for i, (x, y) in run.enumerate(train):
        drift = sum((now - then).square().sum() for now, then in zip(model.parameters(), before, strict=True))
        loss = nn.functional.mse_loss(forward(x), y) + weight * drift
        loss.backward()
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()
        losses.update(loss.item())
        tick(run)
    return losses.total / losses.count


@torch.no_grad()
def validate(run, model, valid, tick):
    model.eval()
    s = run.state(total=0.0)
    for _, (x, y) in run.enumerate(valid):
        s.total += nn.functional.mse_loss(model(x), y).item()
        tick(run)
    return s.total


def main(run, tick=signal_at_step):
    x = torch.randn(18, 4)
    train = run.loader("train", Noisy(x[:12], x[:12, :1] * 2), run.cfg.batch_size, shuffle=True)
    valid = run.loader("valid", torch.utils.data.TensorDataset(x[12:], x[12:, :1] * 2), 3)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 1))
    forward, first, lasts = run.parallel(model), None, []
    for epochs, kind in ((run.cfg.first, torch.optim.SGD), (run.cfg.second, torch.optim.Adam)):
        optimizer = kind(model.parameters(), lr=run.cfg.lr)
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(epochs):
            weight, before = random.random(), [parameter.detach().clone() for parameter in model.parameters()]
            loss = train_one_epoch(run, model, forward, optimizer, train, before, weight, tick)
            run.log(loss=loss, val_loss=validate(run, model, valid, tick))
            if epoch == run.cfg.last and first is not None:
                break
        run.load_best()
        if first is None:
            first = copy.deepcopy(model)
        lasts.append(optimizer.param_groups[0]["lr"])
    scores = [validate(run, each, valid, tick) for each in (first, model)]
    return run.log(first=scores[0], final=scores[1], rates=lasts)
