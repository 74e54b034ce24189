"""Ordinary mistakes that would otherwise give a misleading result in silence."""

import json
import shlex

import pytest
import torch
from project import record

from runner import Run, RunnerError

COUNTER = """
    import os, signal, torch

    def main(run):
        model = torch.nn.Linear(1, 1)
        run.track(model=model)
        for step in run.steps(4):
            if step == int(os.environ.get("STOP", -1)):
                os.kill(os.getpid(), signal.SIGTERM)
            run.log(val_acc=step * run.cfg.rate)
        return model.weight.item() + 0
"""


@pytest.fixture
def counter(project):
    project.experiment("x", COUNTER, "rate: 1")
    return project


def test_a_finished_run_says_that_edited_code_did_not_run_and_compare_notes_mixed_code(counter):
    counter.run("+exp=x")
    assert "before the edit" not in counter.run("+exp=x", "code=current").text
    counter.run("+exp=x", "seed=1")
    assert "different versions" not in counter.run("compare").text
    counter.edit("experiments/x.py", "+ 0", "+ 1")
    assert "the edit would not run" in counter.refused("+exp=x")
    for flags in ((), ("-m",)):
        assert "before the edit to experiments/x.py" in counter.run(*flags, "+exp=x", "code=current").err
    counter.run("+exp=x", "seed=2")
    note = counter.run("compare", "--json").err.partition("See: ")[2]
    assert "+ 1" in counter.run(*note.splitlines()[0].split()[3:]).out


def test_an_edited_config_points_to_the_run_that_it_leaves_unfinished(counter):
    counter.run("+exp=x", env={"STOP": 1}, code=143)
    stopped = counter.only_run()
    assert "This is a new run" not in counter.run("+exp=x", "rate=3", "+other=1").text
    counter.edit("configs/exp/x.yaml", "rate: 1", "rate: 2\nadded: 1")
    offer = counter.run("+exp=x").err.partition("To go on with that one: ")[2].splitlines()[0]
    assert "Resuming at step 2" in counter.run(*shlex.split(offer)[3:]).out
    assert record(stopped)["status"] == "finished"


def test_a_stopped_sweep_that_overwrites_does_not_advise_a_plain_repeat(counter):
    stopped = counter.run("-m", "+exp=x", "overwrite=true", env={"STOP": 1}, code=1)
    assert "repeat the command without overwrite=true" in stopped.err


def test_a_monitor_that_is_spelt_out_is_reported_at_the_first_row(counter):
    result = counter.run("+exp=x", "checkpoint.monitor=val_accuracy", "checkpoint.mode=max", env={"STOP": 0}, code=143)
    assert "not logged so far. Did you mean val_acc?" in result.err


def test_a_plain_range_in_place_of_the_runs_loop_gets_a_warning(counter):
    counter.edit("experiments/x.py", "run.steps(4)", "range(4)")
    assert "no run.epochs or run.steps loop" in counter.run("+exp=x").err


@pytest.mark.slow
def test_eval_shows_no_mean_from_training_and_refuses_in_its_own_words(counter):
    counter.edit("experiments/x.py", "run.log(val_acc=step * run.cfg.rate)", "run.average(loss=step)")
    counter.edit("experiments/x.py", "    return", "    run.load_best()\n    run.log(test=5)\n    return")
    counter.run("+exp=x", "checkpoint.keep_best=0")
    result = counter.run("eval", counter.only_run(), "--json")
    assert json.loads(result.out)["metrics"] == {"test": 5}
    assert "Error executing job" not in counter.refused("eval", counter.only_run(), "--checkpoint", "99")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (("+exp=foo", "device=gpu"), "Did you mean device=cuda?"),
        (("+exp=foo", "device=cuda:1"), "Did you mean device=cuda device.gpus=1?"),
        (("+exp=foo", "num_workers=2"), "Did you mean loader.num_workers?"),
        (("+exp=mine",), "has no configs/exp"),
        (("verify", "mine"), "+exp=NAME"),
    ],
)
def test_habits_from_other_tools_get_our_spelling(project, arguments, hint):
    assert hint in project.refused(*arguments)


def test_average_refuses_a_value_in_the_place_of_the_batch_size(tmp_path):
    loss = torch.ones((), requires_grad=True)
    with Run(tmp_path) as run:
        for call in (lambda: run.average(0.5), lambda: run.average(loss, acc=1)):
            with pytest.raises(RunnerError, match=r"run\.average\(loss=loss\)"):
                call()


def test_a_notebook_is_told_when_its_folder_leaves_nothing_to_train(tmp_path, caplog):
    for expected in ([0, 1], []):
        assert "nothing is trained" not in caplog.text
        with Run(tmp_path) as run:
            run.track(weight=torch.zeros(1))
            ran = []
            run.ignore("ran")
            for epoch in run.epochs(2):
                ran.append(epoch)
            assert ran == expected
    assert "nothing is trained" in caplog.text
