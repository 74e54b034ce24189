"""Loading weights that were saved from a module that was wrapped otherwise, or not at all."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from runner.state.modules import clean_state, load_clean_state, memory_of

log = logging.getLogger("runner")
_ADAPTER = re.compile(r"(^|\.)(lora_|ia3_|prompt_encoder\.)")


def _unwrapped(key: str) -> str:
    """Without what DDP and peft add to a key, the name of the adapter included."""
    key = key.removeprefix("module.").removeprefix("base_model.model.")
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.default|default)(?=\.|$)", "", key)


def _readings(module: nn.Module) -> list[Callable[[str], str]]:
    """Ways to spell both sides' keys. A Hugging Face model with a head has a prefix that its body lacks."""
    prefixes = {prefix for each in module.modules() if (prefix := getattr(type(each), "base_model_prefix", ""))}
    body = re.compile(rf"^({'|'.join(map(re.escape, sorted(prefixes)))})\.")
    return [str, _unwrapped, lambda key: body.sub("", _unwrapped(key))]


def _renamed(module: nn.Module, live: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """`weights` under the module's keys, by the plainest reading that fits the most."""
    plain = {key.replace("_orig_mod.", ""): value for key, value in weights.items() if value is not None}
    candidates = []
    for read in _readings(module):
        targets: dict[str, list[str]] = {}
        for key in live:
            targets.setdefault(read(key), []).append(key)
        found = {key: targets.get(read(key), [key.removeprefix("module.")]) for key in plain if key not in live}
        guessed = {target: plain[key] for key, keys in found.items() for target in keys}
        candidates.append(guessed | {key: value for key, value in plain.items() if key in live})
    return max(candidates, key=lambda given: len(given.keys() & live.keys()))


def load_weights(name: str, module: nn.Module, weights: Mapping[str, Any]) -> int:
    """Loads the weights that fit, reports the others, and returns how many fitted."""
    live = clean_state(module)
    given = _renamed(module, live, weights)
    reshaped = [
        key
        for key, value in given.items()
        if isinstance(value, torch.Tensor)
        and isinstance(live.get(key), torch.Tensor)
        and not nn.parameter.is_lazy(live[key])
        and value.shape != live[key].shape
    ]
    fitting = {key: value for key, value in given.items() if key in live and key not in reshaped}
    load_clean_state(module, fitting, strict=False)
    log.info("init_from: loaded %d of the %d entries of %s", len(fitting), len(live), name)
    tied = {memory_of(live[key]) for key in fitting} - {None}
    missing = [key for key in live if key not in given and memory_of(live[key]) not in tied]
    missing = [key for key in missing if key not in weights]  # A checkpoint has None for what it left out as frozen.
    if fitting and hasattr(module, "peft_config"):  # A base model has no adapter, and an adapter no base.
        has_adapter = any(map(_ADAPTER.search, fitting))
        missing = [key for key in missing if bool(_ADAPTER.search(key)) == has_adapter]
    for problem, keys in (
        ("missing keys", missing),
        ("unexpected keys", [key for key in given if key not in live]),
        ("keys of another shape, left as they were", reshaped),
    ):
        if keys:
            more = f" and {len(keys) - 20} more" if len(keys) > 20 else ""
            log.warning("init_from: %s has %s: %s%s", name, problem, ", ".join(keys[:20]), more)
    return len(fitting)
