"""What a run had computed one iteration after a save. A resume repeats that iteration, and compares."""

import contextlib
import json
import uuid
from time import monotonic
from typing import Any

import numpy as np
import torch

from runner.checkpoint.contents import CheckpointMeta
from runner.directory.names import WITNESS
from runner.directory.store import RunStore
from runner.drivers.base import Driver
from runner.files import atomic_write, read_json
from runner.loader.source import Parts
from runner.seeding.generators import global_states
from runner.state.digest import device_digest, digest
from runner.state.graph.memory import has_values
from runner.state.weights import named_weights

_KEPT, _BATCHES = 8, 4
Testimony = dict[str, int]
"""Digests, by what they are of."""


def witnessed(driver: Driver) -> set[str]:
    """The names of the witnesses that the run's folder holds."""
    known = read_json(driver.setup.folder / WITNESS) if driver.ranks.rank == 0 else None
    return set(driver.ranks.gather("a resume", list(known or ()))[0])


class Witness:
    def __init__(self, driver: Driver) -> None:
        self.step: int | None = None
        """The run's step at the save, while the iteration after it is under way."""
        self.expected: list[Testimony] | None = None
        """On a resume, each rank's."""
        self.agreed = False
        """Whether this process has resumed, and proved it."""
        self._driver, self._path, self._observe = driver, driver.setup.folder / WITNESS, driver.loaders.usage.observe
        self._token, self._batches = "", list[int]()
        self._known: dict[str, list[Testimony]] = {}

    def await_one(self) -> str:
        """At a save. Gives the name under which the checkpoint finds its witness."""
        self._token, self._batches, self.step = uuid.uuid4().hex, [], self._driver.loops.step
        self._driver.loaders.usage.observe = self._batch
        return self._token

    def _batch(self, loader: str, batch: Any) -> None:
        if len(self._batches) < _BATCHES:
            self._batches.append(digest(batch.own if type(batch) is Parts else batch))
        if self._observe:
            self._observe(loader, batch)

    def drop(self) -> None:
        self.step = self.expected = None
        self._driver.loaders.usage.observe = self._observe

    def _testimony(self) -> Testimony:
        driver, changes = self._driver, self._driver.state.changes
        if driver.device.type != "cpu":
            torch.accelerator.synchronize(driver.device)
        weights = {id(p): p for p in named_weights(driver.state.registry).values() if p.requires_grad and has_values(p)}
        found = {
            "the weights": digest(sorted(map(device_digest, weights.values()))),
            "the batch": digest(self._batches),
            "the loops": digest([driver.loops.step, driver.loops.here]),
            **{f"the global {name} generator": digest(each) for name, each in global_states(driver.device).items()},
        }
        for loader, edits in driver.loaders.edits().items():
            for path in changes.unexcused(edits):
                key = f"{path} of loader {loader!r} (the loop has changed it, and only a stream with lanes is saved)"
                found[key] = digest(edits[path])
        if changes.baseline and changes.baseline.unseen:  # What a simulator gives may reach the weights only later.
            arrays = (pair for pair in changes.variables().items() if type(pair[1]) in (torch.Tensor, np.ndarray))
            found |= {key.rpartition(":")[2]: device_digest(each) for key, each in arrays if has_values(each)}
        return found

    def record(self) -> float:
        """Gives the seconds that it took."""
        began = monotonic()
        testimonies = self._driver.ranks.gather("a witness", self._testimony() | {"threads": torch.get_num_threads()})
        self.drop()
        if self._driver.ranks.rank == 0:
            self._driver.context.ownership.check()
            with contextlib.suppress(OSError):  # A resume then says that it has no proof.
                if not self._known:
                    RunStore(self._path.parent).keep(WITNESS)
                self._known = dict([*self._known.items(), (self._token, testimonies)][-_KEPT:])
                with atomic_write(self._path, False) as file:
                    file.write(json.dumps(self._known).encode())
        return monotonic() - began

    def expect(self, saved: CheckpointMeta) -> None:
        """When a resume has arrived."""
        ranks, found = self._driver.ranks, None
        if ranks.rank == 0 and saved.id == self._driver.context.id:
            self._known = read_json(self._path) or {}
            found = self._known.get(saved.witness)
        if found := ranks.gather("a resume", found)[0]:
            self.await_one()
            self.expected = found

    @property
    def has_other_threads(self) -> bool:
        """A sum over another number of threads has another order."""
        ranks, expected = self._driver.ranks, self.expected or []
        threads = expected[ranks.rank % len(expected)].get("threads")
        return bool(ranks.most("a resume", self._driver.device.type == "cpu" and threads != torch.get_num_threads())[0])

    def differences(self) -> list[str]:
        """On another number of ranks, only what all ranks have alike is compared."""
        now, expected = self._driver.ranks.gather("a witness", self._testimony()), self.expected or []
        self.drop()
        pairs = list(zip(now, expected, strict=False))
        found = dict.fromkeys(key for own, was in pairs for key in own if own[key] != was.get(key, own[key]))
        other = [key for key in found if len(now) == len(expected) or (key.startswith("the ") and key != "the batch")]
        self.agreed = not other
        return other

    def forget(self) -> None:
        """Once the run has finished."""
        if self._driver.ranks.rank == 0 and self._path.exists():
            RunStore(self._path.parent).delete([WITNESS])
