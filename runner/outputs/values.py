"""Logged values as JSON's own types."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from runner.diagnostics.hints import warn_once
from runner.errors import MisuseError
from runner.outputs.histogram import Histogram
from runner.outputs.image import Image, is_picture

_LARGE = 256


class _NoJsonError(TypeError):
    def __init__(self, value: Any) -> None:
        super().__init__(f"a {type(value).__name__}")
        self.is_media = isinstance(value, Image | Histogram) or is_picture(value)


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
    except _NoJsonError as error:
        if error.is_media:
            raise MisuseError(
                f"{name} has media inside it. Log each under a name of its own, or a list as one grid: Image([a, b])."
            ) from None
        raise MisuseError(f"{name} is {error}, which a metrics row cannot hold. Use run.save.") from None


def to_json(value: Any, in_config: bool = False) -> Any:
    """Tensors, arrays and config nodes as JSON's own types. Raises TypeError for what has no such form."""
    if value is None or type(value) in (float, int, bool, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return to_json(value.item() if math.prod(value.shape) == 1 else value.tolist())
    if OmegaConf.is_config(value):
        return to_json(OmegaConf.to_container(value, resolve=True), in_config=True)
    if isinstance(value, Mapping):
        return {str(key): to_json(item, in_config) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, in_config) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, bytes) and in_config:  # From `!!binary`. They are spelt as in a run's parameters.
        return repr(value)
    raise _NoJsonError(value)
