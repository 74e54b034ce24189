"""Runs on a second device, which has its own memory and generator, and a GPU's rules."""

import json

import psutil
import pytest
import toy
from project import assert_same_run, record, run_ranks, tracked, wait_for

pytestmark = pytest.mark.slow

TRAINING = """
    import os, signal, torch
    from torch import nn

    def main(run):
        data = torch.utils.data.TensorDataset(torch.randn(16, 256), torch.randn(16, 1))
        train = run.loader("train", data, 4, shuffle=True)
        layers = [nn.Linear(256, 256) for _ in range(8)]
        model = nn.Sequential(*layers, nn.Dropout(), nn.Linear(256, 1)).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        run.track(model=model, optimizer=optimizer)
        peaks, sums = {}, run.state(weights=[])
        for epoch in run.epochs(2):
            for _, (x, y) in run.enumerate(train):
                step = run.step
                peaks.setdefault("start", torch.toy.figure("peak"))
                loss = (model(x) - y).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.average(len(x), loss=loss)
                if step % 2:
                    run.log(score=-abs(step - 3))
                sums.weights.append(model[0].weight.sum().item())
                if str(step) == os.environ.get("STOP_AT"):
                    os.kill(os.getpid(), signal.SIGTERM)
        peaks["training"] = torch.toy.figure("peak")
        torch.toy.set_figure("peak", 0)
        run.load_best()
        peaks["load_best"] = torch.toy.figure("peak")
        print("peaks", *peaks.values())
        assert model[0].weight.sum().item() == sums.weights[3] != sums.weights[-1]
        assert torch.toy.figure("uses_by_other_threads") == 0
        return sorted({f"{key} {t.device}" for state in optimizer.state.values() for key, t in state.items()})
"""
BEST = "checkpoint: {monitor: score, mode: max, every_steps: 1}"


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setenv("TOY_LIBRARY", str(toy.library()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    toy.add_option(project)
    return project


def result_of(project, code, *overrides, env=None):
    project.experiment("x", code)
    done = project.run("+exp=x", "device=toy", *overrides, env=env)
    return json.loads(done.out.rpartition("result: ")[2]), done


@pytest.mark.parametrize("env", [{}, {"TOY_LACKS_FLOAT64": 1}], ids=["float64", "no float64"])
def test_a_stopped_run_ends_with_the_same_bits_and_its_best_state_in_place(project, env):
    project.experiment("x", TRAINING, BEST)
    project.run("+exp=x", "device=toy", "directory.root=unstopped", env=env)
    for step in (2, 5):
        project.run("+exp=x", "device=toy", env=env | {"STOP_AT": step}, code=143)
    assert "Resuming at epoch 1" in project.run("+exp=x", "device=toy", env=env).out
    folder = project.only_run()
    assert_same_run(folder, project.only_run("unstopped"))
    assert record(folder)["result"] == ["exp_avg toy:0", "exp_avg_sq toy:0", "step cpu"]
    assert all(tensor.is_cpu for tensor in tracked(folder / "checkpoints" / "best.pt")["model"].values())


def test_the_peak_on_resume_and_in_load_best_does_not_exceed_trainings(project):
    def peaks(*overrides):
        said = project.run("+exp=x", "device=toy", *overrides).out
        return [int(word) for word in said.rpartition("peaks")[2].split()[:3]]

    project.experiment("x", TRAINING, BEST)
    _, training, in_load_best = peaks("directory.root=unstopped")
    project.run("+exp=x", "device=toy", env={"STOP_AT": 5}, code=143)
    on_resume, after_resume, _ = peaks()
    found = {"on resume": on_resume, "after it": after_resume, "in load_best": in_load_best}
    assert {when: peak for when, peak in found.items() if peak > training} == {}, f"training took {training}"


PLACEMENT = """
    import torch

    def main(run):
        data = [{"x": torch.ones(3), "label": 0.5, "length": 3}] * 4
        batches = [run.loader(str(moves), data, 2, to_device=moves).next() for moves in (True, False)]
        return [[f"{t.device.type} {t.dtype}".replace("torch.", "") for t in batch.values()] for batch in batches]
"""


@pytest.mark.parametrize(("env", "label"), [({}, "float64"), ({"TOY_LACKS_FLOAT64": 1}, "float32")])
def test_batches_go_to_the_device_in_a_type_that_it_has_unless_told_to_stay(project, env, label):
    moved, stayed = result_of(project, PLACEMENT, env=env)[0]
    assert moved == ["toy float32", f"toy {label}", "toy int64"]
    assert stayed == ["cpu float32", "cpu float64", "cpu int64"]


DATASETS = """
    import os, torch
    from torch.utils.data import ConcatDataset, Dataset, Subset

    class Rows(Dataset):
        def __init__(self, x, device=None, weights=None):
            self.x, self.device, self.weights = x, device, weights

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index].to(self.device or self.x.device) + 1, os.getpid()

    def main(run):
        x = torch.arange(8.0)
        sets = {
            "held": Subset(ConcatDataset([Rows(x.to(run.device))]), range(8)),
            "moved": Rows(x, run.device),
            "beside": Rows(x, weights=torch.ones(3, device=run.device)),
        }
        loaders = {name: run.loader(name, data, 4) for name, data in sets.items()}
        total, forked = torch.zeros(4, device=run.device), {}
        run.track(total=total, forked=forked)
        for step in run.steps(2):
            for name, loader in loaders.items():
                values, pids = loader.next()
                total += values
                forked[name] = pids[0].item() != os.getpid()
        return [total.tolist(), forked]
"""


@pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="auto gives no workers on one CPU")
@pytest.mark.parametrize("loader", ["seeded", "plain"])
def test_auto_forks_only_for_datasets_that_leave_the_device_alone(project, loader):
    (total, forked), done = result_of(project, DATASETS, f"loader={loader}")
    assert total == [18, 24, 30, 36] and forked == {"held": False, "moved": False, "beside": True}
    assert done.err.count("goes on without workers") == 1 and "'moved'" in done.err


def test_verify_forces_no_workers_on_a_dataset_that_cannot_have_them(project):
    code = DATASETS.replace("os.getpid()", "0").replace("data, 4)", "data, 4, **spawned.get(name, {}))")
    spawned = (
        '{"beside": dict(multiprocessing_context="spawn", collate_fn=lambda b: torch.utils.data.default_collate(b))}'
    )
    project.experiment("x", f"{code}\n    spawned = {spawned}")
    assert "Exact: " in project.run("verify", "+exp=x", "device=toy").out


@pytest.mark.parametrize("name", ["foo", "gan"])
def test_a_bundled_experiment_verifies(project, name):
    assert "Exact: " in project.run("verify", f"+exp={name}", "device=toy", "--steps=2").out


PROGRESS = """
    import time, torch
    from runner.observers import progress

    progress._LINE_SECONDS = 0

    def main(run):
        loss = torch.tensor(0.625, device=run.device)
        shown = lambda: (run.dir / "run.log").read_text()
        torch.toy.set_figure("busy", 1)
        for step in run.steps(10_000):
            if step <= 8:  # The first boundaries may look at the state.
                waits = torch.toy.figure("waits")
            run.average(loss=loss)
            if torch.toy.figure("busy") and shown().count("/10000") >= 2:
                assert "loss=" not in shown(), "it was read before the device had got there"
                torch.toy.set_figure("busy", 0)
            if "loss=0.625" in shown():
                waits = torch.toy.figure("waits") - waits
                break
            time.sleep(0.01)
        return [step < 9_999, waits, torch.toy.figure("uses_by_other_threads")]
"""


def test_progress_shows_means_without_a_wait_or_a_read_from_another_thread(project):
    assert result_of(project, PROGRESS, "checkpoint=none")[0] == [True, 0, 0]


KERNELS = """
    import torch
    from torch.nn import functional as F

    def main(run):
        x = torch.randn(1, 3, 4, 4).to(run.device).requires_grad_()
        target = torch.zeros(1, 2, 2, dtype=torch.long, device=run.device)
        pooled = F.adaptive_avg_pool2d(x, 2)
        loss = F.cross_entropy(pooled, target)
        loss.backward()
"""


def test_a_kernel_that_has_no_stand_in_is_named_with_its_line(project):
    project.experiment("x", KERNELS)
    warned = project.run("+exp=x", "device=toy", "seeding=warn").err
    assert warned.count("is not deterministic") == 2
    assert "x.py, line 8: loss = F.cross_entropy" in project.run("+exp=x", "device=toy", code=1).err
    project.edit("experiments/x.py", "target)", 'target, reduction="none").mean()')
    said = project.run("+exp=x", "device=toy", code=1).err
    assert "x.py, line 9: loss.backward()" in said and "backward pass" in said


DEFAULT_DEVICE = """
    import os, signal, torch
    from torch.utils import data

    class Noisy(data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return (torch.randn if os.environ["NOISE"] == "1" else torch.zeros)(4) + index

    class Stream(data.IterableDataset):
        def __iter__(self):
            for index in range(8):
                assert torch.ones(1).is_cpu
                yield Noisy()[index]

    class Sampler(data.RandomSampler):
        def __iter__(self):
            assert torch.ones(1).is_cpu
            return super().__iter__()

    def main(run):
        torch.set_default_device(run.device)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, foreach=False)
        loaders = [
            run.loader("shuffled", Noisy(), 2, True, num_workers=int(os.environ.get("WORKERS", 0))),
            run.loader("sampled", Noisy(), 2, sampler=Sampler(range(8)), num_workers=0),
            run.loader("stream", Stream(), 2),
        ]
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(6):
            loss = sum(model(loader.next() + torch.ones(4)).square().mean() for loader in loaders)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.average(loss=loss)
            run.log(score=-abs(step - 3))
            if str(step) == os.environ.get("STOP_AT"):
                os.kill(os.getpid(), signal.SIGTERM)
        run.load_best()
"""


@pytest.mark.parametrize(("loader", "workers"), [("seeded", 1), ("plain", 0)])
def test_a_default_device_leaves_loading_and_saving_on_the_cpu(project, monkeypatch, loader, workers):
    monkeypatch.setenv("NOISE", str(int(loader == "seeded")))
    project.experiment("x", DEFAULT_DEVICE, BEST)
    command = "+exp=x", "device=toy", f"loader={loader}"
    project.run(*command, "directory.root=unstopped")
    project.run(*command, env={"STOP_AT": 2, "WORKERS": workers}, code=143)
    project.run(*command)
    assert_same_run(project.only_run(), project.only_run("unstopped"))


ALIASES = """
    import os, torch

    def main(run):
        model = torch.nn.Linear(4, 1).to(run.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        def update():
            model(torch.randn(6, 4).to(run.device)).square().mean().backward()
            optimizer.step()
        if run.cfg.warm:
            update()
        s = run.state(held=None)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(5):
            update()
            s.held = s.held or [model.weight.grad, model.bias.grad, optimizer.state[model.weight]["momentum_buffer"]]
            for each in s.held:
                each.mul_(0.5)
            if str(step) == os.environ.get("STOP_AT"):
                run.stop()
"""


@pytest.mark.parametrize(("device", "warm"), [("toy", True), ("toy", False), ("cpu", True)])
def test_a_gradient_or_a_moment_that_the_loop_has_kept_is_still_the_one_in_use(project, device, warm):
    project.experiment("x", ALIASES, f"warm: {warm}")
    project.run("+exp=x", f"device={device}", "directory.root=unstopped")
    project.run("+exp=x", f"device={device}", env={"STOP_AT": 2}, code=75)
    project.run("+exp=x", f"device={device}")
    assert_same_run(project.only_run(), project.only_run("unstopped"))


WHERE = """
    import os, pathlib, time, torch

    def main(run):
        with open("models", "a") as file:
            print(os.environ["TOY_MODELS"][run.device.index] if run.device.type == "toy" else "cpu", file=file)
        total = torch.zeros(1, device=run.device)
        run.track(total=total)
        for step in run.steps(2):
            total += 1
            while "HOLD" in os.environ and not os.path.exists("go"):
                time.sleep(0.02)
            if "STOP" in os.environ:
                run.stop()
"""


@pytest.fixture
def vendor(project, tmp_path):
    """Options for a fresh process on a machine where the backend is installed."""
    (project.dir / "toy_backend.py").unlink()
    project.experiment("x", WHERE)
    env = toy.installed(tmp_path) | {"TOY_DEVICES": 3, "TOY_MODELS": "AAA"}
    return lambda **more: {"env": env | more, "fresh": True}


def models(project):
    return (project.dir / "models").read_text().split()


def test_auto_takes_an_accelerator_and_a_resume_its_recorded_model(project, vendor):
    project.run("+exp=x", **vendor(TOY_MODELS="BAA", STOP=1), code=None)
    done = project.run("+exp=x", **vendor(TOY_MODELS="AAB"))
    assert "toy:2 (Toy B" in done.out and "have changed" not in done.text
    assert record(project.only_run())["hardware"]["model"] == "Toy B"


def test_a_run_that_began_on_the_cpu_stays_there(project, vendor):
    project.run("+exp=x", env={"STOP": 1}, code=None)
    assert "where the run began" in project.run("+exp=x", **vendor()).out
    assert models(project) == ["cpu", "cpu"]


def test_verify_stays_on_one_model(project, vendor):
    # The second process and all after it find another model first.
    swap = 'import os\nif os.path.exists("models"):\n    os.environ["TOY_MODELS"] = "AAB"\n'
    project.write("own.py", swap + "from runner.seeding import Exact")
    assert "Exact: " in project.run("verify", "+exp=x", "seeding._target_=own.Exact", **vendor(TOY_MODELS="BAA")).out
    assert set(models(project)) == {"B"} and len(models(project)) > 3


def test_a_sweep_runs_a_job_on_each_device(project, vendor):
    process = project.start("-m", "+exp=x", "seed=range(4)", **vendor(TOY_MODELS="ABC", HOLD=1))
    wait_for(lambda: (project.dir / "models").exists() and len(models(project)) >= 3)
    assert sorted(models(project)) == ["A", "B", "C"] and len(psutil.Process(process.pid).children()) == 3
    project.write("go", "")
    assert process.wait().code == 0


def test_ranks_take_the_cpu_with_a_warning_when_the_device_cannot_sum_across_them(project):
    project.experiment("x", WHERE)
    first, _ = run_ranks(project, 2, "+exp=x", "device=toy")
    assert "cannot sum toy tensors across ranks" in first.err and models(project) == ["cpu", "cpu"]
