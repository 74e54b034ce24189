"""A real Slurm: `bash tests/slurm.sh python -m pytest -m slurm`.

Slurm looks at time limits every 30 s and restarts a job after 10 to 20 s, so each test's story runs in a
thread of its own, all at once. The test then checks what its story left.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from project import (
    LOOPBACK,
    ON_ONE_THREAD,
    ROOT,
    Project,
    assert_same,
    assert_same_run,
    record,
    run_ranks,
    tracked,
    wait_for,
)

pytestmark = pytest.mark.slurm

SWEEP = ("-m", "hydra/launcher=slurm", *ON_ONE_THREAD)
DOCS = ROOT / "docs/clusters.md"


def slurm(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout.strip()


def ask_until(condition):
    """`wait_for`, at a pace that leaves the CPUs to the jobs."""
    wait_for(lambda: condition() or time.sleep(0.5), 200)


def log_of(project):
    return "".join(path.read_text() for path in project.dir.glob("runs/subject/*/run.log"))


def restarts(job):
    return int(re.search(r"Restarts=(\d+)", slurm("scontrol", "show", "job", job))[1])


def submit(project, *arguments, **env):
    """The launcher's process, and the ids of the jobs that it has submitted."""
    process = project.start(*SWEEP, *arguments, env=LOOPBACK | env, fresh=True)
    wait_for(lambda: "Slurm job" in process.text or process.code is not None)
    assert "Slurm job" in process.text, process.text
    return process, re.search(r"Slurm job (\d+)", process.text)[1]


def sbatch(project, *options, arguments=(), **env):
    """Submits the script that the docs show."""
    project.write("train.sh", re.search(r"```bash\n(#!/bin/bash\n.*?)```", DOCS.read_text(), re.DOTALL)[1])
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sbatch", "--parsable", *options, "train.sh", *ON_ONE_THREAD, *arguments]
    return slurm(*command, cwd=project.dir, env=os.environ | LOOPBACK | path | env)


def wait_until_held(project, tasks=1):
    wait_for(lambda: len(list(project.dir.glob("held-*"))) == tasks)


def release_on(project, name):
    """Lets the iteration end, once the run has had that signal."""
    wait_for(lambda: f"{name}: stopping" in log_of(project))
    (project.dir / "go").touch()


def cut_by_time_limit(project, job, name):
    """Brings the limit so near that the warning is due, however long the job took to start."""
    minutes = int(slurm("squeue", "--noheader", "--format=%M", f"--jobs={job}").partition(":")[0])
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes + 2}")
    release_on(project, name)
    ask_until(lambda: restarts(job) == 1)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")


def wait_until_gone(job):
    ask_until(lambda: not slurm("squeue", "--noheader", f"--jobs={job}"))


def spoil(project):
    project.edit("experiments/subject.py", "Dropout(0.3)", "Dropout(0.6)")
    project.edit("configs/exp/subject.yaml", "lr: 0.01", "lr: 0.5")


def assert_resumed(project, unstopped):
    assert "Resuming at step 5 of 12" in log_of(project)
    assert_same_run(project.only_run(), unstopped)


def told_by(story):
    return pytest.mark.parametrize("told", [story], indirect=True, ids=[story.__name__])


@pytest.fixture(scope="module")
def stories(request, tmp_path_factory):
    # Not just any Slurm: these tests preempt jobs and change time limits.
    if not shutil.which("scontrol") or "runner-slurm" not in os.environ.get("SLURM_CONF", ""):
        pytest.fail("These tests need their own cluster: bash tests/slurm.sh python -m pytest -m slurm", pytrace=False)
    chosen = [item.callspec.params["told"] for item in request.session.items if "told" in item.fixturenames]
    projects = {story: Project(tmp_path_factory.mktemp(story.__name__)).with_subject() for story in chosen}
    with ThreadPoolExecutor(len(projects) or 1) as pool:
        yield {story: (project, pool.submit(story, project)) for story, project in projects.items()}
        for project in projects.values():
            project.close()


@pytest.fixture
def told(request, stories):
    project, future = stories[request.param]
    return project, future.result()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("two_ranks")).with_subject()
    run_ranks(project, 2, *ON_ONE_THREAD)
    return project.only_run()


def time_limit(project):
    process, job = submit(project, "loader.num_workers=1", "overwrite=true", HOLD="4")
    wait_until_held(project)
    spoil(project)
    cut_by_time_limit(project, job, "SIGUSR2")
    return process.wait()


@told_by(time_limit)
def test_a_job_cut_by_its_time_limit_requeues_itself_with_the_submitted_code(told, reference):
    project, result = told
    assert result.code == 0, result.text
    assert_resumed(project, reference("device.threads=1"))


def requeue(project):
    process, job = submit(project, "loader.num_workers=1", HOLD="4")
    wait_until_held(project)
    slurm("scontrol", "requeue", job)
    release_on(project, "SIGTERM")
    return process.wait()


@told_by(requeue)
def test_a_job_hit_by_scontrol_requeue_saves_and_resumes(told, reference):
    project, result = told
    assert result.code == 0, result.text
    assert_resumed(project, reference("device.threads=1"))


def preemption(project):
    """Of the node's 128 CPUs, the urgent job needs those of both."""
    scripted = Project(project.dir.parent / "scripted").with_subject()
    job = sbatch(scripted, "--partition=spare", "--cpus-per-task=45", HOLD="4")
    process, _ = submit(project, "hydra.launcher.partition=spare", "hydra.launcher.cpus_per_task=45", HOLD="4")
    for each in (project, scripted):
        wait_until_held(each)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=90", "--output=/dev/null", "--wrap=true")
    for each in (project, scripted):
        release_on(each, "SIGTERM")
    wait_until_gone(job)
    return process.wait(), scripted


@told_by(preemption)
def test_preempted_jobs_save_in_their_grace_time_and_come_back(told, reference):
    project, (result, scripted) = told
    assert result.code == 0, result.text
    assert_resumed(scripted, reference("device.threads=1"))
    assert_resumed(project, reference("device.threads=1"))


def two_tasks(project):
    process, job = submit(project, "hydra.launcher.tasks_per_node=2", HOLD="4", SLURM_KILL_BAD_EXIT="1")
    wait_until_held(project, 2)
    cut_by_time_limit(project, job, "SIGUSR2")
    return process.wait()


@told_by(two_tasks)
def test_several_tasks_are_the_ranks_of_one_run_across_a_time_limit(told, two_ranks):
    project, result = told
    assert result.code == 0, result.text
    assert_resumed(project, two_ranks)


def edits_while_waiting(project):
    process, job = submit(project, "seed=0,1", "+hydra.launcher.additional_parameters.hold=true")
    originals = {
        name: (project.dir / name).read_text() for name in ("experiments/subject.py", "configs/exp/subject.yaml")
    }
    spoil(project)
    slurm("scontrol", "release", job)
    first = process.wait()
    for name, text in originals.items():
        project.write(name, text)
    return first, *(project.run(*SWEEP, seeds, fresh=True) for seeds in ("seed=0,1", "seed=0,1,2"))


@told_by(edits_while_waiting)
def test_waiting_jobs_run_what_was_submitted_and_finished_ones_are_not_submitted_again(told, reference):
    project, (first, again, wider) = told
    assert first.code == 0, first.text
    for seed, folder in enumerate(project.runs()):
        assert_same_run(folder, reference("device.threads=1", *([f"seed={seed}"] if seed else [])))
    submitted = [re.findall(r"seed=(\d): Slurm job", result.out) for result in (first, again, wider)]
    assert submitted == [["0", "1"], [], ["2"]]
    assert "3 finished (2 had finished before)" in wider.out


def troubles(project):
    code = """
        import os, pathlib, time
        def main(run):
            run.track(seen=[])
            if run.cfg.fate == "raises":
                raise ValueError("asked to fail")
            if run.cfg.fate == "dies":
                os.kill(os.getpid(), 9)
            for step in run.steps(3000 if run.cfg.fate == "cancelled" else 1):
                pathlib.Path(run.cfg.fate).touch()
                time.sleep(0.1)
            return 7
    """
    project.experiment("fates", code, "fate: ends")
    process = project.start("-m", "hydra/launcher=slurm", "+exp=fates", "fate=dies,raises,cancelled,ends", fresh=True)
    wait_for((project.dir / "cancelled").exists)
    slurm("scancel", re.search(r"cancelled: Slurm job (\S+)", process.text)[1])
    return process.wait()


@told_by(troubles)
def test_jobs_that_die_raise_or_are_cancelled_leave_the_rest_and_a_summary(told):
    project, result = told
    assert result.code == 1 and "Traceback" not in result.text, result.text
    table = dict(re.findall(r"^\S* +(dies|raises|cancelled|ends) +(\w+)", result.out, re.MULTILINE))
    assert table == {"dies": "died", "raises": "failed", "cancelled": "stopped", "ends": "finished"}
    assert "ValueError: asked to fail" in result.err
    cancelled = next(folder for folder in project.runs() if "cancelled" in folder.name)
    assert record(cancelled)["step"] > 0


def search(project):
    command = ["search", *ON_ONE_THREAD, "length=15", "lr=0.01,0.1"]
    local = project.run(*command, "directory.root=local", fresh=True)
    return local, project.run(*command, "hydra/launcher=slurm", fresh=True)


@told_by(search)
def test_a_search_has_the_trials_and_the_bits_that_it_has_locally(told):
    project, results = told
    local, queued = (result.out.partition("\nrun  ")[2].partition("To train")[0] for result in results)
    assert local == queued and "2 trials: 1 finished, 1 paused" in local
    for pair in zip(project.runs(), project.runs("local"), strict=True):
        assert_same(*(tracked(each / "checkpoints/latest.pt") for each in pair))


def statuses(project):
    return {run["params"]["seed"]: run["status"] for run in json.loads(project.run("ls", "--json", fresh=True).out)}


def without_waiting(project):
    """Five jobs, of which an array here takes four."""
    code = """
        import pathlib, time
        def main(run):
            for step in run.steps(3000 if run.cfg.seed == 1 else 1):
                pathlib.Path(f"began-{run.cfg.seed}").touch()
                time.sleep(0.1)
            return run.cfg.seed
    """
    project.experiment("small", code)
    command = [*SWEEP[:2], "+exp=small", "hydra.launcher.wait=false", "+hydra.launcher.additional_parameters.hold=true"]
    first = project.run(*command, "seed=0,1,2,3,4", "directory=timestamped", fresh=True)
    again = project.run(*command, "seed=4,3,2,1,0", "directory=timestamped", fresh=True)
    jobs, seen = dict(re.findall(r"seed=(\d): Slurm job (\S+)", first.out)), [statuses(project)]
    assert "is queued, as Slurm job" in project.run("+exp=small", "directory=timestamped", fresh=True, code=2).err
    project.run("stop", "--where", "seed=3,4", fresh=True)
    slurm("scancel", jobs["2"])
    seen.append(statuses(project))
    project.edit("experiments/small.py", "return run.cfg.seed", "return -1")
    slurm("scontrol", "release", f"{jobs['0']},{jobs['1']}")
    wait_for((project.dir / "began-1").exists)
    project.run("stop", "--where", "seed=1", fresh=True)
    for job in jobs.values():
        wait_until_gone(job.partition("_")[0])
    return jobs, again, [*seen, statuses(project)]


@told_by(without_waiting)
def test_submitted_runs_are_queued_once_and_can_be_stopped(told):
    project, (jobs, again, seen) = told
    assert len(jobs) == 5 and len({job.partition("_")[0] for job in jobs.values()}) == 2
    assert dict(re.findall(r"seed=(\d): queued already, .* Slurm job (\S+)", again.out)) == jobs
    assert seen == [
        dict.fromkeys(range(5), "queued"),
        {0: "queued", 1: "queued", 2: "failed"},
        {0: "finished", 1: "stopped", 2: "failed"},
    ]
    assert sorted(record(folder)["result"] or 0 for folder in project.runs()) == [0, 0]


def side_by_side(project):
    keys = (
        "hydra.launcher.runs_per_job=3",
        "hydra.launcher.wait=false",
        "+hydra.launcher.additional_parameters.hold=true",
    )
    process, job = submit(project, "seed=0,1,2", *keys, HOLD="4")
    process.wait()
    project.run("stop", "--where", "seed=2", fresh=True)
    waiting = project.start(*SWEEP, "seed=0,1", fresh=True)
    wait_for(lambda: waiting.text.count("queued already") == 2)
    slurm("scontrol", "release", job)
    wait_until_held(project, 2)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_for(lambda: log_of(project).count("SIGUSR2: stopping") == 2)
    (project.dir / "go").touch()
    ask_until(lambda: restarts(job) == 1)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    return waiting.wait()


@told_by(side_by_side)
def test_runs_in_one_job_train_at_once_and_go_on_after_its_time_limit(told, reference):
    project, result = told
    assert result.code == 0 and "2 finished" in result.out, result.text
    assert log_of(project).count("Resuming at step 5 of 12") == len(project.runs()) == 2
    for seed, folder in enumerate(project.runs()):
        assert_same_run(folder, reference("device.threads=1", *([f"seed={seed}"] if seed else [])))


def one_after_another(project):
    """The second time, the run that has the weights fails before it has replaced them."""
    project.write("configs/exp/tuned.yaml", "# @package _global_\ndefaults: [subject, _self_]\ninit_from: subject")
    command = *SWEEP[:2], "+exp=tuned,subject", *SWEEP[3:], "hydra.launcher.wait=false", "hydra.launcher.runs_per_job=2"
    wait_until_gone(re.search(r"tuned: Slurm job (\d+)", project.run(*command, fresh=True).out)[1])
    first = list(map(record, project.runs()))
    project.edit("experiments/subject.py", "def main(run):", "def main(run):\n    assert run.cfg.init_from, 'broken'")
    wait_until_gone(re.search(r"tuned: Slurm job (\d+)", project.run(*command, "overwrite=true", fresh=True).out)[1])
    return first, project.run("ls", fresh=True)


@told_by(one_after_another)
def test_without_waiting_a_job_waits_for_its_weights_and_takes_no_earlier_ones(told):
    project, (first, listed) = told
    assert [each["status"] for each in first] == ["finished", "finished"] and first == list(map(record, project.runs()))
    assert "AssertionError: broken" in listed.err and "still has its earlier weights" in listed.err


def wrong_partition(project):
    return project.run(*SWEEP, "hydra.launcher.partition=nowhere", fresh=True, code=None)


@told_by(wrong_partition)
def test_what_sbatch_refuses_is_a_refusal(told):
    _, result = told
    assert result.code == 2 and "Traceback" not in result.text, result.text
    assert "invalid partition" in result.err


def script_time_limit(project):
    job = sbatch(project, "--ntasks=2", HOLD="4")
    wait_until_held(project, 2)
    cut_by_time_limit(project, job, "SIGUSR1")
    wait_until_gone(job)


@told_by(script_time_limit)
def test_the_documented_script_takes_two_ranks_across_a_time_limit(told, two_ranks):
    assert_resumed(told[0], two_ranks)


def script_requeue(project):
    job = sbatch(project, arguments=["overwrite=true", "directory=timestamped"], HOLD="4")
    wait_until_held(project)
    spoil(project)
    slurm("scontrol", "requeue", job)
    release_on(project, "SIGTERM")
    wait_until_gone(job)


@told_by(script_requeue)
def test_the_documented_script_resumes_its_own_config_and_code_after_a_requeue(told, reference):
    assert_resumed(told[0], reference("device.threads=1"))


def script_cancelled(project):
    job = sbatch(project, HOLD="4")
    wait_until_held(project)
    slurm("scancel", job)
    release_on(project, "SIGTERM")
    wait_until_gone(job)
    return restarts(job)


@told_by(script_cancelled)
def test_the_documented_script_saves_on_scancel_and_stays_cancelled(told):
    project, restarted = told
    assert (record(project.only_run())["status"], record(project.only_run())["step"], restarted) == ("stopped", 5, 0)
