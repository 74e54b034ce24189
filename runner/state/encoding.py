"""Turning state into what a default `torch.load` opens, and back."""

import builtins
import dataclasses
import functools
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.errors import MisuseError

Address = tuple[Any, ...]
Tags = dict[Address, tuple[Any, ...]]
"""For each value that was stored as another type, what it was."""

SCALARS = frozenset({type(None), bool, int, float, str})
_NATIVE = SCALARS | {complex, torch.dtype, torch.device, torch.Size}
_FACTORIES = (int, float, list, dict, set, str)


def spell(address: Address) -> str:
    return str(address[0]) + "".join(f"[{key!r}]" for key in address[1:])


def encode(value: Any, address: Address, tags: Tags, inner: Callable[[Any, Address, Tags], Any] | None = None) -> Any:
    """A plain copy of `value` that shares its tensors. `inner` encodes the items of a container."""
    kind = type(value)
    if kind in _NATIVE:
        return value
    inner = inner or encode
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, address, tags)
    if isinstance(value, DictConfig | ListConfig):
        return encode(OmegaConf.to_container(value, resolve=True), address, tags)
    if isinstance(value, dict):
        items = {_encode_key(key, address): item for key, item in value.items()}
        plain = {k: v if type(v) in SCALARS else inner(v, (*address, k), tags) for k, v in items.items()}
        if isinstance(value, defaultdict) and value.default_factory in _FACTORIES:
            tags[address] = ("defaultdict", value.default_factory.__name__)  # type: ignore[union-attr]
        return kind(plain) if kind in (OrderedDict, Counter) else plain
    if kind in (list, tuple, deque, set, frozenset):
        listed = [v if type(v) in SCALARS else inner(v, (*address, i), tags) for i, v in enumerate(value)]
        if kind not in (list, tuple):
            tags[address] = (kind.__name__, getattr(value, "maxlen", None))
        return tuple(listed) if kind is tuple else listed
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        tags[address] = ("named tuple", kind.__module__, kind.__name__, kind._fields)
        return tuple(inner(item, (*address, index), tags) for index, item in enumerate(value))
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU" and type(value.item()) in _NATIVE:
        tags[address] = ("numpy scalar", value.dtype.str)
        return value.item()
    if kind is np.ndarray and value.dtype.kind in "biufcU" and value.dtype.char not in "gG":
        tags[address] = ("numpy array", value.dtype.str)
        if value.dtype.kind == "U":
            return value.tolist()
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if isinstance(value, PurePath):
        tags[address] = ("path",)
        return str(value)
    if kind is bytes:
        tags[address] = ("bytes",)
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if kind is torch.torch_version.TorchVersion:
        return str(value)
    raise MisuseError(
        f"{spell(address)} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold: "
        "loading it would run pickled code.\n"
        "  Use tensors, arrays, numbers, strings, lists and dicts, or give the object that holds it\n"
        "  state_dict() and load_state_dict() methods that do."
    )


def _encode_key(key: Any, address: Address) -> Any:
    if type(key) in SCALARS:
        return key
    if type(key) is tuple:
        return tuple(_encode_key(part, address) for part in key)
    if isinstance(key, np.generic):
        return _encode_key(key.item(), address)
    raise MisuseError(
        f"{spell(address)} has a key of type {type(key).__name__}, which a checkpoint cannot hold.\n"
        "  Use strings or numbers as keys."
    )


def _encode_tensor(tensor: torch.Tensor, address: Address, tags: Tags) -> torch.Tensor | None:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    plain = tensor.detach()
    if type(plain) is not torch.Tensor:
        if type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise MisuseError(
                f"{spell(address)} is a {type(plain).__name__}, which a checkpoint cannot hold.\n"
                "  Track an object whose state_dict() gives ordinary tensors."
            )
        plain = plain.as_subclass(torch.Tensor)
    if plain.device.type != "cpu":
        tags[address] = ("device",)
    return plain


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class itself if it is at hand, since a checkpoint must not import anything, or else one like it."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    known = isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == fields
    return kind if known else _stand_in(name, fields)


def decode(value: Any, address: Address, tags: Tags, device: torch.device) -> Any:
    """The inverse of `encode`. Tensors that were on an accelerator go to `device`."""
    kind = type(value)
    if isinstance(value, dict):
        value = kind({key: decode(item, (*address, key), tags, device) for key, item in value.items()})
    elif kind in (list, tuple):
        value = kind(decode(item, (*address, index), tags, device) for index, item in enumerate(value))
    match tags.get(address):
        case ("device",):
            return value.to(device)
        case ("numpy scalar", dtype):
            return np.dtype(dtype).type(value)
        case ("numpy array", dtype):
            return np.asarray(value.numpy() if isinstance(value, torch.Tensor) else value, dtype)
        case ("named tuple", module, name, fields):
            return tuple.__new__(_named_tuple(module, name, fields), value)
        case ("path",):
            return Path(value)
        case ("bytes",):
            return value.numpy().tobytes()
        case ("deque", length):
            return deque(value, length)
        case ("set", _):
            return set(value)
        case ("frozenset", _):
            return frozenset(value)
        case ("defaultdict", factory) if factory in [known.__name__ for known in _FACTORIES]:
            return defaultdict(getattr(builtins, factory), value)
    return value


def pack(value: Any, name: str) -> dict[str, Any]:
    """`encode` for a value that is stored together with its tags."""
    tags: Tags = {}
    return {"value": encode(value, (name,), tags), "tags": tags, "name": name}


def unpack(packed: dict[str, Any], device: torch.device) -> Any:
    return decode(packed["value"], (packed["name"],), packed["tags"], device)


def fingerprint(value: Any, crc: int = 0) -> int:
    """A checksum of the bits of nested data. Of any other object, only the type counts."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
        crc = zlib.crc32(f"{value.dtype}{tuple(value.shape)}".encode(), crc)
        return zlib.crc32(flat.view(torch.uint8).numpy().data, crc) if flat.numel() else crc
    if isinstance(value, np.ndarray):
        return fingerprint(value.tolist(), crc) if value.dtype.hasobject else zlib.crc32(value.tobytes(), crc)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        value = sorted(fingerprint(item) for item in value)
    if isinstance(value, list | tuple | deque):
        for item in value:
            crc = fingerprint(item, crc)
        return zlib.crc32(b"]", crc)
    known = type(value) in _NATIVE or isinstance(value, np.generic | bytes | PurePath)
    return zlib.crc32(f"{value!r},".encode() if known else type(value).__name__.encode(), crc)
