"""submitit's local executor, which signals and requeues as Slurm does."""

import os
import signal

import pytest
from project import LOOPBACK, ON_ONE_THREAD, assert_same_run, run_ranks, wait_for

pytestmark = pytest.mark.slow

SWEEP = ("-m", "hydra/launcher=submitit_local", *ON_ONE_THREAD)


def held(project, count=1):
    wait_for(lambda: len(list(project.dir.glob("held-*"))) == count)
    return [int(path.name.partition("-")[2]) for path in project.dir.glob("held-*")]


def log_of(project):
    return (project.only_run() / "run.log").read_text()


def test_a_job_saves_on_usr2_and_is_requeued_with_the_submitted_code_and_config(subject, reference):
    process = subject.start(*SWEEP, "loader.num_workers=1", "overwrite=true", env={"HOLD": 4})
    (job,) = held(subject)
    subject.edit("experiments/subject.py", "Dropout(0.3)", "Dropout(0.6)")
    subject.edit("configs/exp/subject.yaml", "lr: 0.01", "lr: 0.5")
    os.kill(job, signal.SIGUSR2)
    (subject.dir / "go").touch()
    result = process.wait()
    assert result.code == 0, result.text
    assert "Resuming at step 5 of 12" in log_of(subject)
    assert_same_run(subject.only_run(), reference("device.threads=1"))
    assert not list(subject.dir.glob("runs/.sweeps/*/code-*"))


def test_a_job_that_reaches_no_boundary_in_time_is_still_requeued(subject, reference):
    command = [*SWEEP, "checkpoint.grace_seconds=0.2", "checkpoint.every_steps=3"]
    process = subject.start(*command, env={"HOLD": 4})
    os.kill(held(subject)[0], signal.SIGUSR2)
    wait_for(lambda: "Resuming at step 3" in log_of(subject) or process.code is not None)
    (subject.dir / "go").touch()
    result = process.wait()
    assert result.code == 0, result.text
    assert_same_run(subject.only_run(), reference("device.threads=1"))


def test_several_tasks_are_ranks_and_a_signal_to_one_requeues_them_all(subject):
    run_ranks(subject, 2, *ON_ONE_THREAD, "directory.root=whole")
    result = subject.run(*SWEEP, "hydra.launcher.tasks_per_node=2", env=LOOPBACK | {"STOP": "SIGUSR2@4@1"})
    assert "Resuming at step 5 of 12" in log_of(subject), result.text
    assert_same_run(subject.only_run(), subject.only_run("whole"))


def test_the_slurm_preset_needs_slurm(subject):
    result = subject.run("-m", "hydra/launcher=slurm", *ON_ONE_THREAD, env={"PATH": subject.dir}, code=2)
    assert "needs sbatch" in result.err and "Traceback" not in result.text
    assert not subject.runs() and not list(subject.dir.glob("runs/.sweeps/*/code-*"))


def test_a_launcher_without_m_is_refused_and_does_not_train_here(subject):
    assert "Add -m" in subject.refused("hydra/launcher=slurm", *ON_ONE_THREAD)
