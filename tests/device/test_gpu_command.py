"""`make test-gpu`, as far as it goes without a card."""

import os
import subprocess
import sys

import pytest
from project import ROOT

pytestmark = pytest.mark.slow


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)


def test_without_a_card_it_says_so_fails_and_gives_no_figure():
    done = command()
    assert (done.returncode, done.stdout) == (2, "") and "There is no card" in done.stderr


@pytest.mark.long
def test_the_same_code_runs_on_the_cpu():
    done = command("--cpu", "--only", "models")  # test_experiments.py verifies the bundled experiments.
    assert done.returncode == 0, done.stdout + done.stderr
    assert "exact, 13 of 13" in done.stdout
    for part in ("none of this is a GPU's figure", "stand-in: CTC", "beside a plain loop", "with a save"):
        assert part in done.stdout
