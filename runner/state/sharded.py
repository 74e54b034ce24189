"""State that is spread over the ranks: DTensors, and the parts of a ZeroRedundancyOptimizer.

A checkpoint has a mark in the place of each, and every rank stores its own part apart.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.errors import MisuseError
from runner.spelling import PROGRAM

_MARK = re.compile(r"<in the shards: (.*)>", re.DOTALL)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_sharded(value: Any) -> bool:
    return _is_a(value, "tensor", "DTensor")


def is_zero(value: Any) -> bool:
    return _is_a(value, "optim", "ZeroRedundancyOptimizer")


def is_mark(value: Any) -> bool:
    return type(value) is str and bool(_MARK.fullmatch(value))


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def like(live: Any, value: Any) -> Any:
    """This rank's part of a whole tensor, if the one that it is for is sharded."""
    if not is_sharded(live) or type(value) is not Tensor or value.shape != live.shape:
        return value
    part = _empty(live.shape, value.dtype, live)
    _fill({"": part}, {"": [([0] * value.dim(), value)]})
    return part


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward one, FSDP leaves the root's parameters whole."""
    if _is_a(module, "fsdp", "FSDPModule"):
        module.reshard()  # type: ignore[operator]


def has_unreduced_gradients(module: nn.Module) -> bool:
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    states = (each._get_fsdp_state() for each in module.modules() if _is_a(each, "fsdp", "FSDPModule"))  # type: ignore[operator]
    groups = (g for s in states for g in getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] if g)
    parameters = (parameter for group in groups for parameter in group.fsdp_params)
    return any(
        each.unsharded_accumulated_grad is not None
        or getattr(vars(each).get("_unsharded_param"), "grad", None) is not None
        for each in parameters
    )


def _numbers(optimizer: Optimizer) -> dict[int, int]:
    return {id(p): number for number, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}


def zero_state(optimizer: Any) -> dict[str, Any]:
    """As a plain optimizer's, with the parameters of this rank only."""
    numbers = _numbers(optimizer)
    own = {numbers[id(parameter)]: state for parameter, state in optimizer.optim.state.items()}
    return {"state": own, "param_groups": Optimizer.state_dict(optimizer)["param_groups"]}


def load_zero_state(optimizer: Any, state: dict[str, Any]) -> None:
    numbers, inner = _numbers(optimizer), optimizer.optim.state_dict()
    settings = [
        {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in state["param_groups"]
    ]
    for groups in (optimizer.param_groups, inner["param_groups"]):
        for group, saved in zip(groups, settings, strict=True):
            group.update(saved)
    own = {index: numbers[key] for key, index in _numbers(optimizer.optim).items()}
    kept = {index: state["state"][number] for index, number in own.items() if number in state["state"]}
    inner["state"] = _mapped(lambda each, _: each.clone() if isinstance(each, Tensor) else each, kept, "")
    optimizer.optim.load_state_dict(inner)


def _mapped(function: Callable[[Any, str], Any], value: Any, path: str) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = _mapped(function, item, f"{path}/{key!r}")
        return changed
    if type(value) in (list, tuple) and not {*map(type, value)} <= {int, float, bool, type(None)}:
        return type(value)(_mapped(function, item, f"{path}/{index}") for index, item in enumerate(value))
    return function(value, path)


def _layout(tensor: Any) -> list[Any]:
    return [list(map(repr, tensor.placements)), list(tensor.device_mesh.mesh_dim_names or ())]


class Split(NamedTuple):
    tracked: dict[str, Any]
    tensors: dict[str, dict[str, Any]]
    """The `shape`, `dtype` and `layout` of each DTensor."""
    own: dict[str, Any]
    """What this rank stores: `chunks`, each with its offsets, and `partitions`."""


def split(tracked: dict[str, Any], world_size: int) -> Split | None:
    """None for a state that has nothing sharded."""
    zeros = [address for each in tracked.values() for address, note in each["notes"].items() if note.get("partitioned")]
    if not zeros and "torch.distributed.tensor" not in sys.modules:
        return None
    found: dict[str, Any] = {}

    def mark(value: Any, path: str) -> Any:
        if not is_sharded(value):
            return value
        if value.device_mesh.size() > world_size or any(each.is_partial() for each in value.placements):
            raise MisuseError(
                f"{path} is a DTensor that is a partial sum, or lies on processes that are not this run's ranks.\n"
                f"  Let an iteration end with its gradients reduced, and start the ranks with `torchrun {PROGRAM}`."
            )
        found[path] = value
        return f"<in the shards: {path}>"

    marked, partitions = _mapped(mark, tracked, ""), {}
    if not zeros and not found:
        return None
    from torch.distributed.checkpoint import DefaultSavePlanner

    for name, *steps in zeros:
        holder = marked[name]["value"]
        for step in steps:
            holder = holder[step]
        path = repr((name, *steps))
        partitions[path], holder["state"] = holder["state"], f"<in the shards: {path}>"
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({path: tensor for path, tensor in found.items() if _is_first_copy(tensor)})
    items: Any = planner.create_local_plan().items
    chunks = {item.index.fqn: (list(item.tensor_data.chunk.offsets), planner.resolve_data(item)) for item in items}
    about = {path: {"shape": list(t.shape), "dtype": t.dtype, "layout": _layout(t)} for path, t in found.items()}
    return Split(marked, about, {"chunks": chunks, "partitions": partitions})


def _is_first_copy(tensor: Any) -> bool:
    place = tensor.device_mesh.get_coordinate()
    return place is not None and not any(
        at for at, how in zip(place, tensor.placements, strict=True) if how.is_replicate()
    )


def _empty(shape: Any, dtype: torch.dtype, model: Any) -> Tensor:
    """With its part where `model` has its own, which is the host if FSDP offloads it."""
    from torch.distributed.tensor import empty

    if model.shape == torch.Size(shape):
        return torch.empty_like(model, dtype=dtype, device=local(model).device)
    made = empty(torch.Size(shape), dtype=dtype, device_mesh=model.device_mesh, placements=model.placements)
    return made.to(local(model).device)


def _fill(targets: dict[str, Tensor], chunks: Mapping[str, list[tuple[list[int], Tensor]]]) -> None:
    """Copies what overlaps. torch's checkpoint package works out which that is."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, metadata

    def described(path: str) -> Any:
        places = [metadata.ChunkStorageMetadata(torch.Size(offsets), part.shape) for offsets, part in chunks[path]]
        return metadata.TensorStorageMetadata(
            metadata.TensorProperties(targets[path].dtype), targets[path].shape, places
        )

    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(targets, metadata.Metadata({path: described(path) for path in targets}))
    for item in planner.create_local_plan().items:
        source = chunks[item.storage_index.fqn][item.storage_index.index or 0][1]
        for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            source = source.narrow(dimension, start, length)
        planner.resolve_tensor(item).copy_(source)


class Stored(Protocol):
    tensors: dict[str, dict[str, Any]]
    files: list[dict[str, Any]]
    """Each rank's `own`, mapped into memory."""


def filled(value: Any, stored: Stored, live: Iterable[Any]) -> Any:
    """`value` with this rank's part for each mark, laid out as the `live` tensors are. With none alike, the whole."""
    models: dict[str, Any] = {}
    for tensor in filter(is_sharded, live):
        for key in ([list(tensor.shape), _layout(tensor)], _layout(tensor), list(tensor.shape)):
            models.setdefault(repr(key), tensor)
    targets: dict[str, Tensor] = {}

    def place(item: Any, _: str) -> Any:
        if type(item) is not str or not (match := _MARK.fullmatch(item)):
            return item
        if (about := stored.tensors.get(path := match[1])) is None:
            return {key: state for file in stored.files for key, state in file["partitions"][path].items()}
        shape, dtype, layout = about["shape"], about["dtype"], about["layout"]
        model = next((models[key] for key in map(repr, ([shape, layout], shape, layout)) if key in models), None)
        targets[path] = torch.empty(shape, dtype=dtype, device="cpu") if model is None else _empty(shape, dtype, model)
        return targets[path]

    result = _mapped(place, value, "")
    _fill(targets, {path: [f["chunks"][path] for f in stored.files if path in f["chunks"]] for path in targets})
    return result
