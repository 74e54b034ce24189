"""Each rank's share of a checkpoint. Rank 0's is stored whole, and the others' only where they differ."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.process.ranks import Ranks
from runner.state import modules
from runner.state.digest import device_digest, digest
from runner.state.entries import PATCH, Tracked
from runner.state.registry import Registry
from runner.tensors import to_cpu


def differences(ranks: Ranks, registry: Registry, tracked: Tracked, synchronised: set[int]) -> list[Any]:
    """On rank 0, what each rank must lay over `tracked`. The parameters with the ids `synchronised` are equal."""
    parts: dict[tuple[str, ...], Any] = {}
    for name, entry in tracked.items():
        value = registry.objects.get(name)
        parts[name, "notes"], parts[name, "frozen"] = entry["notes"], entry.get("frozen", {})
        parts |= {(name, key): entry[key] for key in ("born", "found", "filled") if key in entry}
        # The ranks have compared these parameters, and their optimizers follow from the same gradients.
        if isinstance(value, nn.Module) or name == PATCH:
            same = {key for key, p in modules.parameters_of(value).items() if id(p) in synchronised}
            parts.update({(name, "value", key): item for key, item in entry["value"].items() if key not in same})
        elif not isinstance(value, Optimizer) or any(
            id(p) not in synchronised for group in value.param_groups for p in group["params"]
        ):
            parts[name, "value"] = entry["value"]
    digests = {key: device_digest(part) if isinstance(part, Tensor) else digest(part) for key, part in parts.items()}
    first = ranks.gather("a save", digests)[0]
    own = {key: part for key, part in parts.items() if digests[key] != first.get(key) and (key[0], "notes") in first}
    own |= {(name,): entry for name, entry in tracked.items() if (name, "notes") not in first}
    own |= {(name,): None for name, key, *_ in first if key == "notes" and name not in tracked}
    return ranks.collect(to_cpu(own))


def without_replicas(registry: Registry, own: dict[tuple[str, ...], Any], sharded: bool) -> dict[tuple[str, ...], Any]:
    """For a best state. Where a module's parameters are the same on all ranks, rank 0's buffers are the model's."""

    def is_replica(name: str) -> bool:
        module = registry.objects.get(name)
        parameters = modules.named_parameters(module) if isinstance(module, nn.Module) else {}
        return bool(parameters) and not sharded and not any((name, "value", key) in own for key in parameters)

    replicas = set(filter(is_replica, {key[0] for key in own}))
    return {key: part for key, part in own.items() if key[0] not in replicas}


def lay_over(tracked: Tracked, own: dict[tuple[str, ...], Any]) -> None:
    for key, part in own.items():
        holder: Any = tracked
        for step in key[:-1]:
            holder = holder[step]
        holder[key[-1]] = part
        if part is None and len(key) == 1:  # Only rank 0 has it.
            del tracked[key[0]]
