"""What kind of thing a value is to a checkpoint, and the parts that it has."""

import contextlib
import enum
import functools
import sys
import time
import types
from collections import deque, namedtuple
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from runner.seeding.generators import GENERATORS

Address = tuple[Any, ...]
"""A tracked name, and the keys and attributes that lead down from it."""

SCALARS = frozenset({type(None), bool, int, float, str})
NATIVE = SCALARS | {complex, torch.dtype, torch.device, torch.Size}
VALUES = (*NATIVE, bytes, range, np.generic, np.dtype, PurePath, enum.Enum)
"""What never changes in place."""
CONTAINERS = (list, dict, deque, set, tuple, frozenset)
ARRAYS = (torch.Tensor, np.ndarray)

# What these hold is about the process and its display, or is a cache. It is neither saved nor missed.
_INERT = (
    *(
        "runner.run",
        "runner.loop",
        "runner.loader",
        "runner.microbatches",
        "omegaconf",
        "hydra",
        "torch._dynamo",
        "torch.distributed",
    ),
    *("logging", "threading", "_thread", "multiprocessing", "concurrent", "asyncio", "socket", "subprocess", "weakref"),
    *("io", "_io", "tempfile", "zipfile", "tarfile", "_csv", "csv", "sqlite3", "h5py", "inspect", "typing", "re", "os"),
    *("tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "torch.utils.tensorboard"),
    *("matplotlib", "tokenizers", "transformers.tokenization", "sentencepiece", "tiktoken", "pygame", "psutil"),
    *("torch.amp.autocast_mode", "torch.autograd", "torch.profiler", "torch.cuda", "torch.utils.hooks", "contextlib"),
    *("IPython", "ipykernel", "_pytest", "unittest"),
)
_SEALED = ("pandas", "pyarrow", "datasets", "scipy", "PIL", "queue", "torch.utils.data.dataloader")
"""Their Python classes lean on parts that are not, so their attributes alone do not make one."""
_MODULE_OWN = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs", "_compiled_call_impl"}


def _is_from(kind: type, packages: tuple[str, ...]) -> bool:
    module = str(getattr(kind, "__module__", ""))
    return module.startswith(packages) and any(
        module == name or module.startswith((f"{name}.", f"{name}_") if "." in name else f"{name}.")
        for name in packages
    )


def is_inert(value: Any) -> bool:
    return _is_inert_class(cast(Any, type(value)))


@functools.lru_cache(maxsize=1024)
def _is_inert_class(kind: type) -> bool:
    if issubclass(kind, (nn.Module, *CONTAINERS, *ARRAYS)) or callable(getattr(kind, "state_dict", None)):
        return _is_from(kind, ("runner.loader",))
    bases = (base for base in kind.__mro__ if base is kind or base.__module__ not in ("typing", "contextlib"))
    return kind is types.ModuleType or any(_is_from(base, _INERT) for base in bases)


def has_state(value: Any) -> bool:
    if isinstance(value, GENERATORS):
        return True
    try:
        return not isinstance(value, type) and all(
            callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")
        )
    except Exception:  # A dict of attributes answers with a KeyError.
        return False


def is_plain_class(kind: Any) -> bool:
    """Whether an instance is nothing but its attributes."""
    return _is_plain_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: type) -> bool:
    if kind is types.SimpleNamespace:
        return True
    for base in kind.__mro__[:-1]:
        made_in_c = "__new__" in vars(base) and not isinstance(vars(base)["__new__"], staticmethod)
        is_python = base.__flags__ & 1 << 9 and not base.__flags__ & 1 << 8  # A heap type, and not immutable.
        if _is_from(base, _SEALED) or (
            (made_in_c or not is_python) and base.__name__ not in ("Generic", "SimpleNamespace")
        ):
            return False
    return kind is not object


def saves_only_changes(value: Any) -> bool:
    """The attributes of these are mostly large and constant: data, masks, configs."""
    return isinstance(value, nn.Module | Dataset)


def attributes(value: Any) -> dict[str, Any]:
    """Read without running any code of the object's."""
    found = {}
    for base in type(value).__mro__[:-1]:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found


def loose_attributes(value: Any) -> dict[str, Any]:
    """Those that no state dict holds: of a module, its plain ones and its non-persistent buffers."""
    if not isinstance(value, nn.Module):
        return attributes(value)
    if isinstance(value, nn.parallel.DistributedDataParallel | nn.DataParallel) or "_orig_mod" in value._modules:
        return {}
    private = ("_",) if type(value).__module__.startswith("torch.") else ()
    found = {k: v for k, v in vars(value).items() if k not in _MODULE_OWN and not k.startswith(private)}
    return found | {
        key: value._buffers[key] for key in sorted(value._non_persistent_buffers_set & value._buffers.keys())
    }


def set_attribute(value: Any, name: str, item: Any) -> None:
    """Past any `__setattr__`, which may refuse, as that of a frozen dataclass does."""
    member = getattr(type(value), name, None)
    if isinstance(member, types.MemberDescriptorType):
        member.__set__(value, item)
    elif isinstance(value, nn.Module) and name in vars(value).get("_buffers", ()):
        value._buffers[name] = item
    else:
        object.__getattribute__(value, "__dict__")[name] = item


def delete_attribute(value: Any, name: str) -> None:
    member = getattr(type(value), name, None)
    if isinstance(member, types.MemberDescriptorType):
        with contextlib.suppress(AttributeError):
            member.__delete__(value)
    else:
        object.__getattribute__(value, "__dict__").pop(name, None)


def can_make(kind: type) -> bool:
    """Whether making an instance, and dropping it, runs no code."""
    return is_plain_class(kind) and not hasattr(kind, "__del__") and not _is_from(kind, _INERT)


def find_class(module: str, name: str, base: type = object) -> Any:
    """A class that this process has already, since a checkpoint must not import anything. None if there is none."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    seen: set[int] = set()
    waiting, found = [base], None  # One that was defined inside a function. The latest counts.
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        for kind in (kind for kind in below if id(kind) not in seen):
            seen.add(id(kind))
            waiting.append(kind)
            found = kind if kind.__qualname__ == name and kind.__module__ == module else found
    return found


def class_to_make(module: str, name: str) -> type:
    kind = find_class(module, name)
    if kind is None or not can_make(kind):
        raise TypeError(f"it holds a {module}.{name}, and the code above the loop defines or imports no such class")
    return cast(type, kind)


def make(kind: type, parts: dict[str, Any]) -> Any:
    """An instance with these attributes. None of its class's code runs."""
    value = types.SimpleNamespace.__new__(kind) if issubclass(kind, types.SimpleNamespace) else object.__new__(kind)
    if hasattr(kind, "__slots__"):
        for name, item in parts.items():
            set_attribute(value, name, item)
    else:
        object.__getattribute__(value, "__dict__").update(parts)
    return value


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class itself if it is at hand, or else one like it."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    found = [kind, *reversed(tuple.__subclasses__())]
    alike = (each for each in found if getattr(each, "_fields", None) == fields and isinstance(each, type))
    return next(
        (each for each in alike if each is kind or (each.__module__, each.__name__) == (module, name)), None
    ) or _stand_in(name, fields)


def plain_key(key: Any) -> Any:
    """A dict's key as a checkpoint holds it: equal to it, and of a built-in type. Raises KeyError if there is none."""
    if type(key) in SCALARS:
        return key
    if type(key) is tuple:
        return tuple(map(plain_key, key))
    if isinstance(key, np.generic) and key.dtype.kind in "biufU" and type(key.item()) in SCALARS:
        return key.item()
    raise KeyError(key)


def items_of(value: Any) -> tuple[list[Any] | None, list[Any]]:
    """A container's keys, if they are plain ones, and its items. Other keys alternate with their items."""
    if isinstance(value, np.ndarray):
        return None, list(value.flat)
    if not isinstance(value, dict):
        return None, list(value)
    keys = list(value)
    try:
        return keys if set(map(type, keys)) <= SCALARS else list(map(plain_key, keys)), list(value.values())
    except KeyError:
        return None, [part for pair in value.items() for part in pair]


def is_container(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.dtype == object)
    return isinstance(value, CONTAINERS) and type(value) is not torch.Size


def spell(address: Address, dotted: Iterable[Address] = ()) -> str:
    """As Python would write it. What stands at the addresses `dotted` has attributes, not items."""
    owners = set(dotted)
    steps = (
        f".{key[0] if type(key) is tuple else key}" if address[:n] in owners else f"[{key!r}]"
        for n, key in enumerate(address[1:], 1)
    )
    return str(address[0]) + "".join(steps)


def is_timestamp(value: Any) -> bool:
    """Whether it is what a clock gave a short while ago."""
    return (
        isinstance(value, float)
        and not value.is_integer()
        and any(0 <= now - value < min(now / 100, 1e3) for now in (time.time(), time.perf_counter()))
    )
