"""A Hydra project with habits of its own. `KILL=epoch,batch` and `TERM=epoch,batch` send it a signal there."""

import logging
import os
import signal
from pathlib import Path

import hydra
import torch
from omegaconf import OmegaConf
from shapes.schema import Optimizer

import runner

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
POINTS = torch.linspace(-1, 1, 72).reshape(24, 3)


@runner.main(version_base="1.3", config_path="../conf", config_name="train")
def main(cfg, run):
    assert type(OmegaConf.to_object(cfg.optimizer)) is Optimizer
    assert Path(cfg.paths.output) == run.dir
    logging.getLogger(__name__).info("title %s", cfg.title)
    model = hydra.utils.instantiate(cfg.model)
    optimizer = getattr(torch.optim, cfg.optimizer.kind.name)(model.parameters(), lr=cfg.optimizer.lr)
    run.track(model=model, optimizer=optimizer)
    train, forward = run.loader("train", POINTS, 4, shuffle=True), run.parallel(model)
    for epoch in run.epochs(cfg.epochs):
        for i, x in run.enumerate(train):
            for name in ("KILL", "TERM"):
                if os.environ.get(name) == f"{epoch},{i}":
                    os.kill(os.getpid(), getattr(signal, f"SIG{name}"))
            loss = (forward(x) - x.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.average(loss=loss)
        run.log()
    return model.eval()(POINTS).sum().item()


if __name__ == "__main__":
    main()
