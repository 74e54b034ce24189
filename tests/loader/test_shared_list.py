import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from runner.errors import RunnerError
from runner.loader.shared import SharedList

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# What a script below starts with. `buffers` names the nameless files that a process has mapped to read.
PRELUDE = """
import os, sys
from runner.loader.shared import SharedList

def records(salt=0, count=5000):
    return ({"id": index, "salt": salt, "name": f"image-{index}.jpg"} for index in range(count))

def buffers():
    rows = [line.split() for line in open("/proc/self/maps")]
    return sorted({row[4] for row in rows if row[1] == "r--s" and row[-1] == "(deleted)"})
"""
WITHOUT_MEMFD = "vars(os).pop('memfd_create', None)\n"
AS_MACOS = WITHOUT_MEMFD + "sys.platform = 'darwin'\n"
RANK = """
salt = int(sys.argv[1])
input()
shared = SharedList(records(salt))
print(*buffers(), flush=True)
input()
print(list(shared) == list(records(salt)), flush=True)
"""


def records(count=5000):
    return ({"id": index, "box": [index / 2, 1.5], "name": f"image-{index}.jpg"} for index in range(count))


@pytest.fixture
def start(tmp_path):
    """Starts a script with a temporary folder of its own, and ends it with the test."""
    processes = []
    (tmp_path / "tmp").mkdir()

    def start(body, *arguments, system=""):
        script = tmp_path / f"script{len(processes)}.py"
        script.write_text(PRELUDE + system + textwrap.dedent(body))
        process = subprocess.Popen(
            [sys.executable, script, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def advance(*processes):
    """Lets the scripts past an `input()` together, and returns the line that each prints."""
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.stdout.readline().strip() for process in processes]


def output(process):
    text = process.communicate()[0]
    assert process.returncode == 0
    return text.strip()


@pytest.mark.parametrize("count", [0, 1, 7, 5000])
def test_reads_like_the_list(count):
    expected, shared = list(records(count)), SharedList(records(count))
    assert len(shared) == count
    assert list(shared) == expected
    assert list(reversed(shared)) == expected[::-1]
    assert [shared[index] for index in range(-count, count)] == expected * 2
    for part in (slice(2, 5), slice(None, None, -3), slice(-4, 10**9)):
        assert shared[part] == expected[part]
    for index in (count, -count - 1):
        with pytest.raises(IndexError, match=f"{count} records"):
            shared[index]


def test_takes_numpy_indices_and_refuses_others():
    shared = SharedList("abc")
    assert (shared[np.int64(1)], shared[np.uint8(2)], shared.index("c")) == ("b", "c", 2)
    with pytest.raises(TypeError):
        shared[1.0]


def test_cannot_be_changed():
    shared = SharedList([{"box": [1], "mask": np.zeros(100_000)}])
    record = shared[0]
    record["box"].append(2)
    record["mask"] += 1
    assert shared[0]["box"] == [1] and not shared[0]["mask"].any()
    with pytest.raises(TypeError):
        shared[0] = None


def test_a_generator_is_never_held_whole():
    tracemalloc.start()
    shared = SharedList(bytes([index % 256]) * 50_000 for index in range(1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shared[999] == bytes([999 % 256]) * 50_000
    assert peak < 5_000_000


def test_an_unpicklable_record_is_named():
    with pytest.raises(RunnerError, match="cannot pickle record 2"):
        SharedList([1, 2, threading.Lock()])


def test_the_generators_own_error_comes_through(tmp_path):
    with pytest.raises(FileNotFoundError):
        SharedList(path.read_text() for path in [tmp_path / "missing.json"])


def test_tensor_views_are_stored_without_their_base():
    import torch

    base = torch.arange(200_000.0).reshape(200, 1000)
    shared = SharedList(iter(base))
    assert torch.equal(torch.stack(list(shared)), base)
    assert len(pickle.dumps(shared)) < 2 * base.nbytes
    assert torch.equal(shared[torch.tensor(3)].add_(1), base[3] + 1)
    assert pickle.dumps(SharedList(iter(base.clone()))) == pickle.dumps(shared)

    odd = [base[:3, :4].T, base[0, 1], base[:0], base[1].bfloat16(), base[0] > 5, torch.tensor([1j]).conj()]
    odd += [torch.ones(2, requires_grad=True), torch.eye(2).to_sparse()]
    for read, tensor in zip(SharedList(odd), odd, strict=True):
        assert (read.dtype, read.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert torch.equal(read.to_dense(), tensor.to_dense())


def test_copies_are_the_list_itself():
    shared = SharedList(records())
    assert copy.copy(shared) is shared
    assert copy.deepcopy({"data": shared})["data"] is shared


@pytest.mark.parametrize("count", [0, 5000])
def test_a_pickle_outlives_its_process(start, tmp_path, count):
    path = tmp_path / "list.pickle"
    body = "import pickle; open(sys.argv[1], 'wb').write(pickle.dumps(SharedList(range(int(sys.argv[2])))))"
    output(start(body, path, count * 4))
    assert list(pickle.loads(path.read_bytes())) == list(range(count * 4))


def test_can_be_sent_to_a_running_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(list, [SharedList(records())]) == list(records())


def test_dropped_lists_give_their_descriptors_back():
    before = psutil.Process().num_fds()
    lists = [SharedList(records()) for _ in range(3)] + [SharedList([index]) for index in range(2000)]
    assert psutil.Process().num_fds() < before + 10
    del lists
    assert psutil.Process().num_fds() <= before


def test_does_not_import_torch(start):
    assert output(start("SharedList(records())[0]; print('torch' in sys.modules)")) == "False"


@linux
@pytest.mark.parametrize("system", ["", AS_MACOS], ids=["linux", "fallback"])
def test_every_start_method_maps_the_parents_copy(start, system):
    body = """
    import multiprocessing

    def child(shared, pipe):
        pipe.send((buffers(), list(shared) == list(records())))

    if __name__ == "__main__":
        shared = SharedList(records())
        assert len(buffers()) == 1
        for method in ("fork", "spawn", "forkserver"):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context(method).Process(target=child, args=(shared, theirs))
            process.start()
            theirs.close()
            print(ours.recv() == (buffers(), True))
            process.join()
    """
    assert output(start(body, system=system)).split() == ["True"] * 3


@linux
@pytest.mark.parametrize("system", ["", WITHOUT_MEMFD], ids=["memory", "file"])
def test_ranks_share_equal_records_and_keep_different_ones_apart(start, system):
    ranks = [start(RANK, salt, system=system) for salt in (1, 1, 2, 1, 2, 3)]
    a, b, c, d, e, f = advance(*ranks)
    assert a == b == d and c == e and len({a, c, f, ""}) == 4
    assert advance(*ranks) == ["True"] * 6


@linux
def test_a_rank_neither_waits_for_a_stopped_rank_nor_needs_a_dead_one(start):
    first, second, third = (start(RANK, 4) for _ in range(3))
    held = advance(first)
    psutil.Process(first.pid).suspend()
    assert advance(second) == held
    first.kill()
    first.wait()
    advance(third)
    assert advance(second, third) == ["True", "True"]


@linux
@pytest.mark.parametrize("system", ["", AS_MACOS], ids=["linux", "fallback"])
@pytest.mark.parametrize("moment", ["building", "built"])
def test_sigkill_leaves_nothing(start, tmp_path, system, moment):
    body = """
    def wait(moment):
        if moment == sys.argv[1]:
            print(moment, flush=True)
            input()

    def slowly():
        yield os.urandom(3_000_000)
        wait("building")

    shared = SharedList(slowly())
    wait("built")
    """
    process = start(body, moment, system=system)
    assert process.stdout.readline().strip() == moment
    files = [link.stat() for link in Path(f"/proc/{process.pid}/fd").iterdir()]
    assert {file.st_nlink for file in files if file.st_size >= 2_000_000} == {0}
    assert not psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert not list((tmp_path / "tmp").iterdir())


@linux
def test_is_not_stored_in_dev_shm():
    shared = SharedList([os.urandom(1_234_567)])
    files = [os.stat(link) for link in Path("/proc/self/fd").glob("*") if link.exists()]
    devices = {file.st_dev for file in files if 0 < file.st_size - len(shared[0]) < 100}
    assert devices and os.stat("/dev/shm").st_dev not in devices


@pytest.mark.parametrize("count", [5000, 100_000])
def test_running_out_of_room_names_the_remedy(start, count):
    body = f"""
    import resource
    from runner.errors import RunnerError
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        SharedList(records(count={count}))
    except RunnerError as error:
        print(error)
    """
    message = output(start(body))
    assert "File too large" in message and "TMPDIR" in message


@linux
@pytest.mark.slow
def test_memory_does_not_grow_with_workers(start):
    """A million records. The plain list shows that the measurement would see a copy."""
    body = """
    import psutil
    from torch.utils.data import DataLoader

    def growth(dataset):
        loader = DataLoader(dataset, 1000, num_workers=4, collate_fn=total, persistent_workers=True,
                            multiprocessing_context="fork")
        assert sum(loader) == sum(range(len(dataset)))
        maps = [region for worker in psutil.Process().children() for region in worker.memory_maps()]
        # A page of the parent's buffer counts as private while only one process has read it.
        return sum(region.private_dirty for region in maps if "SharedList" not in region.path)

    def total(batch):
        return sum(record["id"] for record in batch)

    empty = growth(list(records(count=4000)))
    shared = SharedList(records(count=1_000_000))
    print(growth(shared) - empty, growth(list(shared)) - empty)
    """
    shared, plain = map(int, output(start(body)).split())
    assert plain > 200e6
    assert shared < plain / 10
