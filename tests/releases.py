"""Runs that earlier releases stored, for the tests that open them."""

import json
import shutil
from pathlib import Path

import torch
from project import record, rows, run_ranks

FIXTURES = Path(__file__).parent / "fixtures"


def unpack(project, name):
    shutil.copytree(FIXTURES / name, project.dir, symlinks=True, dirs_exist_ok=True)
    return json.loads(path.read_text()) if (path := project.dir / "unstopped.json").exists() else None


def repeat(project, expected, *more):
    project.script, command = expected["script"], [*expected["command"], *more]
    if expected["ranks"] > 1:
        return run_ranks(project, expected["ranks"], *command)[0]
    return project.run(*command, env=expected["env"])


def assert_ended_as(folder, expected):
    assert (rows(folder), record(folder)["result"]) == (expected["rows"], expected["result"])
    for link, weights in expected["weights"].items():
        saved = torch.load(folder / f"checkpoints/{link}.pt")["model"]
        assert {key: value.tolist() for key, value in saved.items() if isinstance(value, torch.Tensor)} == weights
