import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from fake_nvml import FakeCard, FakeNvml
from project import assert_same_run, is_alive, record, wait_for

JOBS = """
    import os, pathlib, time, torch
    from helper import VALUE

    def main(run):
        with open("started", "a") as file:
            print(run.cfg.job, file=file)
        state = run.state(total=0)
        for step in run.steps(4):
            state.total += VALUE * run.cfg.scale
            run.log(total=state.total)
            if os.environ.get("HOLD") in (str(run.cfg.job), "all") and step == 1:
                pathlib.Path(f"held-{run.cfg.job}").touch()
                while not os.path.exists("go"):
                    time.sleep(0.02)
        if run.cfg.job == -1:
            raise ValueError("a bad point")
        if run.cfg.job == -2:
            os.kill(os.getpid(), 9)
        if run.cfg.job == -3:
            torch.empty(2**50)
        return state.total
"""
ONE_AT_A_TIME = "hydra.launcher.n_jobs=1"


@pytest.fixture
def jobs(project):
    project.experiment("x", JOBS, "job: 0\nscale: 1")
    project.write("helper.py", "VALUE = 1")
    return project


def started(project):
    path = project.dir / "started"
    numbers = [int(line) for line in path.read_text().split()] if path.exists() else []
    path.unlink(missing_ok=True)
    return numbers


def statuses(project):
    return {record(folder)["params"]["job"]: record(folder)["status"] for folder in project.runs()}


def test_a_grid_gives_four_runs_and_repeating_it_trains_nothing(project):
    command = ["+exp=foo", "-m", "lr=1e-3,1e-2", "seed=0,1", "epochs=2"]
    first = project.run(*command).out
    assert len(project.runs()) == 4 and re.search(r"^result +lr +seed +status", first, re.MULTILINE)
    assert re.search(r"^0\.\d+ +0\.01 +1 +finished", first, re.MULTILINE) and "parameters" not in first
    before = project.files()
    assert "4 finished (4 had finished before)" in project.run(*command).out
    assert project.files() == before


def test_a_stopped_sweep_skips_resumes_and_adds(jobs):
    process = jobs.start("-m", "+exp=x", "job=range(1,7)", ONE_AT_A_TIME, env={"HOLD": 3})
    wait_for((jobs.dir / "held-3").exists)
    os.kill(process.pid, signal.SIGTERM)
    wait_for(lambda: "stopping" in (jobs.runs()[2] / "run.log").read_text())
    (jobs.dir / "go").touch()
    assert process.wait().code == 143 and started(jobs) == [1, 2, 3]
    jobs.run("-m", "+exp=x", "job=range(1,7)", ONE_AT_A_TIME)
    assert started(jobs) == [3, 4, 5, 6] and "Resuming at step 2" in (jobs.runs()[2] / "run.log").read_text()
    jobs.run("-m", "+exp=x", "job=range(1,8)")
    assert started(jobs) == [7] and [record(folder)["result"] for folder in jobs.runs()] == [4] * 7


def test_ctrl_c_saves_every_running_job(jobs):
    process = jobs.start("-m", "+exp=x", "job=1,2,3", "hydra.launcher.n_jobs=2", env={"HOLD": "all"})
    wait_for(lambda: len(list(jobs.dir.glob("held-*"))) == 2)
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: all("stopping" in (folder / "run.log").read_text() for folder in jobs.runs()))
    (jobs.dir / "go").touch()
    assert process.wait().code == 130 and "2 stopped, 1 not started" in process.text and "Traceback" not in process.text
    assert [(record(folder)["status"], record(folder)["step"]) for folder in jobs.runs()] == [("stopped", 2)] * 2


def test_jobs_save_and_end_when_their_launcher_is_killed(jobs):
    process = jobs.start("-m", "+exp=x", "job=1,2", ONE_AT_A_TIME, env={"HOLD": 1})
    wait_for((jobs.dir / "held-1").exists)
    (child,) = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: "stopping" in (jobs.only_run() / "run.log").read_text())
    (jobs.dir / "go").touch()
    wait_for(lambda: not is_alive(child))
    assert statuses(jobs) == {1: "stopped"}


def test_jobs_that_raise_die_or_run_out_of_memory_do_not_stop_the_rest(jobs):
    result = jobs.run("-m", "+exp=x", "job=-1,-2,-3,1,2", "hydra.sweeper.max_batch_size=2", code=1)
    assert "2 failed, 1 died, 2 finished" in result.out and "Traceback" not in result.text
    logs = [(folder / "run.log").read_text() for folder in jobs.runs()]
    assert "ValueError: a bad point" in logs[0] and "killed by SIGKILL" in logs[1] and "memory" in logs[2]
    assert all(cause in result.err for cause in ("a bad point", "SIGKILL", "out of memory"))


def test_fail_fast_starts_no_more(jobs):
    jobs.run("-m", "+exp=x", "job=1,-1,2", ONE_AT_A_TIME, "hydra.launcher.fail_fast=true", code=1)
    assert statuses(jobs) == {1: "finished", -1: "failed"}


def test_a_job_sees_nothing_of_the_one_before(project):
    code = """
        import builtins, os, torch
        def main(run):
            seen = [hasattr(builtins, "leak"), "LEAK" in os.environ, str(torch.get_default_dtype())]
            builtins.leak, os.environ["LEAK"] = torch.ones(9), "1"
            torch.set_default_dtype(torch.float64)
            os.system("echo from a subprocess")
            return seen
    """
    project.experiment("x", code)
    assert "subprocess" not in project.run("-m", "+exp=x", "seed=0,1", ONE_AT_A_TIME).text
    assert [record(folder)["result"] for folder in project.runs()] == [[False, False, "torch.float32"]] * 2
    assert all("from a subprocess" in (folder / "run.log").read_text() for folder in project.runs())


@pytest.mark.parametrize(
    "launcher",
    [[ONE_AT_A_TIME], ["hydra/launcher=basic"], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]],
    ids=["local", "basic", "joblib"],
)
@pytest.mark.slow
def test_waiting_jobs_run_the_code_and_config_that_were_submitted(jobs, launcher):
    process = jobs.start("-m", "+exp=x", "job=1,2,3", *launcher, env={"HOLD": "all"}, fresh="joblib" in launcher[0])
    wait_for((jobs.dir / "held-1").exists)
    jobs.edit("helper.py", "1", "2")
    jobs.edit("configs/exp/x.yaml", "scale: 1", "scale: 5")
    (jobs.dir / "go").touch()
    assert process.wait().code == 0, process.text
    assert [record(folder)["result"] for folder in jobs.runs()] == [4] * 3
    assert (jobs.runs()[2] / "code/helper.py").read_text() == "VALUE = 1"
    assert not list(jobs.dir.glob("runs/.sweeps/*"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_job_has_the_bits_of_the_same_run_alone(subject, reference, method):
    options = ["device.threads=1", "loader.num_workers=1", f"hydra.launcher.start_method={method}"]
    subject.run("-m", "+exp=subject", "seed=0,1", *options, fresh=method == "spawn")
    for seed, folder in enumerate(subject.runs()):
        assert_same_run(folder, reference(f"seed={seed}", "device.threads=1"))


@pytest.mark.slow
def test_two_launchers_on_one_folder_split_the_work(jobs):
    command = ["-m", "+exp=x", "job=range(6)", ONE_AT_A_TIME]
    processes = [jobs.start(*command, env={"HOLD": "all"}) for _ in range(2)]
    wait_for(lambda: len(list(jobs.dir.glob("held-*"))) == 2)
    (jobs.dir / "go").touch()
    assert all(process.wait().code == 0 and "6 finished" in process.text for process in processes)
    assert sorted(started(jobs)) == list(range(6))


@pytest.mark.slow
def test_by_default_there_is_a_job_for_each_card_and_the_cpus_are_divided(jobs, tmp_path):
    cards = FakeNvml(tmp_path, [FakeCard() for _ in range(3)])
    process = jobs.start("-m", "+exp=x", "job=range(4)", env=cards.env(HOLD="all"), fresh=True)
    wait_for(lambda: len(list(jobs.dir.glob("held-*"))) == 3)
    assert len(psutil.Process(process.pid).children()) == 3
    (jobs.dir / "go").touch()
    assert process.wait().code == 0
    assert record(jobs.runs()[0])["hardware"]["threads"] <= max(len(os.sched_getaffinity(0)) // 3, 1)


@pytest.mark.slow
def test_a_sweep_over_groups_and_over_children_of_a_run(project):
    project.run("-m", "+exp=digits", "epochs=1", "optimizer=adamw,sgd", "optimizer.weight_decay=0.5")
    params = [record(folder)["params"] for folder in project.runs()]
    assert [(each["optimizer._target_"], each["optimizer.weight_decay"]) for each in params] == [
        ("torch.optim.AdamW", 0.5),
        ("torch.optim.SGD", 0.5),
    ]
    project.run("-m", f"resume={project.runs()[0]}", "epochs=2,3", "directory.root=children")
    assert [record(folder)["parent"]["step"] for folder in project.runs("children")] == [38, 38]


@pytest.mark.slow
def test_on_a_terminal_there_is_one_live_display(jobs):
    spawner = "import pty, sys; pty.spawn([sys.executable, '-m', 'runner', *sys.argv[1:]])"
    process = jobs.start(
        "-m", "+exp=x", "job=1,2", ONE_AT_A_TIME, command=[sys.executable, "-c", spawner], env={"HOLD": 1}
    )
    wait_for(lambda: re.search(r"(?s)1 running, 1 waiting.*#0 job=1 .*step [01]/4.*total=2", process.text))
    (jobs.dir / "go").touch()
    assert "2 finished" in process.wait().out


def listed(project, *words):
    return {run["params"]["job"]: run["status"] for run in json.loads(project.run("ls", "--json", *words).out)}


@pytest.mark.parametrize("directory", ["hashed", "timestamped"])
def test_jobs_that_wait_are_queued_and_can_be_cancelled_and_a_pipe_gets_metrics(jobs, directory):
    jobs.run("+exp=x", "job=4")
    sweep = jobs.start("-m", "+exp=x", "job=1,2,3,4", f"directory={directory}", ONE_AT_A_TIME, env={"HOLD": "all"})
    watch = jobs.start("watch", "runs/x")
    wait_for(lambda: re.search(r"#0 job=1: running, step [01]/4.* cpu, total=2\n", sweep.text))
    wait_for(lambda: "job=3: queued\n" in watch.text and re.search("job=1: running.*total=2", watch.text))
    is_repeated = directory == "timestamped"
    assert listed(jobs) == {1: "running", 2: "queued", 3: "queued", 4: "queued" if is_repeated else "finished"}
    assert "it is queued" in jobs.run("rm", "--status", "queued", "--yes", code=1).err

    assert jobs.run("stop", "--status", "queued", "--where", "job!=3").out.count("cancelled") == 1 + is_repeated
    assert listed(jobs, "--status", "queued") == {3: "queued"}
    (jobs.dir / "go").touch()
    assert sweep.wait().code and "not started" in sweep.text and started(jobs) == [4, 1, 3]
    wait_for(lambda: "job=3: finished, step 4/4, result: 4" in watch.text)
    assert set(listed(jobs).values()) == {"finished"} and not list(jobs.dir.glob("runs/x/.runner*"))


def test_a_killed_sweep_leaves_nothing_queued_and_stop_ends_a_whole_one(jobs):
    def start():
        process = jobs.start("-m", "+exp=x", "job=1,2", ONE_AT_A_TIME, "checkpoint.grace_seconds=0.1", env={"HOLD": 1})
        wait_for((jobs.dir / "held-1").exists)
        (jobs.dir / "held-1").unlink()
        wait_for(lambda: listed(jobs) == {1: "running", 2: "queued"})
        return process

    os.killpg((sweep := start()).pid, signal.SIGKILL)
    sweep.wait()
    wait_for(lambda: listed(jobs).keys() == {1} and listed(jobs)[1] != "running")
    sweep = start()
    jobs.run("stop", "runs/x")
    assert sweep.wait().code and started(jobs) == [1, 1]
    assert listed(jobs) == {1: "stopped"} and not list(jobs.dir.glob("runs/x/.runner*"))


# Counts devices as the driver does: only once it has been started.
DRIVER = "int on; int cuInit(int flags) { on = 1; return 0; } int cuDeviceGetCount(int *n) { return on ? 0 : 3; }"
LAUNCHER = """
import ctypes, sys
from runner.cli import main
driver, sys.forked = ctypes.CDLL("./libcuda.so.1"), True
if sys.argv.pop(1) == "started":
    driver.cuInit(0)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
@pytest.mark.parametrize(("driver", "forked"), [("loaded", True), ("started", False)])
def test_jobs_are_spawned_once_the_launcher_has_started_the_cuda_driver(project, driver, forked):
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(build, input=DRIVER, text=True, cwd=project.dir, check=True)
    project.experiment("x", "import sys\ndef main(run):\n    return hasattr(sys, 'forked')")
    project.run(driver, "-m", "+exp=x", "device=cpu", command=[sys.executable, "-c", LAUNCHER])
    assert record(project.only_run())["result"] is forked


ROCM = """
import sys, types, torch
from runner.cli import main
torch.backends.cuda.is_built = torch.cuda.is_available = lambda: True
torch.cuda.init, torch.cuda.device_count = lambda: None, lambda: 3
torch.cuda.get_device_properties = lambda i: types.SimpleNamespace(uuid=i, name="Instinct", total_memory=1)
sys.exit(main(sys.argv[1:]))
"""
MAC = "import sys, torch\nfrom runner.cli import main\ntorch.backends.mps.is_available = lambda: True\n"
MAC += "torch.accelerator.current_accelerator = lambda: torch.device('mps')\nsys.exit(main(sys.argv[1:]))"


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "count"), [(ROCM, 3), (MAC, 1)], ids=["rocm", "mps"])
def test_there_is_a_job_for_each_device_that_nvml_does_not_know(jobs, machine, count):
    jobs.write("own.py", "from runner.device import Cpu")  # The jobs cannot compute on a stand-in.
    command = ["-m", "+exp=x", "job=range(4)", "device._target_=own.Cpu"]
    process = jobs.start(*command, env={"HOLD": "all"}, command=[sys.executable, "-c", machine])
    wait_for(lambda: len(list(jobs.dir.glob("held-*"))) >= count)
    assert len(psutil.Process(process.pid).children()) == count
    (jobs.dir / "go").touch()
    assert process.wait().code == 0


STAGES = """
    import os, pathlib, time, torch

    def main(run):
        run.track(model=(model := torch.nn.Linear(1, 1)))
        first = model.weight.item()
        for _ in run.steps(1):
            model.weight.data += 1
            while "HOLD" in os.environ and not pathlib.Path("held").touch() and not os.path.exists("go"):
                time.sleep(0.02)
        return [first, model.weight.item()]
"""


@pytest.fixture
def stages(project):
    project.experiment("pretrain", STAGES)
    project.experiment("finetune", STAGES, "init_from: runs/pretrain/*seed=${seed}-*")
    return project


def test_a_job_waits_for_the_job_that_its_init_from_names(stages):
    stages.run("-m", "+exp=finetune,pretrain", "seed=0,1", "hydra.launcher.n_jobs=2")
    first, second, *sources = results(stages)
    assert [first[0], second[0]] == [each[1] for each in sources] and first != second


@pytest.mark.slow
def test_it_waits_for_a_run_of_another_command_too_and_not_for_ever_for_a_circle(stages):
    source = stages.start("+exp=pretrain", env={"HOLD": 1})
    wait_for((stages.dir / "held").exists)
    sweep = stages.start("-m", "+exp=finetune")
    wait_for(lambda: "which is running" in sweep.text)
    (stages.dir / "go").touch()
    assert source.wait().code == sweep.wait().code == 0 and results(stages)[0][0] == results(stages)[1][1]
    for name, other in ("ab", "ba"):
        stages.experiment(name, STAGES, f"init_from: {other}")
    assert "2 refused" in stages.run("-m", "+exp=a,b", code=2).out


@pytest.mark.slow
def test_it_takes_no_earlier_weights_when_the_job_that_was_to_replace_them_fails(stages):
    stages.run("+exp=pretrain")
    stages.write("experiments/pretrain.py", "def main(run):\n    raise ValueError")
    assert "1 failed, 1 refused" in stages.run("-m", "+exp=pretrain,finetune", "overwrite=true", code=1).out


def results(project):
    return [record(folder)["result"] for folder in project.runs()]


def test_a_sweep_freezes_code_that_is_too_large_for_a_snapshot(project):
    code = """
        import pathlib
        from helper import VALUE
        def main(run):
            pathlib.Path("helper.py").write_text("VALUE = 2")
            return VALUE
    """
    project.experiment("x", code)
    project.write("helper.py", "VALUE = 1")
    os.truncate(project.write("large.py", ""), 21 * 2**20)
    project.run("-m", "+exp=x", "seed=0,1", "snapshot=none", ONE_AT_A_TIME)
    assert results(project) == [1, 1]


def test_a_jobs_config_keeps_nothing_of_the_job_before(project):
    source = "def main(run):\n    return repr([run.cfg.part, run.cfg.more])"
    project.experiment("parts", source, "part: {a: 1}")
    project.run("-m", "+exp=parts", "+more=1,[2],x", "part=null,3,{a:2}")
    wanted = [repr([part, more]) for part in (None, 3, {"a": 2}) for more in (1, [2], "x")]
    assert sorted(record(folder)["result"] for folder in project.runs()) == sorted(wanted)


def test_a_job_that_has_become_nan_is_marked_in_the_sweeps_own_output(project):
    project.experiment(
        "x", "def main(run):\n    for _ in run.steps(2):\n        run.log(loss=float(run.cfg.loss))", "loss: x"
    )
    shown = project.run("-m", "+exp=x", "loss=nan,1").out
    assert "#0 loss=nan: finished!" in shown and re.search(r"nan +finished! .*\n.*1 +finished  .*\n! A value", shown)
