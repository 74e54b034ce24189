"""The `device` group and `python -m runner gpus`, through the real binding over a fake NVML library."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_nvml import DRIVER_NOT_LOADED, EXCLUSIVE, GIB, MPS_SERVER, PROHIBITED, VERSION_MISMATCH, FakeCard, FakeNvml
from hydra.utils import instantiate
from omegaconf import OmegaConf
from project import ROOT, record

from runner import RunnerError
from runner.device import Auto, Cpu, Cuda, Mps, available_cpus, cpus, nvml, parse_device

CONFIGS = ROOT / "configs" / "device"
without_driver = pytest.mark.skipif(
    Path("/proc/driver/nvidia").exists() or torch.backends.mps.is_available(), reason="this machine has a GPU"
)

# Says "ready", waits for a line, prints its card, and holds the claim until its input ends.
HOLDER = """
import json, os, sys
import pynvml
from runner.device import reserve_gpu
{before}
print("ready", flush=True)
input()
with reserve_gpu(**json.loads(sys.argv[1])) as gpu:
    {inside}
    print(gpu.uuid, flush=True)
    sys.stdin.read()
"""

# CPU torch counts no cards, so these stand in for its CUDA calls. argv[1] lists the UUIDs in CUDA's order.
CUDA_TORCH = """
import sys, types, torch
from runner.device import *
order, current = sys.argv[1].split(","), []
torch.backends.cuda.is_built = torch.cuda.is_available = lambda: True
torch.cuda.init, torch.cuda.device_count, torch.cuda.set_device = lambda: None, order.__len__, current.append
torch.cuda.get_device_properties = lambda i: types.SimpleNamespace(uuid=order[i][4:], name="", total_memory=1)
"""


@pytest.fixture
def machine(tmp_path):
    return FakeNvml(tmp_path, [FakeCard() for _ in range(4)])


@pytest.fixture
def start(machine):
    children = []

    def start(before="", inside="", env=None, go=True, **keys):
        child = subprocess.Popen(
            [sys.executable, "-c", HOLDER.format(before=before, inside=inside), json.dumps(keys)],
            env=machine.env(**env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            bufsize=1,
        )
        children.append(child)
        if go:
            release([child])
        return child

    yield start
    for child in children:
        child.kill()
        child.communicate()


def line(child):
    return child.stdout.readline().strip()


def release(children):
    assert [line(child) for child in children] == ["ready"] * len(children)
    for child in children:
        child.stdin.write("\n")


def python(machine, *arguments, status=0, **env):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=machine.env(**env), capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout.strip()


def reserve(machine, keys="", status=0, **env):
    code = f"from runner.device import reserve_gpu\nwith reserve_gpu({keys}) as gpu: print(gpu.uuid)"
    return python(machine, "-c", code, status=status, **env)


def listing(machine, **env):
    return json.loads(python(machine, "-m", "runner", "gpus", "--json", **env))


def claims(machine, **env):
    return [[claim["pid"] for claim in card["claims"]] for card in listing(machine, **env)]


def test_four_jobs_started_together_get_a_card_each_and_a_killed_one_frees_it(machine, start):
    jobs = [start(go=False) for _ in range(4)]
    release(jobs)
    taken = [line(job) for job in jobs]
    assert sorted(taken) == sorted(machine.uuids)
    jobs[2].kill()
    jobs[2].wait()
    assert reserve(machine) == taken[2]
    assert list(machine.claims.iterdir()) == []


BEFORE_CLAIMING = """
import fcntl, os, signal, time
call = fcntl.fcntl
fcntl.fcntl = lambda file, command, *rest: (command == fcntl.F_OFD_SETLK and {}, call(file, command, *rest))[1]
"""


def test_jobs_share_evenly_when_every_card_is_claimed(machine, start):
    # A pause between counting and claiming, in which unordered starters would all count the same.
    slow = BEFORE_CLAIMING.format("time.sleep(0.02)")
    jobs = [start(go=False, before=slow) for _ in range(12)]
    release(jobs)
    assert Counter(line(job) for job in jobs) == dict.fromkeys(machine.uuids, 3)


def test_claims_in_one_process_count_and_end_with_their_block(machine):
    code = """
from runner.device import reserve_gpu
with reserve_gpu([0, 1]) as a, reserve_gpu(0), reserve_gpu(1):
    with reserve_gpu([0, 1]) as b: pass
    with reserve_gpu([0, 1]) as c, reserve_gpu([0, 1]) as d: print(a.index, b.index, c.index, d.index)
"""
    assert python(machine, "-c", code) == "0 1 1 0"


def test_a_forked_worker_does_not_keep_the_claim_alive(machine, start):
    job = start(inside="if os.fork(): sys.stdin.read()")  # The worker is the one that prints.
    assert line(job) == machine.uuids[0]
    assert claims(machine) == [[job.pid], [], [], []]
    job.kill()
    job.wait()
    assert claims(machine) == [[], [], [], []]


@pytest.mark.slow
def test_a_job_suspended_while_choosing_does_not_block_others(machine, start):
    job = start(before=BEFORE_CLAIMING.format("os.kill(os.getpid(), signal.SIGSTOP)"))
    assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
    assert line(start()) == machine.uuids[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
@pytest.mark.parametrize("subfolder", ["", "made/by/the/first"])
def test_claims_hold_across_users_whatever_their_umask(machine, start, subfolder):
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        Path(shared).chmod(0o1777)
        cards = Path(shared, "cards")
        cards.write_bytes((machine.folder / "cards").read_bytes())
        cards.chmod(0o644)
        env = {"RUNNER_CLAIMS_DIR": f"{shared}/{subfolder}", "FAKE_NVML_CARDS": str(cards)}
        become = "pynvml.nvmlInit(); os.umask(0o077); os.setgid({0}); os.setuid({0})"
        taken = [line(start(before=become.format(user), env=env)) for user in (60001, 60002, 60003)]
    assert taken == machine.uuids[:3]


def test_an_unusable_claims_folder_is_named(machine, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be kept in RUNNER_CLAIMS_DIR" in reserve(machine, status=1, RUNNER_CLAIMS_DIR=str(tmp_path / "file"))


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([FakeCard(used=30 * GIB), FakeCard(used=2 * GIB), FakeCard(used=9 * GIB)], 1),
        ([FakeCard(utilization=90), FakeCard(used=GIB // 10, utilization=3)], 1),
        ([FakeCard(mode=PROHIBITED), FakeCard(mode=EXCLUSIVE, processes={1: 1}), FakeCard(used=9 * GIB)], 2),
        ([FakeCard(lost=True), FakeCard(total=None, utilization=None, processes=None)], 1),
    ],
)
def test_the_least_loaded_usable_card_is_taken(machine, cards, expected):
    machine.describe(cards)
    assert reserve(machine) == machine.uuids[expected]


def test_a_claim_outweighs_free_memory(machine, start):
    machine.describe([FakeCard(used=30 * GIB), FakeCard()])
    assert [line(start()) for _ in range(3)] == [machine.uuids[index] for index in (1, 0, 1)]


def test_visible_devices_are_read_as_torch_reads_them(machine):
    a, b, c, d, mig = uuids = ["GPU-aa11", "GPU-aa22", "GPU-cc33", "GPU-dd44", "MIG-ee55"]
    machine.describe([FakeCard(uuid) for uuid in uuids])
    expected = {
        "3,1": [d, b],
        " 2 , 0": [c, a],
        "0,9,1": [a],
        "1,-1,2": [b],
        "": [],
        "-1": [],
        "1,1": [],
        "NoDevFiles": [],
        f"{d},{a}": [d, a],
        "GPU-c,GPU-aa2": [c, b],
        "GPU-d,GPU-aa,GPU-c": [d],
        "GPU-d,1": [d],
        mig: [mig],
        "MIG-ff": [],
    }
    code = """
import json, os, sys
from runner.device import nvml
for os.environ["CUDA_VISIBLE_DEVICES"] in sys.argv[1:]:
    print(json.dumps([card.uuid for card in nvml.cards()]))
"""
    found = map(json.loads, python(machine, "-c", code, *expected).splitlines())
    assert dict(zip(expected, found, strict=True)) == expected


def test_the_choice_stays_within_the_visible_set_and_gpus_narrows_it(machine):
    machine.describe([FakeCard(), FakeCard(used=5 * GIB), FakeCard(), FakeCard(used=20 * GIB)])
    uuids = machine.uuids
    assert reserve(machine, CUDA_VISIBLE_DEVICES="3,1") == uuids[1]
    assert reserve(machine, CUDA_VISIBLE_DEVICES=f"{uuids[3]},{uuids[1]}") == uuids[1]
    assert reserve(machine, "gpus=[0]", CUDA_VISIBLE_DEVICES="3,1") == uuids[3]
    assert reserve(machine, f"gpus='3,{uuids[1][:10]}'") == uuids[1]
    refusal = reserve(machine, f"gpus='{uuids[0]}'", status=1, CUDA_VISIBLE_DEVICES="3,1")
    assert "is not among the visible cards" in refusal and uuids[3] in refusal
    assert "leaves no card visible" in reserve(machine, status=1, CUDA_VISIBLE_DEVICES="")


def test_min_free_gb_waits_and_lets_one_waiter_into_the_room_that_opens(machine, start):
    machine.describe([FakeCard(used=35 * GIB), FakeCard(used=35 * GIB)])
    quick = "import runner.device.reserve; runner.device.reserve.POLL_SECONDS = 0.02"
    first, second = (start(before=quick, min_free_gb=20) for _ in range(2))
    assert "Waiting for a GPU with 20 GiB free" in line(first)
    assert "Waiting" in line(second)
    second.send_signal(signal.SIGSTOP)
    machine.describe([FakeCard(used=35 * GIB), FakeCard(used=10 * GIB)])
    assert line(first) == machine.uuids[1]
    second.send_signal(signal.SIGCONT)
    assert claims(machine) == [[], [first.pid]]  # The first has not allocated yet: its room looks free.
    first.kill()
    assert line(second) == machine.uuids[1]


def test_room_that_no_card_has_is_refused(machine):
    assert "the largest GPU on offer has 40.0 GiB" in reserve(machine, "min_free_gb=41", status=1)


def test_counting_and_reserving_need_no_torch_and_options_no_nvml(machine):
    code = """
import sys
from runner.device import *
Auto(), Cpu(), Cuda(gpus=[1]), Mps()
assert "pynvml" not in sys.modules
with reserve_gpu(): print(usable_gpu_count(), usable_gpu_count([0, 2]), "torch" in sys.modules)
"""
    assert python(machine, "-c", code, CUDA_VISIBLE_DEVICES="3,1,0") == "3 2 False"


def test_the_card_measured_is_the_card_used_when_cuda_numbers_them_otherwise(machine):
    machine.describe([FakeCard(), FakeCard(used=9 * GIB), FakeCard(used=2 * GIB), FakeCard(used=5 * GIB)])
    code = """
with Auto().acquire() as (device, reason), Cuda().acquire() as (second, _):
    print(device, second, current, reason)
print(parse_device("auto"), parse_device("cuda:1"), parse_device(0))
"""
    order = ",".join(machine.uuids[index] for index in (3, 1, 2))
    assert python(machine, "-c", CUDA_TORCH + code, order, CUDA_VISIBLE_DEVICES="1,2,3").splitlines() == [
        "cuda:2 cuda:0 [2, 0] Fake A100, the least loaded of 3: unclaimed, 38.0 GiB free, 0% busy",
        "cuda:2 cuda:1 cuda:0",
    ]


def test_auto_says_why_a_cpu_torch_leaves_a_visible_card_alone(machine):
    code = """
import pytest, torch
from runner import RunnerError
from runner.device import Auto, Cuda
torch.backends.cuda.is_built = torch.backends.mps.is_available = lambda: False
with Auto(gpus=3).acquire() as taken: print(*taken)
with pytest.raises(RunnerError, match="GPU 4 is not among"), Auto(gpus=4).acquire(): pass
with pytest.raises(RunnerError, match="without CUDA"), Cuda().acquire(): pass
"""
    expected = f"cpu Fake A100 is visible, but torch {torch.__version__} was built without CUDA"
    assert python(machine, "-c", code) == expected


@pytest.fixture
def torch_cards(monkeypatch, tmp_path):
    """The cards of a CUDA torch that NVML knows nothing about, as on ROCm."""
    uuids = ["aa", "bb", "cc"]
    monkeypatch.setattr(os, "environ", {"RUNNER_CLAIMS_DIR": str(tmp_path), "MASTER_PORT": "1"})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, function in {
        "is_available": lambda: True,
        "init": lambda: None,
        "set_device": lambda _: None,
        "device_count": lambda: len(uuids),
        "get_device_properties": lambda i: SimpleNamespace(uuid=uuids[i], name="card", total_memory=GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return uuids


def test_ranks_get_a_card_each_even_when_sharing_one_would_be_more_even(torch_cards):
    busy = Cuda(gpus=[0, 1])
    with busy.acquire(), busy.acquire(), busy.acquire(), Cuda(gpus=1).acquire():  # noqa: SIM117
        with Auto().acquire(1) as (first, _), Auto().acquire(0) as (second, _):
            assert (first.index, second.index) == (2, 0)
            os.environ["MASTER_PORT"] = "2"
            with Auto().acquire(0) as (other_job, _):
                assert other_job.index == 2


def test_more_ranks_than_cards_is_refused_on_every_rank(torch_cards):
    with pytest.raises(RunnerError, match=r"4 ranks .* only 3"), Auto().acquire(3):
        pass
    os.environ["LOCAL_WORLD_SIZE"] = "3"
    with pytest.raises(RunnerError, match=r"3 ranks .* only 2"), Auto(gpus=[0, 1]).acquire(0):
        pass


def test_a_slurm_task_may_see_only_its_own_card(torch_cards):
    os.environ["SLURM_LOCALID"] = "1"
    del torch_cards[1:]
    with Auto().acquire(1) as (device, _):
        assert device == torch.device("cuda:0")
        with pytest.raises(RunnerError, match=r"2 ranks .* only 1"), Auto().acquire(0):
            pass


@without_driver
def test_without_a_driver_auto_takes_the_cpu_and_asking_for_a_card_is_refused():
    with Auto(min_free_gb=8).acquire() as taken:
        assert taken == (torch.device("cpu"), "no NVIDIA driver is installed")
    for option, message in ((Cuda(), "device=cuda needs"), (Mps(), "needs a Mac"), (Auto(gpus=0), "names a")):
        with pytest.raises(RunnerError, match=message), option.acquire():
            pass
    with pytest.raises(nvml.NvmlError):
        nvml.cards()
    done = subprocess.run([sys.executable, "-m", "runner", "gpus"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "No GPUs: no NVIDIA driver is installed.\n")


@pytest.mark.parametrize("option", [Auto, Cpu, Cuda, Mps])
def test_every_option_takes_every_key(option):
    config = OmegaConf.load(CONFIGS / f"{option.__name__.lower()}.yaml")
    assert set(config) == {"_target_", "threads", "gpus", "min_free_gb"}
    assert type(instantiate(config)) is option
    assert type(instantiate(config, threads=1, gpus=[0, "GPU-3f"], min_free_gb=1.5)) is option


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("threads", [0, 1.5, "all", True, None]),
        ("gpus", [-1, [], "", True, 1.0, "A100", [[0]], {"a": 1}]),
        ("min_free_gb", [-1, "8GB", float("nan"), None]),
    ],
)
def test_a_bad_key_is_refused_by_name(key, values):
    for value in values:
        with pytest.raises(RunnerError, match=f"device.{key}"):
            Cpu(**{key: value})


def test_parse_device_names_the_nearest_device():
    assert parse_device(" CPU") == parse_device(torch.device("cpu")) == torch.device("cpu")
    with pytest.raises(RunnerError, match="Did you mean cuda"):
        parse_device("cdua")
    with pytest.raises(RunnerError, match="GPU"):
        parse_device("cuda:99")


@pytest.mark.parametrize(
    ("membership", "files", "slurm", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, "", 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, "", 2),
        ("0::/", {"cpu.max": "50000 100000"}, "", 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, "", 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, "6", 6),
        ("", {}, "64", 16),
    ],
)
def test_available_cpus_is_the_tightest_limit(monkeypatch, tmp_path, membership, files, slurm, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpus, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "HIERARCHY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert available_cpus() == expected


def test_gpus_lists_load_processes_claims_and_the_next_choice(machine, start):
    me, gone = os.getpid(), 2**22 + 1
    busy = FakeCard(used=30 * GIB, utilization=97, processes={me: 29 * GIB, gone: None})
    machine.describe([busy, FakeCard(), FakeCard(name="\x1b[2J", total=None, processes=None)])
    job = start()
    assert line(job) == machine.uuids[1]

    first, second, third = cards = listing(machine)
    assert [card["uuid"] for card in cards] == machine.uuids
    assert [card["auto"] for card in cards] == [True, False, False]
    assert (first["used"], first["free"], first["utilization"]) == (30 * GIB, 10 * GIB, 97)
    assert [(p["pid"], p["memory"]) for p in first["processes"]] == [(me, 29 * GIB), (gone, None)]
    assert [claim["pid"] for claim in second["claims"]] == [job.pid]
    assert (third["free"], third["processes"]) == (None, None)

    text = python(machine, "-m", "runner", "gpus")
    rows = [row.split() for row in text.splitlines()]
    assert ["0", "Fake", "A100", machine.uuids[0][:12], "30.0", "10.0", "97%", "2", "0"] in rows
    assert any(row[:2] == ["1", str(job.pid)] and row[-1] == "yes" for row in rows)
    assert "device=auto would take cuda:0" in text and "\x1b" not in text


def test_a_broken_driver_is_reported_and_counts_no_cards(machine):
    machine.describe([FakeCard()], status=VERSION_MISMATCH)
    assert "does not answer" in python(machine, "-m", "runner", "gpus")
    assert listing(machine) == []
    assert python(machine, "-c", "import runner; print(runner.device.usable_gpu_count([0]))") == "0"


def test_a_card_behind_the_mps_daemon_is_shared_whatever_its_mode(machine, start):
    machine.describe([FakeCard(mode=EXCLUSIVE, processes={MPS_SERVER: GIB})])
    assert [line(start()) for _ in range(2)] == machine.uuids * 2


def test_names_that_are_not_utf8_are_survived(machine):
    machine.describe([FakeCard(name="\udcf8\udc95", mode=EXCLUSIVE, processes={7: 1}), FakeCard(name="\udcf8")])
    assert [card["name"] for card in listing(machine)] == ["NVIDIA GPU"] * 2
    assert reserve(machine) == machine.uuids[1]


@pytest.mark.slow
def test_a_card_in_mig_mode_stands_for_its_instances(machine):
    slices = [FakeCard(f"MIG-{name}", total=5 * GIB, utilization=None, parent=1) for name in ("aa", "bb")]
    machine.describe([FakeCard(), FakeCard(), *slices])
    assert [card["uuid"] for card in listing(machine)] == ["MIG-aa", "MIG-bb"]
    assert reserve(machine, CUDA_VISIBLE_DEVICES="1") == "MIG-aa"
    assert reserve(machine, CUDA_VISIBLE_DEVICES="0") == machine.uuids[0]
    code = CUDA_TORCH + "with Cuda().acquire() as (device, reason): print(reason)"
    for known_as in ("MIG-bb", machine.uuids[1]):
        assert "5.0 GiB free" in python(machine, "-c", code, known_as, CUDA_VISIBLE_DEVICES="MIG-bb")


def test_a_slurm_task_may_see_fewer_cards_than_there_are_tasks(torch_cards):
    os.environ["SLURM_LOCALID"] = "3"
    with Auto().acquire(3) as (device, _):
        assert device.type == "cuda"


def test_cards_that_report_one_uuid_still_serve_a_rank_each(torch_cards):
    torch_cards[:] = ["00", "00"]
    with Auto().acquire(0) as (first, _), Auto().acquire(1) as (second, _):
        assert {first.index, second.index} == {0, 1}


def test_a_run_that_began_on_the_cpu_takes_a_card_only_when_asked(torch_cards):
    with Auto(recorded="cpu").acquire() as (device, reason):
        assert device.type == "cpu" and "device=cuda moves it" in reason
    with Cuda(recorded="cpu").acquire() as (device, _):
        assert device.type == "cuda"


def test_the_recorded_model_is_waited_for_if_it_is_there(machine):
    machine.describe([FakeCard(name="Fake V100"), FakeCard(used=35 * GIB)])
    code = """
import pytest, time
time.sleep = sys.exit
for model in ("Fake A100", "Fake H100"):
    with Auto(recorded=model).acquire() as (device, _): print(device)
with pytest.raises(SystemExit), Cuda(min_free_gb=20, recorded="Fake A100").acquire(): pass
"""
    assert python(machine, "-c", CUDA_TORCH + code, ",".join(machine.uuids)).split() == ["cuda:1", "cuda:0"]


@without_driver
@pytest.mark.slow
def test_a_card_that_torch_cannot_use_gets_a_warning_with_the_remedy(machine, project):
    project.experiment("x", "def main(run): pass")
    for command in (["+exp=x"], ["-m", "+exp=x", "seed=1,2"]):
        warned = project.run(*command, env=machine.env(), fresh=True).err
        assert warned.count("Training on the CPU: Fake A100 is visible") == 1 and "CUDA 12.4 or older" in warned
    assert "Training on" not in project.run("+exp=x", "seed=3", "device=cpu", env=machine.env(), fresh=True).text
    assert {record(folder)["hardware"]["device"] for folder in project.runs()} == {"cpu"}


@pytest.mark.parametrize(
    ("status", "env", "expected"),
    [
        (0, {}, "cannot start CUDA 13.0, as the driver supports only 12.4.\n  Update the driver"),
        (VERSION_MISMATCH, {}, "Restart the machine"),
        (DRIVER_NOT_LOADED, {}, ""),
        (0, {"CUDA_VISIBLE_DEVICES": ""}, ""),
    ],
)
@pytest.mark.slow
def test_a_driver_that_does_not_fit_is_named_and_a_card_that_is_not_meant_is_not(machine, status, env, expected):
    machine.describe([FakeCard()], status)
    code = """
import logging, sys, torch
from runner.device import Auto
logging.basicConfig(stream=sys.stdout)
torch.backends.cuda.is_built, torch.cuda.is_available, torch.version.cuda = lambda: True, lambda: False, "13.0"
with Auto().acquire(): pass
"""
    said = python(machine, "-c", code, **env)
    assert expected in said and bool(said) == bool(expected)
