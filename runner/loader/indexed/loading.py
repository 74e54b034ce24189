"""Loads one batch of a map-style dataset, with every generator that it can draw from seeded for that batch."""

import contextlib
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate

from runner.loader import generators
from runner.loader.reach import SEEDED, Reach, Snapshot, namespace
from runner.loader.source import Failed
from runner.loader.workers import WorkerInfo, like_a_worker, swap_worker_info
from runner.seeding import derive
from runner.state.graph import parts
from runner.state.graph.kinds import Form, Globals, class_of, kind_of


def _is_data(value: Any) -> bool:
    return kind_of(class_of(value)).form in (Form.ATOM, Form.ARRAY)


def _can_be_sent(value: Any) -> bool:
    """Whether a copy can stand for it. A spawned worker has its own code, files and sentinels."""
    if isinstance(value, type) or kind_of(class_of(value)).form in (Form.OUTSIDE, Form.OPAQUE):
        return False
    with contextlib.suppress(Exception):
        owner = value.__self__ if kind_of(class_of(value)).base is types.MethodType else value
        if isinstance(owner, SEEDED) and not generators.is_own(owner):  # As after `from random import random`.
            return False
        return bool(pickle.dumps(value, 5, buffer_callback=lambda _: None))
    return False


class Loading:
    """The same object loads in the run's process and in its workers."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], batched: bool, start: Callable[[int], None] | None
    ) -> None:
        self.roots = {"dataset": dataset, "collate_fn": collate}
        self._batched, self._start = batched, start
        self._sent: dict[str, Any] = {}
        self._reach: Reach | None = None
        self.generators: dict[str, Any] = {}
        self._new, self._remade = set[str](), set[str]()
        """The paths of the generators that were made last, and of those that are made anew for every batch."""

    def look(self, thorough: bool = True) -> Reach:
        """Finds the generators. Unless `thorough`, long containers are taken to hold the same classes as before."""
        self._reach = reach = Reach(self.roots, None if thorough or self._reach is None else self._reach.tables)
        self._snapshot = Snapshot(reach, with_tables=False)
        self.generators = {path: each for path, each in reach.generators.items() if generators.is_own(each)}
        return reach

    def _has_new_generators(self) -> bool:
        replaced = self._snapshot.replaced()
        if not replaced or all(_is_data(old) and _is_data(new) for old, new in replaced):
            return False
        before = self.generators
        self.look(thorough=False)
        self._new = {path for path, each in self.generators.items() if before.get(path) is not each}
        return not self._new <= self._remade

    def load(self, seed: int, keys: list[Any]) -> Any:
        """The batch, or a `Failed`."""
        try:
            self._has_new_generators()
            batch = self._with_generators(seed, keys) if self.generators else like_a_worker(seed, self._collate, keys)
            # One that is made on first use has given this batch its first draws, as it would each worker's first.
            if self._has_new_generators():
                batch = self._with_generators(seed, keys)
                self._remade |= self._new if self._has_new_generators() else set()
            return batch
        except Exception as error:
            return Failed(error)

    def _with_generators(self, seed: int, keys: list[Any]) -> Any:
        """The training loop may draw from them too."""
        states = [(each, generators.state_of(each)) for each in self.generators.values()]
        try:
            for path, generator in self.generators.items():
                generators.reseed(generator, derive(seed, path))
            return like_a_worker(seed, self._collate, keys)
        finally:
            for generator, state in states:
                generators.restore(generator, state)

    def _collate(self, keys: list[Any]) -> Any:
        dataset, collate = self.roots.values()
        if not self._batched:
            return collate(dataset[keys[0]])
        many = getattr(dataset, "__getitems__", None)
        samples = many(keys) if many else [dataset[key] for key in keys]
        if collate is default_collate and type(samples) is list and set(map(type, samples)) == {tuple}:
            columns: Any = zip(*samples, strict=True)  # What default_collate comes to, without its search.
            return [torch.stack(column) if type(column[0]) is torch.Tensor else collate(column) for column in columns]
        return collate(samples)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker imports the project afresh, so it is sent today's values of the variables."""
        variables = self._reach.variables if self._reach else {}
        values = {path: namespace(own)[name] for path, (own, name) in variables.items() if name in namespace(own)}
        sent = {path: value for path, value in values.items() if _can_be_sent(value)}
        return vars(self) | {"_sent": sent, "_reach": None, "_snapshot": None, "generators": {}}

    def start_worker(self, info: WorkerInfo) -> None:
        swap_worker_info(info)
        reach = self._reach or self.look()
        while paths := self._sent.keys() & reach.variables.keys():
            for path in paths:
                (owner, name), value = reach.variables[path], self._sent.pop(path)
                if namespace(owner).get(name, self) is not value:
                    parts.set_attribute(owner if isinstance(owner, type) else Globals(owner), name, value)
            reach = self.look(thorough=False)
        if self._start is not None:
            like_a_worker(derive(info.seed), self._start, info.id)
