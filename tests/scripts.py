"""Writes an experiment around a few lines, for the tests of what a loop may do."""

import textwrap

SCRIPT = """
import collections, contextlib, copy, dataclasses, functools, itertools, os, random, signal, time, types
import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from tqdm import tqdm

class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1
        self.average = self.total / self.count

{module}

def main(run):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train = run.loader("train", torch.randn(8, 2), 4, shuffle=True)
{above}
    for {head}:
        for x in train:
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
{inside}
        run.log(loss=loss)
        if os.environ.get("STOP") == str(run.step):
            os.kill(os.getpid(), signal.SIGTERM) if run.dir.joinpath("run.json").exists() else run.stop()
    return {result}
"""


def script(above="", inside="", module="", result="None", head="epoch in run.epochs(5)"):
    parts = {"above": (above, 4), "inside": (inside, 8), "module": (module, 0)}
    texts = {key: textwrap.indent(textwrap.dedent(text), " " * width) for key, (text, width) in parts.items()}
    return SCRIPT.format(**texts, result=result, head=head)
