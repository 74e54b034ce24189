"""The one encoder: any state as what a default `torch.load` opens, with no pickled code.

It gives a plain value, `tags` for each address whose value was of another type, and `notes` for each whose
object is to be restored in place.
"""

import builtins
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import Optimizer

from runner.errors import MisuseError
from runner.seeding import generators
from runner.state import foreign, kinds, leaves, modules, packing, sharded
from runner.state.kinds import SCALARS, Address
from runner.state.marks import mark
from runner.state.survey import Baseline, Survey, is_opaque

Tags = dict[Address, leaves.Tag]
FACTORIES = ("int", "float", "list", "dict", "set", "str")


class Unsavable(MisuseError):
    def __init__(self, place: str, why: str, remedy: str = "") -> None:
        usual = "Keep plain data there, or give the object that holds it state_dict() and load_state_dict()."
        super().__init__(f"{place} {why}.\n  {remedy or usual}")
        self.finding = f"{place} {why}"


def optimizer_kinds(optimizer: Optimizer) -> list[str]:
    return sorted({f"{p.dtype} {p.device.type}" for group in optimizer.param_groups for p in group["params"]})


class Encoder:
    """Encodes one name. The result shares tensors and arrays with the live objects.

    Without `complete`, as for a best checkpoint, it leaves out what only a resume needs.
    """

    def __init__(
        self,
        survey: Survey | None = None,
        baseline: Baseline | None = None,
        roots: Mapping[int, str] | None = None,
        complete: bool = True,
        elsewhere: Mapping[int, tuple[Address, Any]] | None = None,
        weights: Callable[[], Mapping[Any, tuple[Address, str]]] = dict,
    ) -> None:
        """`elsewhere` is what the encoders of other names have `seen`, and `weights` gives the modules' entries."""
        self._weights = weights
        self.tags: Tags = {}
        self.notes: dict[Address, dict[str, Any]] = {}
        self.twins: dict[Address, Address] = {}
        """For an object that another name holds too, its address there."""
        self.lost: dict[str, str] = {}
        """What has changed and a resume could not take back, by its path."""
        self._survey, self._baseline, self._roots = survey or Survey(), baseline or Baseline(), roots or {}
        self._complete, self._elsewhere = complete, elsewhere or {}
        self.seen: dict[int, tuple[Address, Any]] = {}
        self._open: set[int] = set()
        self._dotted: set[Address] = set()

    def spell(self, address: Address) -> str:
        return kinds.spell(address, self._dotted)

    def visit(self, value: Any, address: Address) -> Any:
        kind = type(value)
        if kind in SCALARS and kind is not int:
            return value
        if isinstance(value, kinds.VALUES):
            return self._leaf(value, address)
        if isinstance(value, tuple | frozenset):
            return self._container(value, address)
        origin = self._survey.origin.get((address[0], id(value)))
        if OmegaConf.is_config(value) and origin is None:
            return self.visit(OmegaConf.to_container(value, resolve=True), address)
        if is_opaque(value):
            return self._opaque(value, address, origin)
        if origin is None and id(value) in self._elsewhere and id(value) not in self._roots:
            self.twins[address] = self._elsewhere[id(value)][0]
        first = (self._roots[id(value)],) if id(value) in self._roots and len(address) > 1 else None
        first = first or self.seen.setdefault(id(value), (address, value))[0]
        if first != address:
            # Data is stored again, which costs nothing for a tensor, for those who read the file by hand.
            again = (isinstance(value, kinds.ARRAYS) and not kinds.is_container(value)) or (
                kind in (list, dict) and id(value) not in self._open and len(value) < 64
            )
            plain = Encoder()._shallow(value) if again else None
            self.tags[address] = ("same", first)
            return plain
        if origin is not None:
            self.notes[address] = {} if origin == address else {"origin": origin}
        self._open.add(id(value))
        try:
            return self._mutable(value, address, origin)
        finally:
            self._open.discard(id(value))

    def _shallow(self, value: Any) -> Any:
        if isinstance(value, kinds.ARRAYS):
            return self._leaf(value, ("",))
        keys, items = kinds.items_of(value)
        if not set(map(type, items)) <= SCALARS or (isinstance(value, dict) and keys is None):
            return None
        return self._container(value, ("",))

    def _mutable(self, value: Any, address: Address, origin: Address | None) -> Any:
        if isinstance(value, generators.GENERATORS):
            return self._generator(value, address)
        if kinds.has_state(value):
            return self._stateful(value, address, origin)
        if kinds.is_container(value):
            return self._container(value, address)
        if isinstance(value, (*kinds.ARRAYS, bytearray)):
            if origin is not None and self._complete:
                self._note_parameters(value, address)
            plain = self._leaf(value, address)
            if (
                origin is None
                and type(value) is torch.Tensor
                and (entry := self._weights().get(modules.memory_of(value)))
            ):
                self.tags[address] = ("entry", *entry)  # As a state dict that was kept without a copy has.
            elif origin is None and self._survey.at and isinstance(value, torch.Tensor) and value.grad_fn is not None:
                self.tags[address] = ("graph", self.spell(address), not value.is_cpu)
            return plain
        if origin is not None and kinds.saves_only_changes(value):
            self.tags[address] = ("changes",)
            return self._changes(value, address)
        return self._object(value, address, origin)

    def _leaf(self, value: Any, address: Address) -> Any:
        try:
            plain, tag = leaves.encode(value)
        except TypeError:
            raise self._unsavable(value, address) from None
        if tag is not None:
            self.tags[address] = tag
        return plain

    def _unsavable(self, value: Any, address: Address) -> Unsavable:
        kind = type(value)
        return Unsavable(
            self.spell(address), f"is a {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold"
        )

    def _opaque(self, value: Any, address: Address, origin: Address | None) -> Any:
        """Until it changes it is left out, and what the code above the loop makes takes its place."""
        if foreign.is_known(value) and (origin is None or self._baseline.opaque.get(origin) != mark(value)):
            self.tags[address] = ("foreign", origin)
            return pack(foreign.export(value), self.spell(address))
        origin = origin or address
        if not kinds.is_inert(value) and self._baseline.opaque.get(origin) != mark(value):
            if origin not in self._survey.at:
                raise self._unsavable(value, address)
            self.lost[self.spell(address)] = self._unsavable(value, address).finding
        self.tags[address] = ("kept", origin)
        return None

    def _container(self, value: Any, address: Address) -> Any:
        kind, (keys, items) = type(value), kinds.items_of(value)
        tag = self._container_tag(value, address, keys)
        forms = set(map(type, items))
        if forms <= SCALARS and not (
            int in forms and any(type(n) is int and n.bit_length() > leaves.LONGEST_INT for n in items)
        ):
            plain = items
        elif len(items) >= packing.LONG and (packed := self._packed(items, keys, address)):
            self.tags[address] = ("packed", tag or (kind.__name__ if not isinstance(value, defaultdict) else "dict",))
            return packed
        else:
            plain = [
                self.visit(item, (*address, key)) for key, item in zip(keys or range(len(items)), items, strict=True)
            ]
        if tag is not None:
            self.tags[address] = tag
        if keys is not None:
            return (kind if kind in (OrderedDict, Counter) else dict)(dict(zip(keys, plain, strict=True)))
        return tuple(plain) if isinstance(value, tuple) else plain

    def _container_tag(self, value: Any, address: Address, keys: list[Any] | None) -> leaves.Tag | None:
        kind = type(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "named tuple", kind.__module__, kind.__name__, kind._fields
        if kind is np.ndarray:
            return "numpy objects", value.shape
        extras = {key: item for key, item in kinds.attributes(value).items() if key != "_metadata"}
        is_own_class = not kind.__module__.startswith(("builtins", "collections", "torch."))
        if is_own_class and extras and getattr(value, "__dict__", None) is not value:
            self.notes.setdefault(address, {"new": True})["attributes"] = self._attributes(
                extras, (*address, "__dict__")
            )
        factory = getattr(value, "default_factory", None) if isinstance(value, defaultdict) else None
        name = getattr(factory, "__name__", "")
        known = name in FACTORIES and factory is getattr(builtins, name)
        if factory and not known and self.notes.get(address, {"new": True}).get("new") and self._survey.at:
            self.lost[self.spell(address)] = (
                f"{self.spell(address)} is a new defaultdict, whose function a checkpoint cannot hold"
            )
        if is_own_class or (isinstance(value, dict) and keys is None):
            base = next(base for base in (OrderedDict, *kinds.CONTAINERS) if isinstance(value, base))
            paired = isinstance(value, dict) and keys is None
            return "class", kind.__module__, kind.__qualname__, paired, name * known, base.__name__
        if known:
            return "defaultdict", name
        return (kind.__name__, getattr(value, "maxlen", None)) if kind in (deque, set, frozenset) else None

    def _packed(self, items: list[Any], keys: list[Any] | None, address: Address) -> dict[str, Any] | None:
        held = (
            {origin for name, origin in self._survey.origin if name == address[0]}
            | self._roots.keys()
            | self.seen.keys()
            | self._elsewhere.keys()
        )
        apart = [index for index, each in enumerate(map(id, items)) if each in held]
        # The newest may be held by a name that is encoded later, as an episode is while it grows.
        newest = range(len(items) - 8, len(items))
        apart, rest = sorted({*apart, *newest}), list(items)
        for index in apart:
            rest[index] = None
        try:
            packed = packing.pack(rest) | {"keys": keys and packing.pack(keys)}
        except packing.Irregular:
            return None
        return packed | {"apart": {i: self.visit(items[i], (*address, keys[i] if keys else i)) for i in apart}}

    def _generator(self, value: Any, address: Address) -> Any:
        plain = self.visit(generators.get_state(value), address)
        self.notes.setdefault(address, {"new": True})["generator"] = leaves.generator_kind(value)
        return plain

    def _object(self, value: Any, address: Address, origin: Address | None) -> Any:
        kind = type(value)
        if origin is None and not kinds.can_make(kind):
            raise self._unsavable(value, address)
        self.tags[address] = ("object", kind.__module__, kind.__qualname__)
        if origin is not None:
            parts = kinds.attributes(value)
            if deleted := [key for key in self._baseline.names.get(id(value), ()) if key not in parts]:
                self.notes[address]["deleted"] = deleted
            return self._attributes(parts, address)
        self._dotted.add(address)
        return {str(key): self.visit(item, (*address, key)) for key, item in kinds.attributes(value).items()}

    def _attributes(self, parts: dict[str, Any], address: Address) -> dict[str, Any]:
        """Of an object that is there on a resume, and so can keep what cannot be saved."""
        self._dotted.add(address)
        return {str(key): self._attribute(item, (*address, key)) for key, item in parts.items()}

    def _attribute(self, value: Any, address: Address) -> Any:
        count = len(self.seen)
        try:
            return self.visit(value, address)
        except (Unsavable, RecursionError) as error:
            place = self.spell(address)
            self.lost[place] = (
                error.finding if isinstance(error, Unsavable) else f"{place} is nested too deeply to save"
            )
            self._forget(address, count)
            self.tags[address] = ("kept", None)
            return None

    def _forget(self, address: Address, seen: int) -> None:
        for table in (self.tags, self.notes, self.twins):
            for below in [each for each in table if each[: len(address)] == address]:
                del table[below]
        self.seen = dict(list(self.seen.items())[:seen])

    def _changes(self, value: Any, address: Address) -> dict[str, Any]:
        changed = self._baseline.changed_parts(value) if self._complete else {}
        self._dotted.add(address)
        return {key: self._attribute(item, (*address, (key,))) for key, item in changed.items()}

    def _stateful(self, value: Any, address: Address, origin: Address | None) -> Any:
        before = self._survey.at.get(address)
        if origin is None:
            if type(before) is not type(value) or id(before) in self._survey.shared:
                return self._new_stateful(value, address, before)
            self.notes[address] = {}  # The one that it replaced takes its state.
        note, shapes = self.notes[address], self._baseline.shapes.get(id(value if origin else before))
        if isinstance(value, Optimizer):
            note.update(optimizer=type(value).__name__, kinds=optimizer_kinds(value))
            self._note_unmoved(value, address)
            if shapes and len(value.param_groups) != shapes["groups"] and self._complete:
                raise MisuseError(
                    f"{self.spell(address)} gained a parameter group inside the loop, which a resume could not\n"
                    "  restore. Add every group above the loop, and switch it on with requires_grad_(True)."
                )
        if sharded.is_zero(value):
            note["partitioned"] = True
            return self._state_dict(sharded.zero_state(value), address)
        if not isinstance(value, nn.Module):
            return self._state_dict(value.state_dict(), address)
        state = modules.clean_state(value)
        self._note_shapes(state, shapes, address)
        if self._complete and any(map(sharded.is_sharded, state.values())) and sharded.has_unreduced_gradients(value):
            self.lost[self.spell(address)] = (
                f"{self.spell(address)} has gradients that FSDP has not reduced yet, which a checkpoint cannot hold.\n"
                "    Accumulate within one iteration"
            )
        if self._complete:
            note["modes"] = modules.modes(value)
            self._note_parameters(value, address)
            if changes := self._changes(value, address):
                note["changes"] = changes
        return self._state_dict(state, address)

    def _new_stateful(self, value: Any, address: Address, before: Any) -> Any:
        if isinstance(value, Optimizer | torch.optim.lr_scheduler.LRScheduler):
            why = f"is a new {type(value).__name__}, which a resume could not make again"
            raise Unsavable(self.spell(address), why, "Make it above the loop, or between two loops.")
        return self._object(value, address, None)

    def _state_dict(self, state: Any, address: Address) -> Any:
        """What it holds goes to `load_state_dict`, and is not restored in place."""
        inner = Encoder()
        plain = inner.visit(state, address)
        self.tags |= inner.tags
        if inner.notes:
            self.notes[address]["inner"] = inner.notes
        return plain

    def _note_shapes(self, state: dict[str, Any], before: dict[str, Any] | None, address: Address) -> None:
        now = modules.shapes(state)
        if before is None or now == before:
            return
        if now.keys() != before.keys() and self._complete:
            keys = ", ".join(sorted(now.keys() ^ before.keys())[:3])
            self.lost[self.spell(address)] = (
                f"{self.spell(address)} has gained or lost entries inside the loop ({keys}), so the checkpoint\n"
                "    will not fit on a resume. Change its layers between two top-level loops"
            )
        self.notes[address]["refit"] = [key for key in now if before.get(key) not in (None, now[key])]

    def _note_unmoved(self, value: Any, address: Address) -> None:
        if keys := [key for key in self._survey.unmoved(value) if type(key) is str or type(key[1]) in kinds.SCALARS]:
            self.notes[address]["in_place"] = keys

    def _note_parameters(self, value: Any, address: Address) -> None:
        parameters, usual = modules.parameters_of(value), self._baseline.trainable
        if parameters:
            self._note_unmoved(value, address)
            gradients = {key: p.grad for key, p in parameters.items() if p.grad is not None}
            self.notes[address].update(
                gradients={
                    key: Encoder().visit(grad, (f"{self.spell(address)}'s gradient",))
                    for key, grad in gradients.items()
                },
                trainable={
                    k: p.requires_grad
                    for k, p in parameters.items()
                    if p.requires_grad != usual.get(id(p), p.requires_grad)
                },
            )


def pack(value: Any, name: str) -> dict[str, Any]:
    """A value that is made anew when it is read, with what that takes."""
    encoder = Encoder()
    return {"value": encoder.visit(value, (name,)), "tags": encoder.tags, "notes": encoder.notes, "name": name}


def plain(value: Any, name: str) -> Any:
    """For a record of the runner's own, in which a NumPy string may as well be a string."""
    return Encoder().visit(value, (name,))
