import os
import shlex
import signal
import sys
import time

import psutil
import pytest
from project import assert_same_run, is_alive, record, wait_for


def held(project, *arguments, step=4, **options):
    """A run that waits in the middle of an iteration until the file `go` exists."""
    process = project.start("+exp=subject", *arguments, env={"HOLD": step}, **options)
    wait_for((project.dir / "held").exists)
    return process


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_the_group_saves_at_the_boundary_and_leaves_no_process(subject, reference, name):
    number = getattr(signal, name)
    process = held(subject, "loader.num_workers=2", "form=epochs", "length=5", step=2)
    workers = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    wait_for(lambda: f"{name}: stopping" in process.text)
    (subject.dir / "go").touch()
    result = process.wait()
    assert (result.code, len(workers)) == (128 + number, 2) and "Traceback" not in result.text
    assert not any(map(is_alive, workers))
    assert (record(subject.only_run())["status"], record(subject.only_run())["step"]) == ("stopped", 3)
    subject.run(*shlex.split(result.err.splitlines()[-1])[3:])
    assert_same_run(subject.only_run(), reference("form=epochs", "length=5"))


def test_workers_serve_the_rest_of_the_iteration_after_every_process_got_the_signal(project):
    code = """
        import time, pathlib
        def main(run):
            loader = run.loader("data", list(range(200)), 2, num_workers=2)
            total = run.state(sum=0)
            for epoch in run.epochs(2):
                for batch in loader:
                    total.sum += int(batch.sum())
                    pathlib.Path("held").touch()
                    while not pathlib.Path("go").exists():
                        time.sleep(0.01)
            return total.sum
    """
    project.experiment("x", code)
    process = project.start("+exp=x", fresh=True)
    wait_for((project.dir / "held").exists)
    for each in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
        each.terminate()
    (project.dir / "go").touch()
    assert process.wait().code == 143 and record(project.only_run())["step"] == 1
    assert f"result: {2 * sum(range(200))}" in project.run("+exp=x").out


def test_a_dataloader_of_the_users_own_that_the_signal_killed_is_a_stop_too(project):
    code = """
        import time, pathlib, torch
        def main(run):
            run.track(a=[])
            for epoch in run.epochs(2):
                for batch in torch.utils.data.DataLoader(range(10**6), num_workers=1):
                    pathlib.Path("held").touch()
                    time.sleep(0.01)
    """
    project.experiment("x", code)
    process = project.start("+exp=x")
    wait_for((project.dir / "held").exists)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait().code == 143 and record(project.only_run())["status"] == "stopped"


@pytest.mark.parametrize("how", ["grace", "second signal"])
def test_a_boundary_that_does_not_come_is_not_waited_for(subject, reference, how):
    grace = "checkpoint.grace_seconds=" + ("0.3" if how == "grace" else "1000")
    process = held(subject, "checkpoint.every_steps=3", "loader.num_workers=1", grace)
    (worker,) = psutil.Process(process.pid).children()
    wait_for((subject.only_run() / "checkpoints/latest.pt").exists)
    os.kill(process.pid, signal.SIGINT)
    if how == "second signal":
        wait_for(lambda: "stopping" in process.text)
        time.sleep(0.3)
        os.kill(process.pid, signal.SIGINT)
    assert process.wait().code == 130
    assert (record(subject.only_run())["status"], record(subject.only_run())["step"]) == ("stopped", 3)
    wait_for(lambda: not is_alive(worker))
    subject.run("+exp=subject")
    assert_same_run(subject.only_run(), reference())


def test_a_signal_above_the_loop_stops_at_once(project):
    project.experiment(
        "x",
        "import os, time\ndef main(run):\n    os.mkdir('held')\n    time.sleep(1000)",
        "checkpoint: {grace_seconds: 1000}",
    )
    process = project.start("+exp=x")
    wait_for((project.dir / "held").exists)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait().code == 143 and "Traceback" not in process.text


def test_a_stop_that_the_experiment_swallows_is_still_a_stop(project):
    code = """
        import os
        def main(run):
            state = run.state(total=0)
            try:
                for step in run.steps(5):
                    state.total += step
                    if step == 2:
                        os.kill(os.getpid(), 15)
            except:
                pass
            return state.total
    """
    project.experiment("x", code)
    project.run("+exp=x", code=143)
    assert "result: 10" in project.run("+exp=x").out


def test_under_nohup_a_hangup_is_ignored(subject):
    process = held(subject, command=["nohup", sys.executable, "-m", "runner"])
    os.killpg(process.pid, signal.SIGHUP)
    (subject.dir / "go").touch()
    assert process.wait().code == 0


def test_after_sigkill_no_worker_lives_and_the_run_shows_as_died(subject):
    import runner

    process = held(subject, "loader.num_workers=2")
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2 and runner.load_run(subject.only_run()).status == "running"
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: process.code and not any(map(is_alive, workers)))
    assert runner.load_run(subject.only_run()).status == "died"
