import json
import logging
import math
import mmap
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from fake_nvml import GIB, VERSION_MISMATCH, FakeCard, FakeNvml
from hypothesis import given
from hypothesis import strategies as st
from project import record
from torch import nn
from torch.utils.data import DataLoader

from runner import RunnerError
from runner.diagnostics import (
    MemoryMonitor,
    compact_repr,
    count_parameters,
    format_bytes,
    format_number,
    is_oom,
    learning_rates,
    live_tensors,
    process_memory,
    serialized_size,
    warn_once,
)
from runner.diagnostics.failure import explain
from runner.diagnostics.hints import GrowingWorkers, SlowData
from runner.diagnostics.model import describe_model
from runner.diagnostics.sampler import Sampler

MIB = 2**20
CPU = torch.device("cpu")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def raised(function):
    with pytest.raises(Exception) as caught:
        function()
    return caught.value


def test_the_light_helpers_do_not_import_torch():
    script = """
        import sys
        from runner.diagnostics import *
        print(format_bytes(2048), format_number(1), debugger_active(), is_oom(MemoryError()))
        print(is_oom(OSError()), process_memory()["rss"] > 0, "torch" in sys.modules)
    """
    assert python("-c", textwrap.dedent(script)).stdout.split() == (
        ["2.0", "KiB", "1", "False", "True", "False", "True", "False"]
    )


@pytest.mark.parametrize(
    ("launcher", "prelude", "expected"),
    [
        ([], "import pdb", False),
        ([], "import pdb, sys; sys.settrace(lambda *event: None)", False),
        (["-m", "trace", "--count", "--no-report", "--file", "counts"], "import pdb", False),
        (["-m", "cProfile", "-o", "profile"], "import pdb", False),
        (["-m", "pdb", "-c", "continue"], "", True),
        ([], "import pdb; pdb.set_trace()", True),
    ],
)
def test_only_a_debugger_counts_as_one(tmp_path, launcher, prelude, expected):
    script = tmp_path / "script.py"
    script.write_text(
        f"from runner.diagnostics import debugger_active\n{prelude}\nprint('is', debugger_active())\npass\n"
    )
    commands = "next\nnext\ncontinue\n" if "set_trace" in prelude else "quit\ny\n"
    assert f"is {expected}" in python(*launcher, script, input=commands, cwd=tmp_path).stdout


def test_format_bytes():
    sizes = [0, 1023, 1024, 1536, MIB - 1, 5 * GIB, -2 * MIB, 2**72, None]
    expected = ["0 B", "1023 B", "1.0 KiB", "1.5 KiB", "1.0 MiB", "5.0 GiB", "-2.0 MiB", "4096.0 EiB", "-"]
    assert [format_bytes(size) for size in sizes] == expected


@given(st.floats() | st.integers(-(10**30), 10**30), st.integers(7, 14))
def test_format_number_has_a_fixed_width_and_keeps_the_value(value, width):
    text = format_number(value, width)
    assert len(text) == width
    if math.isfinite(value) and abs(value) < 1e308:
        assert float(text) == pytest.approx(value, rel=0.5 if width < 10 else 0.006, abs=0)


def test_format_number_shows_what_fits():
    values = [123456789, 1234567890, 0.5, 1 / 3, 3e-5, torch.tensor(2.5), np.float32(0.1), None]
    expected = ["123456789", "1.235e+09", "0.5", "0.333333", "3e-05", "2.5", "0.1", "-"]
    assert [format_number(value).lstrip() for value in values] == expected
    with pytest.raises(RunnerError, match="width"):
        format_number(1.0, 3)


def test_warn_once_warns_once_for_each_text(caplog, tmp_path):
    for name in "abab":
        warn_once(f"100% {tmp_path / name}")
    assert caplog.messages == [f"100% {tmp_path / name}" for name in "ab"]


def test_learning_rates_of_an_optimizer_and_of_its_state():
    layer = nn.Linear(1, 1)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "lr": torch.tensor(0.5)}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    assert learning_rates(optimizer) == learning_rates(optimizer.state_dict()) == [0.1, 0.5]
    with pytest.raises(RunnerError, match="param_groups"):
        learning_rates({"optimizer": optimizer.state_dict()})


def test_parameters_are_counted_once_and_frozen_ones_on_request():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10), nn.LazyLinear(3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert (count_parameters(model), count_parameters(model, trainable=False)) == (40, 50)
    summary = describe_model("net", model).splitlines()[0]
    assert summary == "net: 50 parameters (40 trainable), 200 B, not counting lazy layers"


def test_serialized_size_is_the_size_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)).bfloat16()
    size = serialized_size(model)
    assert not list(tmp_path.iterdir())
    with open("model.pt", "wb") as file:
        torch.save(model.state_dict(), file)
    assert size == os.path.getsize("model.pt")


def test_compact_repr_folds_layers_groups_and_parameters():
    model = nn.Module()
    model.query, model.key = nn.Tanh(), nn.Tanh()
    model.block1, model.block2 = nn.Sequential(nn.GELU()), nn.Sequential(nn.GELU())
    model.mlp = nn.Sequential(*[nn.Linear(2, 2), nn.ReLU()] * 3, nn.Linear(2, 1))
    model.scales = nn.ParameterList([torch.ones(3)] * 4 + [torch.ones(5)])
    assert compact_repr(model) == textwrap.dedent("""\
        Module(
          (query): Tanh()
          (key): Tanh()
          (block1-block2): 2 x Sequential(
            (0): GELU(approximate='none')
          )
          (mlp): Sequential(
            (0-5): 3 x [
              Linear(in_features=2, out_features=2, bias=True)
              ReLU()
            ]
            (6): Linear(in_features=2, out_features=1, bias=True)
          )
          (scales): ParameterList(
            (0-3): 4 x Parameter([3], float32)
            (4): Parameter([5], float32)
          )
        )""")


def test_the_banner_of_a_large_model_is_short_and_folds_only_true_repeats():
    deep = describe_model("model", nn.Transformer(8, 2, dim_feedforward=8, batch_first=True))
    assert len(deep.splitlines()) <= 21
    assert "(0-5): 6 x TransformerDecoderLayer(...)" in deep
    wide = describe_model("model", nn.Sequential(*(nn.Sequential(nn.Linear(1, n)) for n in range(1, 50))))
    assert len(wide.splitlines()) == 21
    assert " x " not in wide and wide.endswith("... 32 more lines")


def test_live_tensors_counts_each_storage_once_and_keeps_none_alive():
    before = live_tensors().totals["cpu"]
    weight = torch.zeros(1001, 1003, requires_grad=True)
    weight.sum().backward()
    others = [
        weight[:5],
        weight.detach(),
        torch.zeros(9, device="meta"),
        nn.LazyLinear(2),
        weakref.proxy(set()),
    ]
    small = [torch.zeros(317, dtype=torch.int16) for _ in range(5000)]
    report = live_tensors()
    size = 1001 * 1003 * 4
    found = [(t.dtype, t.nbytes) for t in report.by_device["cpu"] if t.shape == (1001, 1003)]
    assert found == [(torch.float32, size)] * 2
    assert report.totals == {"cpu": pytest.approx(before + 2 * size + len(small) * 634, abs=MIB)}
    assert ["cpu", "[317]", "int16", "5000", "3.0", "MiB"] in [row.split() for row in str(report).splitlines()]
    reference = weakref.ref(weight)
    del weight, others
    assert reference() is None


@linux
def test_process_memory_tells_private_from_shared_and_from_files(tmp_path):
    path = tmp_path / "mapped file"
    path.write_bytes(b"x" * 32 * MIB)
    script = """
        import mmap, sys
        input("ready\\n")
        private = b"x" * 64 * 2**20
        with open(sys.argv[1], "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.find(b"y")
        input("done\\n")
    """
    command = [sys.executable, "-c", textwrap.dedent(script), path]
    with (
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child,
    ):
        mapped.find(b"y")
        child.stdout.readline()
        before = process_memory(child.pid)
        child.stdin.write(b"\n")
        child.stdout.readline()
        after = process_memory(child.pid)
        child.stdin.write(b"\n")
    growth = {key: (after[key] - before[key]) / MIB for key in after}
    assert growth == pytest.approx({"rss": 96, "pss": 80, "uss": 64, "shared": 32, "shared_file": 32}, abs=3)


def test_the_monitor_follows_children_and_bears_their_exit():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        monitors = [MemoryMonitor(), MemoryMonitor([os.getpid(), child.pid])]
        assert all({os.getpid(), child.pid} <= set(monitor.sample()) for monitor in monitors)
        child.kill()
        while psutil.Process(child.pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert all(child.pid not in monitor.sample() for monitor in monitors)
    assert [line.split()[0] for line in monitors[1].table().splitlines()] == [
        "pid",
        str(os.getpid()),
        "total",
    ]
    with pytest.raises(RunnerError, match="no process"):
        process_memory(child.pid)


def test_gpus_are_read_through_nvml_and_its_failure_is_one_warning(tmp_path):
    busy = FakeCard(used=30 * GIB, utilization=87, processes={os.getpid(): 29 * GIB, 2**22 + 1: None})
    nvml = FakeNvml(tmp_path, [FakeCard(total=None, utilization=None, processes=None), FakeCard(), busy])
    script = """
        import json, pathlib, torch
        from runner.diagnostics import gpu_memory
        from runner.diagnostics.failure import explain
        from runner.diagnostics.sampler import Sampler

        sampler = Sampler(pathlib.Path("system.jsonl"), lambda: (0, 0, 0.0), torch.device("cuda:0"), 60)
        sampler.start()
        sampler.stop()
        print(json.dumps([gpu_memory(), explain(torch.OutOfMemoryError("CUDA out of memory."))]), flush=True)
        input()
        print(gpu_memory(), gpu_memory(), torch.cuda.is_initialized())
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(script)]
    env = nvml.env(CUDA_VISIBLE_DEVICES="2,0")
    with subprocess.Popen(command, env=env, cwd=tmp_path, text=True, **pipes) as child:
        (first, second), (reason, report) = json.loads(child.stdout.readline())
        uuids = nvml.uuids
        nvml.describe([], status=VERSION_MISMATCH)
        output, warnings = child.communicate("\n")

    assert (first["index"], first["uuid"], second["uuid"]) == (0, uuids[2], uuids[0])
    assert (first["total"], first["used"], first["free"]) == (40 * GIB, 30 * GIB, 10 * GIB)
    assert (first["allocated"], first["reserved"], first["peak"]) == (0, 0, 0)
    assert first["processes"] == [
        {"pid": os.getpid(), "memory": 29 * GIB},
        {"pid": 2**22 + 1, "memory": None},
    ]
    assert second["total"] is second["processes"] is None
    (row,) = read_rows(tmp_path / "system.jsonl")
    assert (row["gpu_memory"], row["gpu_utilization"]) == (30 * GIB, 87)
    assert reason == "oom"
    assert "30.0 GiB used of 40.0 GiB" in report
    assert f"pid {os.getpid()} ({psutil.Process().name()}, " in report and "29.0 GiB" in report
    assert output.split() == ["[]", "[]", "False"]
    assert warnings.count("driver does not answer") == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("MPS backend out of memory (MPS allocated: 17.9 GB)", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", False),
    ],
)
def test_is_oom_knows_the_messages_of_gpus(message, expected):
    assert is_oom(RuntimeError(message)) is expected
    assert not is_oom(KeyError(message))


class Failing:
    def __init__(self, fail):
        self.fail = fail

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.fail()
        return torch.zeros(1000)


def load(fail):
    batches = iter(DataLoader(Failing(fail), num_workers=1, multiprocessing_context="fork"))
    try:
        return list(batches)
    finally:
        batches._shutdown_workers()  # The traceback would keep the worker alive into other tests.


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_real_failed_allocations_are_recognised_wherever_they_happen(allocate):
    error = raised(lambda: allocate(2**58))
    assert is_oom(error)
    assert is_oom(raised(lambda: load(lambda: allocate(2**58))))
    wrapper = ValueError("the step failed")
    wrapper.__context__ = error
    assert not is_oom(wrapper)
    wrapper.__cause__ = error
    assert is_oom(wrapper)


@pytest.mark.parametrize("handler", ["torch's", "default"])
def test_a_killed_worker_is_put_down_to_memory(handler, monkeypatch):
    # With no handler, torch looks for dead workers only every 5 seconds.
    monkeypatch.setattr(
        torch.utils.data.dataloader._MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.2,)
    )
    load(lambda: None)  # torch installs its handler once, with its first workers.
    before = signal.getsignal(signal.SIGCHLD)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler == "default" else before)
    try:
        killed = raised(lambda: load(lambda: os.kill(os.getpid(), signal.SIGKILL)))
        exited = raised(lambda: load(lambda: os._exit(1)))
    finally:
        signal.signal(signal.SIGCHLD, before)
    reason, text = explain(killed)
    assert reason == "oom" and "Memory is the likely cause" in text
    assert explain(exited) == (None, "")


@linux
def test_a_lack_of_shared_memory_is_named():
    reason, text = explain(raised(lambda: load(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8)))))
    assert reason == "oom" and "--shm-size" in text


def test_other_errors_get_no_explanation():
    class Unprintable(RuntimeError):
        def __str__(self):
            raise TypeError

    assert explain(ValueError("out of memory")) == explain(Unprintable()) == (None, "")


def test_a_short_run_gets_a_row_even_after_a_torn_one(tmp_path):
    path = tmp_path / "system.jsonl"
    path.write_text('{"step": 1}\n{"time": 17')
    counters = iter([(100, 1000, 50.0), (110, 1320, 50.0001)])
    sampler = Sampler(path, lambda: next(counters), CPU, 3600)
    sampler.start()
    sampler.stop()
    sampler.stop()
    old, row = read_rows(path)
    assert (old["step"], row["step"]) == (1, 110)
    assert row["samples_per_second"] == pytest.approx(32 * row["steps_per_second"], rel=1e-3)
    assert row["data_wait"] == pytest.approx(min(1e-5 * row["steps_per_second"], 1), rel=1e-3)
    assert row["gpu_memory"] is row["gpu_utilization"] is None
    assert not any(thread.name == "runner-sampler" for thread in threading.enumerate())


@linux
def test_rows_cover_the_workers(tmp_path):
    path, held = tmp_path / "system.jsonl", []
    dataset = Failing(lambda: held or held.append(b"x" * 100 * MIB))
    batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))
    next(batches)
    sampler = Sampler(path, lambda: (0, 0, 0.0), CPU, 3600)
    sampler.start()
    sampler.stop()
    (row,) = read_rows(path)
    assert 100 * MIB < row["worker_private"] < row["memory"] - process_memory()["uss"]


def test_a_sampler_that_cannot_write_warns_once_and_recovers(tmp_path, caplog):
    path = tmp_path / "missing" / "system.jsonl"
    sampler = Sampler(path, lambda: (0, 0, 0.0), CPU, 0.01)
    sampler.start()
    while not caplog.messages:
        time.sleep(0.01)
    path.parent.mkdir()
    sampler.stop()
    assert len(caplog.messages) == 1 and "system.jsonl" in caplog.messages[0]
    assert read_rows(path)


def test_a_fork_waits_until_the_sampler_has_left_the_log(tmp_path):
    writing, stream = threading.Event(), threading.Lock()

    class Slow(logging.Handler):
        def emit(self, record):
            with stream:
                writing.set()
                time.sleep(0.2)

    logging.getLogger("runner").addHandler(handler := Slow())
    sampler = Sampler(tmp_path / "missing" / "system.jsonl", lambda: (0, 0, 0.0), CPU, 0.01)
    try:
        sampler.start()
        writing.wait()
        if (pid := os.fork()) == 0:
            os._exit(stream.locked())
        assert os.waitpid(pid, 0)[1] == 0
    finally:
        sampler.stop()
        logging.getLogger("runner").removeHandler(handler)


@pytest.mark.parametrize("interval", [0, -1, "often", math.nan, True])
def test_a_bad_interval_is_refused(tmp_path, interval):
    with pytest.raises(RunnerError, match=r"diagnostics\.interval"):
        Sampler(tmp_path / "system.jsonl", lambda: (0, 0, 0.0), CPU, interval)


@pytest.mark.parametrize(
    ("waits", "expected"),
    [([4, 4, 4], True), ([2] * 20, False), ([60, 0, 0], False), ([0, 5, 0, 5, 0, 5], False)],
    ids=["slow", "under half", "slow start", "single stalls"],
)
def test_only_a_sustained_wait_is_worth_a_hint(waits, expected):
    watcher = SlowData()
    hints = [watcher.observe(5.0 * row, waited) for row, waited in enumerate(np.cumsum(waits))]
    assert any(hint and "80%" in hint and "loader.num_workers" in hint for hint in hints) is expected
    assert any(hints) is expected


@pytest.mark.parametrize(
    ("mebibytes", "expected"),
    [
        (lambda row, noise: 20 + 10 * row, True),
        (lambda row, noise: 900 * (1 - 0.7**row), True),
        (lambda row, noise: row + 100 * noise, True),
        (lambda row, noise: 200 * min(row, 3), False),
        (lambda row, noise: 300 * noise, False),
        (lambda row, noise: 500 * (row > 20) + row / 50, False),
    ],
    ids=["leak", "leak that slows", "leak under noise", "start-up", "batches in flight", "one step"],
)
def test_only_steady_growth_is_worth_a_hint(mebibytes, expected):
    watcher, generator = GrowingWorkers(), random.Random(0)
    readings = [{pid: int(mebibytes(row, generator.random()) * MIB) for pid in range(4)} for row in range(300)]
    assert any("SharedList" in (watcher.observe(sizes) or "") for sizes in readings) is expected


def test_looking_draws_no_random_number():
    def states():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2))
    before = states()
    describe_model("model", model), serialized_size(model[0]), live_tensors(), MemoryMonitor().table()
    explain(MemoryError())
    assert states() == before


EXPERIMENTS = """
import os, random, signal, time
import numpy, torch
from runner.loader import SharedList


class Apply:
    def __init__(self, function, items):
        self.function, self.items = function, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


def text(path):
    return path.read_text() if path.exists() else ""


def leak(run, container=list):
    records = container(os.urandom(4000) for _ in range(40_000))
    train = run.loader("train", Apply(len, records), batch_size=500)
    for step in run.steps(7):  # Each reads 20 MB of new records, then waits until the sampler has looked.
        for _ in range(10):
            train.next()
        rows = text(run.dir / "system.jsonl")
        while text(run.dir / "system.jsonl") == rows:
            time.sleep(0.05)


def shared(run):
    leak(run, SharedList)


def slow(run):
    train = run.loader("train", Apply(lambda item: time.sleep(0.05) or item, range(100)), batch_size=4)
    for step in run.steps(1000):
        train.next()
        if "waiting for data" in text(run.dir / "run.log"):
            break


def too_large(run):
    for step in run.steps(1):
        activations = torch.empty(4099, 4099)
        activations.repeat(2**17, 2**17)


def killed(run):
    train = run.loader("train", Apply(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(8)), batch_size=1)
    for step in run.steps(1):
        train.next()


def noisy(run):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    train = run.loader("train", Apply(torch.randn, [4] * 32), batch_size=4, shuffle=True)
    run.track(model=model)
    for step in run.steps(100):
        model(train.next()).square().mean().backward()
        time.sleep(0.01)
    return [model[0].weight.grad.tolist(), torch.rand(1).item(), random.random(), numpy.random.rand()]
"""


def run_together(project, status, **commands):
    """Runs functions of `EXPERIMENTS` at once, since much of their time is waiting. Returns their folders."""
    project.write("experiments/probes.py", EXPERIMENTS)
    common = ["device=cpu", "loader.num_workers=2", "diagnostics.interval=0.1"]
    processes = [
        project.start(*common, f"name={name}", *f"entry=experiments.probes:{command}".split())
        for name, command in commands.items()
    ]
    assert [process.wait().code for process in processes] == [status] * len(processes)
    return [project.only_run(f"runs/{name}") for name in commands]


def test_a_run_that_lacks_memory_fails_with_that_reason_and_a_report(project):
    allocation, worker = run_together(project, 1, allocation="too_large", worker="killed")
    for folder in (allocation, worker):
        assert (record(folder)["status"], record(folder)["error"]["reason"]) == ("failed", "oom")
    report = " ".join((allocation / "run.log").read_text().split())
    assert "cpu [4099, 4099] float32 1 64.1 MiB" in report and "batch size" in report
    assert "Memory is the likely cause" in (worker / "run.log").read_text()


@pytest.mark.slow
def test_switching_diagnostics_off_changes_no_bit(project):
    on, off = run_together(project, 0, loud="noisy", quiet="noisy diagnostics.enabled=false")
    results = [record(folder)["result"] for folder in (on, off)]
    assert results[0] == results[1] and len(results[0]) == 4
    assert len(read_rows(on / "system.jsonl")) > 1 and not (off / "system.jsonl").exists()
    assert "model: 20 parameters, 80 B" in (on / "run.log").read_text()


@linux
@pytest.mark.slow
def test_slow_loading_and_copy_on_read_each_get_one_hint_and_shared_list_gets_none(project):
    folders = run_together(project, 0, slow="slow", leak="leak", shared="shared")
    logs = [(folder / "run.log").read_text() for folder in folders]
    assert [log.count("SharedList") for log in logs] == [0, 1, 0]
    assert logs[0].count("waiting for data") == 1
    _, leak, shared = (max(row["worker_private"] or 0 for row in read_rows(f / "system.jsonl")) for f in folders)
    assert leak - shared > 100 * MIB
