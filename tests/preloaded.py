"""What the fork server of `project.py` does once, so that each of its processes need not."""

import gc
from pathlib import Path

import hydra
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import runner.loader.options  # noqa: F401
from runner.sweep import register_launchers

register_launchers()
torch.optim.SGD([torch.zeros(1)]).zero_grad()

# These two parsers build their tables as they first meet each form.
OverridesParser.create().parse_overrides(["+exp=x", "a.b=1,2", "a/b=c", "a=0.5", "a=[b,c]", "a='b'", "hydra.mode=RUN"])
for folder in (Path(hydra.__file__).with_name("conf"), Path(__file__).parents[1] / "configs"):
    for file in folder.rglob("*.yaml"):
        OmegaConf.load(file)

gc.freeze()  # A collection would walk all of torch, and so copy its pages into each process.
