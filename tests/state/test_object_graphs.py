"""Random graphs of objects, changed at random in a loop that is stopped at a random step."""

import collections
import dataclasses
import functools
import os
import random

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner import Run
from runner.checkpoint import BestAndLatest

STEPS = 6
Pair = collections.namedtuple("Pair", "first second")


class Plain:
    def get(self):
        return self


class Slotted:
    __slots__ = ("a", "b")


class Listed(list):
    pass


class Table(collections.OrderedDict):
    pass


@dataclasses.dataclass(frozen=True)
class Key:
    number: int


def reachable(root):
    """Each object once, in an order that depends only on the graph, with what it holds."""
    found, seen = [root], {id(root)}
    for value in found:
        if isinstance(value, dict):
            held = [part for pair in value.items() for part in pair]
        elif isinstance(value, list | tuple | collections.deque):
            held = list(value)
        elif isinstance(value, functools.partial):
            held = list(value.args)
        else:
            held = [getattr(value, "__self__", None)]
        own = {name: getattr(value, name) for name in "ab" if hasattr(value, name)}
        held += [*own, *own.values()]
        for each in held:
            if not is_value(each) and id(each) not in seen:
                seen.add(id(each)), found.append(each)
        yield value, held


def is_value(value):
    return isinstance(value, int | float | str | Key | frozenset | type(None))


def picture(root):
    graph = list(reachable(root))
    numbers = {id(value): number for number, (value, _) in enumerate(graph)}
    shown = []
    for value, held in graph:
        data = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else None
        data = value.getstate()[1][-2:] if isinstance(value, random.Random) else data
        data = sorted(each.number for each in value) if isinstance(value, set) else data
        shown.append((type(value).__name__, data, [each if is_value(each) else numbers[id(each)] for each in held]))
    return shown


def new_value(draw, objects):
    one, other = draw.choice(objects), draw.choice(objects)
    array = draw.choice([each for each in objects if isinstance(each, torch.Tensor | np.ndarray)] or [np.zeros(4)])
    makers = [
        *(Plain, Slotted, Listed, Table, dict, list, set, draw.random, lambda: one, lambda: other),
        lambda: collections.deque([one], 2),
        lambda: collections.defaultdict(list),
        lambda: Pair(one, (other, frozenset([Key(draw.randrange(3))]))),
        lambda: functools.partial(max, one),
        lambda: one.get if isinstance(one, Plain) else Plain().get,
        lambda: random.Random(draw.randrange(9)),
        lambda: torch.arange(6.0) + draw.randrange(9),
        lambda: np.arange(6.0) + draw.randrange(9),
        lambda: array[draw.randrange(3) :],
        lambda: array[:: draw.randrange(1, 3)],
        lambda: array.numpy() if isinstance(array, torch.Tensor) else torch.from_numpy(array),
    ]
    return draw.choice(makers)()


def change(draw, root):
    objects = [value for value, _ in reachable(root)]
    target, value, removes = draw.choice([root, *objects]), new_value(draw, objects), draw.random() < 0.2
    if isinstance(target, torch.Tensor | np.ndarray):
        target[: draw.randrange(4)] += 1
    elif isinstance(target, random.Random):
        target.random()
    elif isinstance(target, set):
        target ^= {Key(draw.randrange(4))}
    elif isinstance(target, Plain | Slotted) or (isinstance(target, Listed | Table) and draw.random() < 0.3):
        name = draw.choice("ab")
        delattr(target, name) if removes and hasattr(target, name) else setattr(target, name, value)
    elif isinstance(target, dict):
        keys = [each for each in objects if isinstance(each, Plain | torch.Tensor)]
        key = draw.choice(["x", 1, Key(draw.randrange(2)), *keys])
        target.pop(key, None) if removes else target.update({key: value})
    elif isinstance(target, list | collections.deque):
        target.reverse() if draw.random() < 0.2 else target.pop() if removes and target else target.append(value)


def experiment(run, seed, tracks, nests, stop):
    draw, root = random.Random(seed), [Plain()]
    for _ in range(25):
        change(draw, root)
    run.track(**{"root": root} if tracks else {})
    held = root[0]
    for _ in run.epochs(STEPS // 2 if nests else STEPS):
        change(draw, root)
        held = draw.choice([held, *root])
        for _ in run.steps(2) if nests else range(2):
            for _ in range(6):
                change(draw, [root, held])
            if run.step == stop:
                raise KeyboardInterrupt
    return picture([root, held])


def attempt(folder, *arguments):
    try:
        with Run(folder, checkpoint=BestAndLatest(every_steps=1)) as run:
            return experiment(run, *arguments)
    except KeyboardInterrupt:
        return None


@settings(max_examples=int(os.environ.get("EXAMPLES", 18)), derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sets(st.integers(1, STEPS - 1), min_size=1, max_size=2))
def test_a_stopped_run_ends_with_the_graph_of_an_unstopped_one(tmp_path_factory, seed, tracks, nests, stops):
    folder = tmp_path_factory.mktemp("graph")
    for stop in sorted(stops):
        assert attempt(folder / "cut", seed, tracks, nests, stop) is None
    assert attempt(folder / "cut", seed, tracks, nests, None) == attempt(folder / "whole", seed, tracks, nests, None)
