"""The registry of tracked objects: what their state is, and how it goes back in place."""

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.errors import MisuseError, RunnerError
from runner.position import Position
from runner.seeding import generators
from runner.state import modules
from runner.state.encoding import SCALARS, Address, Tags, decode, encode, spell
from runner.state.holders import is_only_held_by

NAMESPACE = "run.state"
"""Starts the names of `run.state` namespaces, which no keyword argument can collide with."""

_CONTAINERS = (list, dict, deque, set)


def has_state(value: Any) -> bool:
    if isinstance(value, generators.GENERATORS):
        return True
    return callable(getattr(type(value), "state_dict", None) or getattr(value, "state_dict", None)) and callable(
        getattr(value, "load_state_dict", None)
    )


def _walk(value: Any, address: Address) -> Iterator[tuple[Address, Any]]:
    """Everything at or below `value` that can be changed in place."""
    if type(value) in SCALARS:
        return
    if has_state(value) or isinstance(value, torch.Tensor | np.ndarray):
        yield address, value
    elif isinstance(value, (*_CONTAINERS, tuple)):
        if not isinstance(value, tuple):
            yield address, value
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*address, key))


def _parameters(value: Any) -> Mapping[str, torch.Tensor]:
    if isinstance(value, nn.Module):
        return modules.named_parameters(value)
    return {"": value} if isinstance(value, torch.Tensor) and value.is_leaf else {}


def _kinds(optimizer: Optimizer) -> list[str]:
    return sorted({f"{p.dtype} {p.device.type}" for group in optimizer.param_groups for p in group["params"]})


class Registry:
    """Each name is captured as `{"value": plain state, "tags": ..., "notes": ...}`.

    `notes` has an entry for each object that is restored in place. An item of a tracked list or dict
    has one only while it is the object that stood there when the loop began: one that was put there
    later is replaced on restore, since writing into the first could change whatever else refers to it.
    """

    def __init__(self, device: torch.device) -> None:
        self.objects: dict[str, Any] = {}
        self.born: dict[str, Position] = {}
        self.born_inside = False
        """Whether anything was ever tracked inside a loop."""
        self.first_born: dict[tuple[str, str], Position] = {}
        """Where each name first held a module, optimizer or schedule of a class. A resume passes there too, so that
        the iteration which makes the latest one finds one before it."""
        self._device = device
        self._ever: set[str] = set()
        self._surveys: list[dict[Address, Any]] = []
        """For each open loop, what stood at each address when it began."""
        self._unseen: dict[str, None] = {}
        self._trainable: dict[int, bool] = {}
        self._groups: dict[Address, int] = {}

    def track(self, name: str, value: Any, here: Position) -> None:
        if name == "_runner":
            raise MisuseError(f"The name {name} is taken. Track this object under another name.")
        if name in self.objects and self.objects[name] is value:
            return
        if not (has_state(value) or isinstance(value, (torch.Tensor, np.ndarray, *_CONTAINERS))):
            if type(value) in SCALARS or isinstance(value, np.generic):
                remedy = f"Use s = run.state({name}={value!r}), and then s.{name}."
            else:
                remedy = "Give it state_dict() and load_state_dict() methods, or keep its data in a list or dict."
            raise MisuseError(f"{name} is a {type(value).__name__}, which cannot be restored in place.\n  {remedy}")
        self._forget([name])
        self.born_inside |= len(here) > 1
        self._ever.add(name)
        if isinstance(value, nn.Module | Optimizer | LRScheduler) and len(here) > 1:
            self.first_born.setdefault((name, type(value).__name__), here)
        self.objects[name], self.born[name], self._unseen[name] = value, here, None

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
            for survey in (*self._surveys, self._groups):
                for address in [address for address in survey if address[0] == name]:
                    del survey[address]

    def let_go(self, names: Collection[str]) -> None:
        self._forget(names)
        self.first_born = {key: born for key, born in self.first_born.items() if key[0] not in names}

    def born_in(self, loop: Position) -> list[str]:
        return [name for name, born in self.born.items() if len(born) > len(loop) and born[: len(loop)] == loop]

    def abandoned(self, names: list[str]) -> list[str]:
        """Those of `names` that only this registry still holds, such as the meter of a helper that has returned."""
        held: list[dict[Any, Any]] = [self.objects, *self._surveys]
        return [name for name in names if is_only_held_by(self.objects, name, held)]

    @property
    def originals(self) -> dict[Address, Any]:
        if not self._surveys:
            return self._survey(self.objects)
        if self._unseen:
            self._take_in()
        return self._surveys[-1]

    def _survey(self, names: Iterable[str]) -> dict[Address, Any]:
        return {address: found for name in names for address, found in _walk(self.objects[name], (name,))}

    def enter(self) -> list[str]:
        """When a loop begins. Raises now for what could not be saved later, and gives the names that are new to it."""
        if not self._surveys:
            self._unseen, self._trainable = dict.fromkeys(self.objects), {}
        names = list(self._unseen)
        self._surveys.append(self._survey(name for name in self.objects if name not in self._unseen))
        if names:
            self._take_in()
            for name in names:
                self._capture(name, gradients=False)
        return names

    def leave(self) -> None:
        self._surveys.pop().clear()

    def _take_in(self) -> None:
        new, self._unseen = self._survey(self._unseen), {}
        for survey in self._surveys:
            survey.update(new)
        for parameter in (p for value in new.values() for p in _parameters(value).values()):
            self._trainable.setdefault(id(parameter), parameter.requires_grad)
        optimizers = {a: len(v.param_groups) for a, v in new.items() if isinstance(v, Optimizer)}
        self._groups |= optimizers
        latest = max(self.born.values(), default=())  # An optimizer of an earlier phase may have lost its model.
        self._check_owners([address for address in optimizers if self.born[address[0]] == latest])

    def _check_owners(self, optimizers: list[Address]) -> None:
        if not optimizers:
            return
        opaque = [
            tensor
            for value in self.originals.values()
            if hasattr(value, "state_dict") and not isinstance(value, nn.Module | Optimizer)
            for _, tensor in _walk(value.state_dict(), ())
            if isinstance(tensor, torch.Tensor)
        ]
        held = {tensor.data_ptr() for tensor in opaque if tensor.layout == torch.strided}
        for address in optimizers:
            parameters = [p for group in self.originals[address].param_groups for p in group["params"]]
            lost = [p for p in parameters if id(p) not in self._trainable and p.data_ptr() not in held]
            if lost:
                raise MisuseError(
                    f"{spell(address)} updates {len(lost)} untracked parameters (the first has shape "
                    f"{tuple(lost[0].shape)}), which a resume would reset.\n"
                    f"  Track the module or tensor that owns them: run.track(model=model, {address[0]}=...)"
                )

    def capture(self, gradients: bool = True) -> dict[str, dict[str, Any]]:
        """The state of every name. It shares tensors with the live objects."""
        return {name: self._capture(name, gradients) for name in self.objects}

    def _capture(self, name: str, gradients: bool) -> dict[str, Any]:
        notes: dict[Address, dict[str, Any]] = {}
        originals = self.originals

        def visit(value: Any, address: Address, tags: Tags) -> Any:
            original = originals.get(address)
            stateful = has_state(value)
            if stateful and not has_state(original):
                raise MisuseError(
                    f"{spell(address)} was added after the loop began, so a resume could not restore it.\n"
                    "  Create it above the loop, or store a copy of its state_dict() instead."
                )
            if stateful or value is original:
                notes[address] = self._describe(value, address, gradients)
            if not stateful:
                return encode(value, address, tags, visit)
            if isinstance(value, generators.GENERATORS):
                return encode(generators.get_state(value), address, tags)
            if not isinstance(value, nn.Module):
                return encode(value.state_dict(), address, tags)
            # A module copies into its own tensors, which spares the device a second copy of them.
            own: Tags = {}
            plain = encode(modules.clean_state(value), address, own)
            tags.update({key: tag for key, tag in own.items() if tag != ("device",)})
            return plain

        tags: Tags = {}
        return {
            "value": visit(self.objects[name], (name,), tags),
            "tags": tags,
            "notes": notes,
            "born": self.born[name],
        }

    def _describe(self, value: Any, address: Address, gradients: bool) -> dict[str, Any]:
        note: dict[str, Any] = {}
        if isinstance(value, Optimizer):
            note.update(optimizer=type(value).__name__, kinds=_kinds(value))
            if len(value.param_groups) != self._groups.get(address, len(value.param_groups)) and self._surveys:
                raise MisuseError(
                    f"{spell(address)} gained a parameter group inside the loop, which a resume could not\n"
                    "  restore. Add every group above the loop, and switch it on with requires_grad_(True)."
                )
        if not gradients:
            return note
        if isinstance(value, nn.Module):
            note["modes"] = modules.modes(value)
        if parameters := _parameters(value):
            note["gradients"] = {key: p.grad.detach() for key, p in parameters.items() if p.grad is not None}
            note["trainable"] = {
                key: p.requires_grad
                for key, p in parameters.items()
                if p.requires_grad != self._trainable.get(id(p), p.requires_grad)
            }
        return note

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

    def restore(self, saved: Mapping[str, dict[str, Any]]) -> None:
        originals = self.originals
        for name, entry in saved.items():
            value = decode(entry["value"], (name,), entry["tags"], self._device)
            try:
                self._restore(value, (name,), entry["notes"], originals)
            except (RuntimeError, ValueError, KeyError, TypeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise RunnerError(
                    f"The saved state of {name} does not fit the object that is tracked now: {error}\n"
                    "  Build it as it was, or start a new run from the weights that fit with init_from=PATH."
                ) from error

    def _restore(self, value: Any, address: Address, notes: dict[Address, Any], originals: dict[Address, Any]) -> Any:
        note = notes.get(address)
        live = originals.get(address) if note is not None else None
        if note is not None and (has_state(live) or isinstance(live, torch.Tensor | np.ndarray)):
            _load(live, value, note, self._trainable)
            return live
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._restore(item, (*address, key), notes, originals)
        elif isinstance(value, list | deque) or type(value) is tuple:
            items = [self._restore(item, (*address, index), notes, originals) for index, item in enumerate(value)]
            value = deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
        elif hasattr(value, "_fields"):
            value = value._make(
                self._restore(item, (*address, index), notes, originals) for index, item in enumerate(value)
            )
        if live is None:
            return value
        live.clear()
        if isinstance(live, dict):
            for key, item in value.items():
                live[key] = item
        else:
            (live.update if isinstance(live, set) else live.extend)(value)
        return live


def _load(live: Any, value: Any, note: dict[str, Any], trainable: dict[int, bool]) -> None:
    if note.get("optimizer", type(live).__name__) != type(live).__name__:
        raise TypeError(f"it was saved by {note['optimizer']}, not {type(live).__name__}")
    if isinstance(live, nn.Module):
        modules.load_clean_state(live, value)
        modules.set_modes(live, note.get("modes", {}))
    elif isinstance(live, generators.GENERATORS):
        generators.set_state(live, value)
    elif isinstance(live, np.ndarray | torch.Tensor) and live.shape != value.shape:
        if isinstance(live, np.ndarray) or live.requires_grad:
            raise ValueError(f"its shape was {tuple(value.shape)}, not {tuple(live.shape)}")
        live.data = value.to(live.device)
    elif isinstance(live, np.ndarray):
        live[...] = value
    elif isinstance(live, torch.Tensor):
        with torch.no_grad():
            live.copy_(value)
    else:
        live.load_state_dict(value)
    if isinstance(live, Optimizer) and note["kinds"] == _kinds(live):
        # torch casts each state tensor to its parameter's dtype and device, whatever it was before.
        for index, parameter in enumerate(p for group in live.param_groups for p in group["params"]):
            for key, saved in value.get("state", {}).get(index, {}).items():
                loaded = live.state.get(parameter, {}).get(key)
                both = isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor)
                if both and (saved.dtype != loaded.dtype or saved.is_cpu != loaded.is_cpu):
                    live.state[parameter][key] = saved
    if "gradients" in note:
        for key, parameter in _parameters(live).items():
            parameter.requires_grad = note["trainable"].get(key, trainable.get(id(parameter), parameter.requires_grad))
            gradient = note["gradients"].get(key)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
