"""The keyword arguments of a loader, checked, with the worker count decided."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate, default_convert

from runner.diagnostics import debugger_active
from runner.errors import MisuseError, RunnerError, require_integer, suggest
from runner.loader.device_samples import samples_on_device
from runner.loader.source import Request

MOST_WORKERS = 8
USUAL_BUFFER = 1000


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def _behaves_as(dataset: Any, kind: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)


def in_memory(dataset: Any) -> tuple[Any, list[Any]] | None:
    """The tensors of a dataset that only indexes tensors, and the indices of each `Subset` around them."""
    subsets = []
    while _behaves_as(dataset, Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if not _behaves_as(dataset, TensorDataset) and type(dataset) is not torch.Tensor:
        return None
    tensors = getattr(dataset, "tensors", [dataset])
    return (dataset, subsets) if all(type(t) is torch.Tensor and t.layout == torch.strided for t in tensors) else None


def _lane_settings(label: str, request: Request, given: dict[str, Any]) -> dict[str, int]:
    keys = [key for key in ("lanes", "buffer") if key in given]
    if not keys:
        return {}
    if not is_stream(request.dataset):
        raise MisuseError(f"{label}: {keys[0]} is for an IterableDataset, and this dataset has indices. Leave it out.")
    for key in keys:
        require_integer(f"{label}: {key}", given[key], 1)
    if "buffer" in given and not request.shuffle:
        raise MisuseError(f"{label}: buffer is the size of the shuffle buffer. Add shuffle=True, or leave it out.")
    return {"lanes": given.get("lanes", 1), "buffer": given.get("buffer", USUAL_BUFFER) if request.shuffle else 0}


def _check_microbatches(label: str, request: Request, given: dict[str, Any]) -> None:
    count, size = given["microbatches"], request.batch_size
    require_integer(f"{label}: microbatches", count, 1)
    if count < request.world_size:
        raise RunnerError(
            f"{label} has {count} microbatch(es), and each of the {request.world_size} ranks needs one.\n"
            f"  Start at most {count} rank(s), or give it more microbatches, which makes another run."
        )
    if "batch_sampler" not in given and (size or 0) < count:
        raise MisuseError(f"{label}: batch_size is that of all {count} microbatches together, so it cannot be {size}.")
    if is_stream(request.dataset) and (given.get("lanes", 0) < count or (size or 0) % count):
        raise MisuseError(
            f"{label}: each microbatch of a stream reads lanes of its own, and all have one size.\n"
            f"  Give lanes={count} or a multiple of that, and a batch_size that {count} divides."
        )


@dataclass
class Options:
    collate_fn: Callable[[Any], Any]
    num_workers: int
    pin_memory: bool
    drop_last: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    persistent_workers: bool | None = None
    prefetch_factor: int | None = None
    worker_init_fn: Callable[[int], None] | None = None
    multiprocessing_context: Any = None
    timeout: float = 0
    to_device: bool = True
    lanes: int = 0
    buffer: int = 0
    microbatches: int = 0
    optional_workers: bool = field(default=False, init=False)
    """Whether to go on without workers if they fail where this process does not."""
    auto_workers: bool = field(default=False, init=False)

    @property
    def any_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def prefetch(self) -> int:
        """The batches to load ahead, for each worker or lane."""
        return self.prefetch_factor or 2

    @classmethod
    def of(cls, request: Request, workers: int | str, insists: bool = True) -> "Options":
        label, stream = f"Loader {request.name!r}", is_stream(request.dataset)
        given = {key: value for key, value in request.options.items() if value is not None}
        given.pop("generator", None)  # Order comes from the run's seed, whatever the workers do.
        given.pop("in_order", None)
        known = [each.name for each in fields(cls) if each.init]
        for key in given.keys() - set(known):
            raise MisuseError(f"{label} has no argument {key}. {suggest(key, known)}")
        ordered_by = ["shuffle"] * bool(request.shuffle) + [key for key in ("sampler", "batch_sampler") if key in given]
        given |= _lane_settings(label, request, given)
        if stream and ordered_by[bool(given.get("buffer")) :]:
            remedy = ", or give lanes= and buffer= to shuffle it through a buffer" * (ordered_by == ["shuffle"])
            raise MisuseError(f"{label}: an IterableDataset sets its own order. Leave out {ordered_by[-1]}{remedy}.")
        if len(ordered_by) > 1:
            raise MisuseError(f"{label}: {' and '.join(ordered_by)} each set the order. Give only one.")
        if request.batch_size is not None:
            require_integer(f"{label}: batch_size", request.batch_size, 1)
        if "microbatches" in given:
            _check_microbatches(label, request, given)
        if not stream and hasattr(request.dataset, "__len__") and len(request.dataset) == 0:
            raise RunnerError(f"{label}: the dataset is empty. Check its path, and any filter or split.")
        if not isinstance(given.get("to_device", True), bool):
            raise MisuseError(f"{label}: to_device must be True or False, not {given['to_device']!r}")
        workers = given.get("num_workers", workers)
        auto = workers == "auto"
        optional = auto or not insists
        if auto:
            idle = (stream and "lanes" not in given) or debugger_active() or in_memory(request.dataset) is not None
            workers = 0 if idle else min(request.cpus - 1, MOST_WORKERS)  # One CPU is the loop's.
        require_integer(f"{label}: num_workers", workers, 0)
        if optional and workers and not stream and request.device.type != "cpu" and samples_on_device(request.dataset):
            workers = 0
        batched = request.batch_size is not None or "batch_sampler" in given
        given.setdefault("collate_fn", default_collate if batched else default_convert)
        pin = given.get("pin_memory", True) and request.device.type == "cuda"
        given.update(num_workers=workers, pin_memory=pin)
        options = cls(**given)
        options.optional_workers, options.auto_workers = optional, auto
        return options
