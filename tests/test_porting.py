"""Runs the code blocks of docs/porting.md."""

import re
import shlex
import sys

import pytest
from project import ROOT, record

GUIDE = (ROOT / "docs/porting.md").read_text()


@pytest.fixture
def guide(project):
    for name, text in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        project.write(name, text)
    return project


@pytest.mark.slow
def test_the_experiment_scores_as_the_script_does_and_verifies(guide):
    before = float(guide.run("train.py", command=[sys.executable], env={"OMP_NUM_THREADS": 1}).out.split()[-1])
    commands = re.findall(r"^python -m runner (.*)$", GUIDE, re.MULTILINE)
    outputs = [guide.run(*shlex.split(command), "device.threads=1").out for command in commands]
    assert before > 0.9 and record(guide.only_run())["result"] == pytest.approx(before, abs=0.03)
    assert "Exact: " in outputs[-1]
