"""`verify` fails on a difference that reaches the weights, the metrics or the result, and on no other."""

import os

import pytest

TEMPLATE = """
import copy, itertools, random, time
import numpy as np
import torch

COUNT = itertools.count()

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((2,), index / 12) + float({noise})

class Ramp:
    def __init__(self):
        self.calls, self.level = 0, 0.0

    def advance(self):
        self.calls += 1
        self.level += 1 / self.calls
        self.latest = self.level
        return self.level

    def state_dict(self):
        return {{"level": self.level}}

    def load_state_dict(self, state):
        vars(self).update(state)

def main(run):
    train = run.loader("train", Data(), 4, shuffle=True)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ramp = Ramp()
    run.track(ramp=ramp)  # Its state dict leaves out `calls`.
    {above}
    for epoch in run.epochs(50):
        for x in train:
            loss = model(x).square().mean() * ramp.advance()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        {inside}
        run.log(loss=loss)
    return {result}
"""
SOUND = {
    "noise": "random.random()",
    "above": "pass",
    "inside": "pass",
    "result": "model.bias",
}


def verify(project, code, *arguments, **changes):
    project.experiment("x", TEMPLATE.format(**SOUND | changes))
    scratch = project.dir.parent / "scratch"
    scratch.mkdir()
    before = project.files()
    result = project.run("verify", "+exp=x", *arguments, code=code, env={"TMPDIR": scratch})
    assert project.files() == before and not [name for name in os.listdir(scratch) if name.startswith("runner")]
    return result.out


def test_timers_and_temporaries_raise_no_false_alarm(project):
    above = f"began, times, loss, scratch, spent = time.time(), [], None, [], 0.0; {DATABASE}"
    inside = "times.append(time.time()); spent += time.time() - began; "
    inside += "db.commit(); scratch.clear(); scratch.append(loss); run.log(epoch_time=spent)"
    out = verify(project, 0, "--steps", "4", above=above, inside=inside, result="loss")
    assert "Exact" in out and "epochs 0 to 3 of 50" in out and "two unstopped runs differ in them: epoch_time." in out


DATABASE = "import sqlite3; db = sqlite3.connect(':memory:'); db.execute('create table seen (x)')"
COUNTED = "db.execute('insert into seen values (1)').lastrowid"
BROKEN = {
    "unseeded generator": (
        {"inside": "model.bias.data += np.random.default_rng().random()"},
        ["two unstopped runs differ", "model.bias, after epoch 0"],
    ),
    "dataset state": ({"noise": "next(COUNT)"}, ["state inside the dataset", "from loader 'train'"]),
    "a database": (
        {"above": DATABASE, "inside": f"model.bias.data += {COUNTED}"},
        ["a resumed run differs", "model.bias, after epoch 1", "db may hold state"],
    ),
    "a metric that is named as a time": (
        {"above": DATABASE, "inside": f"run.log(eta={COUNTED})"},
        ["the metric eta at epoch 1: 2 and 1"],
    ),
}


@pytest.mark.parametrize(("changes", "expected"), BROKEN.values(), ids=BROKEN)
@pytest.mark.slow
def test_verify_names_the_cause(project, changes, expected):
    out = verify(project, 1, **changes)
    assert [text for text in expected if text not in out] == [] and out.count("Cause:") == 1, out


def test_an_experiment_that_fails_or_has_no_loop_is_not_passed(project):
    assert "ZeroDivisionError" in verify(project, 1, inside="1 / 0")
    project.experiment("x", "def main(run):\n    pass")
    assert "it has no loop" in project.run("verify", "+exp=x", code=1).out
    assert "Did you mean foo" in project.refused("verify", "+exp=fo")
