"""Single values in the forms that a default `torch.load` opens, each with a tag that says what it was."""

import enum
import functools
import operator
import random
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.seeding import generators
from runner.state import kinds, sharded

Tag = tuple[Any, ...]
LONGEST_INT = 2000
"""In bits. torch's safe loader does not know pickle's code for a much longer one."""
TAGS = ("numpy array", "numpy type", "range")
"""Those whose stored form may be a list or a tuple."""
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def encode(value: Any) -> tuple[Any, Tag | None]:
    """Shares memory with a tensor or an array. Raises TypeError for what is no such value."""
    kind = type(value)
    if kind in kinds.NATIVE:
        return (hex(value), ("long",)) if kind is int and value.bit_length() > LONGEST_INT else (value, None)
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU" and type(value.item()) in kinds.NATIVE:
        return value.item(), ("numpy scalar", value.dtype.str)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return _array(value)
    if isinstance(value, np.dtype) and not value.hasobject:
        return np.lib.format.dtype_to_descr(value), ("numpy type",)
    if isinstance(value, enum.Enum):
        return value.name, ("enum", kind.__module__, kind.__qualname__)
    if isinstance(value, PurePath):
        return str(value), ("path",)
    if kind in (bytes, bytearray):
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy()), (kind.__name__,)
    if kind is range:
        return (value.start, value.stop, value.step), ("range",)
    for base in (str, int, float):
        if isinstance(value, base):
            return encode(str.__str__(value) if base is str else base(value))
    raise TypeError


def _tensor(tensor: torch.Tensor) -> tuple[torch.Tensor | None, Tag | None]:
    if nn.parameter.is_lazy(tensor):
        return None, None
    plain = tensor.detach()
    if sharded.is_sharded(plain):
        return plain, sharded.TAG
    if type(plain) is not torch.Tensor:
        if type(plain).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError
        plain = plain.as_subclass(torch.Tensor)
    learns, is_parameter = tensor.is_leaf and tensor.requires_grad, isinstance(tensor, nn.Parameter)
    if learns or is_parameter:
        return plain, ("leaf", not plain.is_cpu, learns, is_parameter)
    return plain, None if plain.is_cpu else ("device",)


def _array(array: Any) -> tuple[Any, Tag]:
    if array.dtype.kind == "U":
        return array.tolist(), ("numpy array", array.dtype.str)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raw = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())
        return raw, (
            "numpy bytes",
            np.lib.format.dtype_to_descr(array.dtype),
            array.shape,
            type(array) is not np.ndarray,
        )
    fits = array.dtype.isnative and array.flags.writeable and array.flags.c_contiguous
    return torch.from_numpy(array if fits else array.astype(array.dtype.newbyteorder("="), order="K")), (
        "numpy array",
        array.dtype.str,
    )


def decode(value: Any, tag: Tag | None, device: torch.device) -> Any:
    """Tensors that were on an accelerator go to `device`."""
    match tag:
        case ("device",):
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
            kind = kinds.find_class(module, name, enum.Enum)
            if kind is None:
                raise TypeError(f"it holds a {module}.{name}, and the code above the loop has no such class")
            return functools.reduce(operator.or_, (kind[part] for part in value.split("|"))) if value else kind(0)
        case ("path",):
            return Path(value)
        case ("bytes" | "bytearray" as kind,):
            return (bytes if kind == "bytes" else bytearray)(value.numpy().tobytes())
        case ("range",):
            return range(*value)
    return value


def generator_kind(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    if isinstance(generator, torch.Generator):
        return "torch" if generator.device.type == "cpu" else "torch on the device"
    return "python" if isinstance(generator, random.Random) else "RandomState"


def make_generator(kind: str, state: Any, device: torch.device) -> Any:
    generator: Any
    if kind in _BIT_GENERATORS:
        generator = np.random.Generator(getattr(np.random, kind)(0))
    elif kind.startswith("torch"):
        generator = torch.Generator("cpu" if kind == "torch" else device)
    else:
        generator = random.Random(0) if kind == "python" else np.random.RandomState(0)
    generators.set_state(generator, state)
    return generator
