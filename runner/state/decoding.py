"""Puts what the encoder gave back into the live objects, and makes those anew that were not there."""

import builtins
import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from runner.seeding import generators
from runner.state import foreign, kinds, leaves, modules, packing, sharded
from runner.state.encoding import FACTORIES, optimizer_kinds
from runner.state.kinds import SCALARS, Address
from runner.state.sharing import Sharing
from runner.state.survey import Baseline, Survey, holders

_ABSENT = object()
_BASES = {
    "list": list,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
}


class Decoder:
    def __init__(
        self,
        entry: Mapping[str, Any],
        device: torch.device,
        survey: Survey | None = None,
        baseline: Baseline | None = None,
        made: dict[Address, Any] | None = None,
        spared: Container[Address] = (),
        on_cut: Callable[[str], None] = lambda path: None,
        sharing: Sharing | None = None,
    ) -> None:
        """`made` and `sharing` serve the decoders of all names. What stands at the addresses `spared` is left alone."""
        self.reordered: list[set[Any]] = []
        """The sets that now have their members in another order."""
        self._tags, self._notes, self._device, self._spared = entry["tags"], entry.get("notes", {}), device, spared
        self._survey, self._baseline = survey or Survey(), baseline or Baseline()
        self._made, self._twins = {} if made is None else made, entry.get("twins", {})
        self._filled: set[int] = set()
        self._on_cut, self._sharing = on_cut, sharing or Sharing()

    def visit(self, value: Any, address: Address) -> Any:
        tag, note = self._tags.get(address), self._notes.get(address)
        if address in self._spared:
            return self._survey.at.get(address, _ABSENT)
        if tag is None and note is None and type(value) in SCALARS:
            return value
        if (twin := self._twins.get(address)) is not None and (twin in self._made or twin in self._survey.at):
            return self._made.get(twin, self._survey.at.get(twin))
        match tag:
            case ("same", first):
                return self._made.get(first, value)
            case ("kept", origin):
                return self._survey.at.get(origin, _ABSENT)
            case ("foreign", origin):
                return foreign.load(self._survey.at.get(origin), unpack(value, self._device))
            case ("entry", module, key) if isinstance(self._survey.at.get(module), nn.Module):
                return self._made.setdefault(address, modules.clean_state(self._survey.at[module])[key])
            case ("graph", path, moved):
                # No checkpoint holds a graph. That matters only if a gradient is sent back through it.
                with torch.enable_grad():
                    cut = (value.to(self._device) if moved else value).detach().requires_grad_()
                    cut.register_hook(lambda _: self._on_cut(path))
                    return self._made.setdefault(address, cut.clone())
        live = None if note is None or note.get("new") else self._survey.at.get(note.get("origin", address))
        if live is not None and id(live) in self._filled:  # A best checkpoint may be from when these were two.
            live = None
        self._filled.add(id(live))
        self._made[address] = made = self._restore(value, address, tag, note or {}, live)
        self._sharing.note(value, made, in_place=made is live)
        return made

    def _restore(self, value: Any, address: Address, tag: Any, note: dict[str, Any], live: Any) -> Any:
        kind = tag[0] if tag else None
        if kind == "object":
            return self._object(value, address, tag, live)
        if "generator" in note or isinstance(live, generators.GENERATORS):
            state = self._fresh(value, address, {})
            if not isinstance(live, generators.GENERATORS):
                return leaves.make_generator(note["generator"], state, self._device)
            generators.set_state(live, state)
        elif kind == "changes":
            self._changes(live, value, address)
        elif live is not None and kinds.has_state(live):
            self._made[address] = live
            self._load(live, value, address, note)
        elif isinstance(value, dict | list | tuple) and type(value) is not torch.Size and kind not in leaves.TAGS:
            return self._container(value, address, tag, note, live)
        elif isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
            _write_tensor(live, value)
            self._set_gradients(live, note)
        else:
            return _write_other(live, leaves.decode(value, tag, self._device))
        return live

    def _fresh(self, value: Any, address: Address, note: dict[str, Any], device: torch.device | None = None) -> Any:
        return Decoder({"tags": self._tags, "notes": note.get("inner", {})}, device or self._device).visit(
            value, address
        )

    def _object(self, value: dict[str, Any], address: Address, tag: Any, live: Any) -> Any:
        if live is None or not kinds.is_plain_class(type(live)):
            live = kinds.make(kinds.class_to_make(*tag[1:]), {})
        self._made[address] = live
        self._set_attributes(live, value, address)
        for key in self._notes.get(address, {}).get("deleted", ()):
            kinds.delete_attribute(live, key)
        return live

    def _set_attributes(self, live: Any, parts: dict[str, Any], address: Address) -> None:
        for key, item in parts.items():
            if (made := self.visit(item, (*address, key))) is not _ABSENT:
                kinds.set_attribute(live, key, made)

    def _changes(self, live: Any, changes: dict[str, Any], address: Address) -> None:
        owners = dict(holders(live))
        for key, item in changes.items():
            prefix, _, name = key.rpartition(".")
            if (made := self.visit(item, (*address, (key,)))) is not _ABSENT and prefix in owners:
                kinds.set_attribute(owners[prefix], name, made)
        self._baseline.note_changed(live, changes)

    def _container(self, value: Any, address: Address, tag: Any, note: dict[str, Any], live: Any) -> Any:
        packed = bool(tag and tag[0] == "packed")
        tag = (tag[1] if packed else tag) or (type(value).__name__,)
        made = _empty(tag)
        if not isinstance(made, type):
            fits = any(
                isinstance(live, base) and isinstance(made, base) for base in (dict, list, deque, set, np.ndarray)
            )
            made = live if fits and (not isinstance(made, np.ndarray) or live.shape == made.shape) else made
            self._made[address] = made
        keys, items = self._unpacked(value, address) if packed else self._items(value, address)
        if tag[0] == "class" and tag[3]:
            keys, items = items[::2], items[1::2]
        if isinstance(made, type):
            made = (tuple if issubclass(made, tuple) else frozenset).__new__(made, items)
        elif isinstance(made, set):
            if not _refill_set(made, items):
                self.reordered.append(made)
        elif isinstance(made, np.ndarray):
            for index, item in enumerate(items):
                made.flat[index : index + 1] = _boxed(item)
        else:
            _refill(made, keys, items)
        self._set_attributes(made, note.get("attributes", {}), (*address, "__dict__"))
        return made

    def _items(self, value: Any, address: Address) -> tuple[list[Any], list[Any]]:
        keys, items = (list(value), value.values()) if isinstance(value, dict) else (range(len(value)), value)
        made = (self.visit(item, (*address, key)) for key, item in zip(keys, items, strict=True))
        return list(keys), [None if item is _ABSENT else item for item in made]

    def _unpacked(self, packed: dict[str, Any], address: Address) -> tuple[list[Any], list[Any]]:
        items = packing.unpack(packed, self._device)
        keys = packing.unpack(packed["keys"], self._device) if packed["keys"] else []
        for index, item in packed["apart"].items():
            items[index] = self.visit(item, (*address, keys[index] if keys else index))
        return keys, items

    def _load(self, live: Any, value: Any, address: Address, note: dict[str, Any]) -> None:
        is_zero = sharded.is_zero(live) or note.get("partitioned")  # Its state is that of a plain one.
        if note.get("optimizer", type(live).__name__) != type(live).__name__ and not is_zero:
            raise TypeError(f"it was saved by {note['optimizer']}, not {type(live).__name__}")
        # These copy to the device one tensor at a time, which spares it a second copy of them all.
        if isinstance(live, nn.Module):
            state = self._fresh(value, address, note, torch.device("cpu"))
            modules.refit(live, {key: state[key] for key in note.get("refit", ())})
            modules.load_clean_state(live, state)
            modules.set_modes(live, note.get("modes", {}))
            self._set_gradients(live, note)
            self._changes(live, note.get("changes", {}), address)
        elif sharded.is_zero(live):
            sharded.load_zero_state(live, self._fresh(value, address, note, torch.device("cpu")))
        elif isinstance(live, Optimizer):
            self._load_optimizer(live, self._fresh(value, address, note, torch.device("cpu")), address, note)
        else:
            live.load_state_dict(self._fresh(value, address, note))

    def _load_optimizer(self, live: Optimizer, state: dict[str, Any], address: Address, note: dict[str, Any]) -> None:
        groups, table = live.param_groups, live.state
        before = [(group, dict(group)) for group in groups]
        parameters = [p for group in groups for p in group["params"]]
        is_usual = note["kinds"] == optimizer_kinds(live)
        owns = state.get("state", {}).items() if is_usual else ()
        stored = {(index, key): each for index, own in owns if isinstance(own, dict) for key, each in own.items()}
        in_place = self._in_place(live, note) if is_usual else {}
        for (index, key), tensor in in_place.items():
            if _fits(tensor, (own := state.get("state", {}).get(index, {})).get(key)):
                _write_tensor(tensor, own[key])
                own[key] = tensor
        table.clear()
        for index, parameter in enumerate(parameters):
            if sharded.is_sharded(parameter) and (own := state.get("state", {}).get(index)):
                own.update({key: sharded.like(parameter, item) for key, item in own.items()})
        live.load_state_dict(state)
        # torch has replaced the groups, and a variable or a schedule may hold one of them, or a tensor in one.
        for (group, old), new in zip(before, live.param_groups, strict=True):
            for key, item in list(new.items()):
                if isinstance(item, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                    _write_tensor(old[key], item)
                    new[key] = old[key]
            if group is not new:
                _refill(group, list(new), list(new.values()))
        if live.state is not table:
            table.update(live.state)
        with contextlib.suppress(AttributeError):  # A wrapper's are properties.
            live.param_groups, live.state = groups, table
        # torch casts each state tensor to its parameter's dtype and device, whatever it was before.
        for index, parameter in enumerate(parameters if is_usual else ()):
            for key, saved in state.get("state", {}).get(index, {}).items():
                loaded, moved = live.state.get(parameter, {}).get(key), (*address, "state", index, key) in self._tags
                both = isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor)
                if both and not sharded.is_sharded(saved) and (saved.dtype != loaded.dtype or moved == loaded.is_cpu):
                    live.state[parameter][key] = saved.to(self._device) if moved else saved
                now = live.state.get(parameter, {}).get(key)
                self._sharing.note(stored.get((index, key)), now, now is in_place.get((index, key)))

    def _in_place(self, live: Any, note: dict[str, Any]) -> dict[Any, torch.Tensor]:
        """The moments or gradients that the loop has written to and not replaced. A CUDA graph knows their address."""
        keys = set(note.get("in_place", ()))
        return {key: each for key, each in self._survey.unmoved(live).items() if key in keys} if keys else {}

    def _set_gradients(self, live: Any, note: dict[str, Any]) -> None:
        in_place = self._in_place(live, note)
        for key, parameter in modules.parameters_of(live).items() if "gradients" in note else ():
            usual = self._baseline.trainable.get(id(parameter), parameter.requires_grad)
            if (wanted := note["trainable"].get(key, usual)) != parameter.requires_grad:
                parameter.requires_grad = wanted
            gradient = note["gradients"].get(key)
            if _fits(in_place.get(key), gradient):
                _write_tensor(in_place[key], gradient)
            else:
                parameter.grad = None
                if gradient is not None:  # A sparse one grows, which the memory that a file was read into cannot.
                    parameter.grad = sharded.like(parameter, gradient).to(parameter.device, copy=gradient.is_sparse)
            self._sharing.note(gradient, parameter.grad, parameter.grad is in_place.get(key))


def _fits(live: Any, saved: Any) -> bool:
    ours, theirs = modules.memory_of(live), modules.memory_of(saved)
    return ours is not None and theirs is not None and ours[2:] == theirs[2:]


def _boxed(item: Any) -> np.ndarray:
    box = np.empty(1, object)
    box[0] = item
    return box


def _empty(tag: Any) -> Any:
    """A container to fill, or the class of one that cannot be filled later."""
    match tag:
        case ("named tuple", module, name, fields):
            return kinds.named_tuple(module, name, fields)
        case ("deque", length):
            return deque(maxlen=length)
        case ("defaultdict", factory) if factory in FACTORIES:
            return defaultdict(getattr(builtins, factory))
        case ("numpy objects", shape):
            return np.empty(shape, object)
        case ("class", module, name, _, factory, base_name):
            base: Any = {**_BASES, "deque": deque}[base_name]
            kind = kinds.find_class(module, name, base)
            kind = base if kind is None or hasattr(kind, "__del__") else kind
            made = kind if base in (tuple, frozenset) else base.__new__(kind)
            if isinstance(made, defaultdict) and factory in FACTORIES:
                made.default_factory = getattr(builtins, factory)
            return made
    kind = _BASES[tag[0]]
    return kind if kind in (tuple, frozenset) else kind()


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(keys, items, strict=True):
            container[key] = item
    else:
        container.extend(items)


def _refill_set(live: set[Any], items: list[Any]) -> bool:
    """A set's order depends on its history. Changing the one from above the loop comes closest to that."""
    for item in live - set(items):
        live.remove(item)
    live.update(item for item in items if item not in live)
    if list(live) != items:
        live.clear()
        live.update(items)
    return list(live) == items


def _write_tensor(live: torch.Tensor, value: torch.Tensor) -> None:
    value = sharded.like(live, value)
    if live.shape != value.shape and live.requires_grad:
        raise ValueError(f"its shape was {tuple(value.shape)}, not {tuple(live.shape)}")
    if live.shape != value.shape or live.dtype != value.dtype:
        live.data = value.to(live.device)
    elif live.layout != torch.strided or 0 not in live.stride() or not torch.equal(live.cpu(), value):
        with torch.inference_mode() if live.is_inference() else torch.no_grad():
            live.copy_(value)


def _write_other(live: Any, value: Any) -> Any:
    if isinstance(live, np.ndarray) and isinstance(value, np.ndarray):
        if live.shape != value.shape:
            raise ValueError(f"its shape was {tuple(value.shape)}, not {tuple(live.shape)}")
        if live.flags.writeable:
            live[...] = value
    elif isinstance(live, bytearray) and isinstance(value, bytearray):
        live[:] = value
    else:
        return value
    return live


def unpack(packed: dict[str, Any], device: torch.device) -> Any:
    return Decoder(packed, device).visit(packed["value"], (packed["name"],))
