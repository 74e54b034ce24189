"""One deliberately broken experiment for each cause that `verify` must name."""

import os

import pytest

TEMPLATE = """
import copy, itertools, random, time
import numpy as np
import torch

class Data(torch.utils.data.Dataset):
    own = np.random.default_rng(0)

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
        return {{"level": self.level, {ramp}}}

    def load_state_dict(self, state):
        vars(self).update(state)

def main(run):
    train = run.loader("train", Data(), 4, shuffle=True)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ramp = Ramp()
    run.track(model=model, optimizer=optimizer, ramp=ramp)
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
    "ramp": '"calls": self.calls',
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
    above = "began, times, loss, scratch, spent = time.time(), [], None, [], 0.0"
    inside = "times.append(time.time()); spent += time.time() - began; "
    inside += "scratch.clear(); scratch.append(loss); run.log(epoch_time=spent)"
    out = verify(project, 0, "--steps", "4", above=above, inside=inside, result="loss")
    assert "Exact" in out and "epochs 0 to 3 of 50" in out


BROKEN = {
    "unseeded generator": (
        {"inside": "model.bias.data += np.random.default_rng().random()"},
        ["two unstopped runs differ", "model.bias, after epoch 0"],
    ),
    "clock": ({"inside": "run.log(luck=time.time_ns() % 10**9)"}, ["two unstopped runs differ", "the metric luck"]),
    "dataset state": ({"noise": "self.own.random()"}, ["state inside the dataset", "from loader 'train'"]),
    "incomplete state_dict": (
        {"ramp": ""},
        ["ramp.calls is not restored", "state_dict of Ramp is incomplete", "unstopped:       3"],
    ),
    "scheduler": (
        {"above": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 20)", "inside": "scheduler.step()"},
        ["scheduler (experiments/x.py, in main)", "last_epoch=1", "last_epoch=0", "run.track(scheduler=scheduler)"],
    ),
    "EMA": (
        {
            "above": "ema = copy.deepcopy(model)",
            "inside": "ema.weight.data.lerp_(model.weight.data, 0.1)",
            "result": "ema.weight",
        },
        ["the result", "run.track(ema=ema)"],
    ),
    "scalar": (
        {"above": "seen = 0", "inside": "seen += 12; run.log(seen=seen)"},
        ["unstopped:       12", "after restoring: 0", "s = run.state(seen=0)"],
    ),
    "scalar with no effect yet": (
        {"above": "best = 1e9", "inside": "best = min(best, loss.item())"},
        ["s = run.state(best=1000000000.0)"],
    ),
    "own generator": (
        {"above": "rng = random.Random(0)", "inside": "model.bias.data += rng.random()"},
        ["run.track(rng=rng)"],
    ),
    "rebound tensor": (
        {
            "above": "hidden = torch.zeros(1); run.track(hidden=hidden)",
            "inside": "hidden = hidden + loss.detach(); run.log(h=hidden)",
        },
        ["hidden (experiments/x.py", "run.state(hidden=...)"],
    ),
}


@pytest.mark.parametrize(("changes", "expected"), BROKEN.values(), ids=BROKEN)
@pytest.mark.slow
def test_verify_names_the_cause(project, changes, expected):
    out = verify(project, 1, **changes)
    assert [text for text in expected if text not in out] == [] and out.count("Cause:") == 1, out


def test_an_experiment_that_fails_or_tracks_nothing_is_not_passed(project):
    assert "ZeroDivisionError" in verify(project, 1, inside="1 / 0")
    project.experiment("x", "def main(run):\n    list(run.steps(3))")
    assert "nothing is tracked" in project.run("verify", "+exp=x", code=1).out
    assert "Did you mean foo" in project.refused("verify", "+exp=fo")
