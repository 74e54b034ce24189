"""`Run` on its own, as a notebook uses it."""

import collections
import copy
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from project import assert_same, rows
from stops import Interrupted, assert_resumes, run_with
from torch import nn

from runner import Run, RunnerError
from runner.checkpoint import BestAndLatest, Latest, Nothing


def scored(scores):
    def main(run, tick):
        weight = torch.zeros(())
        run.track(weight=weight)
        for epoch in run.epochs(len(scores)):
            tick(epoch)
            weight.fill_(epoch)
            run.log(score=scores[epoch])
            weight += 0.5
        run.load_best()
        return weight.item()

    return main


def files(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_best_is_the_state_at_the_peak_and_latest_the_last(tmp_path):
    assert run_with(tmp_path, scored([1, 2, 9, 3, 4, 9, 5, 6]), monitor="score", mode="max") == 2
    assert torch.load(tmp_path / "checkpoints/best.pt")["weight"] == 2
    assert torch.load(tmp_path / "checkpoints/latest.pt")["weight"] == 7.5
    assert files(tmp_path) == ["best-2-3.pt", "best.pt", "latest.pt", "step-7.pt", "step-8.pt"]


def test_the_best_score_survives_a_resume(tmp_path):
    run_with(tmp_path, scored([0.9, 0.8]), stop=1, monitor="score", mode="max")
    assert run_with(tmp_path, scored([0.9, 0.8]), monitor="score", mode="max") == 0
    assert torch.load(tmp_path / "checkpoints/best.pt")["_runner"]["score"] == 0.9


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 1)])
def test_nan_is_never_best_and_the_metrics_stay_strict_json(tmp_path, mode, best):
    assert run_with(tmp_path, scored([math.nan, 2, math.nan, 1, math.nan]), monitor="score", mode=mode) == best
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert rows(tmp_path)[0] == {"step": 0, "score": "NaN"}


def test_top_k_keeps_the_k_best_and_steps_are_ordered_as_numbers(tmp_path):
    run_with(tmp_path, scored([5, 1, 7, 3, 0, 8, 2, 9, 9, 9, 9]), monitor="score", mode="min", keep_best=3, keep_last=3)
    steps = ["step-10.pt", "step-11.pt", "step-9.pt"]
    assert files(tmp_path) == ["best-1-2.pt", "best-4-5.pt", "best-6-7.pt", "best.pt", "latest.pt", *steps]


@pytest.mark.parametrize(("policy", "kept"), [(Latest, ["latest.pt", "step-3.pt"]), (Nothing, [])])
def test_options_that_keep_no_best_leave_the_last_state(tmp_path, policy, kept):
    with Run(tmp_path, checkpoint=policy(monitor="score", mode="min")) as run:
        assert scored([1, 0, 2])(run, lambda step: None) == 2.5
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == kept


@pytest.mark.parametrize(("cost", "interval"), [(0.0, 5), (0.1, 20), (2, 400), (60, 600)])
def test_the_default_cadence_spends_half_a_percent_within_its_bounds(cost, interval):
    assert BestAndLatest().due(7, interval + 0.01, cost)
    assert not BestAndLatest().due(7, interval - 0.01, cost)


def test_a_set_cadence_replaces_the_default():
    assert [step for step in range(1, 10) if BestAndLatest(every_steps=4).due(step, 999, 0)] == [4, 8]
    assert [BestAndLatest(every_seconds=900).due(1, seconds, 0) for seconds in (899, 900)] == [False, True]


def test_every_kind_of_state_is_restored_in_place(tmp_path):
    def main(run, tick):
        zeros = torch.zeros(2)
        hidden, history, counts = [zeros, zeros], [], collections.defaultdict(int)
        window, array, seen = collections.deque(maxlen=3), np.zeros(2, np.float32), set()
        scale = nn.Parameter(torch.ones(1))
        nets = {"a": nn.Linear(2, 2), "b": [nn.Linear(2, 2)]}
        optimizer = torch.optim.SGD([scale, *nets["a"].parameters()], lr=0.1, momentum=0.9)
        sources = [
            torch.Generator().manual_seed(1),
            np.random.default_rng(2),
            np.random.RandomState(3),
            random.Random(4),
        ]
        run.track(hidden=hidden, history=history, counts=counts, window=window, array=array, seen=seen)
        run.track(scale=scale, nets=nets, optimizer=optimizer, first=sources[0], others=sources[1:])
        state = run.state(total=np.float32(0), path=Path("a"), text=b"", betas=OmegaConf.create([1, 2]))
        for step in run.steps(5):
            tick(step)
            draws = [torch.rand(1, generator=sources[0]).item(), *(source.random() for source in sources[1:])]
            hidden[0], hidden[1] = hidden[0] + draws[0], hidden[1] - draws[1] + zeros
            history.append({"draws": draws, np.int64(step): np.arange(step)[::-1].sum()})
            counts[step % 2] += 1
            window.append(step)
            seen.add(step)
            array += draws[2]
            state.total += np.float32(draws[3])
            state.path, state.text = state.path / "b", state.text + b"\xff"
            (nets["a"](hidden[0]) * scale).sum().backward()
            optimizer.step()
            if step == 1:
                nets["a"].bias.requires_grad_(False)
                nets["b"][0].eval()
        kinds = [type(value).__name__ for value in (state.total, state.path, counts, window)]
        values = [hidden, history, counts, list(window), array.tolist(), seen, scale, scale.grad, zeros]
        return [*values, nets["a"].state_dict(), nets["b"][0].training, kinds, state.total, state.path, state.text]

    assert assert_resumes(tmp_path, main, 5)[-4] == ["float32", "PosixPath", "defaultdict", "deque"]
    assert torch.load(tmp_path / "stopped/checkpoints/latest.pt")["window"] == [2, 3, 4]


Transition = collections.namedtuple("Transition", "state reward")


def test_a_replay_buffer_that_grows_and_weights_that_move_resume_inside_a_pass(tmp_path):
    def main(run, tick):
        buffer = collections.deque([Transition(torch.ones(1) * i, i) for i in range(6)], 50)
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(9), 9)
        replay = run.loader("replay", buffer, 2, shuffle=True, num_workers=1)
        mined, seen = run.loader("mined", torch.arange(9), 2, sampler=sampler), []
        run.track(buffer=buffer, weights=sampler.weights, seen=seen)
        for step in run.steps(9):
            tick(step)
            seen += [replay.next().reward, mined.next()]
            sampler.weights[seen[-1]] *= 0.1
            buffer.append(Transition(torch.zeros(1), 10 + step))
        return [seen, type(buffer[-1]) is Transition]

    assert assert_resumes(tmp_path, main, 9)[1]


def test_optimizer_state_keeps_a_dtype_other_than_its_parameters(tmp_path):
    def main(run, tick):
        model = nn.Linear(3, 1).bfloat16()
        optimizer = torch.optim.NAdam(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(4):
            tick(step)
            model(torch.randn(3).bfloat16()).backward()
            optimizer.step()
        return optimizer.state_dict()

    assert_resumes(tmp_path, main, 4)


def test_a_break_is_seen_while_a_bar_holds_the_iterator(tmp_path):
    from tqdm import tqdm

    with Run(tmp_path, checkpoint=BestAndLatest(monitor="score", mode="min")) as run:
        weight = torch.zeros(())
        run.track(weight=weight)
        bar = tqdm(iter(run.epochs(9)), disable=True)
        held = iter(bar)
        for epoch in held:
            try:
                raise Interrupted
            except Interrupted:
                run.log(score=weight.add_(1))
            if epoch == 2:
                break
        run.load_best()
    assert weight == 1 and [row["step"] for row in rows(tmp_path)] == [0, 1, 2]
    assert torch.load(tmp_path / "checkpoints/step-3.pt")["weight"] == 3


def test_a_lazy_module_resumes(tmp_path):
    def main(run, tick):
        model = nn.LazyLinear(2)
        run.track(model=model)
        for step in run.steps(3):
            tick(step)
            model(torch.randn(1, 3)).sum().backward()
        return [model.weight.data, model.weight.grad]

    assert_resumes(tmp_path, main, 3)


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    with Run(tmp_path) as run:
        model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
        model[1].weight = model[0].weight
        run.track(model=model)
        for _ in run.steps(1):
            pass
    saved = torch.load(tmp_path / "checkpoints/latest.pt")["model"]
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    assert (tmp_path / "checkpoints/latest.pt").stat().st_size < 1.2 * 400_000


def test_a_checkpoint_is_the_state_at_its_boundary_however_late_it_is_written(tmp_path):
    with Run(tmp_path, checkpoint=BestAndLatest(every_steps=1, keep_last=9)) as run:
        weight = torch.zeros(2_000_000)
        run.track(weight=weight)
        for _ in run.steps(5):
            weight += 1
    for step in range(1, 6):
        assert torch.load(tmp_path / f"checkpoints/step-{step}.pt")["weight"].unique().tolist() == [step]


def test_when_memory_is_short_the_save_is_made_in_the_foreground(tmp_path, monkeypatch):
    import threading

    import psutil

    monkeypatch.setattr(psutil, "virtual_memory", lambda: collections.namedtuple("Memory", "available")(2**20))
    writers, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda *a: (writers.append(threading.current_thread()), save(*a)))
    with Run(tmp_path) as run:
        weight = torch.zeros(10_000_000)
        run.track(weight=weight)
        for _ in run.steps(2):
            weight += 1
    assert writers == [threading.main_thread()]
    assert torch.load(tmp_path / "checkpoints/latest.pt")["weight"].unique().tolist() == [2]


@pytest.mark.parametrize("compiled", [("whole", "none"), ("part", "none"), ("none", "whole"), ("whole", "part")])
def test_compiling_leaves_clean_keys_in_both_directions(tmp_path, compiled):
    def experiment(how):
        def main(run, tick):
            model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1))
            if how == "part":
                model[0][1] = torch.compile(model[0][1], backend="eager")
            model = torch.compile(model, backend="eager") if how == "whole" else model
            optimizer = torch.optim.Adam(model.parameters())
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(4):
                tick(step)
                model(torch.randn(4, 2)).square().sum().backward()
                optimizer.step()
            return [parameter.data for parameter in model.parameters()]

        return main

    run_with(tmp_path / "a", experiment(compiled[0]), stop=2)
    assert "0.1.running_mean" in torch.load(tmp_path / "a/checkpoints/latest.pt")["model"]
    assert_same(run_with(tmp_path / "a", experiment(compiled[1])), run_with(tmp_path / "b", experiment("none")))


def test_averages_are_weighted_saved_and_written_by_the_next_log(tmp_path):
    def main(run, tick):
        run.state(unused=0)
        for step in run.steps(4):
            tick(step)
            run.average(batch_size=step + 1, loss=torch.tensor(float(step), requires_grad=True), plain=np.float32(2))
            if step == 2:
                assert run.log(extra=torch.tensor([1, 2])) == {"loss": 8 / 6, "plain": 2, "extra": [1, 2]}
        return rows(run.dir)

    assert_resumes(tmp_path, main, 4)
    assert rows(tmp_path / "stopped")[1] == {"step": 4, "loss": 3, "plain": 2}


def test_break_saves_at_once_and_load_best_comes_after(tmp_path):
    from tqdm import tqdm

    with Run(tmp_path, checkpoint=BestAndLatest(monitor="score", mode="min")) as run:
        weight = torch.zeros(())
        run.track(weight=weight)
        for _, epoch in enumerate(tqdm(run.epochs(9), disable=True)):
            run.log(score=weight.add_(1))
            if epoch == 2:
                break
        weight.fill_(-1)
        run.load_best()
    assert weight == 1
    assert torch.load(tmp_path / "checkpoints/step-3.pt")["weight"] == 3


def test_the_runner_draws_from_no_global_generator(tmp_path):
    def draw():
        return random.random(), np.random.randn(), torch.rand(1).item()

    with Run(tmp_path, seed=5, checkpoint=BestAndLatest(monitor="score", mode="min", every_steps=1)) as run:
        run.track(model=copy.deepcopy(nn.ReLU()))
        loader, drawn = run.loader("data", list(range(9)), 2, shuffle=True), []
        for step in run.steps(7):
            loader.next()
            run.log(score=-step)
            drawn.append(draw())
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    assert drawn == [draw() for _ in range(7)]


def loops_side_by_side(run):
    for _ in zip(run.steps(3), run.enumerate("abc"), strict=True):
        pass


def spent_pass(run):
    batches = run.enumerate("abc")
    for _ in run.epochs(2):
        for _ in batches:
            pass


def late_track(run):
    for _ in run.steps(1):
        run.track(late=[])


def open_iterator(run):
    batches = iter(run.loader("data", range(9), 1))
    for _ in run.steps(2):
        next(batches)


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda run: run.track(patience=0), "saved without being tracked"),
        (lambda run: run.track(thing=(n for n in [1])), "state_dict"),
        (lambda run: run.track(_runner=[]), "another name"),
        (lambda run: (run.loader("a", [1]), run.loader("a", [1])), "own name"),
        (lambda run: run.loader("a", [1], colate_fn=list), "Did you mean collate_fn"),
        (lambda run: run.loader("a", []), "empty"),
        (lambda run: run.loader("a", [1], 2, drop_last=True), "no batch"),
        (lambda run: run.average(loss=torch.ones(2)), "mean first"),
        (lambda run: run.log(step=1), "another name"),
        (lambda run: run.log(image=object()), "run.save"),
        (lambda run: run.epochs(2.5), "whole number"),
        (lambda run: run.save("../out.pt", 1), "inside the run"),
        (lambda run: run.save("run.json", 1), "belongs to the runner"),
        (lambda run: run.save("table.csv", 1), r"\.json"),
        (loops_side_by_side, r"loader\.next\(\)"),
        (spent_pass, "for each pass"),
        (lambda run: run.enumerate(torch.utils.data.DataLoader([1])), r"run\.loader"),
        (lambda run: run.enumerate(iter([1])), "or a list"),
        (lambda run: run.enumerate([1], 0.5), "whole number"),
        (late_track, "above the loop"),
        (open_iterator, r"loader\.next\(\)"),
    ],
)
def test_misuse_raises_at_once_and_names_the_remedy(tmp_path, misuse, remedy):
    with pytest.raises(RunnerError, match=remedy), Run(tmp_path) as run:
        misuse(run)


def test_saved_and_tracked_names_must_agree(tmp_path):
    run_with(tmp_path, scored([1, 2]), stop=1)
    with pytest.raises(RunnerError, match=r"saved but not tracked: weight\n.*tracked but not saved: other"):
        run_with(tmp_path, lambda run, tick: (run.track(other=[]), next(run.epochs(2))))


def test_the_config_is_read_only(tmp_path):
    with pytest.raises(Exception, match="read-only"):
        Run(tmp_path, {"lr": 1}).cfg.lr = 2


@pytest.mark.parametrize("name", ["a.pkl", "a.pkl.gz", "deep/a.json", "a.pt"])
def test_artifacts_come_back_and_a_failed_save_leaves_the_old_one(tmp_path, name):
    with Run(tmp_path) as run:
        assert run.save(name, {"x": [1, math.inf]}) == tmp_path / name
        with pytest.raises(Exception, match=r"function|local|lambda"):
            run.save(name, lambda: 0)
        assert run.load(name) == {"x": [1, math.inf]}
    assert not list(tmp_path.rglob("*.partial"))
