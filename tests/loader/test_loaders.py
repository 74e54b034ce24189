import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from project import assert_same, record, rows, wait_for
from torch.utils import data

from runner import Run, RunnerError
from runner.loader import Plain, Seeded, seeded_loader
from runner.loader.cursor import Loader
from runner.loader.source import Request
from runner.seeding import seed_everything
from runner.seeding.numpy_bits import MT19937


class Draws(data.Dataset):
    def __init__(self, size=8):
        self.size, self.shift = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + self.shift, torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()]).double()


def passes(loader, count=2):
    return [list(loader) for _ in range(count)]


def ids(batches):
    return [index for batch in batches for index in batch[0].tolist()]


def test_draws_are_all_distinct_and_the_same_at_any_worker_count():
    results = [passes(seeded_loader(Draws(), 2, True, num_workers=workers)) for workers in (0, 1, 2)]
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    draws = torch.cat([batch[1] for batches in results[2] for batch in batches]).flatten()
    assert len(draws.unique()) == 2 * 8 * 3


def test_the_second_pass_of_one_seed_is_not_the_first_of_the_next():
    first, second = (passes(seeded_loader(Draws(30), 5, True, seed=seed, num_workers=0)) for seed in (0, 1))
    assert len({tuple(ids(batches)) for batches in first + second}) == 4


def test_after_a_stop_every_sample_comes_once_a_pass_in_the_same_order():
    whole = [ids(batches) for batches in passes(seeded_loader(Draws(), 2, True, num_workers=0))]
    assert sorted(whole[0]) == sorted(whole[1]) == list(range(8)) and whole[0] != whole[1]
    before, after = (seeded_loader(Draws(), 2, True, num_workers=workers) for workers in (2, 1))
    seen = [before.next(), before.next()]
    after.load_state_dict(before.state_dict())
    ends = []
    for _ in range(6):
        seen.append(after.next())
        ends.append(after.pass_ended)
    assert ids(seen) == whole[0] + whole[1]
    assert ends == [False, True, False, False, False, True]


def noisy_collate(samples):
    return torch.tensor([index for index, _ in samples]), torch.rand(2)


OPTIONS = {
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 2, 3, 4, 0, 0, 9, 9], 6)},
    "own generator": lambda: {"sampler": data.RandomSampler(range(8), generator=torch.Generator().manual_seed(1))},
    "subset": lambda: {"sampler": data.SubsetRandomSampler([1, 3, 5, 7, 2])},
    "batch sampler": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(8)), 3, False)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(8), 2, 1)},
    "collate": lambda: {"collate_fn": noisy_collate, "shuffle": True, "drop_last": True},
    "not persistent": lambda: {"persistent_workers": False, "shuffle": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_samplers_and_collation_seek_to_every_position(options):
    def make(workers):
        return seeded_loader(Draws(), 3, num_workers=workers, **options())

    straight = make(2)
    expected = [straight.next() for _ in range(7)]
    assert ids(expected[: len(straight)]) != ids(expected[len(straight) : 2 * len(straight)])
    state = make(0).state_dict()
    for batch in expected:
        loader = make(0)
        loader.load_state_dict(state)
        assert_same(loader.next(), batch)
        state = loader.state_dict()


class OwnSeed:
    def __init__(self):
        self.seed, self.epoch = 1, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.RandomState(self.seed + self.epoch).permutation(20))


@pytest.mark.parametrize("option", [Seeded, Plain])
@pytest.mark.parametrize(
    "options",
    [
        lambda rank: {"sampler": data.DistributedSampler(range(20), 2, rank)},
        lambda rank: {
            "batch_sampler": data.BatchSampler(data.DistributedSampler(range(20), 2, rank, seed=1), 5, False)
        },
        lambda rank: {"sampler": OwnSeed()},
    ],
    ids=["distributed", "inside a batch sampler", "of one's own"],
)
def test_the_runs_seed_counts_for_a_sampler_with_a_seed_of_its_own(option, options):
    def order(seed, rank=0):
        request = Request("a", range(20), 5, False, seed, torch.device("cpu"), 1, options=options(rank))
        return tuple(torch.cat([batch for batch, _ in option().source(request).read(0, 0)]).tolist())

    assert len({order(seed) for seed in (0, 1, 2, 2)}) == 3
    assert {*order(2, 0), *order(2, 1)} == set(range(20))


def test_a_sampler_that_was_given_the_runs_seed_keeps_its_order():
    sampler = data.DistributedSampler(range(9), 1, 0, seed=3)
    assert seeded_loader(torch.arange(9), 9, sampler=sampler, seed=3).next().tolist() == list(sampler)


def test_a_place_that_an_earlier_release_saved_is_kept_and_marked_if_the_order_changes(caplog):
    for seed in (0, 1):
        assert not caplog.text
        loader = seeded_loader(torch.arange(8), 4, sampler=data.DistributedSampler(range(8), 1, 0), seed=seed)
        source = {0: (torch.arange(8), torch.tensor([]))}
        loader.load_state_dict(
            {"passes": 1, "position": [0, 1], "pass_ended": False, "shape": [8, 4], "source": source}
        )
        assert loader.next().tolist() == [4, 5, 6, 7]
    assert "now shuffles its sampler by the run's seed" in caplog.text


def test_a_sampler_may_give_any_keys_and_must_end():
    assert [batch.tolist() for batch in seeded_loader({"a": 1, "b": 2}, 1, sampler=["b", "a"], num_workers=0)] == [
        [2],
        [1],
    ]
    with pytest.raises(RunnerError, match="does not seem to end"):
        seeded_loader(Draws(), 2, sampler=itertools.repeat(0))


def test_a_seek_loads_nothing_before_its_position():
    class Counted(Draws):
        def __getitems__(self, indices):
            loaded.append(indices)
            return [self[index] for index in indices]

    loaded, loader = [], seeded_loader(Counted(10**6), 2, num_workers=0)
    loader.load_state_dict(loader.state_dict() | {"passes": 1, "position": [0, 100_000]})
    loader.next()
    assert loaded == [[200_000, 200_001]]


class Slow(data.TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(4, 30), batch=st.integers(1, 4), shuffle=st.booleans(), drop=st.booleans(), depth=st.integers(0, 2)
)
def test_the_gather_gives_the_batches_of_the_general_path(size, batch, shuffle, drop, depth):
    tensors = torch.randn(3, size).T, torch.arange(size)
    results = []
    for dataset in (data.TensorDataset(*tensors), Slow(*tensors)):
        for indices in [[-1 - index for index in range(size)], torch.arange(size).roll(2)[:4]][:depth]:
            dataset = data.Subset(dataset, indices)
        results.append(passes(seeded_loader(dataset, batch, shuffle, drop_last=drop, num_workers=0)))
    assert_same(*results)
    assert all(tensor.is_contiguous() for tensor in results[0][0][0])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(size=st.integers(5, 60), batch=st.integers(2, 9), ranks=st.integers(2, 5), shuffle=st.booleans())
def test_ranks_get_as_many_batches_each_and_no_sample_twice(size, batch, ranks, shuffle):
    requests = [
        Request("a", torch.arange(size), batch, shuffle, 0, torch.device("cpu"), 1, r, ranks) for r in range(ranks)
    ]
    shards = [[batch for batch, _ in Seeded().source(request).read(0, 0)] for request in requests]
    samples = torch.cat([batch for shard in shards for batch in shard]).tolist()
    assert len(samples) == len(set(samples))
    if size >= ranks * -(-size // (batch * ranks)):
        assert sorted(samples) == list(range(size)) and len(set(map(len, shards))) == 1


def test_a_gather_sees_data_that_was_written_during_the_pass():
    labels = torch.zeros(6)
    loader = seeded_loader(data.TensorDataset(labels), 2)
    seen = []
    for (batch,) in loader:
        seen += batch.tolist()
        labels += 1
    assert seen == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("bits", [MT19937, np.random.MT19937, np.random.PCG64])
def test_loading_leaves_the_training_streams_as_they_were(bits):
    def draws(loader):
        np.random.set_bit_generator(bits(1)), random.seed(1), torch.manual_seed(1)
        return [
            (loader and loader.next() and None, random.gauss(), np.random.randn(), torch.randn(1)) for _ in range(5)
        ]

    before = np.random.get_bit_generator()
    try:
        assert_same(draws(seeded_loader(Draws(), 2, True, num_workers=0)), draws(None))
    finally:
        np.random.set_bit_generator(before)


def test_a_runs_numpy_generator_gives_the_numbers_and_the_batches_of_numpys_own():
    loader = seeded_loader(Draws(), 2, num_workers=0)
    np.random.set_bit_generator(np.random.MT19937())
    expected = list(loader)
    seed_everything(3)
    assert_same(list(seeded_loader(Draws(), 2, num_workers=0)), expected)
    pickled = pickle.dumps(np.random.rand.__self__)
    assert b"runner" not in pickled
    assert pickle.loads(pickled).rand() == np.random.rand() == np.random.RandomState(3).rand()


def varied(samples):
    small = torch.rand(2, 3)
    odd = [small.T, small.bfloat16(), small[:0], small.sum(), small > 0.5, small.to(torch.complex64).conj()]
    return {"small": small, "large": torch.rand(20_000), "odd": tuple(odd), "text": ["a"]}


def test_tensors_of_every_size_and_kind_come_from_workers_as_they_were_made():
    here, there = (seeded_loader(Draws(), 2, collate_fn=varied, num_workers=workers).next() for workers in (0, 1))
    assert_same(here, there)
    assert [each.stride() for each in here["odd"]] == [each.stride() for each in there["odd"]]
    assert type(there["odd"]) is tuple and there["small"].data_ptr() % 64 == 0


class Pids(Draws):
    def __getitem__(self, index):
        return os.getpid(), torch.get_num_threads()


def test_workers_persist_across_passes_and_load_on_one_thread_as_this_process_does():
    loader = seeded_loader(Pids(), 2, num_workers=2)
    next(iter(loader))
    first, second = passes(loader)
    assert set(ids(first)) == set(ids(second)) and len(set(ids(first)) - {os.getpid()}) == 2
    loader.close()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in ids(first))
    threads = torch.get_num_threads()
    assert seeded_loader(Pids(), 1, num_workers=0).next()[1] == 1 and torch.get_num_threads() == threads


class Shifted(data.Dataset):
    def __init__(self):
        self.labels, self.transform = np.arange(60), torch.nn.Sequential(torch.nn.Sequential(torch.nn.Identity()))
        self.transform[0][0].shift = 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.labels[index] + self.transform[0][0].shift


def test_workers_see_a_dataset_that_is_changed_between_passes_or_batches():
    def batches(workers):
        dataset = Shifted()
        loader = seeded_loader(data.Subset(data.Subset(dataset, range(60)), range(60)), 1, num_workers=workers)
        seen = list(loader)
        dataset.labels[7] = -1
        seen += loader
        for step in range(70):
            dataset.transform[0][0].shift = 100.0 * min(step, 5) + (step > 40)
            seen.append(loader.next())
        return seen

    assert_same(batches(2), batches(0))


@pytest.mark.parametrize(
    ("dataset", "cpus", "workers"),
    [(Draws(), 1, 0), (Draws(), 4, 3), (Draws(), 64, 8), (data.Subset(data.TensorDataset(torch.ones(3)), [0]), 64, 0)],
)
def test_auto_workers_follow_the_cpus(dataset, cpus, workers):
    assert Seeded().source(Request("a", dataset, 1, False, 0, torch.device("cpu"), cpus)).workers == workers


@pytest.mark.slow
def test_auto_is_no_workers_under_a_debugger(project):
    project.experiment("x", "def main(run):\n    run.track(a=[])\n    run.loader('a', [1])\n    list(run.steps(1))")
    import sys

    command = [
        sys.executable,
        "-m",
        "pdb",
        "-c",
        "break experiments/x.py:1",
        "-c",
        "continue",
        "-c",
        "continue",
        "-m",
        "runner",
    ]
    assert "workers  a=0" in project.run("+exp=x", command=command, code=None).text


def test_a_loader_made_in_every_epoch_shuffles_anew_and_resumes(project):
    code = """
        import os
        def main(run):
            run.track(a=[])
            for epoch in run.epochs(3):
                run.log(order=next(iter(run.loader("data", range(9), 9, shuffle=True, num_workers=0))))
                if os.environ.get("STOP") == str(epoch):
                    os.kill(os.getpid(), 15)
    """
    project.experiment("x", code)
    project.run("+exp=x", "directory.root=unstopped")
    project.run("+exp=x", env={"STOP": 1}, code=143)
    project.run("+exp=x")
    assert rows(project.only_run()) == rows(project.only_run("unstopped"))
    assert len({str(row["order"]) for row in rows(project.only_run())}) == 3
    assert record(project.only_run())["step"] == 3


class Replayable(data.IterableDataset):
    def __iter__(self):
        for index in torch.randperm(7).tolist():
            yield index, random.random()


class Stateful(data.IterableDataset):
    def __init__(self):
        self.position = self.epoch = self.read = 0

    def __iter__(self):
        while self.position < 7:
            self.position += 1
            self.read += 1
            yield 10 * self.epoch + self.position, random.random()
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class Lagging(Stateful):
    """Its state is one item behind while it is suspended."""

    def __iter__(self):
        for _ in range(self.position, 7):
            yield 10 * self.epoch + self.position, random.random()
            self.position += 1
        self.position, self.epoch = 0, self.epoch + 1


@pytest.mark.parametrize("kind", [Replayable, Stateful, Lagging])
@pytest.mark.parametrize("batch_size", [2, 7])
def test_a_stream_resumes_at_every_position_without_a_warning(kind, batch_size, caplog):
    straight = seeded_loader(kind(), batch_size, num_workers=2)
    state = straight.state_dict()
    for _ in range(10):
        loader = seeded_loader(kind(), batch_size)
        loader.load_state_dict(state)
        assert_same(loader.next(), straight.next())
        assert loader.pass_ended == straight.pass_ended
        state = loader.state_dict()
    assert not [entry for entry in caplog.records if entry.levelno >= logging.WARNING]


class Unrepeatable(data.IterableDataset):
    def __iter__(self):
        return (random.SystemRandom().random() for _ in range(9))


class Once(data.IterableDataset):
    def __init__(self):
        self.items = iter(range(100))

    def __iter__(self):
        return self.items


@pytest.mark.parametrize(("kind", "exact"), [(Unrepeatable, False), (Once, True)])
def test_a_stream_is_marked_only_if_it_cannot_be_replayed(kind, exact, caplog):
    before = seeded_loader(kind(), 2)
    before.next(), before.next()
    caplog.clear()
    after = seeded_loader(kind(), 2)
    after.load_state_dict(before.state_dict())
    assert torch.equal(after.next(), before.next()) == ("gave other rows" not in caplog.text) == exact


@pytest.mark.parametrize("dataset", [Draws(), Replayable()], ids=["map", "stream"])
def test_the_plain_loader_resumes_at_the_same_worker_count(tmp_path, dataset):
    def make():
        return Run(tmp_path, loader=Plain(2)).loader("a", dataset, 3, shuffle=isinstance(dataset, Draws))

    straight, resumed = make(), make()
    straight.next(), straight.next()
    resumed.load_state_dict(straight.state_dict())
    for _ in range(5):
        assert_same(resumed.next(), straight.next())
        assert resumed.pass_ended == straight.pass_ended
    straight.close(), resumed.close()


def test_the_plain_loader_keeps_its_number_of_workers_or_says_that_it_differs(caplog):
    def make(workers):
        request = Request("a", Draws(), 2, False, 0, torch.device("cpu"), 1)
        return Loader(request, Plain(workers).source(request))

    straight, resumed = make(1), make("auto")
    straight.next()
    resumed.load_state_dict(straight.state_dict())
    assert_same(resumed.next(), straight.next())
    straight.close(), resumed.close()
    assert not caplog.text
    make(0).load_state_dict(straight.state_dict())
    assert "had 1 workers and now has 0" in caplog.text


def auto_loader(option, dataset, **kw):
    """The batches of two passes, with the workers that `auto` gives on three CPUs."""
    source = option().source(Request("a", dataset, 2, True, 0, torch.device("cpu"), 3, options=kw))
    return [[batch for batch, _ in source.read(number, 0)] for number in range(2)], source.workers


def only_here(samples, pid=os.getpid()):  # noqa: B008
    assert os.getpid() == pid, "not in a worker"
    return samples


@pytest.mark.parametrize("option", [Seeded, Plain])
@pytest.mark.parametrize(
    "kw",
    [
        {"collate_fn": lambda samples: samples, "multiprocessing_context": "spawn"},
        {"collate_fn": lambda samples: (sample for sample in samples)},
        {"collate_fn": only_here},
    ],
    ids=["a collate_fn that cannot be pickled", "a batch that cannot", "one that fails in a worker"],
)
def test_auto_goes_on_without_workers_where_only_they_fail(option, kw, caplog):
    batches, workers = auto_loader(option, list(range(6)), **kw)
    expected, _ = auto_loader(option, list(range(6)), **kw, num_workers=0)
    assert [list(map(list, each)) for each in batches] == [list(map(list, each)) for each in expected]
    assert workers == 0 and caplog.text.count("goes on without workers") == 1


@pytest.mark.parametrize("option", [Seeded, Plain])
def test_auto_keeps_its_workers_when_the_fault_is_the_datasets(option, caplog):
    batches, workers = auto_loader(option, list(range(6)), collate_fn=lambda samples: 1 / 0)
    assert all(isinstance(batch.error, ZeroDivisionError) for batch in batches[0])
    assert workers == 2 and not caplog.text


def test_workers_that_were_asked_for_are_not_given_up():
    with pytest.raises(AssertionError, match="not in a worker"):
        seeded_loader([1, 2], collate_fn=only_here, num_workers=1).next()


@pytest.mark.parametrize("option", [Seeded, Plain])
def test_closed_workers_hold_no_descriptor_even_if_torch_keeps_them(option):
    kept, counts, threads = [], [], set(threading.enumerate())
    for _ in range(4):
        request = Request("a", Draws(), 2, False, 0, torch.device("cpu"), 1)
        loader = Loader(request, option(2).source(request))
        loader.next()
        kept += multiprocessing.active_children()  # As torch 2.6 does for a pinned pool, to join them at exit.
        loader.close()
        del loader
        wait_for(lambda: threads.issuperset(threading.enumerate()))  # Those of its queues close their pipes.
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[0]
    for process in kept if option is Plain else ():
        process.join(0)


def test_to_device_takes_only_a_switch():
    with pytest.raises(RunnerError, match="to_device must be True or False"):
        seeded_loader([1], to_device="cpu")


class Gaussians(data.Dataset):
    def __init__(self, own_bits=False):
        self.draw, self.own_bits = np.random.normal, own_bits

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if self.own_bits:
            np.random.set_bit_generator(np.random.PCG64(index))
        return pickle.loads(pickle.dumps(self.draw))() + self.draw()


@pytest.mark.parametrize(("bits", "own_bits"), [(np.random.PCG64, False), (np.random.MT19937, True)])
def test_another_kind_of_global_generator_is_seeded_for_each_batch_and_left_as_it_was(bits, own_bits):
    before = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(bits(0)), np.random.randn()
        here, there = (torch.cat(list(seeded_loader(Gaussians(own_bits), num_workers=n))).tolist() for n in (0, 1))
        assert here == there and len(set(here)) == 3
        assert np.random.randn() == np.random.RandomState(bits(0)).randn(2)[1]
    finally:
        np.random.set_bit_generator(before)


@pytest.mark.slow
def test_a_spawned_worker_draws_from_the_global_generator_that_a_dataset_holds():
    spawned = seeded_loader(Gaussians(), num_workers=1, multiprocessing_context="spawn")
    assert_same(list(spawned), list(seeded_loader(Gaussians(), num_workers=0)))
