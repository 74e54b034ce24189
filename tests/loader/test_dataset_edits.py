"""A map-style dataset gives the same batches at any number of workers, whatever it draws from or the loop edits."""

import dataclasses
import functools
import multiprocessing
import os
import random
import sys
from collections import deque

import numpy as np
import pytest
import torch
from project import assert_same, rows
from torch.utils import data

import runner.loader
from runner import RunnerError

RNG = np.random.default_rng(0)
SCALE = 1
step = 0
THIS = sys.modules[__name__]
OPEN = []


def seeded_loader(*arguments, **kw):
    OPEN.append(runner.loader.seeded_loader(*arguments, **kw))
    return OPEN[-1]


@pytest.fixture(autouse=True)
def no_workers_left():
    yield
    while OPEN:
        OPEN.pop().close()


class Data(data.Dataset):
    shift = 0
    steps_taken = 0

    def __init__(self, read, held=None):
        self.read, self.held, self.step = read, held, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(self, index) + self.shift + self.step


@dataclasses.dataclass(slots=True)
class Row:
    value: object


class Jitter:
    rng = random.Random(0)

    @property
    def amount(self):
        return self.rng.gauss()


def on_first_use(self, _):
    self.held = self.held or np.random.default_rng()
    return self.held.random()


def in_each_process(self, _):
    if self.held[0] != os.getpid():
        self.held = os.getpid(), np.random.default_rng(0)
    return self.held[1].random()


def give_generator(_):
    data.get_worker_info().dataset.held = np.random.default_rng()


def closure():
    rng = torch.Generator()
    return Data(lambda *_: torch.rand((), generator=rng, dtype=torch.float64))


DRAWING = {
    "python": lambda: Data(lambda self, _: self.held.gauss(), random.Random()),
    "numpy": lambda: Data(lambda self, _: self.held.spawn(1)[0].random(), np.random.default_rng()),
    "legacy numpy": lambda: Data(lambda self, _: self.held["a"].value.randn(), {"a": Row(np.random.RandomState())}),
    "closure": closure,
    "bound method": lambda: Data(lambda self, _: self.held(), functools.partial(np.random.default_rng().random)),
    "deep in a long list": lambda: Data(
        lambda self, _: self.held[3000][0].random(), [*range(3000), (random.Random(),), 0]
    ),
    "global": lambda: Data(lambda *_: RNG.random()),
    "class attribute": lambda: Data(lambda self, _: self.held.amount, Jitter()),
    "made on first use": lambda: Data(on_first_use),
    "made again in each process": lambda: Data(in_each_process, (0, np.random.default_rng(0))),
    "in one of many datasets": lambda: data.Subset(
        data.ConcatDataset([Data(on_first_use) for _ in range(70)]), range(0, 120, 10)
    ),
}


@pytest.mark.parametrize("make", DRAWING.values(), ids=DRAWING)
def test_a_datasets_own_generator_gives_the_same_draws_at_any_worker_count_and_after_a_resume(make):
    straight, before, after = (seeded_loader(make(), 3, True, num_workers=workers) for workers in (0, 2, 0))
    expected, seen = [straight.next() for _ in range(8)], [before.next() for _ in range(6)]
    after.load_state_dict(before.state_dict())
    assert_same([*seen, after.next(), after.next()], expected)
    assert len(torch.cat(expected).unique()) == 24


def test_a_generator_of_collate_fn_or_from_worker_init_fn_is_seeded_too():
    def batches(workers):
        dataset, rng = DRAWING["numpy"](), random.Random()
        kw = {"collate_fn": lambda samples: [*samples, rng.random()], "worker_init_fn": give_generator}
        return list(seeded_loader(dataset, 3, num_workers=workers, **kw))

    assert batches(2) == batches(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_the_loop_shares_is_left_as_it_was(workers):
    shared, alone = random.Random(1), random.Random(1)
    loader = seeded_loader(Data(lambda self, _: os.getpid() + 0 * self.held.gauss(), shared), 3, num_workers=workers)
    pids = set()
    for _ in range(6):
        pids.update(loader.next().tolist())
        assert shared.gauss() == alone.gauss()
    assert len(pids) == 1


def test_holding_a_global_generator_changes_no_draw():
    held = Data(lambda self, _: self.held[0]() + self.held[1].rand(), (random.random, np.random.mtrand._rand))
    named = Data(lambda *_: random.random() + np.random.rand())
    assert_same(*(list(seeded_loader(each, 3, num_workers=0)) for each in (held, named)))


def test_an_earlier_releases_place_is_marked_only_if_the_dataset_has_a_generator(caplog):
    for dataset in (Data(lambda _, index: index), DRAWING["global"]()):
        loader = seeded_loader(dataset, 3, num_workers=0)
        loader.load_state_dict(loader.state_dict())
        assert not caplog.text
        loader.load_state_dict({key: value for key, value in loader.state_dict().items() if key != "format"})
    assert "now seeds its dataset's own generators for each batch" in caplog.text


def middle(self, _):
    return self.held[len(self.held) // 2]


def add_to_middle(dataset):
    dataset.held[len(dataset.held) // 2] += 1


def add_to_row(dataset):
    middle(dataset, 0).value += 1


def scaled(*_):
    return SCALE


def set_scale(_):
    THIS.SCALE += 1


def set_shift(_):
    Data.shift += 1


def with_subclass():
    return type("Child", (Data,), {"__module__": __name__})(scaled)


def imported(*_):
    import test_dataset_edits

    return test_dataset_edits.SCALE


CHEAP = {
    "list": (lambda: Data(middle, [0] * 1000), add_to_middle),
    "dict": (lambda: Data(middle, dict.fromkeys(range(200), 0)), add_to_middle),
    "rows": (lambda: Data(lambda self, _: middle(self, 0).value, [Row(0) for _ in range(200)]), add_to_row),
    "array": (lambda: Data(middle, np.zeros(1000)), add_to_middle),
    "large tensor": (lambda: Data(middle, torch.zeros(10**5)), add_to_middle),
    "global": (lambda: Data(scaled), set_scale),
    "module attribute": (lambda: Data(imported), set_scale),
    "class attribute": (lambda: Data(scaled), set_shift),
    "new class attribute": (with_subclass, lambda dataset: setattr(type(dataset), "shift", 1)),
    "globals()": (lambda: Data(lambda *_: globals()["scale".upper()]), set_scale),
    "append": (lambda: Data(middle, list(range(5000))), lambda dataset: dataset.held.extend([1, 2])),
    "full deque": (lambda: Data(middle, deque(range(5000), 5000)), lambda dataset: dataset.held.append(1)),
}
LARGE = {
    "list": (lambda: Data(middle, [0] * 5000), add_to_middle),
    "rows": (lambda: Data(lambda self, _: middle(self, 0).value, [Row(0) for _ in range(5000)]), add_to_row),
    "array": (lambda: Data(middle, np.zeros(10**5)), add_to_middle),
}


def edited(make, edit, steps, workers, **kw):
    """Two passes of six batches, with an edit before each of `steps`."""
    THIS.SCALE, Data.shift = 1, 0
    dataset, seen = make(), []
    loader = seeded_loader(dataset, 2, num_workers=workers, **kw)
    try:
        for number in range(12):
            if number in steps:
                edit(dataset)
            seen.append(loader.next())
    finally:
        THIS.SCALE, Data.shift = 1, 0
    return seen


@pytest.mark.parametrize(("make", "edit"), CHEAP.values(), ids=CHEAP)
def test_an_edit_in_mid_pass_reaches_the_workers(make, edit):
    expected = edited(make, edit, {3}, 0)
    assert_same(edited(make, edit, {3}, 1), expected)
    assert not torch.equal(expected[2], expected[3])


@pytest.mark.parametrize(("make", "edit"), LARGE.values(), ids=LARGE)
def test_an_edit_to_large_data_reaches_the_workers_between_passes_and_is_refused_within_one(make, edit):
    assert_same(edited(make, edit, {6}, 1), edited(make, edit, {6}, 0))
    with pytest.raises(RunnerError, match=r"dataset.held(\[2500\])? changed in the middle of a pass"):
        edited(make, edit, {3}, 1)


@pytest.mark.parametrize("then", ["save", "another edit", "append"])
def test_nothing_hides_an_edit_that_the_workers_have_missed(then):
    dataset = Data(middle, [0] * 5000)
    loader = seeded_loader(dataset, 1, num_workers=1)
    loader.next(), add_to_middle(dataset), loader.next()
    dataset.step += then == "another edit"
    dataset.held += [0] * (then == "append")
    with pytest.raises(RunnerError, match="changed in the middle of a pass"):
        loader.state_dict() if then == "save" else loader.next()


def test_a_missed_edit_is_marked_if_the_loader_is_closed_before_it_could_refuse(caplog):
    dataset = Data(middle, [0] * 5000)
    loader = seeded_loader(dataset, 1, num_workers=1)
    loader.next(), add_to_middle(dataset), loader.next(), loader.close()
    assert "not exact" in caplog.text and "changed in the middle of a pass" in caplog.text


def test_an_edit_after_a_pass_that_was_left_early_is_in_time():
    dataset = Data(middle, [0] * 5000)
    loader = seeded_loader(dataset, 1, num_workers=1)
    for epoch in range(2):
        for number, batch in enumerate(loader):
            assert batch == epoch
            if number == 3:
                break
        add_to_middle(dataset)


def test_what_the_dataset_never_reads_does_not_restart_the_workers():
    loader, pids = (
        seeded_loader(Data(lambda self, _: os.getpid() * SCALE + (self.held == "eval")), 2, num_workers=1),
        set(),
    )
    for _ in range(14):
        THIS.step += 1
        Data.steps_taken += 1
        pids.update(loader.next().tolist())
    assert len(pids) == 1 and os.getpid() not in pids


def cached(self, index):
    self.held[index] = index
    return index


@pytest.mark.parametrize("wrap", [lambda memory: memory, np.ctypeslib.as_array], ids=["ctypes", "numpy"])
def test_workers_may_fill_a_cache_in_shared_memory(wrap):
    loader = seeded_loader(Data(cached, wrap(multiprocessing.RawArray("d", 10**5))), 1, num_workers=1)
    assert torch.cat([*loader, *loader]).tolist() == [*range(12)] * 2


def test_a_hugging_face_datasets_transform_is_watched_and_seeded():
    datasets = pytest.importorskip("datasets")

    def batches(workers):
        dataset = datasets.Dataset.from_dict({"x": range(6)})
        loader = seeded_loader(dataset, 2, num_workers=workers)
        first = loader.next()
        dataset.set_transform(lambda batch: {"x": RNG.random(len(batch["x"]))})
        return [first, *loader]

    assert_same(batches(2), batches(0))


def test_a_stream_is_copied_whole_for_each_lane_whatever_its_long_list_begins_with():
    class Stream(data.IterableDataset):
        def __init__(self):
            self.parts = [*range(300), (random.Random(0),)]

        def __iter__(self):
            info = data.get_worker_info()
            return ((index, self.parts[-1][0].random()) for index in range(info.id, 8, info.num_workers))

    assert_same(*(list(seeded_loader(Stream(), 2, lanes=2, num_workers=workers)) for workers in (0, 2)))


EXPERIMENT = """
    import os
    from random import random
    import numpy as np
    import torch
    rng, scale = np.random.default_rng(0), 1

    class Data:
        def __init__(self):
            self.labels, self.weights = [0] * 5000, torch.ones(3)
        def __len__(self):
            return 5
        def __getitem__(self, index):
            return self.labels[2500] + scale * rng.random() + random()

    def main(run):
        global scale
        dataset, scale = Data(), 2
        options = {"num_workers": int(os.environ["WORKERS"]), "multiprocessing_context": os.environ.get("START")}
        train = run.loader("train", dataset, 1, **options)
        for epoch in run.epochs(2):
            for i, batch in run.enumerate(train):
                run.log(x=batch.item(), own=rng.random())
                dataset.labels[2500] += os.environ.get("EDIT") == f"{epoch},{i}"
                if os.environ.get("STOP") == f"{epoch},{i}":
                    os.kill(os.getpid(), 15)
                if i == 3:
                    break
            dataset.labels[2500] += 1
            scale += 1
"""


@pytest.mark.slow
def test_a_run_resumes_at_another_worker_count_and_also_after_a_refusal(project):
    project.experiment("x", EXPERIMENT)
    project.run("+exp=x", "directory.root=unstopped", env={"WORKERS": 0, "EDIT": "1,1"})
    project.run("+exp=x", env={"WORKERS": 1, "STOP": "0,1", "START": "spawn"}, code=143)
    assert "changed in the middle of a pass" in project.run("+exp=x", env={"WORKERS": 2, "EDIT": "1,1"}, code=2).text
    project.run("+exp=x", env={"WORKERS": 0, "EDIT": "1,1"})
    assert rows(project.only_run()) == rows(project.only_run("unstopped"))
