"""The Hugging Face `Trainer` reads all batches of an update first. A checkpoint in the middle holds the rest."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding
from transformers import BatchEncoding

from runner.state.graph.outside import is_outside

Packed = tuple[Any, list[bytes] | None]
"""A batch. For what a tokenizer gave, which no checkpoint takes as it is, its data and its encodings."""


def pack(batch: Any) -> Packed:
    if type(batch) is BatchEncoding:
        return batch.data, [each.__getstate__() for each in batch.encodings or ()]
    return batch, None


def unpack(packed: Packed) -> Any:
    data, states = packed
    if states is None:
        return data
    encodings = [Encoding() for _ in states]
    for encoding, state in zip(encodings, states, strict=True):
        encoding.__setstate__(state)
    return BatchEncoding(data, encodings or None)


def is_plain(value: Any) -> bool:
    """Whether a checkpoint is sure to hold all of it."""
    if isinstance(value, Mapping):
        return not is_outside(type(value)) and all(map(is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value is None or isinstance(value, torch.Tensor | str | bytes | Number)
