"""`run.track` on objects that were not written for it."""

import collections
import copy
import dataclasses
import enum
import itertools
import threading
import tracemalloc
import types

import gymnasium
import numpy as np
import pandas
import pytest
import torch
import torchmetrics
from omegaconf import OmegaConf
from project import rows
from stops import assert_resumes, attempt, run_with
from torch import nn

from runner import Run
from runner.checkpoint import BestAndLatest


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


@dataclasses.dataclass(frozen=True)
class Event:
    step: int
    value: torch.Tensor


class Slotted:
    __slots__ = ("__hidden", "count", "later")

    def __init__(self):
        self.count = self.__hidden = 0

    def bump(self):
        self.count, self.__hidden = self.count + 1, self.__hidden + 2
        return self.__hidden


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Trainer:
    def __init__(self, run):
        self.run, self.cfg, self.lock = run, run.cfg, threading.Lock()
        self.file = open(run.dir / "notes.txt", "a")  # noqa: SIM115
        self.criterion, self.activation = nn.functional.mse_loss, lambda x: x.relu()
        self.train = run.loader("train", torch.utils.data.TensorDataset(torch.randn(600, 2)), 200, shuffle=True)
        self.data, self.model = self.train.dataset, nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.group, self.parameters = self.optimizer.param_groups[0], list(self.model.parameters())
        self.shadow = {parameter: parameter.detach().clone() for parameter in self.parameters}
        self.step, self.phase, self.events, self.slotted = 0, Phase.WARM, [], Slotted()
        self.best, self.rng, self.options, self.doomed = None, None, Dotted(total=0), 1
        self.callback = types.SimpleNamespace(trainer=self, calls=0)

    def fit(self, tick):
        self.run.track(trainer=self)
        for step in self.run.steps(6):
            tick(step)
            self.group["lr"] *= 0.9
            (x,) = self.train.next()
            self.optimizer.zero_grad()
            self.criterion(self.model(self.activation(x)), x[:, :1]).backward()
            self.optimizer.step()
            for parameter in self.parameters:
                self.shadow[parameter].lerp_(parameter.detach(), 0.5)
            self.rng = self.rng or np.random.default_rng(0)
            self.options.total += self.rng.random() + self.slotted.bump()
            self.events.append(Event(step, self.model.bias.detach().clone()))
            self.callback.trainer.step += 1
            if step == 2:
                self.phase, self.best, self.slotted.later = Phase.MAIN, copy.deepcopy(self.model), 2**3000
                del self.doomed
            print(step, file=self.file)
        self.file.close()
        events = [(type(event), event.step, event.value) for event in self.events]
        flags = [self.phase, hasattr(self, "doomed"), self.best.weight.requires_grad, self.slotted.later]
        return [events, flags, self.step, list(self.shadow.values()), self.best(torch.ones(2)).data, self.options.total]


def test_a_trainers_self_is_restored_in_place_and_opens_with_a_default_load(tmp_path, caplog):
    assert assert_resumes(tmp_path, lambda run, tick: Trainer(run).fit(tick), 6)[1][:3] == [Phase.MAIN, False, True]
    saved = torch.load(tmp_path / "stopped/checkpoints/latest.pt")["trainer"]
    assert list(saved["model"]) == ["weight", "bias"] and saved["step"] == 6 and not saved["data"]
    assert not caplog.text


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_a_gymnasium_environment_and_its_wrappers_resume(tmp_path, name, caplog):
    def main(run, tick):
        env = gymnasium.wrappers.NormalizeReward(
            gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(name, max_episode_steps=4))
        )
        env.action_space.seed(0), env.reset(seed=0)
        run.track(env=env, seen=(seen := []))
        for step in run.steps(7):
            tick(step)
            state, reward, *ends, info = env.step(env.action_space.sample())
            seen.append([np.asarray(state).tolist(), reward, ends, info.get("episode", {}).get("l")])
            if any(ends):
                env.reset()
        return seen

    assert_resumes(tmp_path, main, 7)
    assert not caplog.text


def test_torchmetrics_keep_their_state_alone_in_a_collection_and_inside_a_model(tmp_path, caplog):
    def main(run, tick):
        model = nn.Linear(1, 1)
        model.mean, area = torchmetrics.MeanMetric(), torchmetrics.AUROC("binary")
        both = torchmetrics.MetricCollection([torchmetrics.Precision("binary"), torchmetrics.Recall("binary")])
        run.track(model=model, area=area, both=both)
        for step in run.steps(5):
            tick(step)
            scores, labels = torch.rand(8), torch.arange(8) % 2
            model.mean(scores), area.update(scores, labels), both.update(scores, labels)
        return [model.mean.compute(), area.compute(), both.compute(), list(model.state_dict())]

    assert_resumes(tmp_path, main, 5)
    assert not caplog.text


def test_a_modules_plain_attributes_and_buffers_are_saved_only_if_they_change(tmp_path):
    def main(run, tick):
        model = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(2))
        model.register_buffer("mask", torch.ones(500_000), persistent=False)
        model.register_buffer("queue", torch.zeros(3), persistent=False)
        model.register_buffer("count", torch.zeros(1, dtype=torch.int64))
        run.track(model=model)
        for step in run.steps(5):
            tick(step)
            model[0].p += 0.1
            model.queue.data[step % 3] += model(torch.randn(4, 2)).sum().item() + 1
            model.count = torch.cat([model.count, model.count[-1:] + 0.5])
        return [model[0].p, model.queue, model.count, model[1].running_mean]

    assert_resumes(tmp_path, main, 5)
    assert (tmp_path / "stopped/checkpoints/latest.pt").stat().st_size < 100_000


def test_load_best_leaves_a_modules_plain_attributes_as_they_are(tmp_path):
    with Run(tmp_path, checkpoint=BestAndLatest(monitor="score", mode="min")) as run:
        model = nn.Dropout(0.0)
        run.track(model=model)
        for step in run.steps(3):
            model.p += 0.25
            run.log(score=step)
        run.load_best()
    assert model.p == 0.75


def test_objects_that_swap_places_or_are_shared_stay_the_same_objects(tmp_path):
    def main(run, tick):
        first, second = torch.zeros(1), torch.zeros(1)
        pair = types.SimpleNamespace(a=first, b=second, lists=None)
        run.track(pair=pair)
        for step in run.steps(5):
            tick(step)
            pair.a, pair.b = pair.b, pair.a
            pair.a += step
            pair.lists = pair.lists or [[]] * 2
            pair.lists[0].append(step)
        return [first, second, pair.lists]

    assert assert_resumes(tmp_path, main, 5)[2] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("length", [0, 5000])
@pytest.mark.parametrize("first", ["state", "episodes"])
def test_what_two_names_hold_stays_one_object(tmp_path, length, first):
    def main(run, tick):
        episodes = [[n] for n in range(length)]
        run.track(**{"episodes": episodes} if first == "episodes" else {})
        s = run.state(episode=None)
        run.track(episodes=episodes)
        for step in run.steps(4):
            tick(step)
            if step % 3 == 0:
                s.episode = []
                episodes.append(s.episode)
            s.episode.append(step)
        return episodes[length:]

    assert assert_resumes(tmp_path, main, 4) == [[0, 1, 2], [3]]


def test_a_list_from_a_config_and_a_deleted_key_resume(tmp_path):
    def main(run, tick):
        s = run.state(sizes=OmegaConf.create([1]), table=OmegaConf.create({"a": 1, "b": 2}))
        for step in run.steps(3):
            tick(step)
            s.sizes.append(s.table.pop("a", step))
        return [list(s.sizes), dict(s.table)]

    assert assert_resumes(tmp_path, main, 3) == [[1, 1, 1, 2], {"b": 2}]


def test_a_config_a_table_and_a_state_dict_kept_without_a_copy_resume(tmp_path, caplog):
    def main(run, tick):
        model, cfg = nn.Linear(1, 1), OmegaConf.create({"tau": 1.0, "inner": {"n": 0}, "same": "${tau}"})
        table, inner = pandas.DataFrame(columns=["step", "name"]), cfg.inner
        run.track(model=model, cfg=cfg, table=table)
        s = run.state(weights=None, joined=pandas.DataFrame({"a": [0.5]}))
        for step in run.steps(4):
            tick(step)
            cfg.tau, inner.n, s.weights = cfg.tau / 2, inner.n + 1, s.weights or model.state_dict()
            table.loc[len(table)] = [step, f"row {step}"]
            s.joined = pandas.concat([s.joined, s.joined.tail(1) * 2])
            model.bias.data += 1
        return [
            cfg.same,
            cfg.inner.n,
            table.to_csv(),
            s.joined.to_csv(),
            str(s.joined.dtypes),
            s.weights["bias"] - model.bias.data,
        ]

    assert assert_resumes(tmp_path, main, 4)[:2] == [1 / 16, 4] and not caplog.text


Step = collections.namedtuple("Step", "state action next_state")
ITEMS = {
    "tuples of arrays": lambda n: (np.full(3, n, np.float32), n, n / 3, np.float32(n), n % 2 == 0, "text"),
    "named tuples of tensors": lambda n: Step(
        torch.full((1, 2), n), torch.tensor(n), None if n % 7 else torch.ones(n % 3)
    ),
    "objects": lambda n: Event(n, torch.tensor([n / 7])),
    "dicts": lambda n: {"state": [n / 2, 1.0], **({"info": {}} if n % 5 else {})},
    "irregular": lambda n: (n, Phase.MAIN, 2**70),
}


@pytest.mark.parametrize("kind", ITEMS)
@pytest.mark.parametrize("container", ["deque", "dict", "array"])
@pytest.mark.slow
def test_a_long_buffer_comes_back_item_for_item(tmp_path, kind, container):
    def main(run, tick):
        items = [ITEMS[kind](n) for n in range(4200)]
        buffer = {
            "deque": collections.deque(items, 4200),
            "dict": dict(zip(itertools.product(range(2100), "ab"), items, strict=True)),
            "array": np.empty(4200, object),
        }[container]
        del items
        run.track(buffer=buffer)
        for step in run.steps(2):
            tick(step)
            if container == "deque":
                buffer.append(ITEMS[kind](-step))
            for n in range(4200 * (container == "array" and step == 0)):
                buffer[n] = ITEMS[kind](n)
        values = list(buffer.items() if container == "dict" else buffer)
        return [len(values), repr(values[:8] + values[::401] + values[-8:])]

    assert_resumes(tmp_path, main, 2)


def test_an_item_of_a_long_buffer_that_a_variable_holds_is_restored_in_place(tmp_path):
    def main(run, tick):
        buffer = [[0] for _ in range(5000)]
        held = buffer[17]
        run.track(buffer=buffer)
        for step in run.steps(3):
            tick(step)
            held[0] += 1
        return buffer[17]

    assert assert_resumes(tmp_path, main, 3) == [3]


def test_saving_a_numpy_buffer_makes_no_copy_besides_the_writers(tmp_path):
    with Run(tmp_path) as run:
        run.track(buffer=np.ones(2**24, np.uint8))
        tracemalloc.start()  # It sees NumPy's allocations, and not torch's.
        for _ in run.steps(1):
            pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**23 and torch.load(tmp_path / "checkpoints/latest.pt")["buffer"].sum() == 2**24


def test_unusual_keys_names_and_arrays_make_a_checkpoint_that_resumes(tmp_path):
    name = np.unique(["cat"])[0]

    def main(run, tick):
        table = {name: nn.Linear(1, 1), Phase.MAIN: 0, frozenset([1]): np.zeros(2, [("a", "f4"), ("b", "M8[s]")])}
        run.track(**{name: table})
        for step in run.steps(3):
            tick(step)
            table[Phase.MAIN] += 1
            table[frozenset([1])]["a"] += 0.5
            run.average(**{name: step}) if step else run.log(**{name: 5})
        return [table[Phase.MAIN], table[frozenset([1])].tolist(), run.log()]

    assert_resumes(tmp_path, main, 3, monitor=name, mode="min")
    assert rows(tmp_path / "stopped") == rows(tmp_path / "unstopped")


def test_new_settings_reach_a_plain_object_and_what_training_moved_stays(tmp_path):
    def experiment(patience):
        def main(run, tick):
            stopper = types.SimpleNamespace(patience=patience, weights=torch.full((2,), patience), waited=0)
            run.track(stopper=stopper)
            for step in run.steps(4):
                tick(step)
                stopper.waited += 1
            return [stopper.patience, stopper.weights.tolist(), stopper.waited]

        return main

    run_with(tmp_path, experiment(3), stop=2)
    assert run_with(tmp_path, experiment(5)) == [5, [5, 5], 4]


def test_a_warm_up_function_that_has_not_changed_is_not_replayed_over_a_later_decay(tmp_path):
    def main(run, tick):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=False)], lr=1.0)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        run.track(weights=optimizer.param_groups[0]["params"], optimizer=optimizer, warm_up=warm_up, plateau=plateau)
        for step in run.steps(6):
            tick(step)
            optimizer.step()
            warm_up.step() if step < 2 else plateau.step(1.0)
            optimizer.param_groups[0]["weight_decay"] += 1
        return [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")]

    assert assert_resumes(tmp_path, main, 6) == [pytest.approx(0.001), 6]


def test_a_set_that_comes_back_in_another_order_matters_only_if_the_code_goes_by_it(tmp_path, caplog):
    def main(run, tick, pick):
        pool, total = set(), torch.zeros(1, requires_grad=True)
        for step in run.steps(3):
            if step == 0:
                pool.update(range(1000))
                for number in set(range(1000)) - {3, 40, 64, 513, 999}:
                    pool.remove(number)
            total.data += sum(place * number for place, number in enumerate(pick(pool)))
            tick(run)

    for pick in (sorted, list):
        assert not caplog.text
        for stop in (0, None):
            attempt(tmp_path / pick.__name__, lambda run, tick: main(run, tick, pick), stop=stop)  # noqa: B023
    assert "another result in the weights" in caplog.text
