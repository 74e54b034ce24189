from collections.abc import Iterable

import torch
from torch import nn

from runner import Run
from runner.datasets import digits


@torch.no_grad()
def accuracy(model: nn.Module, loader: Iterable[list[torch.Tensor]]) -> float:
    model.eval()
    return torch.cat([model(x).argmax(1) == y for x, y in loader]).float().mean().item()


def main(run: Run) -> float:
    train_set, valid_set, _ = digits()
    train = run.loader("train", train_set, batch_size=run.cfg.batch_size, shuffle=True)
    valid = run.loader("valid", valid_set, batch_size=256)
    width = run.cfg.width
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
    model.to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.cfg.lr)
    forward = run.parallel(model)

    for _ in run.epochs(run.cfg.epochs):
        forward.train()
        for _, (x, y) in run.enumerate(train):  # A stopped run goes on from the next batch.
            loss = nn.functional.cross_entropy(forward(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.average(batch_size=len(y), loss=loss)
        run.log(val_acc=accuracy(model, valid))
    run.load_best()
    return accuracy(model, valid)
