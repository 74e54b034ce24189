"""A best state: the models, and what is tracked. It has no baseline, since `load_best` may come in any later loop."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from runner.errors import RunnerError
from runner.state import entries, modules, sharded, views, weight_copies
from runner.state.digest import device_digest
from runner.state.entries import PATCH, Tracked
from runner.state.graph import memory
from runner.state.graph.baseline import Baseline
from runner.state.graph.decoding import Decoder
from runner.state.graph.encoding import Encoder
from runner.state.graph.matching import Claim
from runner.state.registry import NAMESPACE, Registry
from runner.state.shown import Shown, fetch

_SMALL, _COPY = 2**24, "run.copy "


def _is_apart(address: views.Address, value: Any) -> bool:
    """Whether it is restored from its view or its state dict, or not at all."""
    is_named_array = len(address) == 1 and isinstance(value, torch.Tensor | np.ndarray) and memory.has_values(value)
    is_whole = isinstance(value, nn.Module | Dataset) or sharded.is_zero(value) or entries.has_own_state(value)
    return is_whole or is_named_array or address[0].startswith(NAMESPACE)


def _ends(registry: Registry) -> Baseline:
    roots = {}
    for address, value in registry.originals.items():
        if _is_apart(address, value):
            roots[name := views.spell(address).replace(":", " ")] = value
            for part, module in modules.named_modules(value).items() if isinstance(value, nn.Module) else ():
                own = [("", module), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
                roots |= {f"{name}.{part}.{key}": each for key, each in own}
    return Baseline(roots, sealed=set(map(id, roots.values())))


def _digests(module: nn.Module) -> list[int]:
    return [device_digest(each) for each in modules.state_tensors(module) if memory.has_values(each)]


def capture(registry: Registry, device: torch.device, resting: Container[str], copies: dict[str, Any]) -> Tracked:
    """Of a large module that is `resting` it keeps only digests."""
    saved: Tracked = {}
    for name, value in registry.objects.items():
        if name in resting and sum(each.nbytes for each in modules.state_tensors(value)) > _SMALL:
            saved[f"run.resting {name}"] = {"value": _digests(value), "born": registry.born[name], "notes": {}}
        else:
            saved[name] = entries.entry_of(registry, name, device)
    roots = {name: each for name, each in registry.objects.items() if not _is_apart((name,), each)}
    encoder = Encoder(_ends(registry), device, Shown(saved), leaves_code=True)
    graph = encoder.encode(roots | {_COPY + name: each for name, each in copies.items()})
    return saved | {PATCH: {"value": {"graph": graph, **encoder.tensors}, "born": (0,), "notes": {}}}


def restore(registry: Registry, saved: Tracked, names: Container[str], device: torch.device) -> None:
    for name, value in registry.found.items():
        entry = saved.get(f"run.resting {name}")
        if entry and entry["born"] == registry.born[name] and entry["value"] != _digests(value):
            raise RunnerError(
                f"The best state leaves out {name}, which did not train then and has changed since.\n"
                f"  To have it in every best state, add run.track({name}={name}), and start again."
            )
    own = {name: entry for name, entry in saved.items() if name in names}
    entries.load_own_states(registry, own, device)
    load_weights(registry, own)
    for address, live, note, view in entries.noted(registry, dict(own)):
        if isinstance(live, Optimizer) and (sharded.is_zero(live) or not entries.is_as_noted(live, note)):
            if address[0] in registry.tracked or entries.has_same_groups(live, note):  # Else it stays as it is.
                with entries.fitting(views.spell(address)):
                    entries.load_optimizer(live, view, note)
            own = {name: entry for name, entry in own.items() if (name,) != address}
    with entries.fitting("a tracked object"):
        decoder = Decoder(saved[PATCH]["value"]["graph"], fetch(saved), device, _ends(registry))
        for name in own:
            decoder.match(name, registry.objects[name], Claim.ALL)
        for name, live in weight_copies.containers(registry).items():
            decoder.match(_COPY + name, live, Claim.ALL)
        decoder.apply()


def load_weights(registry: Registry, saved: Tracked) -> None:
    """The modules and the named arrays, from their views."""
    for address, live, _, view in entries.noted(registry, saved):
        if isinstance(live, nn.Module):
            with entries.fitting(views.spell(address)):
                modules.refit(live, view)
                modules.load_clean_state(live, view)
    for name, live in registry.objects.items():
        if name in saved and isinstance(live, torch.Tensor | np.ndarray) and memory.has_values(live):
            with entries.fitting(name):
                memory.replace(live, saved[name]["value"])
