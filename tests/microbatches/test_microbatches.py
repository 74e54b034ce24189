"""The same bits on any number of ranks."""

import json
import shlex

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from project import Project, assert_same, assert_same_run, record, run_ranks, tracked

from runner import Run
from runner.errors import MisuseError, RunnerError
from runner.loader.source import held_by
from runner.microbatches.tree import Fold, subtrees

slow = pytest.mark.slow
SPLIT = """
    import os, random, signal, threading
    import numpy as np, torch
    from torch import nn
    from runner.microbatches import buckets

    buckets._BYTES = 64  # Several buckets, which go during the backward pass.

    class Noisy(torch.utils.data.Dataset):
        def __init__(self, size):
            self.x = torch.randn(size, 1, 4, 4)
        def __len__(self):
            return len(self.x)
        def __getitem__(self, index):
            return self.x[index] + 0.1 * torch.randn(1), index % 2

    class Lanes(torch.utils.data.IterableDataset):
        def __init__(self, size):
            self.rows = Noisy(size)
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            return (self.rows[i] for i in range(len(self.rows)) if i * i // 7 % info.num_workers == info.id)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.3), nn.Flatten())
            self.head, self.rare, self.unused = nn.Linear(27, 2), nn.Linear(27, 2), nn.Linear(1, 1)
        def forward(self, x):
            h = self.body(x)
            return self.head(h) + (self.rare(h) if random.random() < 0.1 else 0)

    def main(run):
        cfg, kind = run.cfg, run.cfg.kind
        data, lanes = (Lanes, {"lanes": 12}) if kind == "lanes" else (Noisy, {})
        plain = run.loader("plain", Noisy(9), 4)
        train = run.loader("train", data(79), 24, shuffle=True, microbatches=6, **lanes)
        valid = run.loader("valid", data(29), 12, microbatches=6, **lanes)
        model, critic = Net().to(memory_format=torch.channels_last), nn.Linear(2, 1)
        optimizer, second = torch.optim.AdamW(model.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.1)
        scaler = torch.GradScaler("cpu", init_scale=2.0**18, enabled=kind == "rich")
        run.track(model=model, critic=critic, optimizer=optimizer, second=second, scaler=scaler)
        seen = run.state(rows=0)
        for epoch in run.epochs(3):
            for i, batch in run.enumerate(train):
                shift = np.random.randn()
                for x, y in batch:
                    with torch.autocast("cpu", torch.float16, enabled=kind == "rich"):
                        loss = nn.functional.cross_entropy(model(x + shift), y)
                    scaler.scale(loss).backward()
                    if kind == "rich" and random.random() < 0.2:
                        scaler.scale(model.head.weight.square().sum()).backward()
                    run.average(len(y), loss=loss)
                    seen.rows += len(y) * (kind == "counts")
                if kind != "rich" or i % 2:  # Else the gradients are there already in the next step.
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                for x, y in batch if kind == "rich" else ():
                    critic(model(x).detach()).square().mean().backward()
                second.step(), second.zero_grad()
                run.average(rows=batch.samples)
                if os.environ.get("KILL") == str(run.step):
                    [t.join() for t in threading.enumerate() if t.name == "runner-checkpoint"]
                    torch.distributed.is_initialized() and torch.distributed.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
            model.eval()
            with torch.no_grad():
                for batch in valid:
                    for x, y in batch:
                        run.average(len(y), score=nn.functional.cross_entropy(model(x), y))
                run.log(plain=sum(model(x).sum().item() for x, _ in plain))
            model.train()
        run.load_best()
        assert model.unused.weight.grad is None
        return torch.rand(1).item()
"""
CONFIG = "kind: plain\nloader: {num_workers: 0}\ncheckpoint: {monitor: score, mode: min, every_steps: 1}"


@pytest.fixture
def split(project):
    project.experiment("split", SPLIT, CONFIG)
    return project


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    made = {}

    def unstopped(kind):
        if kind not in made:
            project = Project(tmp_path_factory.mktemp("alone"))
            project.experiment("split", SPLIT, CONFIG)
            assert "Warning" not in project.run("+exp=split", f"kind={kind}").err
            made[kind] = project.only_run()
        return made[kind]

    return unstopped


@given(st.integers(1, 40), st.data())
@settings(derandomize=True, max_examples=100, deadline=None)
def test_any_split_of_the_microbatches_sums_in_one_order_with_little_memory(count, data):
    def add(left, right):
        return f"({left}+{right})"

    whole, across, ranks = Fold(count, add), Fold(count, add), data.draw(st.integers(1, count))
    for rank in range(ranks):
        own = Fold(count, add)
        for number in held_by(rank, ranks, count):
            for fold in (whole, own):
                fold.push((number, number + 1), str(number))
            assert len(own.sums) <= 2 * len(held_by(rank, ranks, count)).bit_length()
        assert [node for node, _ in own.sums] == subtrees(held_by(rank, ranks, count), count)
        for node, value in own.sums:
            across.push(node, value)
    assert across.sums == whole.sums and len(whole.sums) == 1


def test_the_gradient_is_the_mean_over_all_samples_of_a_short_batch_too(tmp_path):
    data, model = torch.randn(23, 3, dtype=torch.float64), torch.nn.Linear(3, 1).double()
    with Run(tmp_path) as run:
        train = run.loader("train", data, 16, microbatches=5)
        run.track(model=model)
        for i, batch in run.enumerate(train):
            rows = data[16 * i : 16 * i + 16]
            (wanted,) = torch.autograd.grad(model(rows).square().mean(), model.weight)
            model.weight.grad, sizes = torch.ones_like(wanted), []
            for x in batch:
                model(x).square().mean().backward()
                sizes.append(len(x))
            assert sizes == [[4, 3, 3, 3, 3], [4, 3]][i]
            torch.testing.assert_close(model.weight.grad, wanted + 1)


@pytest.mark.parametrize(
    ("kind", "count", "workers"),
    [
        ("plain", 2, 1),
        *(pytest.param(*each, marks=slow) for each in [("plain", 4, 0), ("rich", 3, 2), ("lanes", 4, 0)]),
    ],
)
def test_every_number_of_ranks_gives_the_same_run(split, alone, kind, count, workers):
    results = run_ranks(split, count, "+exp=split", f"kind={kind}", f"loader.num_workers={workers}")
    assert "Warning" not in results[0].err
    assert_same_run(split.only_run(), alone(kind))


@slow
@pytest.mark.parametrize("kind", ["rich", "lanes"])
def test_a_run_goes_on_with_any_number_of_ranks(split, alone, kind):
    for count, step in ((4, 3), (1, 5), (3, None)):
        results = run_ranks(split, count, "+exp=split", f"kind={kind}", env={"KILL": step}, codes=-9 if step else 0)
        assert "Warning" not in results[0].err
    assert "Resuming at epoch" in results[0].out
    assert_same_run(split.only_run(), alone(kind))
    assert not record(split.only_run()).get("inexact")
    assert json.loads(split.run("eval", split.only_run(), "--json").out)["result"] == record(alone(kind))["result"]


@slow
def test_state_that_depends_on_the_ranks_is_named(split):
    first, _ = run_ranks(split, 2, "+exp=split", "kind=counts", env={"KILL": 6}, codes=-9)
    assert first.err.count("run.state(rows) differs between the ranks") == 1
    assert "saved by 2 rank(s)" in split.refused("+exp=split", "kind=counts")
    verify = ["verify", "+exp=split", "--ranks", "2", "--steps", "1", "--inner"]
    assert "1 rank and 2 give different runs" in split.run(*verify, "4", "kind=counts", code=1).out
    assert "That is on 1 to 2 ranks" in split.run(*verify, "2").out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for x in batch:\n    break", "half read"),
        ("for x in batch:\n    run.log(a=1)", "half read"),
        (
            "for x in batch:\n    model(x).sum().backward()\n    optimizer.step()",
            "optimizer.step\\(\\) after that loop",
        ),
        ("run.track(norm=torch.nn.SyncBatchNorm(1))\nlist(batch)", "SyncBatchNorm mixes"),
        ("batch['x']", "for microbatch in batch"),
        ("run.parallel(model)", "leave run.parallel out"),
        ("run.loader('other', torch.ones(8, 1), 2, microbatches=4)", "all 4 microbatches together"),
    ],
)
def test_misuse_gets_its_remedy(tmp_path, body, message):
    with pytest.raises(MisuseError, match=message), Run(tmp_path) as run:
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        run.track(model=model, optimizer=optimizer)
        for _, batch in run.enumerate(run.loader("train", torch.ones(8, 1), 4, microbatches=2)):
            exec(body, {"batch": batch, "run": run, "model": model, "optimizer": optimizer, "torch": torch})


@slow
def test_the_stock_trainer_and_gpt_give_the_same_bits_on_two_ranks(project):
    for command in (
        ["+exp=digits", "epochs=1", "+microbatches=3"],
        ["+exp=gpt", "steps=4", "width=16", "eval_every=2"],
    ):
        assert "Warning" not in project.run(*command, "name=a/one").err
        assert "Warning" not in run_ranks(project, 2, *command, "name=a/two")[0].err
        assert_same_run(*project.runs("runs/a"))
        (project.dir / "runs/a").rename(project.dir / "runs" / command[0][5:])
    refusal = run_ranks(project, 2, "+exp=digits", "+microbatches=1", codes=2)[0].err
    assert "each of the 2 ranks needs one" in refusal


SEEN = """
    import os, torch
    def main(run):
        data = torch.arange(50)
        sampler = torch.utils.data.DistributedSampler(data[:48], run.world_size, run.rank) if run.cfg.own else None
        train = run.loader("train", data, 3, shuffle=not run.cfg.own, sampler=sampler)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=model, optimizer=optimizer)
        forward = run.parallel(model)
        for epoch in run.epochs(2):
            for i, x in run.enumerate(train):
                forward(x[:, None].float()).mean().backward()
                optimizer.step(), optimizer.zero_grad()
                if run.step <= int(os.environ.get("STOP", run.step)):  # The step after a stop is only its witness.
                    with open(f"seen-{epoch}", "a") as file:
                        file.write("".join(f"{n} " for n in x.tolist()))
                if os.environ.get("STOP") == str(run.step):
                    run.stop()
        return optimizer.state[model.weight]["step"].item() - run.step
"""


@slow
@pytest.mark.parametrize("own", [False, True])
def test_a_ddp_run_goes_on_with_other_ranks_as_a_child_and_loses_no_sample(project, own):
    project.experiment("seen", SEEN, f"own: {own}")
    run_ranks(project, 2, "+exp=seen", env={"STOP": 2}, codes=75)
    refusal = run_ranks(project, 3, "+exp=seen", codes=2)[0].err
    command = shlex.split(refusal.partition("torchrun --nproc-per-node=3 -m runner ")[2].splitlines()[0])
    assert "not exact" in run_ranks(project, 3, *command, env={"STOP": 3}, codes=75)[0].err
    (child,) = (folder for folder in project.runs() if record(folder)["parent"])
    run_ranks(project, 3, *command, env={"STOP": 4}, codes=75)
    project.run(f"resume={child}")
    for epoch in (0, 1):
        assert sorted(map(int, (project.dir / f"seen-{epoch}").read_text().split())) == list(range(48 if own else 50))
    (last,) = (record(folder) for folder in project.runs() if record(folder)["status"] == "finished")
    assert last["result"] == 0 and len(last["inexact"]) == 2


@pytest.mark.parametrize(
    "change", ["model.seen += len(x)", "model.seen.data.add_(len(x))", "model.seen = model.seen + 2"]
)
def test_a_buffer_that_would_lose_the_changes_of_other_microbatches_is_refused(tmp_path, change):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))
            self.register_buffer("mask", torch.ones(2))

    def seen(folder, *ignored):
        with Run(tmp_path / folder) as run:
            run.track(model=(model := Counter()))
            run.ignore(*ignored)
            for _, batch in run.enumerate(run.loader("train", torch.ones(8, 1), 4, microbatches=2)):
                for x in batch:
                    model.mask.fill_(1)
                    exec(change, {"model": model, "x": x})
        return model.seen

    with pytest.raises(RunnerError, match=r"run.ignore\('model.seen'\)"):
        seen("refused")
    assert seen("accepted", "model.seen") == 4


SMALL = """
    import torch
    def main(run):
        data = torch.randn(17, 9)
        train = run.loader("train", data, 12, microbatches=3)
        models = [torch.nn.Linear(9, 9).to(dtype) for dtype in (torch.bfloat16, torch.float16)]
        optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], 0.5)
        run.track(models=models, optimizer=optimizer)
        run.ignore("seconds")
        for _, batch in run.enumerate(train):
            for x in batch:
                loss = sum(model(x.to(model.weight.dtype)).square().mean() for model in models)
                loss.backward()
            optimizer.step(), optimizer.zero_grad()
            if run.cfg.leak == "weights":
                models[0].weight.data[4, 4] += loss.item()
            run.log(seconds=run.rank, **{"last": loss} if run.cfg.leak == "row" else {})
        return loss.item() if run.cfg.leak == "result" else None if run.rank else 1
"""


def test_16_bit_parameters_get_the_same_bits_on_any_number_of_ranks(project):
    project.experiment("small", SMALL, "leak: null")
    for count in (1, 2, 3):
        run_ranks(project, count, "+exp=small", f"directory.root=on{count}")
        assert_same(*(tracked(project.only_run(root) / "checkpoints/latest.pt") for root in ("on1", f"on{count}")))


@slow
@pytest.mark.parametrize(
    ("leak", "message"),
    [("row", "last differs between"), ("result", "The result differs between"), ("weights", "models[0].weight")],
)
def test_a_value_from_one_ranks_microbatches_is_refused(project, leak, message):
    project.experiment("small", SMALL, f"leak: {leak}")
    assert message in run_ranks(project, 2, "+exp=small", codes=2)[0].err


THREADS = """
    import torch
    from concurrent.futures import ThreadPoolExecutor

    def main(run):
        # Each kind has a bucket. On a card, torch itself has a thread for each device.
        weights = [torch.ones(2**20, dtype=kind, requires_grad=True) for kind in (torch.float32, torch.float64)]
        train, sums = run.loader("train", torch.arange(24.0), 2, microbatches=2), []
        run.track(weights=weights)
        with ThreadPoolExecutor(2) as pool:
            for _, batch in run.enumerate(train):
                for x in batch:
                    list(pool.map(torch.Tensor.backward, [(each * x).sum() for each in weights]))
                sums.append([each.grad.unique().item() for each in weights])
                for each in weights:
                    each.grad = None
        return sums
"""


def test_gradients_may_come_from_several_threads_at_once(project):
    project.experiment("x", THREADS)
    run_ranks(project, 2, "+exp=x")
    assert record(project.only_run())["result"] == [[2 * step + 0.5] * 2 for step in range(12)]
