"""The promise: a stopped run ends with the bits of an unstopped one."""

import json
import shutil
import signal

import pytest
import torch
from project import assert_same_run, record, rows

FORMS = [("form=steps", "length=12"), ("form=epochs", "length=5")]


@pytest.mark.parametrize("form", [pytest.param(FORMS[0], marks=pytest.mark.slow), FORMS[1]], ids=lambda form: form[0])
def test_stopping_at_every_iteration_at_changing_worker_counts_changes_no_bit(subject, reference, form):
    command = ["+exp=subject", *form, "checkpoint.every_steps=1"]
    length = int(form[1].partition("=")[2])
    for step in [*range(length), "end"]:
        workers = [f"loader.num_workers={(len(subject.processes) + count) % 3}" for count in (0, 1)]
        if step in (1, 3, 4, 9, "end"):
            subject.run(*command, workers[0], env={"STOP": f"SIGKILL@{step}"}, code=-signal.SIGKILL)
        if step != "end":
            subject.run(*command, workers[1], env={"STOP": f"SIGTERM@{step}"}, code=143)
            assert record(subject.only_run())["step"] == step + 1
    assert f"Resuming at {form[0][5:-1]} {length} of" in subject.run(*command).out
    assert_same_run(subject.only_run(), reference(*form))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_workers_that_are_not_forked_give_the_same_bits(subject, reference, method):
    subject.run("+exp=subject", "loader.num_workers=0", env={"STOP": "SIGTERM@6"}, code=143)
    subject.run("+exp=subject", "loader.num_workers=1", env={"START": method}, fresh=True)
    assert_same_run(subject.only_run(), reference())


def test_an_iteration_that_raises_does_not_count(subject, reference):
    subject.run("+exp=subject", "checkpoint.every_steps=3", env={"STOP": "raise@7"}, code=1)
    assert torch.load(subject.only_run() / "checkpoints/latest.pt")["_runner"]["step"] == 6
    subject.run("+exp=subject")
    assert_same_run(subject.only_run(), reference())


def test_three_epochs_and_five_more_equal_eight(subject, reference):
    subject.run("+exp=subject", "form=epochs", "length=3")
    parent = subject.only_run()
    before = {path: content for path, content in subject.files().items() if parent in path.parents}
    assert "length: 3 -> 8" in subject.run(f"resume={parent}", "length=8").out
    (child,) = set(subject.runs()) - {parent}
    assert_same_run(child, reference("form=epochs", "length=8"))
    assert (child / record(child)["parent"]["dir"]).resolve() == parent
    assert {path: content for path, content in subject.files().items() if parent in path.parents} == before
    assert "finished already" in subject.run(f"resume={parent}", "length=8").out


def test_rows_past_the_checkpoint_are_cut_and_a_new_metric_joins_one_history(project):
    code = """
        import os
        def main(run):
            run.track(seen=[])
            run.log(before=1)
            for step in run.steps(8):
                run.log(a=step, **({"b": 1} if step > 5 else {}))
                if step == 5 and "KILL" in os.environ:
                    import time; time.sleep(0.5); os.kill(os.getpid(), 9)
    """
    project.experiment("x", code, "checkpoint: {every_steps: 4}")
    project.run("+exp=x", env={"KILL": 1}, code=-9)
    assert len(rows(project.only_run())) == 7
    project.run("+exp=x")
    expected = [{"step": step, "a": step, **({"b": 1} if step > 5 else {})} for step in range(8)]
    assert rows(project.only_run()) == [{"step": 0, "before": 1}, *expected]


@pytest.mark.parametrize("ending", ["pass", "if step == 4: break"])
def test_a_variable_of_the_last_iteration_survives_a_kill_below_the_loop(project, ending):
    code = f"""
        import os, torch
        def main(run):
            total = torch.zeros(())
            run.track(total=total)
            last = None
            for step in run.steps(7):
                last = total.add_(torch.rand(())).item()
                {ending}
            if "KILL" in os.environ:
                os.kill(os.getpid(), 9)
            return [step, last]
    """
    project.experiment("x", code, "checkpoint: {every_steps: 2, keep_last: 1}")
    project.run("+exp=x", "directory.root=unstopped")
    project.run("+exp=x", env={"KILL": 1}, code=-9)
    assert "Resuming at step" in project.run("+exp=x").out
    assert_same_run(project.only_run(), project.only_run("unstopped"))


@pytest.mark.parametrize("fixed", ["last", "[last for _ in 'a'][0]"])
def test_code_below_the_loop_that_is_mended_to_read_its_variables_gets_them(project, fixed):
    code = """
        def main(run):
            run.track(a=[])
            run.log(before=1)
            last = 0
            for step in run.steps(5):
                last = step
            return misspelt
    """
    project.experiment("x", code)
    project.run("+exp=x", code=1)
    project.edit("experiments/x.py", "misspelt", fixed)
    assert "result: 4" in project.run("+exp=x", "code=current").out
    assert rows(project.only_run()) == [{"step": 0, "before": 1}]


def test_the_same_seed_gives_the_same_bits_and_another_does_not(subject, reference):
    subject.run("+exp=subject", "seed=0")
    assert_same_run(subject.only_run(), reference())
    assert rows(reference("seed=1")) != rows(reference())


def test_a_drawn_seed_is_recorded_and_resumes(subject, reference):
    subject.run("+exp=subject", "seed=null", env={"STOP": "SIGTERM@4"}, code=143)
    subject.run("+exp=subject", "seed=null")
    seed = record(subject.only_run())["params"]["seed"]
    assert f"seed: {seed}\n" in (subject.only_run() / "config.yaml").read_text()
    assert_same_run(subject.only_run(), reference(f"seed={seed}"))


@pytest.mark.slow
def test_a_set_of_strings_has_one_order_in_every_process(project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    project.experiment("x", "def main(run):\n    return list(set('abcdefghijklmnop'))")
    for root in ("a", "b"):
        project.run("+exp=x", f"directory.root={root}", fresh=True)
    assert record(project.only_run("a"))["result"] == record(project.only_run("b"))["result"]


def test_the_folder_alone_resumes_with_its_own_config_and_code_wherever_it_is(subject, reference):
    subject.run("+exp=subject", "width=32", env={"STOP": "SIGTERM@6"}, code=143)
    moved = subject.dir / "a b,c=d é" / "run"
    shutil.move(subject.only_run(), moved)
    for name in ("configs", "experiments"):
        shutil.rmtree(subject.dir / name)
    subject.run("resume=a b,c=d é/run")
    assert_same_run(moved, reference("width=32"))
    assert str(subject.dir) not in (moved / "run.json").read_text() + (moved / "origin.json").read_text()


def test_resume_latest_true_and_false(subject):
    assert "nothing to resume" in subject.refused("+exp=subject", "resume=true")
    assert "no unfinished run" in subject.refused("resume=latest")
    for seed in (1, 2):
        subject.run("+exp=subject", f"seed={seed}", "resume=false", env={"STOP": "SIGTERM@2"}, code=143)
    assert "overwrite=true" in subject.refused("+exp=subject", "seed=1", "resume=false")
    subject.run("resume=latest")
    assert [record(folder)["status"] for folder in subject.runs()] == ["stopped", "finished"]
    subject.run("+exp=subject", "seed=1", "resume=true")
    assert [record(folder)["status"] for folder in subject.runs()] == ["finished", "finished"]


def test_a_resume_takes_the_recorded_thread_count_and_warns_of_other_changes(subject):
    subject.run("+exp=subject", "device.threads=3", env={"STOP": "SIGTERM@2"}, code=143)
    again = subject.run("+exp=subject", env={"STOP": "SIGTERM@4"}, code=143)
    assert "3 threads" in again.out and "have changed" not in again.err
    path = subject.only_run() / "run.json"
    stored = json.loads(path.read_text())
    stored["versions"]["torch"] = "1.0"
    path.write_text(json.dumps(stored))
    warned = subject.run("+exp=subject", "device.threads=1").err
    assert "torch 1.0 -> " in warned and "threads 3 -> 1" in warned


def test_a_run_that_changes_nothing_still_goes_on_from_its_step(project):
    code = """
        import os
        def main(run):
            for step in run.steps(4):
                run.log(a=step)
                if step == 2 and "KILL" in os.environ:
                    os.kill(os.getpid(), 9)
    """
    project.experiment("x", code, "checkpoint: {every_steps: 1}")
    project.run("+exp=x", env={"KILL": 1}, code=-9)
    assert "Resuming" in project.run("+exp=x").out
    assert [row["a"] for row in rows(project.only_run())] == [0, 1, 2, 3]
