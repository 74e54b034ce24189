"""Weights from Hugging Face's files, under the keys that its libraries give them in memory.

transformers 5 renames, splits and fuses tensors as it loads, and peft names each kind of adapter in its own way.
Only their own loaders know how, so those are asked. A library is imported only if the module is of its making.
"""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn

from runner.seeding.generators import Borrowed

Weights = dict[str, Any]


def _first(module: nn.Module, library: str, kind: str) -> Any:
    if library not in sys.modules:
        return None
    return next((each for each in module.modules() if isinstance(each, getattr(sys.modules[library], kind))), None)


def base_in(module: nn.Module) -> Any:
    return _first(module, "transformers", "PreTrainedModel")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The caller reports what fitted. A loader that fails has placed nothing, which the caller then sees."""
    before = logging.root.manager.disable
    try:
        with Borrowed(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            logging.disable(logging.WARNING)
            try:
                yield
            finally:
                logging.disable(before)
    except Exception as error:
        logging.getLogger("runner").info("init_from: the library's own loader cannot read the weights: %r", error)


def base_weights(module: nn.Module, weights: Mapping[str, Any]) -> Weights:
    """As `from_pretrained` places them in a copy of the module's model. What it cannot place keeps its key."""
    if (model := base_in(module)) is None:
        return {}
    with _quietly(), torch.device("cpu"):
        same, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=dict(weights),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
        )
        placed = {key: value for key, value in same.state_dict().items() if key not in report["missing_keys"]}
        misfits = {key: torch.empty(shape, device="meta") for key, shape, _ in report["mismatched_keys"]}
        return (
            placed
            | misfits
            | {key: weights.get(key, torch.empty(0, device="cpu")) for key in report["unexpected_keys"]}
        )
    return {}


def adapter_weights(module: nn.Module, weights: Mapping[str, Any]) -> Weights:
    """As peft would give them to `load_state_dict`."""
    model = _first(module, "peft", "PeftModel")
    if model is None or not weights or model.active_peft_config.is_prompt_learning:
        return {}
    with _quietly(), mock.patch.object(model, "load_state_dict") as load:
        sys.modules["peft"].set_peft_model_state_dict(model, dict(weights), model.active_adapter)
        return dict(load.call_args.args[0])
    return {}
