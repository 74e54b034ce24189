"""Logged values as JSON's own types."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf


def to_json(value: Any) -> Any:
    """Tensors, arrays and config nodes as JSON's own types. Raises TypeError for what has no such form."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return to_json(value.item() if math.prod(value.shape) == 1 else value.tolist())
    if OmegaConf.is_config(value):
        return to_json(OmegaConf.to_container(value, resolve=True))
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"a {type(value).__name__}")
