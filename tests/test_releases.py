"""Runs that earlier releases stored. The fixtures are never regenerated.

Those of format 1 were made by commit 6c0e658. All but `bundled` use only arithmetic that is the same on any machine.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from project import record, rows, run_ranks

import runner

FIXTURES = Path(__file__).parent / "fixtures"


def unpack(project, name):
    shutil.copytree(FIXTURES / name, project.dir, symlinks=True, dirs_exist_ok=True)
    return json.loads(path.read_text()) if (path := project.dir / "unstopped.json").exists() else None


def test_a_run_stored_in_format_1_resumes(project):
    expected = unpack(project, "format-1")
    assert "Resuming at step 5 of 9" in project.run("+exp=tiny", "rate=0.5").out
    assert rows(project.only_run()) == expected["rows"]
    assert record(project.only_run())["result"] == expected["result"]


@pytest.mark.parametrize("name", ["trainer", "ranks", "stream", "child", "broken"])
def test_a_stopped_run_of_format_1_ends_with_its_recorded_bits(project, name):
    expected = unpack(project, f"format-1-{name}")
    folder, before, command = project.dir / expected["run"], project.runs(), expected["command"]
    first = run_ranks(project, expected["ranks"], *command)[0] if expected["ranks"] > 1 else project.run(*command)
    assert "Resuming at step" in first.out and project.runs() == before
    assert (rows(folder), record(folder)["result"]) == (expected["rows"], expected["result"])
    for link, weights in expected["weights"].items():
        saved = torch.load(folder / f"checkpoints/{link}.pt")["model"]
        assert {key: value.tolist() for key, value in saved.items()} == weights


def test_a_finished_run_of_format_1_is_found_read_and_evaluated(project):
    unpack(project, "format-1-child")
    (parent,) = (run for run in runner.find_runs(project.dir / "runs") if run.status == "finished")
    assert "finished already" in project.run("+exp=x", "steps=5").out
    assert "5/5" in project.run("ls").out and len(parent.metrics) == 5
    assert "step-5.pt" in project.run("show", parent.dir).out
