"""What a stream is made of, and copies of it that can be read side by side in one process."""

import copy
import io
import logging
import os
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runner.errors import MisuseError
from runner.loader.generators import globals_by_name
from runner.loader.reach import CONTAINERS, contents
from runner.state.graph.atoms import is_atom
from runner.state.graph.kinds import Form, ObjectArray, kind_of
from runner.state.graph.parts import children

_LONG = 256
_LARGE_BYTES = 2**24
_DATA = (os.PathLike, np.ndarray, ObjectArray, torch.Tensor, *CONTAINERS)
_CODE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.nn.Module)
_READ_ONLY = {"pyarrow", "pandas", "polars", "tokenizers", "transformers", "tiktoken", "sentencepiece", "omegaconf"}


def _is_table(value: Any) -> bool:
    """Whether it is a long container of data, whose items need no copies."""
    if type(value) not in CONTAINERS or len(value) <= _LONG:
        return False
    return all(issubclass(cls, _DATA) or is_atom(cls) for cls, _ in contents(value))


def _is_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value, np.memmap) or not value.flags.writeable or value.nbytes > _LARGE_BYTES
    if isinstance(value, torch.Tensor):
        return not value.is_leaf or value.layout != torch.strided or value.untyped_storage().nbytes() > _LARGE_BYTES
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, _CODE) or package in _READ_ONLY or package == "multiprocessing"


def _held_by(value: Any) -> list[Any] | None:
    """None if it is copied in one piece. A stream may be made of what no checkpoint enters, as Hugging Face's is."""
    if isinstance(value, io.IOBase | np.ndarray | torch.Tensor):
        return None
    if kind_of(type(value)).sections:
        return [part for _, _, part in children(value)]
    return list(vars(value).values()) if hasattr(value, "__dict__") else None


def _walk(stream: Any) -> Iterator[tuple[Any, bool]]:
    """Each object, and whether it was entered."""
    waiting, seen = deque([stream]), {}
    while waiting:
        value = waiting.popleft()
        if id(value) not in seen and kind_of(type(value)).form is not Form.ATOM:
            seen[id(value)] = value
            held = None if _is_shared(value) or _is_table(value) else _held_by(value)
            yield value, held is not None
            waiting += held or ()


def parts(stream: Any) -> list[Any]:
    """The stream and each object that it holds, nearest first."""
    return [value for value, _ in _walk(stream)]


def _reopened(file: Any) -> Any:
    text: dict[str, Any] = {"encoding": file.encoding, "errors": file.errors} if isinstance(file, io.TextIOBase) else {}
    own = open(file.name, file.mode, **text)  # noqa: SIM115
    own.seek(file.tell())
    return own


def _is_plain_file(value: Any) -> bool:
    buffered = value.buffer if type(value) is io.TextIOWrapper else value
    return type(buffered) is io.BufferedReader and not value.closed and os.path.isfile(str(getattr(value, "name", "")))


def _stand_in(value: Any, memo: dict[int, Any]) -> Any:
    """The copy of an object that is not made of attributes. A lock or a client stays shared."""
    if _is_plain_file(value):
        return _reopened(value)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        if isinstance(value, Iterator) and not (isinstance(value, io.IOBase) and (value.closed or value.writable())):
            raise MisuseError(
                f"The stream is or holds a {type(value).__name__}, which can be read only once, and each lane needs\n"
                "  its own. Make or open it inside __iter__."
            ) from None
        return value


@globals_by_name()
def private_copy(stream: Any) -> Any:
    """A deep copy that shares what is large and only read: tables of rows, big arrays, tokenizers and models."""
    memo: dict[int, Any] = {}
    opaque = []
    for value in (value for value, was_entered in _walk(stream) if not was_entered):
        if _is_shared(value):
            memo[id(value)] = value
        elif _is_table(value):
            memo[id(value)] = copy.copy(value)
        else:
            opaque.append(value)
    for value in opaque:
        memo[id(value)] = _stand_in(value, memo)
    try:
        return copy.deepcopy(stream, memo)
    except Exception as error:
        raise MisuseError(
            f"Each lane reads its own copy of the stream, and this {type(stream).__name__} cannot be copied: {error}\n"
            "  Make what cannot be copied inside __iter__."
        ) from error
