"""Dicts and lists in which an experiment keeps a copy of a model's weights, such as a moving average."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from runner.state import finding, modules, views
from runner.state.graph import memory
from runner.state.graph.baseline import Baseline
from runner.state.registry import Registry


def containers(registry: Registry) -> dict[str, Any]:
    """The dicts and lists of nothing but tensors that the variables lead to, outside models and what is tracked."""
    variables = ((key.rpartition(":")[2], each) for key, each in registry.variables.read().items())
    roots = (((name,), each) for name, each in variables if name not in registry.ignored.names)
    reached = finding.walk(roots, set(map(id, registry.tracked.values())), lambda _: False)
    found = ((at, each) for at, each in reached if isinstance(each, dict | list) and each)
    return {views.spell(at): each for at, each in found if all(map(torch.is_tensor, held(each)))}


def held(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def updated(registry: Registry, baseline: Baseline) -> dict[str, Any]:
    """Those that the loop updates in place, and that have a tensor for each weight of a model that trains.

    A snapshot that takes the place of the last is the experiment's own choice of a best, and does not count.
    """
    models = (each for each in registry.originals.values() if isinstance(each, nn.Module))
    weights = [[p for p in each.parameters() if p.requires_grad and memory.has_values(p)] for each in models]
    shapes = [Counter(p.shape for p in own) for own in weights if own]
    taken = {modules.memory_of(p.detach()) for own in weights for p in own} - {None}
    return {
        name: each
        for name, each in containers(registry).items()
        if id(each) in baseline.index
        and any(own <= Counter(tensor.shape for tensor in held(each)) for own in shapes)
        and not any(tensor.requires_grad or modules.memory_of(tensor) in taken for tensor in held(each))
        and any(map(baseline.has_changed, held(each)))
    }
