"""Streams that are split into lanes, in one process and its workers."""

import collections
import dataclasses
import itertools
import logging
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from project import assert_same
from torch.utils.data import IterableDataset, get_worker_info

from runner import Run, RunnerError
from runner.loader import Plain, seeded_loader


class Made(IterableDataset):
    """The rows that `rows(lane, lanes)` gives."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = get_worker_info()
        return iter(self.rows(info.id, info.num_workers))


class Unsplit(IterableDataset):
    def __init__(self, rows=lambda: range(23)):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


class Seekable(IterableDataset):
    """Lane k has `sizes[k]` rows."""

    read = multiprocessing.Value("i", 0)

    def __init__(self, sizes=(9, 4, 0, 12), row=lambda id: (id, random.random())):
        self.sizes, self.row, self.at = sizes, row, 0

    def __iter__(self):
        lane = get_worker_info().id
        while self.at < self.sizes[lane]:
            self.at += 1
            with self.read.get_lock():
                self.read.value += 1
            yield self.row(sum(self.sizes[:lane]) + self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Packing(Seekable):
    """Its rows span documents, and its state forgets the tokens that are left over."""

    def __iter__(self):
        tokens = []
        for id, _ in super().__iter__():
            tokens += range(3 * id, 3 * id + 3)
            if len(tokens) >= 4:
                yield torch.tensor(tokens[:4])
                del tokens[:4]


def endless():
    return Made(lambda lane, lanes: ((id, torch.rand(())) for id in itertools.count(lane, lanes)))


def laned(stream, batch_size=2, **options):
    return seeded_loader(stream, batch_size, **{"lanes": 4, "num_workers": 0} | options)


def said(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]


def test_lanes_are_read_in_turn_and_unequal_ones_lose_no_row():
    batches = [ids.tolist() for ids, _ in laned(Seekable(), 4)]
    assert batches == [
        [0, 1, 2, 3],
        [9, 10, 11, 12],
        [13, 14, 15, 16],
        [4, 5, 6, 7],
        [17, 18, 19, 20],
        [8],
        [21, 22, 23, 24],
    ]
    assert [len(ids) for ids, _ in laned(Seekable(), 4, drop_last=True)] == [4] * 6


@pytest.mark.parametrize("workers", [1, 3, 6])
def test_the_batches_are_the_same_at_any_number_of_workers_and_each_row_is_read_once(workers):
    loader, Seekable.read.value = laned(Seekable(), shuffle=True, buffer=3, num_workers=workers), 0
    batches = [list(loader), list(loader)]
    assert Seekable.read.value == 50 and not multiprocessing.active_children()
    alone = laned(Seekable(), shuffle=True, buffer=3)
    assert_same(batches, [list(alone), list(alone)])
    first, second = (torch.cat([ids for ids, _ in each]).tolist() for each in batches)
    assert sorted(first) == sorted(second) == list(range(25)) and first != second


NOISE = np.random.default_rng(0)


def noisy_by_a_global(id):
    return id, NOISE.random()


def noisy_by_a_closure(generator):
    return lambda id: (id, generator.random())


@pytest.mark.parametrize("row", [noisy_by_a_global, noisy_by_a_closure(random.Random(0))], ids=["global", "closure"])
def test_a_generator_outside_the_stream_gives_the_same_batches_at_any_worker_count_and_after_a_resume(row, caplog):
    straight, before, after = (laned(Seekable([12] * 4, row), num_workers=workers) for workers in (0, 1, 2))
    batches = [before.next() for _ in range(14)]
    after.load_state_dict(before.state_dict())
    batches += [after.next() for _ in range(10)]
    before.close()
    assert_same(batches, list(straight))
    assert not said(caplog)


def test_a_stream_may_be_split_by_worker_init_fn():
    def split(_):
        info = get_worker_info()
        part = range(info.id, 10, info.num_workers)
        info.dataset.rows = lambda: part

    assert list(laned(Unsplit(), None, worker_init_fn=split)) == list(range(10))
    assert get_worker_info() is None


@pytest.mark.parametrize("shuffle", [{}, {"shuffle": True, "buffer": 3}], ids=["in order", "shuffled"])
@pytest.mark.parametrize("kind", [Seekable, Packing, endless, Unsplit])
def test_a_resume_at_every_position_goes_on_alike(kind, shuffle, caplog):
    straight = laned(kind(), num_workers=2, **shuffle)
    states, batches = zip(*((straight.state_dict(), straight.next()) for _ in range(24)), strict=True)
    straight.close()
    for step in range(18):
        resumed = laned(kind(), **shuffle)
        resumed.load_state_dict(states[step])
        assert_same([resumed.next() for _ in range(6)], batches[step : step + 6])
    assert all("does not split itself, so each" in line for line in said(caplog))
    assert bool(said(caplog)) == (kind is Unsplit)


Pair = collections.namedtuple("Pair", "id values")


@dataclasses.dataclass
class Record:
    id: int
    values: list


ROWS = {
    "array": lambda id: {"id": np.int32(id), "x": np.full((2, 2), id, np.float16), "text": str(id)},
    "bfloat16": lambda id: torch.tensor(id).bfloat16(),
    "namedtuple": lambda id: Pair(id, torch.tensor([id])),
    "dataclass": lambda id: Record(id, [id]),
}


@pytest.mark.parametrize("row", ROWS)
def test_a_stopped_run_seeks_and_has_its_buffer(tmp_path, row, caplog):
    def attempt(folder, stop=None, workers=0):
        with Run(tmp_path / folder) as run:
            stream, seen = Seekable([200] * 4, ROWS[row]), []
            train = run.loader("train", stream, 2, True, lanes=4, buffer=20, collate_fn=repr, num_workers=workers)
            run.ignore("Seekable.read")
            for step in run.steps(220):
                seen.append(train.next())
                if step == stop:
                    run.stop()
        return seen

    attempt("stopped", 200, workers=2)
    Seekable.read.value = 0
    resumed = attempt("stopped")
    assert Seekable.read.value < 100
    assert resumed == attempt("straight") and not [line for line in said(caplog) if "train" in line]


def test_a_long_replay_shows_its_progress(caplog):
    def rows(lane, lanes):
        for id in itertools.count(lane, lanes):
            time.sleep(pause)
            yield id

    pause, before, after = 0, laned(Made(rows), 1), laned(Made(rows), 1)
    assert [before.next().item() for _ in range(40)] == list(range(40))
    after.load_state_dict(before.state_dict())
    pause = 0.03
    with caplog.at_level(logging.INFO, "runner"):
        assert after.next().item() == 40
    assert "reads its stream again up to where it was: batch" in caplog.text


def test_a_resume_names_a_stream_whose_rows_have_changed(caplog):
    before, after = laned(Seekable([20] * 4)), laned(Seekable([20] * 4, lambda id: (-id, 0.0)))
    for _ in range(20):
        before.next()
    after.load_state_dict(before.state_dict())
    after.next()
    assert "gave other rows when it was read again" in said(caplog)[0]


class Holding(IterableDataset):
    """Each pass gives the next six rows of one iterator."""

    def __init__(self):
        self.rows = itertools.count()

    def __iter__(self):
        return itertools.islice(self.rows, 6)


@pytest.mark.parametrize(("batches", "exact"), [(1, True), (3, True), (4, False), (6, False)])
def test_a_stream_that_holds_an_iterator_resumes_exactly_or_says_so(batches, exact, caplog):
    before, after = (seeded_loader(Holding(), 2, name=f"held {batches}") for _ in range(2))
    for _ in range(batches):
        before.next()
    after.load_state_dict(before.state_dict())
    assert (after.next().tolist() == before.next().tolist()) == (not said(caplog)) == exact


@pytest.mark.parametrize("remade_below", [False, True])
def test_a_resume_that_would_use_an_older_loader_of_a_name_is_refused(tmp_path, remade_below):
    def attempt(stop):
        with Run(tmp_path) as run:
            train, _ = run.loader("train", range(2)), run.state(total=0)
            for epoch in run.epochs(5):
                if epoch < 3:
                    train = run.loader("train", range(epoch + 3))
                list(train)
                if epoch == 3 and remade_below:
                    train = run.loader("train", range(9))
                if epoch == stop:
                    run.stop()

    attempt(2)
    with pytest.raises(RunnerError, match="has only an older one"):
        attempt(None)


def test_microbatches_that_have_no_shard_of_their_own_get_rows(tmp_path):
    def attempt(stop=None):
        with Run(tmp_path / "run") as run:
            stream = Made(lambda lane, lanes: itertools.chain(*[range(12), range(12, 24)][lane::lanes]))
            train, seen = run.loader("train", stream, 8, lanes=4, microbatches=4, num_workers=0), []
            run.track(seen=seen)
            for step, batch in run.enumerate(train):
                seen.append(sorted(row for part in batch for row in part.tolist()))
                if step == stop:
                    run.stop()
        return seen

    attempt(0)
    assert attempt() == [list(range(start, start + 8)) for start in (0, 8, 16)]


def test_a_resume_with_other_lanes_begins_the_pass_again(caplog):
    before, after = laned(endless()), laned(endless(), lanes=2)
    before.next()
    after.load_state_dict(before.state_dict())
    assert after.next()[0].tolist() == [0, 2] and "begins its pass again" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_does_not_split_itself_gives_each_row_once(workers, caplog):
    loader = laned(Unsplit(lambda: torch.randperm(23).tolist()), num_workers=workers)
    assert [sorted(torch.cat(list(loader)).tolist()) for _ in range(2)] == [list(range(23))] * 2
    assert ["does not split itself" in line for line in said(caplog)] == [True]


@pytest.mark.parametrize(
    "stream",
    [
        Made(lambda lane, lanes: range(50)),
        Made(lambda lane, lanes: random.Random(lane).sample(range(30), 30)),
        Unsplit(lambda: ((id, get_worker_info().id + random.random()) for id in range(50))),
        Unsplit(lambda: random.SystemRandom().sample(range(50), 50)),
    ],
    ids=["asks and does not split", "shuffles by lane", "augments by lane", "unseeded"],
)
def test_lanes_that_would_overlap_are_refused_before_the_first_batch(stream):
    with pytest.raises(RunnerError, match="does not split itself"):
        laned(stream, 1).next()


@pytest.mark.parametrize(
    "rows",
    [
        lambda lane, lanes: range(40 * lane, 40 * lane + 50) if lanes > 1 else range(170),
        lambda lane, lanes: (
            10 * file + row for file in random.sample(range(16), 16)[lane::lanes] for row in range(10)
        ),
    ],
    ids=["parts that overlap", "files shuffled by lane"],
)
def test_lanes_that_share_some_rows_are_refused(rows):
    with pytest.raises(RunnerError, match="have come in several lanes"):
        list(laned(Made(rows), 10))


def test_a_file_that_the_data_holds_twice_raises_no_alarm(caplog):
    files = [range(30), range(30, 60), range(30), range(60, 90)]
    stream = Made(lambda lane, lanes: itertools.chain(*files[lane::lanes]))
    assert sorted(torch.cat(list(laned(stream))).tolist()) == sorted(itertools.chain(*files)) and not said(caplog)


def test_duplicates_in_the_data_raise_no_alarm(caplog):
    stream = Made(lambda lane, lanes: (random.randrange(300) for _ in range(400)))
    assert len(torch.cat(list(laned(stream, 8)))) == 1600 and not said(caplog)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_raises_is_consumed(workers):
    batches = iter(laned(Seekable([2] * 4, int), 1, collate_fn=lambda ids: 1 // (ids[0] - 2), num_workers=workers))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert len(list(batches)) == 6


def test_a_timeout_that_is_caught_loses_no_batch(tmp_path):
    def row(id):
        if id == 30 and not (tmp_path / "slept").exists():
            (tmp_path / "slept").touch()
            threading.Event().wait()
        return id

    loader, seen = laned(Seekable([40, 40], row), None, lanes=2, num_workers=1, timeout=0.5), []
    with pytest.raises(TimeoutError):
        seen.extend(iter(loader.next, None))
    while not loader.pass_ended:
        seen.append(loader.next())
    assert sorted(seen) == list(range(80))


def test_a_worker_that_dies_is_named():
    with pytest.raises(RuntimeError, match="ended with status 3"):
        laned(Made(lambda lane, lanes: os._exit(3)), num_workers=1).next()


def test_a_stream_with_workers_and_no_lanes_gets_one_hint(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "runner"), Run(tmp_path) as run:
        for _ in run.epochs(2):
            assert len(list(run.loader("train", Unsplit(), num_workers=2))) == 23
    assert caplog.text.count("lanes=") == 1


def test_set_epoch_is_called_for_each_pass():
    class Epochs(IterableDataset):
        def set_epoch(self, epoch):
            self.number = epoch

        def __iter__(self):
            yield self.number

    for loader in (seeded_loader(Epochs(), None), laned(Epochs(), None, lanes=1)):
        assert [loader.next() for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"lanes": 2}, "lanes is for an IterableDataset"),
        (Unsplit(), {"lanes": 0}, "lanes must be"),
        (Unsplit(), {"lanes": 2, "buffer": 5}, "Add shuffle=True"),
        (Unsplit(), {"lanes": 2, "shuffle": True, "buffer": 0}, "buffer must be"),
        (Unsplit(), {"shuffle": True}, "give lanes= and buffer="),
        (Unsplit(), {"lanes": 2, "shuffle": True, "sampler": [0]}, "Leave out sampler"),
        (Unsplit(list), {"lanes": 2}, "pass 0 is empty"),
        ((row for row in range(4)), {"lanes": 2}, "can be read only once"),
        (Unsplit(lambda: [threading.Lock()]), {"buffer": 2, "shuffle": True}, "cannot keep a row"),
    ],
)
def test_misuse_is_refused_with_its_remedy(dataset, options, message):
    with pytest.raises(RunnerError, match=message):
        seeded_loader(dataset, num_workers=0, **options).next()


def test_the_plain_loader_has_no_lanes(tmp_path):
    with pytest.raises(RunnerError, match="Use loader=seeded"), Run(tmp_path, loader=Plain(0)) as run:
        run.loader("train", Unsplit(), lanes=2)
