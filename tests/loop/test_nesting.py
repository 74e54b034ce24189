"""Loops that nest and follow one another, in a `Run` of the test's own."""

import contextlib
import itertools
import random
import shutil
import time

import phases
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from project import assert_same, tracked, wait_for_saves
from stops import CONFIG, assert_resumes_everywhere, attempt, ending
from tqdm import tqdm

from runner import Run, RunnerError
from runner.checkpoint import BestAndLatest

STEPS = (2 + 3) * (3 + 2) + 2 * 2


def steps_on_disk(folder):
    return sorted(folder.glob("checkpoints/step-*.pt"))


@pytest.mark.slow
def test_two_phases_stopped_once_end_as_an_unstopped_run(tmp_path):
    """The ways to stop take turns, at every third batch. The next test has each of them at each batch."""
    ran = []
    expected = ending(tmp_path / "whole", attempt(tmp_path / "whole", phases.main, ran=ran, monitor="val_loss"))
    assert ran == list(range(STEPS)) and [row["step"] for row in expected[1]] == [5, 10, 15, 20, 25, 29]
    for step, (how, every) in zip(ran[::3], itertools.cycle([("stop", None), ("crash", 1), ("crash", 4)])):
        folder, options = tmp_path / str(step), {"monitor": "val_loss", "every_steps": every}
        assert attempt(folder, phases.main, **{how: step}, **options) is None
        assert_same(ending(folder, attempt(folder, phases.main, **options)), expected)


@pytest.mark.slow
@pytest.mark.long
def test_two_phases_stopped_at_every_batch_in_a_row_end_as_an_unstopped_run(tmp_path):
    assert_resumes_everywhere(tmp_path, phases.main, monitor="val_loss")


@pytest.mark.parametrize("fault", ["missing", "damaged"])
@pytest.mark.slow
def test_without_the_checkpoints_on_the_way_a_resume_is_longer_and_still_exact(tmp_path, fault):
    options = {"monitor": "val_loss", "every_steps": 1}
    expected = ending(tmp_path / "whole", attempt(tmp_path / "whole", phases.main, **options))
    attempt(tmp_path / "cut", phases.main, stop=21, **options)
    earlier = [path for path in steps_on_disk(tmp_path / "cut") if path.name != "step-22.pt"]
    lengths = []
    for number, lost in enumerate([[], *([path] for path in earlier), earlier]):
        folder, ran = shutil.copytree(tmp_path / "cut", tmp_path / str(number), symlinks=True), []
        for path in (folder / "checkpoints" / path.name for path in lost):
            path.unlink()
            if fault != "missing":
                path.write_bytes(b"torn")
        assert_same(ending(folder, attempt(folder, phases.main, ran=ran, **options)), expected)
        lengths.append(sum(step < 22 for step in ran))
    assert lengths[0] == 2 and lengths[-1] == 10 + 10  # The first phase's last two batches; all but the open pass.


@st.composite
def shapes(draw, depth=0):
    """Loops that follow one another. Each is its kind, its length, where it breaks, and the loops inside it."""
    kinds = st.sampled_from(["epochs", "steps", "loader", "list"])
    inner = st.just([]) if depth == 2 else shapes(depth + 1)
    loop = st.tuples(kinds, st.integers(0, 3), st.none() | st.integers(0, 2), st.booleans(), inner)
    return draw(st.lists(loop, min_size=depth == 0, max_size=2))


def program_of(shape):
    def main(run, tick):
        total = torch.zeros((), dtype=torch.float64)
        run.track(total=total)
        data = run.loader("data", torch.arange(3.0), 1, shuffle=True)

        def run_loops(loops, above):
            for kind, length, last, sometimes, inner in loops:
                seen, item = [], None
                run.track(**{f"seen{above}": seen})
                items = {"loader": data, "list": "abc"[:length]}.get(kind)
                for item in getattr(run, kind)(length) if items is None else run.enumerate(items, 1):
                    count, before = item if items is None else item[0] - 1, total.item() + random.random()
                    if inner and (count != 1 or not sometimes or not count):
                        run_loops(inner, above + 1)
                    else:
                        tick(run)
                    total.mul_(0.5).add_(before + torch.rand(()) + (item[1].item() if kind == "loader" else 0))
                    seen.append(count)
                    if random.random() < 0.5:
                        run.log(score=total)
                    if count == last:
                        break
                run.log(seen=seen, last=str(item))
                if sometimes and run.step:
                    run.load_best()

        run_loops(shape, 0)
        return [total.item(), run.step]

    return main


@settings(max_examples=24, derandomize=True, deadline=None, database=None)
@given(
    shapes(),
    st.lists(st.tuples(st.sampled_from(["stop", "crash"]), st.floats(0, 0.99)), min_size=1, max_size=4),
    st.sampled_from([None, 1, 2, 5]),
    st.sampled_from([1, 2]),
)
@pytest.mark.slow
def test_random_shapes_of_loops_resume_exactly(tmp_path_factory, shape, stops, every, keep):
    folder, main, ran = tmp_path_factory.mktemp("shape"), program_of(shape), []
    options = {"monitor": "score", "mode": "min", "every_steps": every, "keep_last": keep}
    try:
        expected = ending(folder / "whole", attempt(folder / "whole", main, ran=ran, **options))
    except RunnerError as error:
        assert "never logged" in str(error)
        return
    for how, share in sorted(stops, key=lambda stop: stop[1]) if ran else ():
        attempt(folder / "cut", main, **{how: ran[int(share * len(ran))]}, **options)
    assert_same(ending(folder / "cut", attempt(folder / "cut", main, **options)), expected)


@pytest.mark.slow
def test_checkpoints_do_not_grow_with_the_epochs_or_with_the_phases_of_a_plain_loop(tmp_path):
    counts = []

    def main(run, tick):
        run.track(weight=torch.zeros(1))
        for outer in (run.epochs(30), range(30)):
            for _ in outer:
                meter = []
                run.track(meter=meter)
                for _ in run.enumerate("abc"):
                    wait_for_saves()
                    counts.append(len(steps_on_disk(tmp_path)))
                run.log(score=-run.step)

    attempt(tmp_path, main, every_steps=1, monitor="score", mode="min")
    assert max(counts[:90]) == max(counts[:15]) <= 5
    shutil.rmtree(tmp_path)
    counts.clear()
    attempt(tmp_path, main, monitor="score", mode="min")
    assert max(counts) <= 5


def test_long_iterations_get_the_checkpoints_that_spare_a_resume_their_replay(tmp_path):
    def main(run, tick):
        run.track(weight=torch.zeros(1))
        for epoch in run.epochs(3):
            for i, _ in run.enumerate("abcd"):
                tick(run)
                time.sleep(2.05 * (epoch == 0 and i == 1))
            for _ in run.enumerate("ab"):
                tick(run)

    for stop, repeated in ((4, [3]), (7, [])):
        folder, ran = tmp_path / str(stop), []
        attempt(folder, main, stop=stop)
        attempt(folder, main, ran=ran)
        assert ran == [*repeated, *range(stop + 1, 18)]


@pytest.mark.slow
def test_what_is_tracked_in_one_epoch_for_the_later_ones_is_made_again(tmp_path, caplog):
    def main(run, tick):
        model, teacher = torch.nn.Linear(2, 1), None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        train = run.loader("train", torch.randn(4, 2), 2, shuffle=True)
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(6):
            if epoch in (1, 3):
                optimizer = torch.optim.Adam(model.parameters(), lr=optimizer.param_groups[0]["lr"] / 2)
                run.track(optimizer=optimizer)
            if epoch == 2:
                train = run.loader("train", torch.arange(12.0).view(6, 2), 2, shuffle=True)
            for _, x in run.enumerate(train):
                optimizer.zero_grad()
                (model(x) - (teacher(x).detach() + 1 if teacher else 0)).square().mean().backward()
                optimizer.step()
                tick(run)
            teacher = torch.nn.Linear(2, 1)
            run.track(teacher=teacher)
            run.log(bias=model.bias)
        return model.weight.tolist()

    assert_resumes_everywhere(tmp_path, main)
    assert not caplog.text


def test_a_container_that_only_the_run_holds_is_still_saved(tmp_path):
    def main(run, tick):
        counts = [0]
        for epoch in run.epochs(3):
            if epoch == 0:
                run.track(both=[counts])
            for _ in run.steps(2):
                counts[0] += 1
                tick(run)
        return counts

    assert assert_resumes_everywhere(tmp_path, main) == [6]


@pytest.mark.parametrize("kind", ["stream", "sampler", "workers"])
@pytest.mark.slow
def test_each_kind_of_loader_goes_on_inside_its_pass_also_around_another_loop(tmp_path, kind):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (index + random.random() for index in range(5))

    def main(run, tick):
        options = {"sampler": torch.utils.data.RandomSampler(range(5))} if kind == "sampler" else {}
        data = Stream() if kind == "stream" else list(range(5))
        train, seen = run.loader("train", data, 2, num_workers=int(kind == "workers"), **options), []
        run.track(seen=seen)
        for _ in run.epochs(2):
            for i, batch in run.enumerate(train):
                for _ in run.steps(2):
                    seen.append((i, batch.tolist()))
                    tick(run)
        return seen

    assert len(assert_resumes_everywhere(tmp_path, main)) == 12


def test_bars_and_generators_of_the_users_own_may_stand_between(tmp_path):
    def main(run, tick):
        def batches():
            for epoch in run.epochs(3):
                bar = tqdm(run.enumerate("abcd"), disable=None, file=None, delay=99)
                for i, letter in bar:
                    yield f"{epoch}{letter}"
                    if i == 2:
                        break
                run.log(length=len(seen))

        seen = []
        run.track(seen=seen)
        for batch in batches():
            seen.append(batch)
            tick(run)
        return seen

    assert assert_resumes_everywhere(tmp_path, main) == [f"{e}{x}" for e, x in itertools.product("012", "abc")]


def test_a_second_for_over_one_loop_goes_on_where_the_first_left_it(tmp_path):
    def main(run, tick):
        seen, steps = [], run.steps(5)
        run.track(seen=seen)
        for step in steps:
            seen.append(step)
            tick(run)
            if step == 1:
                break
        for step in steps:
            seen.append(-step)
            tick(run)
        return seen

    assert assert_resumes_everywhere(tmp_path, main) == [0, 1, -2, -3, -4]


def test_a_loop_that_a_clock_ended_is_as_long_in_the_replay(tmp_path):
    def main(run, tick, limit):
        s = run.state(first=0, second=0)
        for step in run.steps(100):
            s.first += 1
            if step == limit:
                break
        for _ in run.steps(3):
            s.second += s.first
            tick(run)
        return s.second

    for limit in (1, 50):
        attempt(tmp_path / str(limit), lambda run, tick: main(run, tick, 4), stop=6)
        assert attempt(tmp_path / str(limit), lambda run, tick: main(run, tick, limit)) == 15  # noqa: B023


@pytest.mark.parametrize("held", [False, True])
def test_an_iteration_that_a_caught_exception_cut_short_is_never_a_checkpoint(tmp_path, held, caplog):
    with Run(tmp_path, checkpoint=BestAndLatest(every_steps=1)) as run:
        weight = torch.zeros(())
        run.track(weight=weight)
        bar = tqdm(run.epochs(9), delay=99) if held else None
        with contextlib.suppress(ValueError):
            for epoch in bar or run.epochs(9):
                weight += 0.5
                if epoch == 2:
                    raise ValueError
                weight += 0.5
        run.log(weight=weight)
    assert tracked(tmp_path / "checkpoints/latest.pt")["weight"] == 2 and "unfinished.pt" in caplog.text
    assert tracked(tmp_path / "checkpoints/unfinished.pt")["weight"] == 2.5


def test_an_exception_that_ends_an_inner_loop_and_is_caught_is_replayed(tmp_path):
    def main(run, tick):
        seen = []
        run.track(seen=seen)
        for epoch in run.epochs(2):
            try:
                for step in run.steps(4):
                    seen.append(1 / (2 - step))
            except ZeroDivisionError:
                seen.append(epoch)
            for _ in run.steps(2):
                tick(run)
        return seen

    assert assert_resumes_everywhere(tmp_path, main) == [0.5, 1, 0, 0.5, 1, 1]


def test_stop_acts_at_the_end_of_the_iteration_that_asked_and_once(tmp_path):
    def main(run):
        run.track(weight=torch.zeros(1))
        run.ignore("ran")
        for epoch in run.epochs(3):
            run.stop()
            for _ in run.steps(2):
                ran.append(run.step)
            if epoch == 1:
                break
        return "done"

    results = []
    for expected in ([0, 1, 2], [2, 3], [3]):  # The 2 is for the witness.
        ran = []
        with Run(tmp_path, checkpoint=BestAndLatest(every_steps=1)) as run:
            results.append(main(run))
        assert ran == expected
    assert results[-1] == "done"


def test_loops_that_no_longer_lead_to_the_checkpoint_are_refused_and_nothing_is_lost(tmp_path):
    def main(run, tick, inner=True):
        run.track(weight=torch.zeros(1))
        for _ in run.epochs(3):
            for _ in run.steps(3) if inner else range(3):
                tick(run)
        return 1

    attempt(tmp_path, main, stop=4)
    before = steps_on_disk(tmp_path)
    with pytest.raises(RunnerError, match="saved at epoch 1, step 2, and the experiment's loops do not lead there"):
        attempt(tmp_path, lambda run, tick: main(run, tick, inner=False))
    assert steps_on_disk(tmp_path) == before and attempt(tmp_path, main) == 1


def test_a_replay_loads_the_artifact_that_each_fold_loaded_the_first_time(tmp_path):
    def main(run, tick):
        run.track(weight=torch.zeros(1))
        scores = []
        for fold in range(2):
            for epoch in run.epochs(2):
                run.save("best.json", 10 * fold + epoch)
                tick(run)
            scores.append(run.load("best.json"))
        return scores

    assert assert_resumes_everywhere(tmp_path, main) == [1, 11]


def test_a_best_state_from_before_a_new_head_is_refused_with_the_remedy(tmp_path):
    def main(run, tick):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Identity())
        for width in (1, 2):
            model[1] = torch.nn.Linear(1, width)
            run.track(model=model)
            for _ in run.epochs(1):
                run.log(score=width)
        run.load_best()

    with pytest.raises(RunnerError, match="once the changed model has trained"):
        attempt(tmp_path, main, monitor="score", mode="min")


def test_a_logger_hears_each_row_once_and_none_of_a_replay(tmp_path):
    class Listener:
        def open(self, run):
            heard[:] = [row["step"] for row in run.history()]

        def log(self, step, values):
            heard.append(step)

        def close(self, status):
            endings.append(status)

    heard, endings = [], []
    for stop in (7, 18, None):
        with Run(tmp_path, CONFIG, loggers=[Listener()], checkpoint=BestAndLatest(monitor="val_loss")) as run:
            phases.main(run, lambda run: run.step == stop and run.stop())  # noqa: B023
    assert heard == [5, 10, 15, 20, 25, 29] and endings == ["stopped", "stopped", "finished"]


def test_namespaces_with_the_same_keys_stay_apart(tmp_path):
    def main(run, tick):
        first, second = run.state(count=0), run.state(count=0)
        for _ in run.steps(3):
            first.count, second.count = first.count + 1, second.count + 2
            tick(run)
        return [first.count, second.count]

    assert assert_resumes_everywhere(tmp_path, main) == [3, 6]
