"""Hydra's plugins: submitit's local executor, which signals and requeues as Slurm does, and Optuna."""

import os
import signal

import pytest
import yaml
from project import LOOPBACK, ON_ONE_THREAD, assert_same_run, record, run_ranks, wait_for

pytestmark = pytest.mark.slow

SWEEP = ("-m", "hydra/launcher=submitit_local", *ON_ONE_THREAD)
SEARCH = ("-m", "+exp=foo_search", "epochs=1", "device=cpu")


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


def best_of(project):
    newest = max(project.dir.glob("runs/.sweeps/*/optimization_results.yaml"), key=lambda path: path.stat().st_mtime)
    return yaml.safe_load(newest.read_text())


def stamps(project):
    return {folder: (folder / "run.json").read_bytes() for folder in project.runs()}


def test_a_search_finds_its_best_run_and_a_repeat_trains_only_the_new_trials(project):
    project.run(*SEARCH, "hydra.sweeper.n_trials=6")
    first, best = stamps(project), best_of(project)
    assert len(first) == 6
    winner = max(map(record, first), key=lambda stored: stored["result"])
    assert best["best_value"] == winner["result"]
    assert best["best_params"] == {key: winner["params"][key] for key in ("lr", "width")}
    again = project.run(*SEARCH, "hydra.sweeper.n_trials=6")
    assert "6 finished (6 had finished before)" in again.out and "started" not in again.out
    assert stamps(project) == first and best_of(project) == best
    assert "8 finished (6 had finished before)" in project.run(*SEARCH, "hydra.sweeper.n_trials=8").out
    assert first.items() < stamps(project).items()


def write_search(project, body):
    code = f"import os\ndef main(run):\n    x = run.cfg.x\n    {body}\n"
    config = """
        defaults: [{override /hydra/sweeper: optuna}]
        x: 0.0
        hydra:
          sweeper:
            n_trials: 8
            n_jobs: 2
            sampler: {seed: 1, n_startup_trials: 4}
            params: {x: "interval(0, 1)"}
    """
    project.experiment("search", code, config)


@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), 9)", "float('nan')"])
def test_a_trial_that_fails_does_not_end_the_search(project, fault):
    write_search(project, f"return x if x > 0.4 else {fault}")
    result = project.run("-m", "+exp=search", code=0 if "nan" in fault else 1)
    tried = [record(folder)["params"]["x"] for folder in project.runs()]
    assert len(tried) == 8 and min(tried) < 0.4
    assert best_of(project)["best_value"] == min(x for x in tried if x > 0.4)
    assert "Traceback" not in result.text


def test_a_search_in_which_every_trial_fails_ends_with_its_table(project):
    write_search(project, "raise ValueError('asked to fail')")
    result = project.run("-m", "+exp=search", "hydra.sweeper.n_trials=2", code=1)
    assert "2 failed" in result.out and "asked to fail" in result.err and "Traceback" not in result.text


def test_a_search_over_a_function_that_returns_nothing_says_so(project):
    write_search(project, "pass")
    result = project.run("-m", "+exp=search", "hydra.sweeper.n_trials=2", code=2)
    assert "needs a number as the result" in result.err and "Traceback" not in result.text


def test_a_stopped_search_goes_on_with_the_trials_of_an_unstopped_one(subject):
    space = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1", "lr=interval(0.001,0.1)"]
    command = ["-m", *ON_ONE_THREAD, *space, "hydra.sweeper.sampler.seed=3", "hydra.sweeper.sampler.n_startup_trials=2"]
    subject.run(*command, "directory.root=whole")
    subject.run(*command[:-1], "hydra.sweeper.n_trials=2")
    process = subject.start(*command, env={"HOLD": 4})
    held(subject)
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: any("stopping" in (folder / "run.log").read_text() for folder in subject.runs()))
    (subject.dir / "go").touch()
    assert process.wait().code == 130
    assert sorted(record(folder)["status"] for folder in subject.runs()) == ["finished", "finished", "stopped"]
    subject.run(*command)
    for pair in zip(subject.runs(), subject.runs("whole"), strict=True):
        assert_same_run(*pair)
