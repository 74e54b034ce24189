"""`search`: trials are paused at rungs, and the best third go on."""

import contextlib
import os
import random
import re
import shlex
import shutil
import signal
import time

import psutil
import pytest
from project import TRAINERS, Project, assert_same, assert_same_run, is_alive, record, rows, tracked, wait_for

slow = pytest.mark.slow
SUBJECT = ("+exp=subject", "device=cpu", "loader.num_workers=0", "length=135")
SEARCH = ("search", *SUBJECT, "lr=tag(log, interval(1e-4, 1))", "width=4,8", "--trials", "20")
COUNTING = """
    import os
    def main(run):
        x = run.cfg.x
        for epoch in run.epochs(27):
            exec(run.cfg.fault, {"x": x, "epoch": epoch, "os": os})
            run.log(val_acc=eval(run.cfg.score, {"x": x, "epoch": epoch}))
            if epoch == run.cfg.last:
                break
"""
COUNT = ("search", "+exp=counting", "device=cpu", "--sampler=grid")


@pytest.fixture
def counting(project):
    project.experiment("counting", COUNTING, "x: 0\nscore: x\nfault: ''\nlast: -1\ncheckpoint: {monitor: val_acc}")
    return project


def reached(project, key="x"):
    return {record(each)["params"][key]: (record(each)["status"], record(each)["step"]) for each in project.runs()}


def ending(result):
    return result.out.rpartition("\nrun  ")[2].partition(" hydra.launcher")[0].strip()


def stamps(project):
    return {folder: (folder / "run.json").read_bytes() for folder in project.runs()}


def assert_same_search(first, second):
    assert [each.name for each in first.runs()] == [each.name for each in second.runs()]
    for pair in zip(first.runs(), second.runs(), strict=True):
        assert_same(
            *(
                [record(each)[key] for key in ("status", "step", "rungs", "inexact") if key in record(each)]
                for each in pair
            )
        )
        assert_same(*(tracked(each / "checkpoints/latest.pt")["model"] for each in pair))
        assert_same(*map(rows, pair))


@slow
@pytest.mark.long
def test_the_seed_alone_decides_a_search(subject, tmp_path):
    whole = subject.run(*SEARCH, "hydra.launcher.n_jobs=1")
    assert sorted(step for _, step in reached(subject, "lr").values()) == [5] * 14 + [15] * 2 + [45] * 3 + [135]

    killed, chance, kills = Project(tmp_path / "killed").with_subject(), random.Random(0), 0
    while True:  # Kills a trial, or else the whole search.
        process = killed.start(*SEARCH, "hydra.launcher.n_jobs=2")
        time.sleep(chance.uniform(1, 1.5 + kills / 4))
        with contextlib.suppress(psutil.Error, IndexError):
            psutil.Process(process.pid).children()[0].kill()
        time.sleep(chance.uniform(0.1, 0.5))
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGKILL)
            wait_for(lambda family=family: not any(map(is_alive, family)))
        if (result := process.wait()).code != -signal.SIGKILL:
            break
        kills += 1
    assert kills and result.code == 0 and ending(result) == ending(whole), result.text
    assert_same_search(subject, killed)

    before = stamps(subject)
    assert ending(again := subject.run(*SEARCH)) == ending(whole) and "started" not in again.out
    assert stamps(subject) == before
    (winner,) = (each for each in subject.runs() if record(each)["status"] == "finished")
    subject.run(*record(winner)["command"], "directory.root=alone")
    assert_same_run(winner, subject.only_run("alone"))


@slow
def test_the_best_third_go_on_and_more_trials_keep_their_work(counting):
    result = counting.run(*COUNT, "x=range(4)")
    assert reached(counting) == {0: ("paused", 1), 1: ("paused", 1), 2: ("paused", 3), 3: ("finished", 27)}
    assert "They took 32 steps: 29.6% of about 108" in result.out and "4 trials: 1 finished, 3 paused" in result.out
    assert "Left out 3 unfinished runs (3 paused)" in counting.run("compare").out

    # As after a kill between a checkpoint and its link.
    (first, *_) = counting.runs()
    (first / "checkpoints/latest.pt").unlink()
    (first / "run.json").write_text((first / "run.json").read_text().replace('"paused"', '"running"'))
    assert ending(counting.run(*COUNT, "x=range(4)")) == ending(result) and reached(counting)[0] == ("paused", 1)
    assert (first / "checkpoints/latest.pt").exists() and len(rows(first)) == 1

    # A trial that has gone on by its own command still stands at each rung with the score that it had there.
    counting.run("+exp=counting", "x=0")
    before = stamps(counting)
    wider = counting.run(*COUNT, "x=range(5)")
    assert re.findall(r"x=(\d) \(to (.*)\): started", wider.out) == [
        ("4", to) for to in ("1/27", "1/9", "1/3", "its end")
    ]
    assert before.items() < stamps(counting).items() and "5 trials: 1 finished, 4 paused" in wider.out

    counting.run("clean", "--yes")
    freed = [each for each in counting.runs() if not list(each.glob("checkpoints/*.pt"))]
    assert [record(each)["status"] for each in freed] == ["paused"] * 2
    assert ending(again := counting.run(*COUNT, "x=range(5)")) == ending(wider) and "started" not in again.out
    counting.run(*shlex.split(counting.run("show", freed[0]).out.rpartition("python -m runner")[2]))
    assert len(rows(freed[0])) == 27

    counting.edit("experiments/counting.py", "x = run.cfg.x", "x = -run.cfg.x")
    assert counting.run(*COUNT, "x=range(5)", code=2).err.count("code=saved") == 1
    saved = counting.run(*COUNT, "x=range(6)", "code=saved")
    assert reached(counting)[5] == ("finished", 27) and "different versions" not in saved.out


SHAPES = """
    import torch

    def fit(run, epochs, scores, validates_first=False):
        model = torch.nn.Linear(1, 1)
        run.track(model=model)
        for _ in run.epochs(epochs):
            if validates_first:
                run.log(val_acc=scores * bool(run.step))
            for _ in run.steps(2):
                model.weight.data += 1  # As a fused optimizer does, it leaves no trace but the values.
            if not validates_first:
                run.log(val_acc=scores)

    def main(run):
        x, shape = run.cfg.x, run.cfg.shape
        if shape == "folds":
            for fold in run.epochs(3):
                fit(run, 9, -x if fold == 2 else x)
        elif shape == "phases":
            fit(run, 2, x)
            fit(run, 27, x)
        else:
            fit(run, 27, x, shape == "first")
"""


@pytest.mark.parametrize(
    ("shape", "rungs", "steps"),
    [
        ("first", [2, 6, 18], 54),
        pytest.param("last", [2, 6, 18], 54, marks=slow),
        pytest.param("folds", [2, 6, 18], 54, marks=slow),
        pytest.param("phases", [2, 10, 30], 58, marks=slow),
    ],
)
def test_rungs_follow_the_training_in_any_shape_of_loop(project, shape, rungs, steps):
    project.experiment("shapes", SHAPES, f"x: 0\nshape: {shape}\ncheckpoint: {{monitor: val_acc}}")
    result = project.run("search", "+exp=shapes", "x=3,6", "--sampler=grid")
    paused, winner = map(record, project.runs())
    assert (paused["status"], [each["step"] for each in winner["rungs"]]) == ("paused", rungs)
    assert re.search(rf"{winner['id'][:8]}  {2 if shape == 'folds' else 6} +finished", result.out)
    assert f"They took {steps + 2} steps: {(steps + 2) / steps / 2:.1%} of about {2 * steps} " in result.out


@slow
def test_a_trial_that_fails_dies_or_gives_nan_ranks_last(counting):
    faults = (
        "fault='1 / (x != 6 or epoch < 2); x != 5 or os.kill(os.getpid(), 9)'",
        "score='x if x != 4 else 9e999 * 0'",
    )
    result = counting.run(*COUNT, "x=range(1,7)", *faults, code=1)
    tally = re.search("6 trials: (.*)", result.out)[1].split(", ")
    assert sorted(tally) == ["1 died", "1 failed", "1 finished", "1 not finite", "2 paused"]
    assert reached(counting)[3] == ("finished", 27) and "ZeroDivisionError" in result.err
    again = counting.run(*COUNT, "x=range(1,7)", *faults, code=1)
    assert set(re.findall(r"x=(\d) .*: started", again.out)) == {"5"} and ending(again) == ending(result)
    assert "1 not finite" in counting.run(*COUNT, "x=3,4", faults[1], "--no-pruning", "name=whole").out
    assert "No trial has finished" in counting.run(*COUNT, "x=1,2", "fault='1 / 0'", code=1).err


@slow
def test_early_stopping_a_low_score_and_no_pruning(counting):
    counting.run(*COUNT, "x=1,2,3", "last=1", "checkpoint.mode=min", "name=early")
    assert reached(counting) == {1: ("finished", 2), 2: ("paused", 1), 3: ("paused", 1)}
    shutil.rmtree(counting.dir / "runs")
    result = counting.run("search", "+exp=counting", "x=int(interval(1,3))", "--no-pruning", "--trials=9")
    assert set(reached(counting).values()) == {("finished", 27)} and "100.0%" in result.out
    counting.edit("experiments/counting.py", "break\n", "break\n    return {'only': -x}\n")
    by_result = counting.run(*COUNT, "x=1,2", "--no-pruning", "checkpoint.monitor=null", "checkpoint.mode=max")
    assert re.search(r"result +status +x\n\w{8} +-1 +finished +1\n", by_result.out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("x=1", "nothing to search"),
        ("x=1,2 seed=0,1", "rerun RUN seed=0,1,2"),
        ("x=interval(0,1)", "has no grid"),
        ("x=tag(log,interval(0,1))", "both above 0"),
        ("x=1,2 checkpoint.monitor=null", "--no-pruning checkpoint.mode=max"),
        ("x=1,2 checkpoint.keep_last=0", "cannot be paused"),
        ("checkpoint.mode=min,max", "could not be compared"),
        ("x=1,2 overwrite=true", "takes no overwrite"),
        ("x=1,2 seeding=exact,fats", "Did you mean fast?"),
        ("x=1,2 hydra/launcher=basic", "hydra/launcher=local"),
    ],
)
def test_what_cannot_be_searched_is_refused_before_anything_trains(counting, arguments, words):
    assert words in counting.refused(*COUNT, *arguments.split())


@slow
def test_the_bundled_space_is_for_search(project):
    assert "python -m runner search" in project.refused("-m", "+exp=foo_search")
    result = project.run("search", "+exp=foo_search", "epochs=2", "width=16", "--trials=2")
    assert [record(each)["params"]["width"] for each in project.runs()] == [16, 16]
    project.run(*shlex.split(result.out.rpartition("python -m runner")[2].replace("0,1,2,3,4", "0,1")))
    assert "  2  foo_search" in project.run("compare").out


@slow
def test_a_script_with_an_attached_trainer_is_paused_too(project):
    shutil.copytree(os.path.join(os.path.dirname(__file__), "../adapters/scripts"), project.dir, dirs_exist_ok=True)
    project.script, project.libraries = "with_lightning.py", TRAINERS
    result = project.run("search", "augments=true,false", "epochs=3")
    (paused, winner) = sorted(project.runs(), key=lambda each: record(each)["status"], reverse=True)
    assert record(paused)["status"] == "paused" and record(paused)["step"] <= 5 and " seed=3,4,5,6,7" in result.out
    project.run(*record(winner)["command"], "runner.directory.root=alone")
    assert (
        rows(winner) == rows(alone := project.only_run("alone")) and record(winner)["result"] == record(alone)["result"]
    )
