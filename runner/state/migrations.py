"""Reads the state of formats 1 and 2 into today's objects. The next save is a patch like any other.

Those formats hold each tracked object as a plain `value`, with `tags` for each address whose value was of another type,
and `notes` for each whose object is restored in place. They hold nothing that was not tracked.
"""

import builtins
import contextlib
import enum
import functools
import operator
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.errors import RunnerError
from runner.seeding import generators
from runner.state import entries, modules, sharded
from runner.state.digest import SCALARS
from runner.state.graph import code, decoding, memory, parts, raw
from runner.state.graph.kinds import ATTRIBUTES, class_of, kind_of
from runner.state.registry import NAMESPACE, Registry
from runner.state.views import Address, key_of

_ABSENT = object()
_FACTORIES = ("int", "float", "list", "dict", "set", "str")
_BASES = {each.__name__: each for each in (list, dict, tuple, set, frozenset, OrderedDict, Counter, deque)}


def is_old(saved: Mapping[str, Any]) -> bool:
    return entries.PATCH not in saved


def unpack(packed: dict[str, Any], device: torch.device) -> Any:
    """A value that `pack` has stored, in any format."""
    if "patch" in packed:
        return decoding.unpack(packed, device)
    return _Reader(packed, device, {}, {}).visit(packed["value"], (packed["name"],))


def restore(registry: Registry, saved: entries.Tracked, device: torch.device, spared: Container[Address] = ()) -> None:
    roots = {name: vars(each) if name.startswith(NAMESPACE) else each for name, each in registry.objects.items()}
    wanted = {address for entry in saved.values() for address in _addresses(entry)}
    at = {address: found for address in wanted if (found := _live(roots, address)) is not _ABSENT}
    made: dict[Address, Any] = {(name,): each for name, each in roots.items()}
    for name, entry in saved.items():
        with entries.fitting(name):
            value = _Reader(entry, device, at, made, spared).visit(entry["value"], (name,))
            if value is not roots[name] and not isinstance(value, tuple):
                raise TypeError(f"it was a {type(value).__name__}, not a {type(roots[name]).__name__}")


def restore_on_the_way(
    registry: Registry, saved: entries.Tracked, device: torch.device, spared: Container[Address]
) -> None:
    """For a checkpoint before a resume's target. The replay may hold an object that a later iteration replaced."""
    born = registry.born
    for name in (name for name in saved if len(born[name]) > 1 and born[name] != saved[name]["born"]):
        with contextlib.suppress(RunnerError):
            restore(registry, {name: saved[name]}, device)
    restore(registry, {name: entry for name, entry in saved.items() if born[name] == entry["born"]}, device, spared)


def to_variables(registry: Registry, saved: entries.Tracked, device: torch.device) -> None:
    """Takes out each `run.state` that today's code has replaced by variables of the same names, and binds those."""
    variables = {key.rpartition(":")[2]: key for key in registry.variables.read()}
    for name in [name for name in saved if name.startswith(NAMESPACE) and name not in registry.tracked]:
        if len(saved[name]["born"]) == 1 and saved[name]["value"].keys() <= variables.keys():
            entry = saved.pop(name)
            values = _Reader(entry, device, {}, {}).visit(entry["value"], (name,))
            registry.variables.bind({variables[key]: each for key, each in values.items()})


def _addresses(entry: entries.Entry) -> list[Address]:
    tagged = [tag[1] for tag in entry["tags"].values() if tag[0] in ("kept", "foreign", "entry") and tag[1]]
    noted = [note.get("origin", address) for address, note in entry["notes"].items()]
    return [*tagged, *noted, *entry["notes"], *entry.get("twins", {}).values()]


def _live(roots: Mapping[str, Any], address: Address) -> Any:
    value = roots.get(address[0], _ABSENT)
    for step in address[1:]:
        if type(step) is tuple and not isinstance(value, dict):
            holder, name = _holder(value, step[0])
            value = getattr(holder, name, _ABSENT)
        elif isinstance(value, dict) and step not in value and type(step) is int:  # Keys alternate with their items.
            value = [*(part for pair in value.items() for part in pair), *[_ABSENT] * (step + 1)][step]
        elif isinstance(value, list | tuple | deque) and type(step) is int:
            value = value[step] if step < len(value) else _ABSENT
        elif step != "__dict__":
            value = {key_of(key, 0): each for _, key, each in parts.children(value)}.get(step, _ABSENT)
    return value


def _holder(value: Any, dotted: str) -> tuple[Any, str]:
    prefix, _, name = dotted.rpartition(".")
    return (modules.named_modules(value) if isinstance(value, nn.Module) else {"": value}).get(prefix), name


class _Reader:
    def __init__(
        self,
        entry: Mapping[str, Any],
        device: torch.device,
        at: dict[Address, Any],
        made: dict[Address, Any],
        spared: Container[Address] = (),
    ) -> None:
        self._tags, self._notes, self._aliases = entry["tags"], entry.get("notes", {}), entry.get("twins", {})
        self._device, self._at, self._made, self._spared = device, at, made, spared
        self._filled: set[int] = set()

    def visit(self, value: Any, address: Address) -> Any:
        tag, note = self._tags.get(address), self._notes.get(address)
        if address in self._spared:
            return self._at.get(address, _ABSENT)
        if tag is None and note is None and type(value) in SCALARS:
            return value
        if (same := self._aliases.get(address)) in self._made or same in self._at:
            return self._made.get(same, self._at.get(same))
        match tag:
            case ("same", first):
                return self._made.get(first, value)
            case ("kept", origin):
                return self._at.get(origin, _ABSENT)
            case ("foreign", origin):
                return _foreign(self._at.get(origin), unpack(value, self._device))
            case ("entry", module, key) if isinstance(self._at.get(module), nn.Module):
                return self._made.setdefault(address, modules.clean_state(self._at[module])[key])
        live = None if note is None or note.get("new") else self._at.get(note.get("origin", address))
        live = None if id(live) in self._filled else live
        self._filled.add(id(live))
        self._made[address] = made = self._restore(value, address, tag or (None,), note or {}, live)
        return made

    def _restore(self, value: Any, address: Address, tag: Any, note: dict[str, Any], live: Any) -> Any:
        if tag[0] == "object":
            self._made[address] = live = _instance(*tag[1:]) if live is None else live
            self._set_attributes(live, value, address)
            for key in parts.attributes(live).keys() & note.get("deleted", ()):
                parts.delete_attribute(live, key)
        elif "generator" in note or isinstance(live, generators.GENERATORS):
            live = live if isinstance(live, generators.GENERATORS) else _generator(note["generator"], self._device)
            generators.set_state(live, self._fresh(value, address, {}, self._device))
        elif tag[0] == "changes":
            self._changes(live, value, address)
        elif live is not None and parts.has_state(live):
            self._made[address] = live
            self._load(live, value, address, note)
        elif isinstance(value, dict | list | tuple) and type(value) is not torch.Size and tag[0] not in _LEAVES:
            return self._container(value, address, tag, note, live)
        elif isinstance(live, torch.Tensor | np.ndarray) and value is not None:
            memory.replace(live, value if isinstance(live, torch.Tensor) else _leaf(value, tag, self._device))
            self._set_gradients(live, note)
        elif isinstance(live, bytearray):
            live[:] = _leaf(value, tag, self._device)
        else:
            return _leaf(value, tag, self._device)
        return live

    def _fresh(self, value: Any, address: Address, note: dict[str, Any], device: torch.device) -> Any:
        return _Reader({"tags": self._tags, "notes": note.get("inner", {})}, device, {}, {}).visit(value, address)

    def _set_attributes(self, live: Any, attributes: dict[str, Any], address: Address) -> None:
        for key, item in attributes.items():
            if (made := self.visit(item, (*address, key))) is not _ABSENT:
                parts.set_attribute(live, key, made)

    def _changes(self, live: Any, changes: dict[str, Any], address: Address) -> None:
        for key, item in changes.items():
            (holder, name), made = _holder(live, key), self.visit(item, (*address, (key,)))
            if made is not _ABSENT and name in getattr(holder, "_buffers", ()):
                holder._buffers[name] = made
            elif made is not _ABSENT and holder is not None:
                parts.set_attribute(holder, name, made)

    def _container(self, value: Any, address: Address, tag: Any, note: dict[str, Any], live: Any) -> Any:
        is_packed = tag[0] == "packed"
        tag = tag[1] if is_packed else tag if tag[0] else (type(value).__name__,)
        if not isinstance(made := _empty(tag), type):
            fits = any(isinstance(live, each) and isinstance(made, each) for each in (dict, list, deque, set))
            fits = fits or (isinstance(live, np.ndarray) and isinstance(made, np.ndarray) and live.shape == made.shape)
            self._made[address] = made = live if fits else made
        if is_packed:
            items, keys = (
                _unpacked(value, self._device),
                _unpacked(value["keys"], self._device) if value["keys"] else [],
            )
            for index, item in value["apart"].items():
                items[index] = self.visit(item, (*address, keys[index] if keys else index))
        else:
            keys = list(value if isinstance(value, dict) else range(len(value)))
            items = [None if (item := self.visit(value[key], (*address, key))) is _ABSENT else item for key in keys]
        keys, items = (items[::2], items[1::2]) if tag[0] == "class" and tag[3] else (keys, items)
        if isinstance(made, type):
            made = (tuple if issubclass(made, tuple) else frozenset).__new__(made, items)
        else:
            parts.fill(made, max(kind_of(class_of(made)).sections), keys, items)
        self._set_attributes(made, note.get("attributes", {}), (*address, "__dict__"))
        return made

    def _load(self, live: Any, value: Any, address: Address, note: dict[str, Any]) -> None:
        is_model = isinstance(live, nn.Module | torch.optim.Optimizer)
        state = self._fresh(value, address, note, torch.device("cpu") if is_model else self._device)
        if isinstance(live, nn.Module):
            modules.refit(live, state)
            modules.load_clean_state(live, state)
            modules.set_modes(live, note.get("modes", {}))
            self._set_gradients(live, note)
            self._changes(live, note.get("changes", {}), address)
        elif is_model:
            entries.load_optimizer(live, state, note)
            is_usual = note.get("kinds") == [each.removesuffix(" sharded") for each in entries.optimizer_kinds(live)]
            self._undo_casts(live, state.get("state", {}) if is_usual and not sharded.is_zero(live) else {}, address)
        else:
            live.load_state_dict(state)

    def _undo_casts(self, live: Any, saved: dict[int, Any], address: Address) -> None:
        """torch gives each state tensor its parameter's dtype and device, whatever it had before."""
        for index, parameter in enumerate(p for group in live.param_groups for p in group["params"]):
            for key, was in saved.get(index, {}).items():
                now, moved = live.state.get(parameter, {}).get(key), (*address, "state", index, key) in self._tags
                if type(was) is type(now) is torch.Tensor and (was.dtype != now.dtype or moved == now.is_cpu):
                    live.state[parameter][key] = was.to(self._device) if moved else was

    def _set_gradients(self, live: Any, note: dict[str, Any]) -> None:
        for key, parameter in modules.parameters_of(live).items() if "gradients" in note else ():
            parameter.requires_grad = note["trainable"].get(key, parameter.requires_grad)
            gradient = note["gradients"].get(key)
            if type(gradient) is type(parameter.grad) is torch.Tensor and not gradient.is_sparse:
                memory.write(parameter.grad, gradient)  # A CUDA graph may know its address.
            else:
                parts.set_attribute(parameter, "grad", None if gradient is None else gradient.clone())


_LEAVES = ("numpy array", "numpy type", "range")


def _leaf(value: Any, tag: Any, device: torch.device) -> Any:
    match tag:
        case ("device",) | ("graph", _, True):
            return value.to(device)
        case ("leaf", moved, learns, is_parameter):
            tensor = (value.to(device) if moved else value).detach()
            return nn.Parameter(tensor, learns) if is_parameter else tensor.requires_grad_(learns)
        case ("long",):
            return int(value, 16)
        case ("numpy scalar", dtype):
            return np.dtype(dtype).type(value)
        case ("numpy array", dtype):
            return np.asarray(value.numpy() if isinstance(value, torch.Tensor) else value, dtype)
        case ("numpy bytes", dtype, shape, is_scalar):
            array = value.numpy().view(np.lib.format.descr_to_dtype(dtype)).reshape(shape)
            return array[()] if is_scalar else array
        case ("numpy type",):
            return np.lib.format.descr_to_dtype(value)
        case ("enum", module, name):
            kind = _class(module, name, enum.Enum)
            return functools.reduce(operator.or_, (kind[part] for part in value.split("|"))) if value else kind(0)
        case ("path",):
            return Path(value)
        case ("bytes" | "bytearray" as kind,):
            return (bytes if kind == "bytes" else bytearray)(value.numpy().tobytes())
        case ("range",):
            return range(*value)
    return value


def _class(module: str, name: str, base: type = object) -> Any:
    kind = code.find_class(module, name)
    if kind is None or not issubclass(kind, base) or not code.can_make(kind):
        raise TypeError(f"it holds a {module}.{name}, and the code above the loop defines or imports no such class")
    return kind


def _instance(module: str, name: str, attributes: Mapping[str, Any] = {}) -> Any:
    made = kind_of(kind := _class(module, name)).base.__new__(kind)
    parts.fill(made, ATTRIBUTES, list(attributes), list(attributes.values()))
    return made


def _generator(kind: str, device: torch.device) -> Any:
    if kind in raw.BIT_GENERATORS:
        return np.random.Generator(raw.BIT_GENERATORS[kind](0))
    if kind.startswith("torch"):
        return torch.Generator("cpu" if kind == "torch" else device)
    return random.Random(0) if kind == "python" else np.random.RandomState(0)


def _foreign(live: Any, state: dict[str, Any]) -> Any:
    if "config" in state:
        raw.write_config(live, state["config"])
        return live
    live = _class("pandas", "DataFrame")() if live is None else live
    raw.write_table(live, state)
    return live


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    alike = (each for each in reversed(tuple.__subclasses__()) if getattr(each, "_fields", None) == fields)
    own = code.find_class(module, name)
    found = own if getattr(own, "_fields", None) == fields else next((c for c in alike if c.__name__ == name), None)
    return found or namedtuple(name, fields, rename=True)


def _empty(tag: Any) -> Any:
    """A container to fill, or the class of one that cannot be filled later."""
    match tag:
        case ("named tuple", module, name, fields):
            return _named_tuple(module, name, fields)
        case ("deque", length):
            return deque(maxlen=length)
        case ("defaultdict", factory) if factory in _FACTORIES:
            return defaultdict(getattr(builtins, factory))
        case ("numpy objects", shape):
            return np.empty(shape, object)
        case ("class", module, name, _, factory, base_name):
            base, kind = _BASES[base_name], code.find_class(module, name)
            kind = kind if kind is not None and issubclass(kind, base) and code.can_make(kind) else base
            made: Any = kind if base in (tuple, frozenset) else base.__new__(kind)  # type: ignore[type-var]
            if isinstance(made, defaultdict) and factory in _FACTORIES:
                made.default_factory = getattr(builtins, factory)
            return made
    return kind if (kind := _BASES[tag[0]]) in (tuple, frozenset) else kind()


def _unpacked(packed: dict[str, Any], device: torch.device) -> list[Any]:
    """A long container, which is stored as columns."""
    arrays: list[Any] = []
    for stack, kind in packed["stacks"]:
        arrays += (
            map(np.array, stack.numpy())
            if kind == "numpy"
            else (row.to("cpu" if kind == "cpu" else device, copy=True) for row in stack)
        )
    return _items(packed["columns"], arrays)


def _items(column: tuple[Any, ...], arrays: list[Any]) -> list[Any]:
    match column:
        case ("arrays", places):
            return list(map(arrays.__getitem__, places.tolist()))
        case ("numbers", values, is_numpy):
            return list(values.numpy() if is_numpy else values.tolist())
        case ("same", value, count):
            return [value] * count
        case ("listed", values):
            return list(values)
        case ("mixed", groups):
            found = (pair for at, inner in groups for pair in zip(at.tolist(), _items(inner, arrays), strict=True))
            return [item for _, item in sorted(found, key=operator.itemgetter(0))]
        case ("rows", columns, count, is_list, named):
            rows = zip(*(_items(inner, arrays) for inner in columns), strict=True) if columns else [()] * count
            kind = _named_tuple(*named) if named else None
            return [tuple.__new__(kind, row) for row in rows] if kind else list(map(list, rows) if is_list else rows)
        case ("dicts", keys, inner):
            return [dict(zip(keys, row, strict=True)) for row in _items(inner, arrays)]
        case ("objects", module, name, inner):
            return [_instance(module, name, attributes) for attributes in _items(inner, arrays)]
    raise ValueError(f"it is packed as {column[0]!r}")
