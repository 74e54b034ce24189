"""Nested loops and phases from the command line: real kills, ranks, child runs, `eval`, `verify` and what is shown."""

import json
import os
import re
import signal
import sys

import pytest
import torch
from folder_storage import STORAGE
from project import ROOT, Project, assert_same, assert_same_run, record, rows, run_ranks, tracked, wait_for

SOURCE = (ROOT / "tests/phases.py").read_text()
CONFIG = """
first: 2
second: 5
last: 2
lr: 0.05
batch_size: 4
checkpoint: {monitor: val_loss}
device: {threads: 1}
loader: {num_workers: 0}
"""


@pytest.fixture
def phases(project):
    project.experiment("x", SOURCE, CONFIG)
    return project


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("whole"))
    project.experiment("x", SOURCE, CONFIG)
    project.run("+exp=x")
    return project.only_run()


def ran(project):
    """The steps that the latest process ran."""
    return [int(line) for line in (project.dir.parent / f"ran-{project.processes[-1].pid}").read_text().split()]


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.slow
def test_kills_in_each_part_of_the_program_and_twice_in_a_row_change_no_bit(phases, whole, every):
    command = ["+exp=x", f"checkpoint.every_steps={every}"]
    for number, step in enumerate([0, 2, 4, 9, 10, 10, 16, 17, 24, 26, 28]):
        phases.run(*command, f"loader.num_workers={number % 2}", env={"STOP": f"SIGKILL@{step}"}, code=-9)
    assert not phases.run(*command).err
    assert_same_run(phases.only_run(), whole)


def test_a_signal_stops_after_its_batch_and_the_resume_repeats_none_of_the_epochs_batches(phases, whole):
    stopped = phases.run("+exp=x", env={"STOP": "SIGTERM@6"}, code=143)
    assert "saved at epoch 1, batch 2." in stopped.err and ran(phases)[-2:] == [5, 6]
    assert record(phases.only_run())["step"] == 7 and "epoch 1/2, batch 2/3" in phases.run("ls").out
    assert "epoch 1/2, batch 2/3" in phases.run("show", phases.only_run()).out
    assert "Resuming at epoch 1 of 2, batch 2" in phases.run("+exp=x").out
    assert not {5, 6} & set(ran(phases))
    assert_same_run(phases.only_run(), whole)
    assert "epoch 3/5" in phases.run("ls").out


def test_a_signal_in_an_epoch_of_a_minute_waits_for_one_batch(project):
    code = """
        import pathlib, time
        def main(run):
            seen = []
            run.track(seen=seen)
            for epoch in run.epochs(1):
                for i, _ in run.enumerate(range(600)):
                    print("batch", i)
                    time.sleep(0.1 * (not pathlib.Path("go").exists()))
                    seen.append(i)
            return seen == list(range(600))
    """
    project.experiment("x", code)
    process = project.start("+exp=x")
    wait_for(lambda: "batch 3" in process.text)
    os.kill(process.pid, signal.SIGTERM)
    first = process.wait()
    (project.dir / "go").touch()
    second = project.run("+exp=x").out
    assert first.code == 143 and "lost" not in first.err and "result: true" in second
    before, after = (re.findall(r"^batch (\d+)$", text, re.MULTILINE) for text in (first.out, second))
    assert before + after[1:] == [str(i) for i in range(600)] and before[-1] == after[0]  # The witness.


@pytest.mark.slow
def test_stop_leaves_the_run_stopped_and_a_sweep_goes_on_with_its_other_jobs(phases, whole):
    assert (
        "Stopped by run.stop(), saved at epoch 0, batch 2." in phases.run("+exp=x", env={"STOP": "stop@1"}, code=75).err
    )
    assert record(phases.only_run())["status"] == "stopped"
    for launcher in ("local", "basic"):
        command = ["-m", "+exp=x", "seed=1,2", f"hydra/launcher={launcher}", f"directory.root={launcher}"]
        assert "2 stopped" in phases.run(*command, env={"STOP": "stop@1"}, code=1).out
    phases.run("+exp=x", env={"STOP": "stop@1"})
    assert_same_run(phases.only_run(), whole)


@pytest.mark.slow
def test_ranks_stop_and_resume_inside_an_epoch(phases):
    count = 3
    command = ["+exp=x", "batch_size=2", "checkpoint.every_steps=2"]
    run_ranks(phases, count, *command, "directory.root=whole")
    for stop, codes in (("SIGTERM@1@1", 143), ("stop@4@0", 75), ("SIGKILL@9@0", [-9] + [1] * (count - 1))):
        run_ranks(phases, count, *command, env={"STOP": stop}, codes=codes)
    run_ranks(phases, count, *command)
    assert_same_run(phases.only_run(), phases.only_run("whole"))


def test_a_pass_that_gives_one_rank_a_batch_more_hangs_none_and_resumes(project):
    code = """
        import os, torch
        def main(run):
            run.track(weight=torch.zeros(1))
            valid = run.loader("valid", torch.arange(5.0), 1)
            for epoch in run.epochs(2):
                for i, x in run.enumerate(valid):
                    run.average(x=x)
                for step in run.steps(2):
                    if "STOP" in os.environ and epoch == 1:
                        run.stop()
                run.log(last=x)
    """
    project.experiment("x", code, "checkpoint: {every_steps: 1}")
    run_ranks(project, 2, "+exp=x", env={"STOP": 1}, codes=75)
    run_ranks(project, 2, "+exp=x")
    assert rows(project.only_run()) == [{"step": step, "x": 2, "last": 3.5} for step in (5, 10)]


@pytest.mark.parametrize("longer", ["first=3", "second=3"])
def test_a_child_with_a_longer_phase_equals_a_run_that_had_it_from_the_start(phases, longer):
    short = ["second=2", "last=9"]
    phases.run("+exp=x", *short)
    parent = phases.only_run()
    phases.run(f"resume={parent}", longer)
    assert len(ran(phases)) < 30
    phases.run("+exp=x", *short, longer, "directory.root=whole")
    assert_same_run(*(set(phases.runs()) - {parent}), phases.only_run("whole"))
    assert "train nothing" in phases.refused(f"resume={parent}", "first=1")


@pytest.mark.slow
def test_a_child_takes_a_new_rate_and_batch_size_inside_an_epoch_and_itself_resumes_exactly(phases):
    phases.run("+exp=x", env={"STOP": "SIGTERM@15"}, code=143)
    child = [f"resume={phases.only_run()}", "lr=0.01", "batch_size=2"]
    warned = phases.run(*child, "directory.root=whole").err
    assert warned.count("jumps from 0.05 to 0.01") == 1 and warned.count("begins a new pass") == 1
    for step in (18, 25, 27):
        phases.run(*child, "directory.root=cut", env={"STOP": f"SIGTERM@{step}"}, code=143)
    phases.run(*child, "directory.root=cut")
    assert_same_run(phases.only_run("cut"), phases.only_run("whole"))


def test_a_child_of_a_run_that_was_only_scoring_says_that_it_trains_nothing(phases):
    phases.run("+exp=x", "second=2", env={"STOP": "SIGTERM@20"}, code=143)
    assert "train nothing" in phases.run(f"resume={phases.only_run()}", "lr=0.5", code=2).err


def test_latest_is_the_end_of_training_and_eval_repeats_the_scores_below_it(phases, whole):
    assert torch.load(whole / "checkpoints/latest.pt")["_runner"]["step"] == 25
    answer = json.loads(phases.run("eval", whole, "--json").out)
    assert (
        answer["result"]["final"]
        == record(whole)["result"]["final"]
        == min(row.get("val_loss", 9) for row in rows(whole))
    )
    assert answer["result"]["first"] == record(whole)["result"]["first"] and len(ran(phases)) == 4
    for wanted, row in (("latest", 4), ("10", 1)):
        answer = json.loads(phases.run("eval", whole, "--checkpoint", wanted, "--json").out)
        assert answer["metrics"]["final"] == rows(whole)[row]["val_loss"]


def test_eval_takes_a_checkpoint_from_inside_an_epoch(phases):
    phases.run("+exp=x", env={"STOP": "SIGTERM@3"}, code=143)
    scored = json.loads(phases.run("eval", phases.only_run(), "--checkpoint", "latest", "--json").out)
    phases.run("+exp=x")
    assert scored["result"]["final"] == rows(phases.only_run())[0]["val_loss"]


def test_eval_finds_a_run_whose_best_row_came_after_its_last_loop(project):
    code = """
        import torch
        def main(run):
            model = torch.nn.Linear(1, 1)
            run.track(model=model)
            for score in (3, 2, 1):
                for _ in run.enumerate("ab"):
                    model.bias.data.fill_(score)
                run.log(score=score)
            run.load_best()
            return model.bias
    """
    project.experiment("x", code, "checkpoint: {monitor: score, mode: min}")
    project.run("+exp=x")
    result = project.run("eval", project.only_run())
    assert "result: 1.0" in result.out and not result.err


@pytest.mark.slow
def test_verify_kills_it_at_every_boundary_with_a_meter_that_is_tracked_or_not(phases):
    command = ["verify", "+exp=x", "first=1", "second=1"]
    assert "Exact: " in phases.run(*command).out
    phases.edit("experiments/x.py", "    run.track(losses=losses)\n", "")
    assert "Exact: " in phases.run(*command).out


@pytest.mark.slow
def test_each_open_loop_has_a_bar_and_the_outer_one_an_estimate_before_its_first_end(project):
    code = """
        import time
        def main(run):
            run.track(a=[])
            for epoch in run.epochs(100):
                for i, _ in run.enumerate(range(20)):
                    time.sleep(0.05)
                    run.average(loss=1.5)
                break
    """
    project.experiment("x", code)
    spawner = "import pty, sys; pty.spawn([sys.executable, '-m', 'runner', *sys.argv[1:]])"
    shown = project.run("+exp=x", command=[sys.executable, "-c", spawner]).out
    bars = r"\| epoch 0/100 \[\d+:\d+<(\d+):(\d+),.*\n.*\| batch (\d+)/20 \[.*loss=1.5.*\x1b\[1A"
    found = re.findall(bars, shown)
    assert found and all(60 * int(minutes) + int(seconds) >= 90 for minutes, seconds, _ in found)


LONG_EPOCH = """
    import pathlib, time
    def main(run):
        run.track(a=[])
        for epoch in run.epochs(3):
            pathlib.Path("held").touch()
            time.sleep(1000)
"""


def stop_in_the_epoch(project, **env):
    (project.dir / "held").unlink(missing_ok=True)
    process = project.start("+exp=x", env=env)
    wait_for((project.dir / "held").exists)
    os.kill(process.pid, signal.SIGTERM)
    return process.wait()


@pytest.mark.slow
def test_a_stop_that_saves_nothing_says_what_is_lost_and_a_job_that_gets_nowhere_is_not_requeued(project):
    project.experiment("x", LONG_EPOCH, "checkpoint: {grace_seconds: 0.2}")
    for _ in range(2):
        result = stop_in_the_epoch(project)
        assert result.code == 143 and "Nothing was saved" in result.err and "saved at" not in result.err
        assert re.search(r"[\d.]+ s of work are lost", result.err) and "run.enumerate" in result.err
    assert stop_in_the_epoch(project, SLURM_JOB_ID=7).code == 143
    second = stop_in_the_epoch(project, SLURM_JOB_ID=7, SLURM_RESTART_COUNT=1)
    assert second.code == 1 and "not\n  requeued again" in second.err
    assert record(project.only_run())["status"] == "stopped"
    assert stop_in_the_epoch(project, SLURM_JOB_ID=8).code == 143


def test_with_checkpoints_off_no_message_claims_a_save(phases):
    said = phases.run("+exp=x", "checkpoint=none", env={"STOP": "SIGTERM@2"}, code=143).err
    assert "Nothing was saved" in said and "with a save" not in said


def test_a_replay_leaves_an_artifact_that_a_later_epoch_wrote(project):
    code = """
        import os, torch
        def main(run):
            run.track(a=[])
            for phase in range(2):
                for epoch in run.epochs(2):
                    if epoch == 1 - phase:
                        run.save("newest.json", phase)
                        torch.save(phase, run.dir / "by-hand.pt")
                    if phase and "STOP" in os.environ:
                        run.stop()
            return [run.load("newest.json"), torch.load(run.dir / "by-hand.pt")]
    """
    project.experiment("x", code)
    project.run("+exp=x", env={"STOP": 1}, code=75)
    assert "result: [1, 1]" in project.run("+exp=x").out


@pytest.mark.slow
def test_a_storage_of_the_users_own_serves_a_resume_a_child_and_eval(phases, whole):
    phases.write("storage.py", STORAGE)
    phases.write("configs/checkpoint/storage/folders.yaml", "_target_: storage.Folders\nname: all.pt")
    command = ["+exp=x", "checkpoint/storage=folders", "checkpoint.every_steps=2"]
    phases.run(*command, env={"STOP": "SIGTERM@16"}, code=143)
    folder = phases.only_run()
    (folder / "checkpoints/step-17.pt/all.pt").write_bytes(b"")
    assert "step-17.pt is damaged" in phases.run(*command).err
    assert folder.name == whole.name and rows(folder) == rows(whole)
    assert_same(tracked(folder / "checkpoints/latest.pt/all.pt"), tracked(whole / "checkpoints/latest.pt"))
    assert json.loads(phases.run("eval", folder, "--json").out)["result"] == record(whole)["result"]
    assert "Resuming at epoch 3" in phases.run(f"resume={folder}", "last=3").out
    phases.write("configs/checkpoint/storage/half.yaml", "_target_: builtins.object")
    assert "has no write" in phases.refused("+exp=x", "seed=1", "checkpoint/storage=half")
