"""A named object in a checkpoint: its view, notes on the models in it, and loading those from the view."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.errors import MisuseError, RunnerError
from runner.spelling import KEY
from runner.state import modules, sharded, views
from runner.state.finding import MODELS
from runner.state.graph import memory, parts
from runner.state.graph.decoding import unpack
from runner.state.graph.encoding import pack
from runner.state.graph.kinds import PAIRS
from runner.state.registry import Registry
from runner.state.views import Address

Entry = dict[str, Any]
Tracked = dict[str, Entry]
PATCH = "run.patch"
"""The name of the entry that holds everything else. Its value has the `graph`, and tensors that no view has."""


def has_own_state(value: Any) -> bool:
    """Whether its state dict may hold what its attributes do not."""
    return not isinstance(value, MODELS) and parts.has_state(value) and not _is_loader(value)


def _is_loader(value: Any) -> bool:
    return type(value).__module__.startswith("runner.loader")


def optimizer_kinds(optimizer: Optimizer) -> list[str]:
    held = (p for group in optimizer.param_groups for p in group["params"])
    return sorted({f"{p.dtype} {p.device.type}" + " sharded" * sharded.is_sharded(p) for p in held})


def is_as_noted(optimizer: Optimizer, note: dict[str, Any]) -> bool:
    return _note_on(optimizer) == note


def has_same_groups(optimizer: Optimizer, note: dict[str, Any]) -> bool:
    now = _note_on(optimizer)
    return all(now[key] == note[key] for key in ("optimizer", "sizes"))


def _note_on(optimizer: Optimizer) -> dict[str, Any]:
    return {
        "optimizer": type(optimizer).__name__,
        "kinds": optimizer_kinds(optimizer),
        "sizes": [len(group["params"]) for group in optimizer.param_groups],
        "partitioned": sharded.is_zero(optimizer),
    }


def entry_of(registry: Registry, name: str, device: torch.device) -> Entry:
    entry: Entry = {"value": views.view(registry.objects[name]), "born": registry.born[name], "notes": {}}
    for address, each in registry.distinct([name]).items():
        if isinstance(each, nn.Module):
            entry["notes"][address] = {"modes": modules.modes(each)}
            _check_is_shown(address, each, views.at(entry["value"], address[1:]))
        elif isinstance(each, Optimizer):
            entry["notes"][address] = _note_on(each)
        elif isinstance(each, MODELS):
            entry["notes"][address] = {}
        elif has_own_state(each):
            entry["notes"][address] = {"state": packed(each.state_dict(), views.spell(address), device)}
    return entry | {"found": name not in registry.tracked, "filled": name in registry.filled}


def _check_is_shown(address: Address, module: nn.Module, shown: Any) -> None:
    if isinstance(shown, dict) and any(each is None for each in shown.values()):
        for key, each in modules.named_parameters(module).items():
            if key in shown and shown[key] is None and each.requires_grad and memory.has_values(each):
                raise MisuseError(
                    f"{views.spell(address)}.{key} is a {type(each).__name__}, which a checkpoint cannot hold.\n"
                    "  Train plain tensors, or give the module a state_dict() that returns them."
                )


def packed(value: Any, name: str, device: torch.device | str = "cpu") -> dict[str, Any]:
    found = pack(value, device)
    if unmakeable := found.pop("unmakeable"):
        place = unmakeable[0].removeprefix("value")
        raise MisuseError(f"A checkpoint cannot hold {name}{place}.\n  Keep plain data there.")
    return found


@contextlib.contextmanager
def fitting(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise RunnerError(
            f"The saved state of {getattr(error, 'place', name)} does not fit the object that is there now: {error}\n"
            f"  Build it as it was, or start a new run from the weights that fit with {KEY}init_from=PATH."
        ) from error


def noted(registry: Registry, saved: Tracked) -> Iterator[tuple[Address, Any, dict[str, Any], Any]]:
    """Each object that an entry has a note on, and that is there now, with the note and its view."""
    there = registry.originals
    for entry in saved.values():
        for address, note in entry["notes"].items():
            if address in there:
                yield address, there[address], note, views.at(entry["value"], address[1:])


def load_own_states(registry: Registry, saved: Tracked, device: torch.device) -> None:
    for address, live, note, _ in list(noted(registry, saved)):
        if "state" in note:
            with fitting(views.spell(address)):
                live.load_state_dict(unpack(note["state"], device))


def load_optimizer(live: Any, state: dict[str, Any], note: dict[str, Any]) -> None:
    if note.get("optimizer", type(live).__name__) != type(live).__name__ and not (
        sharded.is_zero(live) or note.get("partitioned")  # Its state is that of a plain one.
    ):
        raise TypeError(f"it was saved by {note['optimizer']}, not {type(live).__name__}")
    if sharded.is_zero(live):
        sharded.load_zero_state(live, state)
        return
    groups, table = live.param_groups, live.state
    before = [(group, dict(group)) for group in groups]
    table.clear()
    for index, parameter in enumerate(p for group in groups for p in group["params"]):
        if sharded.is_sharded(parameter) and (own := state.get("state", {}).get(index)):
            own.update({key: sharded.like(parameter, item) for key, item in own.items()})
    live.load_state_dict(state)
    # torch has replaced the groups, and a variable or a schedule may hold one of them, or a tensor in one.
    for (group, old), new in zip(before, live.param_groups, strict=True):
        for key, item in list(new.items()):
            if isinstance(item, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                memory.write(old[key], item)
                new[key] = old[key]
        parts.fill(group, PAIRS, list(new), list(new.values()))
    if live.state is not table:
        table.update(live.state)
    with contextlib.suppress(AttributeError):  # A wrapper's are properties.
        live.param_groups, live.state = groups, table
