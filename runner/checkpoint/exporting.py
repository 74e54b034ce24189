"""One module's whole weights, from a checkpoint of either kind, in one process."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.shards import check_shards, open_shards
from runner.checkpoint.storage import Storage
from runner.errors import RunnerError, suggest
from runner.files import atomic_write, full_disk, patiently
from runner.process.ranks import Ranks
from runner.state import sharded


class Saved:
    def __init__(self, path: Path, storage: Storage) -> None:
        checkpoint, self._home = Checkpoint.of(patiently(storage.read, path), path), path.parent
        self.step, self._index, self.objects = checkpoint.meta.step, checkpoint.meta.shards, checkpoint.objects()
        self.lacks_frozen = any(entry.get("frozen") for entry in checkpoint.tracked.values())

    def whole(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        if self._index:
            check_shards(self._home, self._index, Ranks())
            weights = sharded.filled(dict(weights), open_shards(self._home, self._index), ())
        return {key: sharded.local(v).cpu() if isinstance(v, torch.Tensor) else v for key, v in weights.items()}


def _modules(objects: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A module's state is the one kind of ordered dict that holds tensors."""
    for key, value in objects.items():
        if isinstance(value, OrderedDict) and any(
            isinstance(v, torch.Tensor) or sharded.is_mark(v) for v in value.values()
        ):
            yield f"{above}{key}", value
        elif isinstance(value, dict | list):
            yield from _modules(value if isinstance(value, dict) else dict(enumerate(value)), f"{above}{key}.")


def choose(objects: Mapping[str, Any], name: str | None) -> tuple[str, Mapping[str, Any]]:
    found = dict(_modules(objects))
    name = name or (next(iter(found)) if len(found) == 1 else "model")
    if name not in found:
        raise RunnerError(f"The checkpoint has no module called {name}. Choose one with --name. {suggest(name, found)}")
    return name, found[name]


def write(path: Path, weights: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_as_safetensors(weights)) if path.suffix == ".safetensors" else torch.save(weights, file)
    except (OSError, RuntimeError) as error:
        if not isinstance(cause := full_disk(error) or error, OSError):
            raise
        raise RunnerError(f"Cannot write {path}: {cause.strerror}. Make room, or choose another place.") from None


def _as_safetensors(weights: dict[str, Any]) -> bytes:
    try:
        from safetensors.torch import save
    except ImportError:
        raise RunnerError("That format needs the safetensors library: pip install safetensors. Or write .pt.") from None
    tensors, seen = {}, set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise RunnerError(
                f"The module's state has {key}, which is no tensor, and safetensors holds no other. Write .pt."
            )
        is_tied = (memory := value.untyped_storage().data_ptr()) in seen  # The format has no shared memory.
        tensors[key] = value.clone(memory_format=torch.contiguous_format) if is_tied else value.contiguous()
        seen.add(memory)
    return bytes(save(tensors, metadata={"format": "pt"}))
