"""Logged values as JSON's own types."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from runner.diagnostics.once import warn_once
from runner.errors import MisuseError
from runner.outputs.histogram import Histogram
from runner.outputs.image import Image, is_picture

_LARGE = 256


def _holds_media(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_media, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Image | Histogram) or is_picture(value)


def to_logged(name: str, value: Any) -> Any:
    """What was given to `run.log`, as an image, a histogram or JSON's own types."""
    if type(value) is float or isinstance(value, Image | Histogram):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) > _LARGE:
            warn_once(
                f"run.log writes every number of {name} into metrics.jsonl, and it has over {_LARGE}.\n"
                f"  To look at it, log runner.Histogram({name}) or runner.Image({name}). To keep it, use run.save."
            )
    elif is_picture(value):
        return Image(value)
    try:
        return to_json(value)
    except TypeError as error:
        if _holds_media(value):
            raise MisuseError(
                f"{name} has media inside it. Log each under a name of its own, or a list as one grid: Image([a, b])."
            ) from None
        raise MisuseError(f"{name} is {error}, which a metrics row cannot hold. Use run.save.") from None


def to_json(value: Any) -> Any:
    """Tensors, arrays and config nodes as JSON's own types. Raises TypeError for what has no such form."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return to_json(value.item() if math.prod(value.shape) == 1 else value.tolist())
    if OmegaConf.is_config(value):
        return _config_to_json(OmegaConf.to_container(value, resolve=True))
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"a {type(value).__name__}")


def _config_to_json(value: Any) -> Any:
    """A config may hold bytes, from `!!binary`. They are spelt as in a run's parameters."""
    if isinstance(value, dict):
        return {str(key): _config_to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_config_to_json, value))
    return repr(value) if isinstance(value, bytes) else to_json(value)
