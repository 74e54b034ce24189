"""What the three scripts share. With ALONE set, they run without the runner."""

import json
import os
import random
import signal
import threading

import numpy as np
import torch
from omegaconf import OmegaConf

import runner

SAMPLES, BATCH = 18, 4


def note(event):
    """In a file, which no resume takes back."""
    if os.environ.get("RANK", "0") == "0" and "EVENTS" in os.environ:
        os.write(EVENTS, f"{event}\n".encode())


EVENTS = os.open(os.environ["EVENTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT) if "EVENTS" in os.environ else None


def maybe_stop(batch):
    name, _, at = os.environ.get("STOP", "").partition("@")
    if at == str(batch):
        for thread in threading.enumerate():
            if thread.name == "runner-checkpoint":
                thread.join()
        os.kill(os.getpid(), signal.Signals[name])


def workers():
    return int(os.environ.get("WORKERS", 0))


class Data(torch.utils.data.Dataset):
    def __init__(self, augments, size=SAMPLES):
        self.x, self.augments = torch.randn(size, 4, generator=torch.Generator().manual_seed(size)), augments

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) * random.random() + np.random.rand() if self.augments else 0
        return {"x": self.x[index] + 0.1 * noise, "labels": int(self.x[index].sum() > 0)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, augments, size=SAMPLES):
        self.data = Data(augments, size)

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


def loader(cfg, trains):
    data = (Stream if cfg.stream else Data)(cfg.augments, SAMPLES if trains else 7)
    shuffle = trains and cfg.augments and not cfg.stream
    return torch.utils.data.DataLoader(data, BATCH, shuffle=shuffle, num_workers=workers() * (not cfg.stream))


class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def net():
    nn = torch.nn
    made = Net(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.Linear(8, 2))
    if "COMPILED" in os.environ:
        made.compile(backend="eager")
    return made


def total(model):
    return sum(each.double().abs().sum().item() for each in model.parameters())


def start(train, file):
    if "ALONE" not in os.environ:
        return runner.main(version_base="1.3", config_path=os.path.dirname(file), config_name="config")(train)()
    cfg = OmegaConf.merge(OmegaConf.load("config.yaml"), OmegaConf.from_cli())
    torch.set_num_threads(1)
    torch.manual_seed(cfg.seed)
    print("result", json.dumps(train(cfg, None)))
