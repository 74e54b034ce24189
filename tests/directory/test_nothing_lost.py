"""Lost folders, killed overwrites, passing I/O errors, two hosts, and weights from elsewhere."""

import builtins
import errno
import io
import json
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from folder_storage import STORAGE
from project import assert_same_run, record, rows, start_ranks, wait_for
from releases import unpack
from safetensors.torch import save_file

import runner
from runner import Run, RunnerError
from runner.checkpoint import BestAndLatest

pytestmark = pytest.mark.slow

COUNTER = """
    import os, threading, time, torch
    from pathlib import Path

    def reach(place):
        for thread in threading.enumerate():
            if thread.name == "runner-checkpoint":
                thread.join()
        if os.environ.get("KILL") == place:
            os.kill(os.getpid(), 9)
        if os.environ.get("RAISE") == place:
            raise ValueError("asked to fail")
        if os.environ.get("HOLD") == place:
            Path("held").touch()
            while not Path("go").exists():
                time.sleep(0.02)
            return os.environ.get("THEN")

    def main(run):
        gain, model = int(os.environ.get("GAIN", 1)), torch.nn.Linear(1, 1, bias=False)
        model.weight.data.fill_(0)
        run.track(model=model)
        run.save("notes/gain.json", gain)
        run.log(score=-gain)
        reach("above")
        for step in run.steps(4):
            exec(reach(str(step)) or "")
            model.weight.data += gain
            run.log(score=model.weight)
        exec(reach("below") or "")
        return model.weight.item()
"""
COUNTER_CONFIG = "checkpoint: {every_steps: 1, monitor: score, mode: max}\ndiagnostics: {interval: 0.05}"


@pytest.fixture
def counter(project):
    project.experiment("x", COUNTER, COUNTER_CONFIG)
    project.write("late.py", "")
    return project


def held(project, *arguments, at="2", env=None, **options):
    process = project.start("+exp=x", *arguments, env={"HOLD": at} | (env or {}), **options)
    wait_for(lambda: (project.dir / "held").exists() or process.code is not None)
    assert process.code is None, process.text
    (project.dir / "held").unlink()
    return process


def let_go(project, process):
    (project.dir / "go").touch()
    return process.wait()


def contents(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def leases(folder):
    return sorted(folder.glob(".runner.lease-*"))


def lapse(folder):
    for lease in leases(folder):
        os.utime(lease, (time.time() - 600,) * 2)


def status(project):
    return runner.load_run(project.only_run()).status


ELSEWHERE = """
import fcntl, socket, sys
fcntl.flock, socket.gethostname = lambda *arguments: None, lambda: "elsewhere"
from runner.cli import main
sys.exit(main(sys.argv[1:]))
"""
ON_ANOTHER_HOST = {"command": [sys.executable, "-c", ELSEWHERE]}


@pytest.mark.parametrize(
    ("loss", "at", "then"),
    [
        ("deleted", "2", "import late; time.sleep(0.3)"),
        ("deleted", "2", "run.save('late.json', 0)"),
        ("deleted", "2", "os.kill(os.getpid(), 15)"),
        ("deleted", "2", "1 / 0"),
        ("deleted", "above", ""),
        ("moved", "below", ""),
        ("copied back", "2", ""),
    ],
)
def test_a_process_that_has_lost_its_folder_leaves_the_new_run_alone(counter, loss, at, then):
    old, runs = held(counter, at=at, env={"THEN": then}), counter.dir / "runs"
    runs.rename(counter.dir / "old")
    if loss == "deleted":
        shutil.rmtree(counter.dir / "old")
    if loss == "copied back":
        shutil.copytree(counter.dir / "old", runs, symlinks=True)
    counter.run("+exp=x", env={"GAIN": 100})
    before = contents(runs)
    result = let_go(counter, old)
    assert result.code == 1 and "has lost" in result.err and "tried again" not in result.err
    assert ("Traceback" in result.err) == (then == "1 / 0")
    assert contents(runs) == before and record(counter.only_run())["result"] == (202 if loss == "copied back" else 400)


def test_a_process_that_has_lost_its_folder_neither_makes_it_again_nor_frees_the_new_run(counter):
    old = held(counter, env={"THEN": "run.save('a/b.json', 0)"})
    (counter.dir / "runs").rename(counter.dir / "first")  # Deleting it would race with the process's own writes.
    assert let_go(counter, old).code == 1 and not (counter.dir / "runs").exists()
    (counter.dir / "go").unlink()
    old = held(counter)
    (counter.dir / "runs").rename(counter.dir / "second")
    os.kill(held(counter).pid, signal.SIGSTOP)
    assert let_go(counter, old).code == 1 and len(leases(counter.only_run())) == 1


def test_ranks_that_have_lost_their_folder_all_end(counter):
    ranks = start_ranks(counter, 2, "+exp=x", "device=cpu", "device.threads=1", env={"HOLD": 2})
    wait_for(lambda: (counter.dir / "held").exists() and list(counter.dir.glob("runs/*/*/checkpoints/step-2.pt")))
    (counter.dir / "runs").rename(counter.dir / "old")
    counter.run("+exp=x", env={"GAIN": 100})
    before = contents(counter.dir / "runs")
    first, second = (let_go(counter, rank) for rank in ranks)
    assert (first.code, second.code) == (1, 1) and "has lost" in first.err
    assert contents(counter.dir / "runs") == before


def test_a_run_with_no_launcher_stops_writing_too(tmp_path):
    with pytest.raises(RunnerError, match="has lost"), Run(tmp_path / "run") as run:
        run.track(seen=[])
        for _ in run.steps(1):
            shutil.rmtree(run.dir)
            run.dir.mkdir()
    assert not list(run.dir.iterdir())
    with Run(tmp_path / "run") as run:
        pass
    assert run.save("after.json", 1).exists()


def test_a_holder_whose_lease_was_taken_over_adds_not_even_a_row(counter):
    old = held(counter, **ON_ANOTHER_HOST)
    os.kill(old.pid, signal.SIGSTOP)
    lapse(counter.only_run())
    assert "Resuming at step 2" in counter.run("+exp=x").out
    before = contents(counter.only_run())
    os.kill(old.pid, signal.SIGCONT)
    result = let_go(counter, old)
    assert result.code == 1 and "taken over" in result.err and contents(counter.only_run()) == before


def test_two_hosts_that_both_get_flock_have_one_writer(counter):
    first = held(counter, "diagnostics.enabled=false", **ON_ANOTHER_HOST)
    assert status(counter) == "running"
    assert f"running on elsewhere, pid {first.pid}" in counter.run("+exp=x", "overwrite=true", code=2).err
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    assert "the run is free in" in counter.refused("+exp=x")
    lapse(counter.only_run())
    assert status(counter) == "died"
    assert "needs a GPU" in counter.refused("+exp=x", "device=cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "result: 4.0" in counter.run("+exp=x").out and not leases(counter.only_run())


def test_a_dead_holder_on_this_host_frees_the_run_at_once_and_leases_do_not_pile_up(counter):
    for place in ("above", "above", "1", "above", "2"):
        counter.run("+exp=x", env={"KILL": place}, code=-9)
        assert status(counter) == "died" and len(leases(counter.only_run())) == 1


@pytest.mark.parametrize("grace", [0, 60])
def test_a_stopped_run_is_free_for_any_host(counter, grace):
    process = held(counter, f"checkpoint.grace_seconds={grace}")
    os.kill(process.pid, signal.SIGTERM)
    wait_for(lambda: "stopping" in process.text)
    assert (let_go(counter, process) if grace else process.wait()).code == 143
    assert not leases(counter.only_run())


def test_a_slurm_job_is_not_refused_for_a_job_that_was_killed_on_another_node(counter):
    counter.run("+exp=x", env={"KILL": 2, "SLURM_JOB_ID": 7}, code=-9, **ON_ANOTHER_HOST)
    folder = counter.only_run()
    (lease,) = leases(folder)

    def waiting(root):
        process = counter.start("+exp=x", f"directory.root={root}", env={"SLURM_JOB_ID": 8})
        wait_for(lambda: "Waiting up to" in process.text)
        return process

    rival = waiting("runs")
    lease.touch()
    assert rival.wait().code == 2
    cancelled = waiting("runs")
    os.kill(cancelled.pid, signal.SIGTERM)
    assert cancelled.wait().code == 143
    shutil.copytree(counter.dir / "runs", counter.dir / "chained", symlinks=True)
    successor = waiting("chained")
    lapse(counter.only_run("chained"))
    assert "result: 4.0" in successor.wait().out
    lease.touch()
    requeued = counter.run("+exp=x", env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}).out
    assert "Resuming at step 2" in requeued and "Waiting" not in requeued


@pytest.mark.parametrize("linked", [False, True])
def test_an_overwrite_that_is_killed_twice_before_its_loop_replaces_nothing(counter, linked):
    counter.run("+exp=x")
    folder = counter.only_run()
    if linked:
        (folder / "checkpoints").rename(counter.dir / "disk")
        (folder / "checkpoints").symlink_to(counter.dir / "disk")
    compacted = {".manifest": None}
    before = contents(folder) | compacted, contents(folder / "checkpoints")
    for _ in range(2):
        counter.run("+exp=x", "overwrite=true", env={"KILL": "above", "GAIN": 100}, code=-9)
    (stored,) = runner.find_runs(counter.dir / "runs")
    assert (stored.dir, stored.status, stored.result, len(stored.metrics)) == (folder, "finished", 4, 5)
    assert torch.load(stored.checkpoints["best"])["model"]["weight"] == 4
    assert "finished already" in counter.run("+exp=x").out
    assert (contents(folder) | compacted, contents(folder / "checkpoints")) == before
    counter.run("+exp=x", "overwrite=true", env={"KILL": "0", "GAIN": 100}, code=-9)
    assert "result: 400.0" in counter.run("+exp=x", env={"GAIN": 100}).out
    assert not [*folder.rglob(".replaced"), *folder.rglob(".earlier-*")]


def test_an_overwrite_that_logs_above_its_loop_and_fails_replaces_nothing(counter):
    counter.run("+exp=x")
    before = counter.files()
    assert "earlier run" in counter.run("+exp=x", "overwrite=true", env={"RAISE": "above", "GAIN": 9}, code=1).err
    assert counter.files() == before


def test_resume_by_path_finds_the_run_that_another_config_was_to_overwrite(counter):
    counter.run("+exp=x", "directory=named", env={"KILL": 2}, code=-9)
    counter.run("+exp=x", "directory=named", "seed=1", "overwrite=true", env={"KILL": "above"}, code=-9)
    assert "Resuming at step 2" in counter.run("resume=runs/x").out
    assert record(counter.only_run())["params"]["seed"] == 0


KILLED_AT_A_RENAME = """
import os, sys
left = int(os.environ["RENAMES"])
def count(event, arguments):
    global left
    if event == "os.rename" and ".replaced" in str(arguments):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
from runner.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("renames", [0, 3, 9])
def test_a_kill_while_files_are_set_aside_or_put_back_loses_none(counter, renames):
    counter.run("+exp=x")
    before = contents(counter.only_run())
    killed = {"command": [sys.executable, "-c", KILLED_AT_A_RENAME], "env": {"RENAMES": renames}, "code": -9}
    counter.run("+exp=x", "overwrite=true", **killed)
    counter.run("+exp=x", "overwrite=true", env={"KILL": "above"}, code=-9)
    counter.run("+exp=x", **killed)
    assert "finished already" in counter.run("+exp=x").out
    after = contents(counter.only_run())
    assert {*after.pop(".manifest").splitlines()} <= {*before.pop(".manifest").splitlines()} and after == before
    counter.run("rm", "--status", "finished", "--yes")  # It would leave a run with a file that is not listed.


@pytest.fixture
def flaky(monkeypatch):
    """Makes the opens, reads and seeks of the files that match a pattern fail, by their number among them all."""
    monkeypatch.setattr("runner.files._PAUSES", (0, 0, 0))
    real = io.open

    def arrange(pattern, fails, code=errno.EIO):
        calls = []

        def call():
            calls.append(None)
            if fails(len(calls)):
                raise OSError(code, os.strerror(code))

        class File(io.FileIO):
            def readinto(self, buffer):
                return call() or super().readinto(buffer)

            def readall(self):
                return call() or super().readall()

            def seek(self, *arguments):
                return call() or super().seek(*arguments)

        def opened(path, mode="r", *arguments, **keywords):
            if mode == "rb" and not isinstance(path, int) and Path(path).match(pattern):
                return call() or io.BufferedReader(File(path))
            return real(path, mode, *arguments, **keywords)

        monkeypatch.setattr(builtins, "open", opened)
        monkeypatch.setattr(io, "open", opened)
        return calls

    return arrange


def train(folder, stop=None):
    with Run(folder, checkpoint=BestAndLatest(monitor="score", mode="min")) as run:
        run.track(weight=(weight := torch.zeros(1)))
        for step in run.steps(4):
            weight += 1
            run.log(score=abs(step - 1))
            if step == stop:
                run.stop()
        run.load_best()
        return weight.item()


@pytest.mark.parametrize("pattern", ["best-*.pt", "step-*.pt"])
def test_an_error_at_any_read_of_a_sound_checkpoint_changes_nothing(tmp_path, flaky, pattern, caplog):
    train(tmp_path / "stopped", stop=2)
    for number in range(1, 500):
        folder = shutil.copytree(tmp_path / "stopped", tmp_path / str(number), symlinks=True)
        calls = flaky(pattern, number.__eq__, (errno.EIO, errno.ESTALE)[number % 2])
        assert train(folder) == 2 and "damaged" not in caplog.text
        if len(calls) < number:
            break
    assert 10 < number < 499


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EMFILE, errno.EACCES])
@pytest.mark.parametrize("pattern", ["best-*.pt", "step-*.pt"])
def test_a_checkpoint_that_stays_unreadable_is_refused_and_not_set_aside(tmp_path, flaky, pattern, code):
    train(tmp_path, stop=2)
    before = contents(tmp_path)
    flaky(pattern, lambda number: True, code)
    with pytest.raises(RunnerError, match=f"cannot be read: {os.strerror(code)}"):
        train(tmp_path)
    flaky(pattern, lambda number: False)
    assert contents(tmp_path) == before and train(tmp_path) == 2


def test_records_and_rows_are_read_again_and_never_taken_for_missing(counter, flaky):
    counter.run("+exp=x")
    folder = counter.only_run()
    for number in range(1, 7):
        flaky("*.json*", number.__eq__)
        stored = runner.load_run(folder)
        assert (stored.status, len(stored.metrics)) == ("finished", 5)
    for name in ("run.json", "metrics.jsonl"):
        flaky(name, lambda number: True)
        with pytest.raises(RunnerError, match=f"{name} cannot be read"):
            _ = runner.load_run(folder).metrics


def test_a_users_storage_that_calls_a_passing_error_damage_is_asked_again(counter):
    fails_once = (
        "if os.environ.pop('FLAKY', None):\n                    raise OSError(5, 'x')\n                return torch"
    )
    counter.write("storage.py", STORAGE.replace("return torch", fails_once))
    counter.write("configs/checkpoint/storage/folders.yaml", "_target_: storage.Folders\nname: all.pt")
    counter.run("+exp=x", "checkpoint/storage=folders", env={"KILL": 3}, code=-9)
    assert "Resuming at step 3" in counter.run("+exp=x", "checkpoint/storage=folders", env={"FLAKY": 1}).out


FINETUNE = """
    import torch
    def main(run):
        model, head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        run.track(model=model, head=head)
        return [model.weight.item(), model.bias.item(), head.weight.item()]
"""


def started_from(project, source, *more):
    result = project.run("+exp=tune", f"init_from={source}", *more)
    return json.loads(result.out.rpartition("result: ")[2]), result.err


@pytest.fixture
def source(counter):
    counter.experiment("tune", FINETUNE)
    counter.run("+exp=x", "directory=named", env={"KILL": 2}, code=-9)
    (counter.dir / "runs/x/export").mkdir()
    return counter.dir / "runs/x"


WEIGHT, BIAS = {"weight": torch.full((1, 1), 7.0)}, {"bias": torch.full((1,), 8.0)}
SHARDS = {"model-00001-of-00002": WEIGHT, "model-00002-of-00002": BIAS}


@pytest.mark.parametrize(
    ("files", "index", "name"),
    [
        ({"adapter": WEIGHT | BIAS}, None, ""),
        ({"model": WEIGHT | BIAS, "other": WEIGHT}, None, "model.safetensors"),
        (SHARDS, None, ""),
        ({"a": WEIGHT, "b": BIAS, "consolidated": {"weight": torch.zeros(1, 1)}}, {"weight": "a", "bias": "b"}, ""),
        ({"model": WEIGHT | BIAS, "head": {"weight": torch.full((1, 1), 9.0)}}, None, ""),
    ],
    ids=["folder", "file", "shards", "index", "by name"],
)
def test_init_from_safetensors_inside_a_run_loads_those_weights(counter, source, files, index, name):
    for stem, tensors in files.items():
        save_file(tensors, source / f"export/{stem}.safetensors")
    if index:
        listed = {"weight_map": {key: f"{stem}.safetensors" for key, stem in index.items()}}
        (source / "export/model.safetensors.index.json").write_text(json.dumps(listed))
    weights, warned = started_from(counter, source / "export" / name)
    assert weights[:2] == [7, 8] and (weights[2] == 9) == ("head" in files) and "model has" not in warned


def test_init_from_a_folder_that_cannot_serve_is_refused_and_never_the_enclosing_run(counter, source):
    command, export = ("+exp=tune", "init_from=runs/x/export"), source / "export"
    (export / "pytorch_model.bin").touch()
    assert "pytorch_model.bin is damaged" in counter.refused(*command)
    for stem in ("teacher", "student"):
        save_file(WEIGHT, export / f"{stem}.safetensors")
    assert "It holds: student, teacher" in counter.refused(*command)
    save_file(WEIGHT, export / "model-00001-of-00002.safetensors")
    assert "model-00002-of-00002.safetensors is missing" in counter.refused(*command)
    (export / "model-00002-of-00002.safetensors").write_bytes(b"torn")
    assert "is damaged" in counter.refused(*command)
    counter.edit("experiments/tune.py", "import torch", "import sys, torch\nsys.modules['safetensors'] = None")
    assert "pip install safetensors" in counter.refused(*command)


def test_init_from_a_run_with_a_storage_of_its_own_needs_that_storage(counter):
    counter.experiment("tune", FINETUNE)
    counter.write("storage.py", STORAGE)
    counter.write("configs/checkpoint/storage/folders.yaml", "_target_: storage.Folders\nname: all.pt")
    counter.run("+exp=x", "directory=named", "checkpoint/storage=folders")
    assert "written by the storage storage.Folders" in counter.refused("+exp=tune", "init_from=runs/x")
    for path, weight in (("runs/x", 4), ("runs/x/checkpoints/step-3.pt", 3)):
        assert started_from(counter, path, "checkpoint/storage=folders")[0][0] == weight


def test_a_released_run_with_numpy_metric_names_resumes_with_its_recorded_bits(project):
    expected = unpack(project, "format-1-numpy-names")
    folder, allowed = project.only_run(), torch.serialization.get_safe_globals()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(folder / "checkpoints/latest.pt")
    assert "_runner" in runner.checkpoint.SingleFile().read(folder / "checkpoints/latest.pt")
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    result = project.run("+exp=x")
    assert "Resuming at step 5" in result.out and "damaged" not in result.err
    assert (rows(folder), record(folder)["result"]) == (expected["rows"], expected["result"])


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


class ObjectScalar:
    def __reduce__(self):
        return np.str_("a").__reduce__()[0], (np.dtype(object), pickle.dumps(Planted()))


@pytest.mark.parametrize("value", [Planted(), ObjectScalar(), np.array([Planted()])], ids=["call", "scalar", "array"])
def test_the_rescue_of_numpy_names_runs_no_pickled_code(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    torch.save({np.str_("cat"): value}, "step-1.pt")
    with pytest.raises(runner.checkpoint.DamagedError, match="pickled"):
        runner.checkpoint.SingleFile().read(Path("step-1.pt"))
    assert not Path("planted").exists()


def test_a_child_inherits_why_a_run_is_not_exact_and_a_new_start_drops_it(subject, reference):
    subject.run("+exp=subject", "loader.num_workers=0", env={"STOP": "SIGTERM@5"}, code=143)
    folder, reasons = subject.only_run(), ["meter.total changes and is not tracked."]
    (folder / "run.json").write_text(json.dumps(record(folder) | {"inexact": reasons}))
    subject.run(f"resume={folder}", "lr=0.5")
    subject.run("+exp=subject", "loader.num_workers=0")
    assert [record(each)["inexact"] for each in subject.runs()] == [reasons, reasons]
    subject.run("+exp=subject", "loader.num_workers=0", "overwrite=true")
    assert not record(folder).get("inexact")
    assert_same_run(folder, reference())
