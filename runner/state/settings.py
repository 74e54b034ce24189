"""Going on under new settings, which a checkpoint would otherwise replace in silence.

A checkpoint records the settings of each tracked object as the code above the loop built it. Where
today's differ, the config or the code has changed them, and the new ones are applied after restoring.
"""

import copy
import logging
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from runner.errors import RunnerError
from runner.spelling import KEY
from runner.state import views
from runner.state.digest import SCALARS
from runner.state.entries import Tracked
from runner.state.graph import parts
from runner.state.graph.kinds import is_instance
from runner.state.registry import NAMESPACE, Registry
from runner.state.views import Address, spell

log = logging.getLogger("runner")
Settings = dict[Address, dict[Address, Any]]
Restored = TypeVar("Restored")
_LONGEST = 64  # A longer list is data.
_OF_SCHEDULES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")


def _leaves(value: Any, address: Address = ()) -> Iterator[tuple[Address, Any]]:
    if type(value) in SCALARS:
        yield address, value
    elif isinstance(value, torch.Tensor) and value.dim() == 0:
        yield address, value.item()
    elif isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*address, key))


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    skipped = ("params", "param_names")
    return [{key: value for key, value in group.items() if key not in skipped} for group in optimizer.param_groups]


def _read(objects: dict[Address, Any]) -> Settings:
    settings: Settings = {}
    for address, value in objects.items():
        if isinstance(value, Optimizer):
            groups = views.view(_groups(value))
            settings[address] = dict(leaf for i, group in enumerate(groups) for leaf in _leaves(group, (i,)))
        elif parts.has_state(value) and not isinstance(value, nn.Module):
            settings[address] = dict(_leaves(views.view(value)))
            if isinstance(value, LRScheduler):
                settings[address]["type",] = type(value).__name__
        elif len(address) == 1 and address[0].startswith(NAMESPACE):
            settings[address] = {(key,): item for key, item in vars(value).items() if type(item) in SCALARS}
        elif _is_plain(value):
            own = parts.attributes(value).items()
            settings[address] = {(key,): _checksum(item) for key, item in own if type(item) in SCALARS}
    return settings


def _is_plain(value: Any) -> bool:
    return is_instance(value) and not (parts.has_state(value) or isinstance(value, torch.utils.data.Dataset))


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(hex(value) if type(value) is int else value).encode(errors="replace"))


def _stored_at(saved: Tracked, address: Address) -> Any:
    return views.at(saved[address[0]]["value"], address[1:])


def _changes(old: dict[Address, Any], new: dict[Address, Any]) -> list[Address]:
    return [key for key in {**old, **new} if repr(old.get(key)) != repr(new.get(key))]


class Built:
    """The tracked objects as today's code built them, noted when a loop begins."""

    def __init__(self, registry: Registry) -> None:
        self.settings: Settings = {}
        self.groups: dict[Address, list[dict[str, Any]]] = {}
        self.schedules: dict[Address, dict[str, Any]] = {}
        self.attributes: dict[Address, dict[str, Any]] = {}
        self._registry = registry
        self._earlier: list[Built] = []

    def end_phase(self) -> None:
        """Before the next top-level loop notes every object anew."""
        self._earlier.append(self._copy())

    def in_phase(self, number: int) -> "Built":
        return self._earlier[number]._copy() if number < len(self._earlier) else self

    @property
    def phase(self) -> int:
        return len(self._earlier)

    def _copy(self) -> "Built":
        """Of the objects that are still tracked."""
        built, there = Built(self._registry), self._registry.originals
        for name in ("settings", "groups", "schedules", "attributes"):
            setattr(built, name, {address: each for address, each in getattr(self, name).items() if address in there})
        return built

    def note(self, names: Collection[str], copies: bool) -> None:
        """`copies` are needed only to restore under new settings."""
        tracked = self._registry.objects
        objects = self._registry.distinct(names)
        for table in (self.settings, self.groups, self.schedules, self.attributes):
            for address in [address for address in table if address[0] in names or address[0] not in tracked]:
                del table[address]
        self.settings |= _read(objects)
        for address, value in objects.items() if copies else ():
            if _is_plain(value):
                self.attributes[address] = {k: v for k, v in parts.attributes(value).items() if type(v) in SCALARS}
            elif isinstance(value, Optimizer):
                self.groups[address] = copy.deepcopy(_groups(value))
            elif isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau):
                self.schedules[address] = copy.deepcopy(value.state_dict())


class NewSettings:
    """Restores one checkpoint. A `quiet` one lies on the way, and says nothing."""

    def __init__(self, registry: Registry, built: Built, old: Settings, names: Collection[str], quiet: bool) -> None:
        self._registry, self._old, self._objects = registry, old, registry.originals
        self._new = {a: leaves for a, leaves in built.settings.items() if a[0] in names and a in self._objects}
        self._changed = {address: _changes(old.get(address, {}), new) for address, new in self._new.items()}
        self._groups = {a: copy.deepcopy(groups) for a, groups in built.groups.items() if a in self._new}
        self._schedules = {a: (self._objects[a], state) for a, state in built.schedules.items() if a in self._new}
        self._attributes = defaultdict(dict, built.attributes)
        self._warn, self._tell = (log.debug, log.debug) if quiet else (log.warning, log.info)

    def restore(self, saved: Tracked, restore: Callable[[Collection[Address]], Restored]) -> Restored:
        """Calls `restore` with the addresses that it is to leave alone, and then applies the new settings."""
        replayed = {address: self._to_replay(address, saved) for address in self._groups}
        # Another kind of scheduler could not load the old state.
        outcome = restore({schedule for counts in replayed.values() for schedule in counts})
        there = self._registry.originals  # The loop may have put others in their place.
        replaced = {address for address in self._new if there.get(address) is not self._objects[address]}
        for address, counts in (pair for pair in replayed.items() if pair[0] not in replaced):
            optimizer, stored = self._objects[address], _stored_at(saved, address) or {}
            before = [float(group["lr"]) for group in stored.get("param_groups", optimizer.param_groups)]
            self._update_groups(address, before)
            if counts:
                self._replay(address, counts)
            for old, group in zip(before, optimizer.param_groups, strict=True):
                if old != float(group["lr"]):
                    self._warn("%s: the learning rate jumps from %.6g to %.6g", spell(address), old, group["lr"])
        for address, changed in self._changed.items():
            if changed and address not in (*self._groups, *self._schedules, *replaced):
                self._update_other(address)
        return outcome

    def _count(self, address: Address, state: dict[str, Any]) -> int:
        """How many times the saved scheduler was stepped."""
        while "last_epoch" not in state and state.get("_schedulers"):
            state = state["_schedulers"][0]
        if not isinstance(state.get("last_epoch"), int):
            raise RunnerError(
                f"New settings cannot be applied to {spell(address)}, as its state has no last_epoch.\n"
                f"  Start a new run from these weights with {KEY}init_from=PATH."
            )
        return int(state["last_epoch"])

    def _to_replay(self, optimizer: Address, saved: dict[str, dict[str, Any]]) -> dict[Address, int]:
        """The optimizer's schedules and their steps so far, if they have changed."""
        live = self._objects[optimizer]
        own = {a: _stored_at(saved, a) for a, (scheduler, _) in self._schedules.items() if scheduler.optimizer is live}
        changed = any(self._changed[a] for a in own) or any(key[1] in _OF_SCHEDULES for key in self._changed[optimizer])
        if not changed and not any("lr_lambdas" in key for address in own for key in self._new[address]):
            return {}
        counts = {a: self._count(a, state or {}) - self._count(a, self._schedules[a][1]) for a, state in own.items()}
        if changed:
            return counts
        # A function is not state, so only trying it tells whether it has changed.
        self._replay(optimizer, counts)
        rates = {a: [self._objects[a].get_last_lr(), state.get("_last_lr", ())] for a, state in own.items()}
        return counts if any([*map(float, new)] != [*map(float, old)] for new, old in rates.values()) else {}

    def _replay(self, optimizer: Address, counts: dict[Address, int]) -> None:
        """Steps the new schedules from their start to where the old ones stood."""
        groups = self._objects[optimizer].param_groups
        for group, fresh in zip(groups, copy.deepcopy(self._groups[optimizer]), strict=True):
            cycled = ("momentum", "betas") if "max_momentum" in fresh else ()
            group.update({key: fresh[key] for key in (*_OF_SCHEDULES, *cycled) if key in fresh})
        for address in counts:
            self._schedules[address][0].load_state_dict(copy.deepcopy(self._schedules[address][1]))
        longest = max(counts.values())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not stepped.
            for step in range(longest):
                for address, count in counts.items():
                    try:
                        if (step + 1) * count // longest > step * count // longest:
                            self._schedules[address][0].step()
                    except ValueError as error:
                        raise RunnerError(f"The new {spell(address)} is too short for this run: {error}") from error

    def _update_groups(self, address: Address, rates: list[float]) -> None:
        groups = self._objects[address].param_groups
        for index, key in {change[:2] for change in self._changed[address]}:
            if key not in self._groups[address][index]:
                continue
            value, was = self._groups[address][index][key], self._old[address].get((index, key))
            if key == "lr" and was:  # Keeps the decay so far.
                value = value * (rates[index] / was)
            groups[index][key] = value

    def _update_other(self, address: Address) -> None:
        """A value that training never moved is a setting. One that it moved is state, and stays."""
        live = self._objects[address]
        if _is_plain(live):
            self._update_attributes(address, live)
            return
        state = live.state_dict()
        current = dict(_leaves(state))
        for key in (key for key in self._changed[address] if current.get(key) != self._new[address].get(key)):
            old, new = self._old.get(address, {}).get(key), self._new[address].get(key)
            holder = state
            if key and key in current and key in self._new[address] and current[key] == old:
                for part in key[:-1]:
                    holder = holder[part]
                if not isinstance(holder, tuple):
                    was = holder[key[-1]]
                    holder[key[-1]] = was.new_tensor(new) if isinstance(was, torch.Tensor) else new
                    self._tell("%s: %r is now %r", spell(address + key), old, new)
                    continue
            if key[:1] != ("_last_lr",):
                self._warn(
                    "%s now starts at %r, not %r, but keeps the value that training gave it, %r",
                    *(spell(address + key), new, old, current.get(key)),
                )
        if dict(_leaves(state)) != current:
            live.load_state_dict(state)

    def _update_attributes(self, address: Address, live: Any) -> None:
        """A best state, and one of an earlier format, hold every attribute, changed or not."""
        now, built, is_namespace = parts.attributes(live), self._attributes[address], address[0].startswith(NAMESPACE)
        for (key,) in (key for key in self._changed[address] if key[0] in built and key in self._old.get(address, {})):
            if type(value := now.get(key)) not in SCALARS or value == built[key]:
                continue
            if (value if is_namespace else _checksum(value)) == self._old[address][key,]:
                parts.set_attribute(live, key, built[key])
            else:
                text = "%s now starts at %r, but keeps the value that training gave it, %r"
                (self._warn if is_namespace else self._tell)(text, spell((*address, key)), built[key], value)
