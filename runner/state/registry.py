"""The tracked objects, by name."""

import functools
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.errors import MisuseError, RunnerError
from runner.position import Position
from runner.seeding.generators import GENERATORS
from runner.state import foreign, kinds, modules
from runner.state.decoding import Decoder
from runner.state.encoding import Encoder
from runner.state.holders import is_only_held_by
from runner.state.kinds import Address, spell
from runner.state.sharing import Sharing
from runner.state.survey import Baseline, Survey, is_opaque
from runner.tensors import map_tensors

NAMESPACE = "run.state"
"""Starts the names of `run.state` namespaces, which no keyword argument can collide with."""


def _check_trackable(name: str, value: Any) -> None:
    if name == "_runner":
        raise MisuseError(f"The name {name} is taken. Track this object under another name.")
    if isinstance(value, kinds.VALUES):
        remedy = f"Use s = run.state({name}={value!r}), and then s.{name}."
    elif isinstance(value, torch.utils.data.DataLoader) and not kinds.has_state(value):
        remedy = f'Make it with run.loader("{name}", dataset, batch_size), whose place is saved without being asked.'
    elif is_opaque(value) and not (kinds.has_state(value) or kinds.is_inert(value) or foreign.is_known(value)):
        remedy = "Give it state_dict() and load_state_dict() methods, or keep its data in a list or dict."
    else:
        return
    raise MisuseError(f"{name} is a {type(value).__name__}, which cannot be restored in place.\n  {remedy}")


class Registry:
    """Each name is captured as its `value`, `tags` and `notes` from the encoder, and where it was `born`."""

    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Any] = {}
        self.born: dict[str, Position] = {}
        self.born_inside = False
        """Whether anything was ever tracked inside a loop."""
        self.first_born: dict[tuple[str, str], Position] = {}
        """Where each name first held a module, optimizer or schedule of a class. A resume passes there too, so that
        the iteration which makes the latest one finds one before it."""
        self.lost: dict[str, str] = {}
        """What the latest capture had to leave out although it has changed, by its path."""
        self.reordered: list[set[Any]] = []
        """The sets that the latest restore could not give their order."""
        self.on_cut: Callable[[str], None] = lambda path: None
        """Told when a gradient reaches a restored tensor that has lost its graph."""
        self._device = device
        self._ever: set[str] = set()
        self._surveys = [Survey()]
        """One for each open loop. That of the latest top-level loop stays until the next begins."""
        self._depth = 0
        self._baseline = Baseline()
        self._unseen: dict[str, None] = {}
        self._new: dict[str, None] = {}

    def track(self, name: str, value: Any, here: Position) -> None:
        if name in self.objects and self.objects[name] is value:
            return
        _check_trackable(name, value)
        self._forget([name])
        self.born_inside |= len(here) > 1
        self._ever.add(name)
        if isinstance(value, nn.Module | Optimizer | LRScheduler) and len(here) > 1:
            self.first_born.setdefault((name, type(value).__name__), here)
        self.objects[name], self.born[name], self._unseen[name], self._new[name] = value, here, None, None

    def namespace(self, initial: dict[str, Any], here: Position, caller: str) -> SimpleNamespace:
        """It replaces the one that `caller` made with the same keys, unless both were made on one stretch."""
        first = f"{NAMESPACE}({', '.join(sorted(initial))})" + ("" if here == (0,) else f" in {caller}")
        names = itertools.chain([first], (f"{first} {number}" for number in itertools.count(2)))
        namespace = SimpleNamespace(**initial)
        self.track(next(name for name in names if self.born.get(name) != here), vars(namespace), here)
        return namespace

    def _forget(self, names: Collection[str]) -> None:
        for name in [name for name in names if name in self.objects]:
            del self.objects[name], self.born[name]
            self._unseen.pop(name, None)
            self._new.pop(name, None)
            self._baseline.drop(self._surveys[0], name)
            for survey in self._surveys:
                survey.drop(name)

    def let_go(self, names: Collection[str]) -> None:
        self._forget(names)
        self.first_born = {key: born for key, born in self.first_born.items() if key[0] not in names}

    def born_in(self, loop: Position) -> list[str]:
        return [name for name, born in self.born.items() if len(born) > len(loop) and born[: len(loop)] == loop]

    def abandoned(self, names: list[str]) -> list[str]:
        """Those of `names` that only this registry still holds, such as the meter of a helper that has returned."""
        held: list[dict[Any, Any]] = [self.objects, *(survey.at for survey in self._surveys)]
        return [name for name in names if is_only_held_by(self.objects, name, held)]

    @property
    def originals(self) -> dict[Address, Any]:
        """What stood at each address when the innermost loop began."""
        self._take_in()
        return self._surveys[-1].at

    def distinct(self, names: Collection[str]) -> dict[Address, Any]:
        """Each object of some names, once, at the address where its state is stored in full."""
        self._take_in()
        roots, origin = {id(value) for value in self.objects.values()}, self._surveys[-1].origin
        return {
            address: value
            for address, value in self.originals.items()
            if address[0] in names
            and (len(address) == 1 or (id(value) not in roots and origin[address[0], id(value)] == address))
            and not any(type(step) is tuple for step in address)  # Of a module's attributes, only changes are.
        }

    def _add(self, survey: Survey, names: Iterable[str], quick: bool = False) -> None:
        roots = {id(value) for value in self.objects.values()}
        for name in names:
            survey.add(name, self.objects[name], roots, quick)

    def _take_in(self) -> None:
        if self._unseen:
            names, self._unseen = self._unseen, {}
            for survey in self._surveys:
                self._add(survey, names)
            self._baseline.add({address: each for address, each in self._surveys[0].at.items() if address[0] in names})

    def enter(self) -> list[str]:
        """When a loop begins. Raises now for what could not be saved later, and gives the names that are new to it."""
        if self._depth:
            self._surveys.append(Survey())
            self._add(self._surveys[-1], (name for name in self.objects if name not in self._unseen), quick=True)
        else:
            self._surveys, self._baseline, self._unseen = [Survey()], Baseline(), dict.fromkeys(self.objects)
        fresh, self._new, self._depth = list(self._new), {}, self._depth + 1
        self._take_in()
        if fresh:
            self._check_owners(fresh)
            for name in fresh:
                self._capture(name, False, {})
        return fresh if self._depth > 1 else list(self.objects)

    def leave(self) -> None:
        self._depth -= 1
        del self._surveys[max(self._depth, 1) :]

    def _check_owners(self, names: list[str]) -> None:
        objects = self.originals
        optimizers = {a: each for a, each in self.distinct(names).items() if isinstance(each, Optimizer)}
        held: set[int] = set()
        for value in objects.values() if optimizers else ():
            if kinds.has_state(value) and not isinstance(value, (nn.Module, Optimizer, *GENERATORS)):
                map_tensors(lambda t: t.layout == torch.strided and held.add(t.data_ptr()), value.state_dict())  # type: ignore[func-returns-value]
        for address, optimizer in optimizers.items():
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            lost = [p for p in parameters if id(p) not in self._baseline.trainable and p.data_ptr() not in held]
            if lost:
                raise MisuseError(
                    f"{spell(address)} updates {len(lost)} untracked parameters (the first has shape "
                    f"{tuple(lost[0].shape)}), which a resume would reset.\n"
                    f"  Track the module or tensor that owns them: run.track(model=model, {address[0]}=...)"
                )

    def capture(self, complete: bool = True) -> dict[str, dict[str, Any]]:
        """The state of every name. It shares tensors with the live objects. A best state is not `complete`."""
        self._take_in()
        self.lost = {} if complete else self.lost
        at = self._surveys[-1].at.items() if complete and len(self.objects) > 1 else ()
        seen = {id(value): (address, value) for address, value in at}
        weights = functools.cache(self._weights) if complete else dict
        return {name: self._capture(name, complete, seen, weights) for name in self.objects}

    def _weights(self) -> dict[Any, tuple[Address, str]]:
        found = ((address, each) for address, each in self._surveys[-1].at.items() if isinstance(each, nn.Module))
        entries = ((address, key, v) for address, module in found for key, v in modules.clean_state(module).items())
        return {memory: (address, key) for address, key, value in entries if (memory := modules.memory_of(value))}

    def _capture(
        self, name: str, complete: bool, seen: dict[int, tuple[Address, Any]], weights: Any = dict
    ) -> dict[str, Any]:
        roots = {id(value): other for other, value in self.objects.items()}
        encoder = Encoder(self._surveys[-1 if complete else 0], self._baseline, roots, complete, seen, weights)
        try:
            value = encoder.visit(self.objects[name], (name,))
        except RecursionError:
            raise MisuseError(f"{name} is nested too deeply to save. Keep its parts in a flat list.") from None
        self.lost |= encoder.lost if complete else {}
        seen.update({key: each for key, each in encoder.seen.items() if key not in seen} if complete else {})
        parts = {"tags": encoder.tags, "notes": encoder.notes, "twins": encoder.twins}
        return {"value": value, **parts, "born": self.born[name]}

    def fitting(self, saved: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """The entries that are of today's objects. A module also takes that of the one that it replaced."""
        return {
            name: entry
            for name, entry in saved.items()
            if name in self.objects and (entry["born"] == self.born[name] or isinstance(self.objects[name], nn.Module))
        }

    def check_names(self, saved: Mapping[str, Any]) -> None:
        # What was born inside a loop is left out of a checkpoint once nothing holds it.
        unsaved = {name for name in self.objects.keys() - saved.keys() if len(self.born[name]) == 1}
        if (untracked := saved.keys() - self._ever) or unsaved:
            sides = [("saved but not tracked", untracked), ("tracked but not saved", unsaved)]
            raise RunnerError(
                "The checkpoint and the experiment track different names:\n"
                + "".join(f"  {side}: {', '.join(sorted(names))}\n" for side, names in sides if names)
                + "  Track the same names, or start again with overwrite=true (init_from=PATH carries weights over)."
            )

    def restore(
        self, saved: Mapping[str, dict[str, Any]], complete: bool = True, spared: Container[Address] = ()
    ) -> None:
        self._take_in()
        survey, self.reordered = self._surveys[-1 if complete else 0], []
        made: dict[Address, Any] = {(name,): value for name, value in self.objects.items()}
        sharing = Sharing()
        for name, entry in saved.items():
            decoder = Decoder(entry, self._device, survey, self._baseline, made, spared, self.on_cut, sharing)
            try:
                value = decoder.visit(entry["value"], (name,))
                if value is not self.objects[name] and not isinstance(value, tuple):
                    raise TypeError(f"it was a {type(value).__name__}, not a {type(self.objects[name]).__name__}")
            except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise RunnerError(
                    f"The saved state of {name} does not fit the object that is tracked now: {error}\n"
                    "  Build it as it was, or start a new run from the weights that fit with init_from=PATH."
                ) from error
            self.reordered += decoder.reordered
        sharing.join()
