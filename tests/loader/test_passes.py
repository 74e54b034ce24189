"""A loader's passes when a batch raises, when others are read beside them, and when the data changes."""

import contextlib
import zipfile

import pytest
import torch
from project import record
from stops import assert_resumes_everywhere

from runner import Run, RunnerError
from runner.loader import Plain, Seeded, seeded_loader


class Rows:
    size, broken = 8, ()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("corrupt image")
        return index


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def collate(items):
    if 2 in items or 7 in items:
        raise OSError("corrupt image")
    return torch.tensor(items)


def take(function):
    try:
        return function().tolist()
    except OSError:
        return "failed"


@pytest.mark.parametrize(
    ("option", "kind"),
    [(Seeded(0), "map"), (Seeded(2), "map"), (Plain(0), "map"), (Plain(1), "map"), (Seeded(0), "stream")],
    ids=str,
)
def test_a_batch_that_raises_is_consumed_and_its_pass_goes_on(tmp_path, option, kind):
    data = Rows()
    data.broken, one_pass = (2, 7), [[0, 1], "failed", [4, 5], "failed"]
    with Run(tmp_path, loader=option) as run:
        loader = run.loader("data", data, 2) if kind == "map" else run.loader("data", Stream(), 2, collate_fn=collate)
        assert [take(loader.next) for _ in range(8)] == one_pass * 2 and loader.pass_ended
        batches = iter(loader)
        assert [take(lambda: next(batches)) for _ in range(4)] == one_pass and list(batches) == []


@pytest.mark.parametrize("kind", ["map", "stream"])
def test_a_run_that_skips_failed_batches_resumes(tmp_path, kind):
    def main(run, tick):
        data, seen = Rows() if kind == "map" else Stream(), []
        loader = run.loader("data", data, 2, shuffle=kind == "map", collate_fn=collate, num_workers=0)
        run.track(seen=seen)
        for _ in run.steps(7):
            seen.append(take(loader.next))
            tick(run)
        return seen

    assert "failed" in assert_resumes_everywhere(tmp_path, main)


@pytest.mark.parametrize("keys", [int, str])
def test_an_open_pass_keeps_its_order_whatever_else_is_read(tmp_path, keys):
    class Weighted:
        def __init__(self):
            self.weights = torch.ones(10)

        def __iter__(self):
            return map(keys, torch.multinomial(self.weights, 10, replacement=True).tolist())

    def main(run, tick):
        sampler, seen = Weighted(), []
        train = run.loader("train", {keys(n): n for n in range(10)}, 2, sampler=sampler, num_workers=0)
        run.track(weights=sampler.weights, seen=seen)
        for _, batch in run.enumerate(train):
            seen += [batch.tolist(), train.next().tolist(), next(iter(train)).tolist(), next(iter(train)).tolist()]
            sampler.weights[batch] *= 0.01
            tick(run)
        return seen

    assert_resumes_everywhere(tmp_path, main)


def test_a_dataset_that_the_loop_makes_longer_keeps_its_open_pass(tmp_path):
    def main(run, tick):
        data, seen = Rows(), []
        train = run.loader("train", data, 2, shuffle=True, num_workers=0)
        run.track(seen=seen)
        for step in run.steps(9):
            data.size = 8 + 4 * (step // 3)
            seen += train.next().tolist()
            tick(run)
        return seen

    assert_resumes_everywhere(tmp_path, main)


@pytest.mark.parametrize("made_at", [{0}, {2}, {1, 4}, set(range(7))], ids=str)
def test_a_loader_made_inside_the_loop_keeps_its_place(tmp_path, made_at, caplog):
    def main(run, tick):
        train, seen = None, []
        run.track(seen=seen)
        for step in run.steps(7):
            if step in made_at:
                train = run.loader("train", torch.arange(6) + step, 2, shuffle=True)
            seen += train.next().tolist() if train else []
            tick(run)
        return seen

    assert_resumes_everywhere(tmp_path, main)
    assert not caplog.text


@pytest.mark.parametrize(
    ("option", "change", "reason"),
    [
        ("seeded", {"SIZE": 10}, "had 8 samples in batches of 2, and now has 10"),
        ("plain", {"STEP": -1}, "gives its open pass another order"),
    ],
)
def test_a_resume_that_cannot_keep_its_open_pass_is_marked(project, option, change, reason):
    code = """
        import os
        def main(run):
            rows = range(int(os.environ.get("SIZE", 8)))
            train = run.loader("train", rows, 2, sampler=rows[:: int(os.environ.get("STEP", 1))], num_workers=0)
            run.track(seen=[])
            for step in run.steps(3):
                train.next()
                if step < 2:
                    run.stop()
    """
    project.experiment("x", code)
    for _ in range(2):
        project.run("+exp=x", f"loader={option}", code=75)
    assert not record(project.only_run()).get("inexact")
    project.run("+exp=x", f"loader={option}", env=change)
    assert reason in record(project.only_run())["inexact"][0]


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
    module.state.GradientState._reset_state()


@pytest.mark.parametrize("loop", ["run.enumerate", "enumerate"])
def test_a_pass_that_would_lose_accelerates_last_update_is_refused(tmp_path, accelerate, loop):
    def updates(folder, batches, remedy=False, **kw):
        plugin, model = accelerate.utils.GradientAccumulationPlugin(num_steps=4, **kw), torch.nn.Linear(1, 1)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
        accelerator.sync_gradients = True
        with Run(tmp_path / folder) as run:
            train, valid = (run.loader(name, torch.ones(size, 1)) for name, size in (("train", batches), ("valid", 3)))
            model, optimizer, train = accelerator.prepare(model, torch.optim.Adam(model.parameters()), train)
            for _ in run.epochs(2):
                for i, x in (run.enumerate if loop == "run.enumerate" else enumerate)(train):
                    if remedy:
                        accelerator.sync_gradients = (i + 1) % 4 == 0 or train.pass_ended
                    with contextlib.nullcontext() if remedy else accelerator.accumulate(model):
                        accelerator.backward(model(x).sum())
                        optimizer.step(), optimizer.zero_grad()
                    list(valid)
        return optimizer.state[model.weight]["step"]

    with pytest.raises(RunnerError, match=r"its last update is lost(.|\n)*run.attach"):
        updates("lost", 10)
    assert updates("remedy", 10, remedy=True) == 6
    assert updates("even", 8) == 4
    assert updates("running on", 10, sync_with_dataloader=False) == 5


def test_workers_each_have_their_own_place_in_a_file_that_the_dataset_holds_open(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for index in range(400):
            archive.writestr(str(index), str(index).ljust(9000))

    class Archived:
        archive = zipfile.ZipFile(tmp_path / "data.zip")

        def __len__(self):
            return 400

        def __getitem__(self, index):
            return int(self.archive.read(str(index)))

    loader = seeded_loader(Archived(), 20, num_workers=3)
    assert torch.cat(list(loader)).tolist() == list(range(400))
    loader.close()
