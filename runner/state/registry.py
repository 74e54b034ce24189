"""The registry of tracked objects: what their state is, and how it goes back in place."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from runner.errors import MisuseError, RunnerError
from runner.seeding import generators
from runner.state import modules
from runner.state.encoding import SCALARS, Address, Tags, decode, encode, spell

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
        self.originals: dict[Address, Any] = {}
        self.sealed = False
        self._device = device
        self._trainable: dict[int, bool] = {}
        self._groups: dict[Address, int] = {}

    def track(self, name: str, value: Any) -> None:
        if self.sealed:
            raise MisuseError(
                f"{name} was tracked after the loop began, so a resume could not restore it.\n"
                "  Call run.track and run.state above the loop."
            )
        if name == "_runner" or self.objects.get(name, value) is not value:
            raise MisuseError(f"The name {name} is taken. Track this object under another name.")
        if not (has_state(value) or isinstance(value, (torch.Tensor, np.ndarray, *_CONTAINERS))):
            if type(value) in SCALARS or isinstance(value, np.generic):
                remedy = f"Use s = run.state({name}={value!r}), and then s.{name}."
            else:
                remedy = "Give it state_dict() and load_state_dict() methods, or keep its data in a list or dict."
            raise MisuseError(f"{name} is a {type(value).__name__}, which cannot be restored in place.\n  {remedy}")
        self.objects[name] = value

    def namespace(self, initial: dict[str, Any]) -> SimpleNamespace:
        namespace = SimpleNamespace(**initial)
        self.track(f"{NAMESPACE}({', '.join(sorted(initial))})", vars(namespace))
        return namespace

    def _survey(self) -> None:
        self.originals = {a: found for name, value in self.objects.items() for a, found in _walk(value, (name,))}
        found = [p for value in self.originals.values() for p in _parameters(value).values()]
        self._trainable = {id(parameter): parameter.requires_grad for parameter in found}
        self._groups = {a: len(v.param_groups) for a, v in self.originals.items() if isinstance(v, Optimizer)}

    def seal(self) -> None:
        """Ends registration, and raises now for what could not be saved later."""
        self._survey()
        self.sealed = True
        opaque = [
            tensor
            for value in self.originals.values()
            if hasattr(value, "state_dict") and not isinstance(value, nn.Module | Optimizer)
            for _, tensor in _walk(value.state_dict(), ())
            if isinstance(tensor, torch.Tensor)
        ]
        held = {tensor.data_ptr() for tensor in opaque if tensor.layout == torch.strided}
        for address in self._groups:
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
        if not self.sealed:
            self._survey()
        return {name: self._capture(name, gradients) for name in self.objects}

    def _capture(self, name: str, gradients: bool) -> dict[str, Any]:
        notes: dict[Address, dict[str, Any]] = {}

        def visit(value: Any, address: Address, tags: Tags) -> Any:
            original = self.originals.get(address)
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
        return {"value": visit(self.objects[name], (name,), tags), "tags": tags, "notes": notes}

    def _describe(self, value: Any, address: Address, gradients: bool) -> dict[str, Any]:
        note: dict[str, Any] = {}
        if isinstance(value, Optimizer):
            note.update(optimizer=type(value).__name__, kinds=_kinds(value))
            if len(value.param_groups) != self._groups.get(address):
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

    def check_names(self, saved: Mapping[str, Any]) -> None:
        if saved.keys() != self.objects.keys():
            sides = [
                ("saved but not tracked", saved.keys() - self.objects.keys()),
                ("tracked but not saved", self.objects.keys() - saved.keys()),
            ]
            raise RunnerError(
                "The checkpoint and the experiment track different names:\n"
                + "".join(f"  {side}: {', '.join(sorted(names))}\n" for side, names in sides if names)
                + "  Track the same names, or start again with overwrite=true (init_from=PATH carries weights over)."
            )

    def restore(self, saved: Mapping[str, dict[str, Any]]) -> None:
        for name, entry in saved.items():
            value = decode(entry["value"], (name,), entry["tags"], self._device)
            try:
                self._restore(value, (name,), entry["notes"])
            except (RuntimeError, ValueError, KeyError, TypeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise RunnerError(
                    f"The saved state of {name} does not fit the object that is tracked now: {error}\n"
                    "  Build it as it was, or start a new run from the weights that fit with init_from=PATH."
                ) from error

    def _restore(self, value: Any, address: Address, notes: dict[Address, dict[str, Any]]) -> Any:
        note = notes.get(address)
        live = self.originals[address] if note is not None else None
        if note is not None and (has_state(live) or isinstance(live, torch.Tensor | np.ndarray)):
            _load(live, value, note)
            return live
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._restore(item, (*address, key), notes)
        elif isinstance(value, list | deque) or type(value) is tuple:
            items = [self._restore(item, (*address, index), notes) for index, item in enumerate(value)]
            value = deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
        elif hasattr(value, "_fields"):
            value = value._make(self._restore(item, (*address, index), notes) for index, item in enumerate(value))
        if live is None:
            return value
        live.clear()
        if isinstance(live, dict):
            for key, item in value.items():
                live[key] = item
        else:
            (live.update if isinstance(live, set) else live.extend)(value)
        return live


def _load(live: Any, value: Any, note: dict[str, Any]) -> None:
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
            parameter.requires_grad = note["trainable"].get(key, parameter.requires_grad)
            gradient = note["gradients"].get(key)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
