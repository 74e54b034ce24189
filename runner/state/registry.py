"""The objects that have names: those that are tracked, and the models that the variables lead to."""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.errors import MisuseError, RunnerError
from runner.position import Position
from runner.spelling import KEY
from runner.state import finding
from runner.state.graph import parts
from runner.state.graph.kinds import Form, inner_module, kind_of
from runner.state.ignoring import Ignored
from runner.state.references import is_only_held_by
from runner.state.variables import Variables
from runner.state.views import Address

NAMESPACE = "run.state"
"""Starts the names of `run.state` namespaces, which no keyword argument can collide with."""


def _check_trackable(name: str, value: Any) -> None:
    if name == "_runner":
        raise MisuseError(f"The name {name} is taken. Track this object under another name.")
    if kind_of(type(value)).form is Form.ATOM:
        remedy = "A variable is saved without being tracked, so leave it out."
    elif isinstance(value, torch.utils.data.DataLoader) and not parts.has_state(value):
        remedy = f'Make it with run.loader("{name}", dataset, batch_size), whose place is saved without being asked.'
    elif isinstance(value, Iterator) and kind_of(type(value)).form is Form.OPAQUE and not parts.has_state(value):
        remedy = "Give it state_dict() and load_state_dict() methods, or keep its data in a list or dict."
    else:
        return
    raise MisuseError(f"{name} is a {type(value).__name__}, which cannot be restored in place.\n  {remedy}")


class Registry:
    def __init__(self, maker: CodeType | None = None) -> None:
        self.variables, self.ignored = Variables(maker), Ignored()
        self.tracked: dict[str, Any] = {}
        self.found = weakref.WeakValueDictionary[str, Any]()
        self.filled: set[str] = set()
        """The found modules that `init_from` has filled. They are saved even if they do not change."""
        self.born_inside = False
        """Whether anything was ever tracked inside a loop."""
        self.first_born: dict[tuple[str, str], Position] = {}
        """Where each name first held a module, optimizer or schedule of a class. A resume passes there too, so that
        the iteration which makes the latest one finds one before it."""
        self._born: dict[str, Position] = {}
        self._ever: set[str] = set()
        self._new: dict[str, None] = {}
        self._originals: dict[Address, Any] | None = None
        self._nearby: set[int] = set()
        self._variable_of: dict[str, str] = {}
        """For a tracked name, the variable of that name which held the object when the top-level loop began."""

    @property
    def objects(self) -> dict[str, Any]:
        return self.tracked | dict(self.found)

    @property
    def born(self) -> dict[str, Position]:
        """Where each was tracked, or first found."""
        return {name: self._born[name] for name in self.objects}

    def births(self) -> list[Position]:
        return [*(self._born[name] for name in self.tracked), *self.first_born.values()]

    def track(self, name: str, value: Any, here: Position) -> None:
        if name in self.tracked and self.tracked[name] is value:
            return
        _check_trackable(name, value)
        self.born_inside |= len(here) > 1
        if isinstance(value, nn.Module | Optimizer | LRScheduler) and len(here) > 1:
            self.first_born.setdefault((name, type(value).__name__), here)
        for other in [other for other, each in self.found.items() if each is inner_module(value)]:
            del self.found[other]
        self._variable_of.pop(name, None)
        self.tracked.pop(name, None)
        self.name(name, value, here, is_tracked=True)
        self._new[name] = None

    def name(self, name: str, value: Any, born: Position, is_tracked: bool) -> None:
        self.found.pop(name, None)
        for other in [other for other, each in self.found.items() if each is value]:
            del self.found[other]
        (self.tracked if is_tracked else self.found)[name] = value
        self._born[name], self._originals = born, None
        self._ever |= {name} if is_tracked else set()

    def namespace(self, initial: dict[str, Any], here: Position, caller: str) -> SimpleNamespace:
        """It replaces the one that `caller` made with the same keys, unless both were made on one stretch."""
        first = f"{NAMESPACE}({', '.join(sorted(initial))})" + ("" if here == (0,) else f" in {caller}")
        names, born = itertools.chain([first], (f"{first} {number}" for number in itertools.count(2))), self.born
        namespace = SimpleNamespace(**initial)
        self.track(next(name for name in names if born.get(name) != here), namespace, here)
        return namespace

    def let_go(self, names: Collection[str]) -> None:
        for name in names:
            del self.tracked[name], self._born[name]
            self._originals = None
        self.first_born = {key: born for key, born in self.first_born.items() if key[0] not in names}

    def born_in(self, loop: Position) -> list[str]:
        born = ((name, self._born[name]) for name in self.tracked)
        return [name for name, at in born if len(at) > len(loop) and at[: len(loop)] == loop]

    def abandoned(self, names: list[str]) -> list[str]:
        """Those of `names` that only this registry still holds, such as the meter of a helper that has returned."""
        held: list[dict[Any, Any]] = [self.tracked, self._originals or {}]
        return [name for name in names if is_only_held_by(self.tracked, name, held)]

    @property
    def originals(self) -> dict[Address, Any]:
        """The named objects, and those inside the tracked ones, each once. It is another dict whenever they change."""
        if self._originals is not None:
            return self._originals
        found = finding.in_tracked(self.tracked) | {(name,): each for name, each in self.found.items()}
        self._originals = found if self.variables.heads else None  # Outside the loops, a found model may go.
        return found

    def distinct(self, names: Collection[str]) -> dict[Address, Any]:
        return {address: each for address, each in self.originals.items() if address[0] in names}

    def look(self, here: Position, variables: Mapping[str, Any], thorough: bool = True, anew: bool = False) -> None:
        """Names the models that the variables lead to. With `anew`, those that they no longer do are forgotten."""
        nearby, self._nearby = self._nearby, finding.nearby([*variables.values(), *self.tracked.values()])
        if not thorough and nearby == self._nearby:
            return
        for name, variable in self._variable_of.items():  # A name follows its variable.
            if kind_of(type(value := variables.get(variable))).form is not Form.ATOM and name in self.tracked:
                self.tracked[name] = value
        reached = [(variable.rpartition(":")[2], each) for variable, each in variables.items()]
        reached += (pair for scope in self.variables.modules() for pair in parts.attributes(scope).items())
        self.ignored.resolve([*reached, *self.tracked.items()])
        reached = [pair for pair in reached if pair[0] not in self.ignored.names]
        in_tracked = finding.in_tracked(self.tracked)
        models = finding.untracked(reached, in_tracked.values())
        before, wanted = {id(each): name for name, each in self.found.items()}, dict(reversed(models))
        kept = {name: each for name, each in self.found.items() if wanted.get(name, each) is each}
        named = {name: each for name, each in kept.items() if not anew or any(each is other for _, other in models)}
        born, ids = dict(self._born), set(map(id, named.values()))
        for name, each in (pair for pair in models if id(pair[1]) not in ids):
            names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
            name = next(each for each in names if each not in named and each not in self.tracked and each != "_runner")
            named[name], self._born[name], self._new[name] = each, born.get(before.get(id(each), ""), here), None
        self.found = weakref.WeakValueDictionary(named)
        self._originals = in_tracked | {(name,): each for name, each in named.items()} if self.variables.heads else None

    def enter(self, here: Position, variables: Mapping[str, Any], thorough: bool) -> list[str]:
        """When a loop begins. Gives the names that are new to it."""
        if len(here) == 1:
            own = ((variable.rpartition(":")[2], variable, each) for variable, each in variables.items())
            self._variable_of = {name: variable for name, variable, each in own if self.tracked.get(name, self) is each}
        self.look(here, variables, thorough or len(here) == 1, anew=True)
        fresh, self._new = self._new, {}
        return [name for name in self.objects if name in fresh or len(here) == 1] if fresh or len(here) == 1 else []

    def rest(self) -> None:
        """When a top-level loop has ended."""
        self._originals, self._variable_of = None, {}

    def fitting(self, saved: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The entries that are of today's objects. A tracked module also takes that of the one that it replaced."""
        born = self.born
        return {
            name: entry
            for name, entry in saved.items()
            if name in born and (entry["born"] == born[name] or isinstance(self.tracked.get(name), nn.Module))
        }

    def check_names(self, saved: Mapping[str, Any]) -> None:
        """A name may go from tracked to found and back, but what was tracked must still be somewhere."""
        tracked = {name for name, entry in saved.items() if not entry.get("found")}
        # What was born inside a loop is left out of a checkpoint once nothing holds it.
        unsaved = {name for name in self.tracked.keys() - saved.keys() if len(self._born[name]) == 1}
        if (untracked := tracked - self._ever - set(self.found)) or unsaved:
            sides = [("saved but not tracked", untracked), ("tracked but not saved", unsaved)]
            raise RunnerError(
                "The checkpoint and the experiment track different names:\n"
                + "".join(f"  {side}: {', '.join(sorted(names))}\n" for side, names in sides if names)
                + f"  Track the same names, or start again with {KEY}overwrite=true ({KEY}init_from=PATH "
                "carries weights over)."
            )
