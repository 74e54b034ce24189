"""A run's folder: its name, what is in it, who may write there, and what may be deleted."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import yaml
from project import assert_same_run, record, rows, wait_for

QUICK = "def main(run):\n    print('trained')\n    return 1"


def test_the_starter_reaches_its_accuracy_and_leaves_the_documented_folder(project):
    project.run("+exp=foo", "lr=1e-2", "seed=1")
    folder = project.only_run()
    assert re.fullmatch(r"runs/foo/lr=0\.01,seed=1-[0-9a-f]{8}", str(folder.relative_to(project.dir)))
    stored = record(folder)
    assert stored["result"] == stored["best"]["score"] == max(row["val_acc"] for row in rows(folder)) >= 0.95
    assert (stored["format"], stored["step"], stored["command"]) == (3, 760, ["+exp=foo", "lr=1e-2", "seed=1"])
    assert stored["versions"]["torch"] == torch.__version__
    assert yaml.safe_load((folder / "config.yaml").read_text())["name"] == "foo"
    assert (folder / "code/experiments/foo.py").is_file() and "val_acc=" in (folder / "run.log").read_text()
    assert sorted(path.name for path in project.dir.iterdir()) == ["runs"]
    opener = "import sys, torch; print(list(torch.load(sys.argv[1])['model'])[0], 'runner' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", opener, folder / "checkpoints/best.pt"]) == b"1.weight False\n"
    )


def test_identity_ignores_spelling_and_keys_that_change_no_result(project):
    project.experiment("x", QUICK, "lr: 0.01\nopts: {a: 1, b: 2}")
    project.run("+exp=x")
    before = project.files()
    same = ["lr=1e-2", "loader.num_workers=3", "device=cpu", "device.threads=1", "checkpoint.every_steps=5", "~logger"]
    again = project.run("exp=x", *same)
    assert "result: 1" in again.out and "trained" not in again.out and project.files() == before
    for other in ("lr=0.02", "seed=1", "opts.a=2", "seeding=fast", "loader=plain"):
        assert "trained" in project.run("+exp=x", other).out
    assert len(project.runs()) == 6


def test_awkward_overrides_give_a_short_safe_name_inside_the_root(project):
    project.experiment("x", "def main(run):\n    return [run.cfg.path, run.cfg.text, run.cfg.layers]")
    many = [f"+a_rather_long_key_number_{number}={'v' * 40}" for number in range(12)]
    project.run("+exp=x", "+path=../../etc/a b,c=d", "+text=größe 大 $(ls); `x`", "+layers=[1,2]", *many)
    folder = project.only_run()
    assert folder.parent == project.dir / "runs/x" and re.fullmatch(r"[\w.=,+-]{9,75}", folder.name, re.ASCII)
    assert record(folder)["result"] == ["../../etc/a b,c=d", "größe 大 $(ls); `x`", [1, 2]]


def test_of_eight_jobs_at_once_the_duplicate_is_refused(subject):
    spellings = [[f"seed={seed}"] for seed in range(7)] + [["seed=0", "lr=1e-2"]]
    jobs = [subject.start("+exp=subject", "loader.num_workers=0", *each, env={"HOLD": 1}) for each in spellings]
    wait_for(lambda: len(list(subject.dir.glob("held-*"))) == 7 and any(job.code is not None for job in jobs))
    (refused,) = [job for job in jobs if job.code is not None]
    twin = jobs[0] if refused is jobs[7] else jobs[7]
    assert refused.code == 2 and f"running on {os.uname().nodename}, pid {twin.pid}" in refused.text
    assert "already running" in subject.run("+exp=subject", "seed=3", "overwrite=true", code=2).err
    (subject.dir / "go").touch()
    assert sorted(job.wait().code for job in jobs) == [0] * 7 + [2]
    assert len(list((subject.dir / "runs/subject").iterdir())) == 7


WITHOUT_LOCKS_OR_LINKS = """
import errno, fcntl, os, sys
def unsupported(*arguments, **keywords):
    raise OSError(errno.ENOSYS, "not supported")
fcntl.flock = os.symlink = os.link = unsupported
from runner.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_filesystem_without_locks_or_links_still_has_one_writer(subject, reference):
    command = [sys.executable, "-c", WITHOUT_LOCKS_OR_LINKS]
    first = subject.start("+exp=subject", "checkpoint.every_steps=2", env={"HOLD": 7}, command=command)
    wait_for((subject.dir / "held").exists)
    assert f"pid {first.pid}" in subject.run("+exp=subject", command=command, code=2).err
    os.kill(first.pid, 9)
    first.wait()
    subject.run("+exp=subject", command=command)
    assert not (subject.only_run() / "checkpoints/best.pt").is_symlink()
    assert_same_run(subject.only_run(), reference())


def test_overwrite_starts_again_and_deletes_only_what_the_runner_made(project):
    code = """
        import os
        def main(run):
            run.track(a=[])
            list(run.steps(2))
            run.save(f"{os.environ['NAME']}.json", 1)
    """
    project.experiment("x", code)
    project.run("+exp=x", env={"NAME": "old"})
    folder = project.only_run()
    (folder / "tensorboard").mkdir()
    for name in ("notes.txt", "checkpoints/mine.pt", "tensorboard/mine"):
        (folder / name).write_text("mine")
    assert "Resuming" not in project.run("+exp=x", "overwrite=true", env={"NAME": "new"}).out
    assert [(folder / name).exists() for name in ("old.json", "new.json", "notes.txt", "checkpoints/mine.pt")] == [
        0,
        1,
        1,
        1,
    ]
    assert (folder / "tensorboard/mine").exists() and not list(folder.rglob(".replaced"))


def test_an_overwrite_that_is_refused_loses_nothing(subject):
    subject.run("+exp=subject")
    assert "needs a GPU" in subject.refused(
        "+exp=subject", "overwrite=true", "device=cuda", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    subject.edit("experiments/subject.py", "Noisy(30)", "Noisy(0)")
    assert "dataset is empty" in subject.refused("+exp=subject", "overwrite=true")


@pytest.mark.parametrize(("line", "code"), [("1 / 0", 1), ("os.kill(os.getpid(), 2), time.sleep(9)", 130)])
def test_an_overwrite_that_ends_above_its_loop_keeps_the_earlier_run(subject, line, code):
    subject.run("+exp=subject")
    subject.edit("experiments/subject.py", "    state = run.state", f"    {line}\n    state = run.state")
    before = subject.files()
    assert "earlier run" in subject.run("+exp=subject", "overwrite=true", code=code).err
    assert subject.files() == before


def test_an_experiment_may_change_the_working_directory(project):
    project.experiment(
        "x", "import os\nos.chdir('/')\ndef main(run):\n    run.track(a=[])\n    return list(run.steps(2))"
    )
    project.run("+exp=x")
    assert record(project.only_run())["result"] == [0, 1]


def test_a_folder_that_is_not_a_run_is_never_written(project):
    project.experiment("x", QUICK)
    project.write("data/x/config.yaml", "precious: true")
    assert "not a run" in project.refused("+exp=x", "directory=named", "directory.root=data", "overwrite=true")


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../b", ".sweeps", "''"])
def test_a_name_cannot_lead_out_of_the_root(project, name):
    assert "directory.root" in project.refused("+exp=foo", f"name={name}")


def test_named_holds_one_config_and_timestamped_runs_a_finished_one_anew(subject):
    subject.run("+exp=subject", "directory=named", "name=first try")
    assert subject.only_run().name == "first_try"
    assert "lr: 0.01 -> 0.5" in subject.refused("+exp=subject", "directory=named", "name=first try", "lr=0.5")
    command = ["+exp=subject", "directory=timestamped", "directory.root=timed"]
    subject.run(*command, env={"STOP": "SIGTERM@3"}, code=143)
    assert "Resuming" in subject.run(*command).out
    subject.run(*command)
    assert_same_run(*subject.runs("timed"))


def test_the_log_holds_prints_logging_and_the_traceback_across_attempts(project):
    code = """
        import logging, os, sys
        def main(run):
            print("printed", os.environ["TRY"])
            print("to stderr", file=sys.stderr)
            logging.getLogger(__name__).info("logged")
            {}[os.environ["TRY"]]
    """
    project.experiment("x", code)
    for attempt in "ab":
        result = project.run("+exp=x", env={"TRY": attempt}, code=1)
    assert 'experiments/x.py", line 6, in main' in result.err and result.err.endswith("KeyError: 'b'\n")
    log = (project.only_run() / "run.log").read_text()
    assert all(log.count(text) == 1 for text in ("printed a", "printed b", "KeyError: 'a'", "KeyError: 'b'"))
    assert log.count("to stderr") == log.count("logged") == 2
    assert record(project.only_run())["error"]["type"] == "KeyError"


def test_a_config_can_name_its_folder_without_changing_its_identity(project):
    code = "def main(run):\n    return [run.cfg.out == f'{run.dir}/out', run.cfg.habit == str(run.dir)]"
    project.experiment("x", code, "out: ${run_dir:}/out\nhabit: ${hydra:runtime.output_dir}")
    for root in ("a", "b"):
        project.run("+exp=x", f"directory.root={root}")
    first, second = project.only_run("a"), project.only_run("b")
    assert first.name == second.name and record(first)["result"] == [True, True]
    assert str(project.dir) not in (first / "config.yaml").read_text()


def test_the_git_state_is_recorded(project):
    project.experiment("x", QUICK)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-qb", "trunk"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *command], cwd=project.dir, check=True)
    project.edit("experiments/x.py", "trained", "edited")
    project.run("+exp=x")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.dir, text=True).strip()
    assert record(project.only_run())["git"] == {"commit": commit, "branch": "trunk", "dirty": True}
    assert "edited" in (project.only_run() / "code/experiments/x.py").read_text()


def test_a_result_that_is_not_finite_is_strict_json_and_comes_back(project):
    project.experiment("x", "import torch\ndef main(run):\n    return {'a': torch.tensor(float('nan'))}")
    project.run("+exp=x")
    json.loads((project.only_run() / "run.json").read_text(), parse_constant=pytest.fail)
    assert 'result: {"a": NaN}' in project.run("+exp=x").out


@pytest.mark.slow
def test_on_a_terminal_the_bar_shows_the_means_and_a_rate_of_this_process_alone(subject):
    subject.run("+exp=subject", "length=308", "loader.num_workers=0", env={"STOP": "SIGTERM@299"}, code=143)
    spawner = "import pty, sys; pty.spawn([sys.executable, '-m', 'runner', *sys.argv[1:]])"
    shown = subject.run("+exp=subject", "length=308", command=[sys.executable, "-c", spawner], env={"PAUSE": 0.2}).out
    bars = re.findall(r"%\|.*?\| step (\d+)/308 \[.*?, +([\d.]+)step/s, loss=", shown)
    assert bars and all(int(step) > 300 and float(rate) <= 5.01 for step, rate in bars)
    assert "%|" not in (subject.only_run() / "run.log").read_text()


@pytest.mark.slow
def test_off_a_terminal_progress_is_plain_periodic_lines(subject):
    process = subject.start("+exp=subject", env={"HOLD": 3})
    wait_for(lambda: re.search(r"^step 3/12 \[.*loss=", process.text, re.MULTILINE))
    (subject.dir / "go").touch()
    assert not {"\r", "\x1b"} & set(process.wait().text)
