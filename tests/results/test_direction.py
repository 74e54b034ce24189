"""Which way a monitor is better."""

import pytest
from project import record
from releases import unpack

from runner import RunnerError
from runner.checkpoint import BestAndLatest

RISING = """
def main(run):
    run.state(unused=0)
    for step in run.steps(3):
        run.log(**{run.cfg.checkpoint.monitor: step})
"""
CLEAR = {
    "max": ["val_acc", "acc/val", "val/top1", "valAccuracy", "mAP@50", "val_mIoU", "f1_score", "mean_return"],
    "min": ["val_loss", "loss/val", "top5_error", "dice_loss", "ppl", "error_rate"],
}


@pytest.mark.parametrize("mode", CLEAR)
def test_a_clear_name_decides_the_mode(mode):
    assert {BestAndLatest(name).mode for name in CLEAR[mode]} == {mode}


@pytest.mark.parametrize("name", ["score", "val", "reward_std", "neg_loss", "acc_drop", "loss_scale"])
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(RunnerError, match=r"checkpoint\.mode=max or"):
        BestAndLatest(name)


@pytest.mark.parametrize("flags", [(), ("-m",)], ids=str)
def test_a_run_keeps_its_highest_accuracy_and_is_the_same_run_with_the_mode_spelt_out(project, flags):
    project.experiment("x", RISING)
    project.run(*flags, "+exp=x", "checkpoint.monitor=val_acc")
    assert [record(project.only_run())["best"][key] for key in ("mode", "score")] == ["max", 2]
    assert "finished already" in project.run("+exp=x", "checkpoint.monitor=val_acc", "checkpoint.mode=max").out
    assert "checkpoint.mode=max or" in project.refused("+exp=x", "checkpoint.monitor=score")


def test_a_files_mode_does_not_turn_another_monitor_round_unless_it_is_typed(project):
    project.experiment("x", RISING, "checkpoint: {monitor: val_acc, mode: max}")
    assert "Add checkpoint.mode=min" in project.refused("+exp=x", "checkpoint.monitor=val_loss")
    project.run("+exp=x", "checkpoint.monitor=val_loss", "checkpoint.mode=max")
    assert record(project.only_run())["best"]["score"] == 2


def test_a_released_run_that_kept_its_lowest_accuracy_is_named_with_both_ways_on(project):
    unpack(project, "format-2-lowest")
    stored = project.only_run()
    refusal = project.refused("+exp=x")
    assert stored.name in refusal and "checkpoint.mode=min" in refusal
    assert "Resuming at" in project.run("+exp=x", "checkpoint.mode=min").out
    project.run("+exp=x", "checkpoint.mode=max")
    assert "finished already" in project.run("+exp=x").out and len(project.runs()) == 2
