"""Loading weights that were saved from a module that was wrapped otherwise, or not at all."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.spelling import KEY, PROGRAM
from runner.state import hugging_face
from runner.state.digest import digest
from runner.state.modules import clean_state, load_clean_state, memory_of

log = logging.getLogger("runner")
_ADAPTER = re.compile(r"(^|\.)(lora_|ia3_|prompt_encoder\.|prompt_embeddings$)")
_OF_PEFT = "base_model.model."


def _unwrapped(key: str) -> str:
    """Without what DDP and peft add to a key, the name of the adapter included."""
    key = key.removeprefix("module.").removeprefix(_OF_PEFT)
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.default|default)(?=\.|$)", "", key)


def _readings(module: nn.Module) -> list[Callable[[str], str]]:
    """Ways to spell both sides' keys. A Hugging Face model with a head has a prefix that its body lacks."""
    prefixes = {prefix for each in module.modules() if (prefix := getattr(type(each), "base_model_prefix", ""))}
    body = re.compile(rf"^({'|'.join(map(re.escape, sorted(prefixes)))})\.")
    return [str, _unwrapped, lambda key: body.sub("", _unwrapped(key))]


def _renamed(module: nn.Module, live: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """`weights` under the module's keys, by the plainest reading that fits the most."""
    plain = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    candidates = []
    for read in _readings(module):
        targets: dict[str, list[str]] = {}
        for key in live:
            targets.setdefault(read(key), []).append(key)
        found = {key: targets.get(read(key), [key.removeprefix("module.")]) for key in plain if key not in live}
        guessed = {target: plain[key] for key, keys in found.items() for target in keys}
        candidates.append(guessed | {key: value for key, value in plain.items() if key in live})
    return max(candidates, key=lambda given: len(given.keys() & live.keys()))


def _fits(live: Mapping[str, Any], key: str, value: Any) -> bool:
    if key not in live or not isinstance(value, torch.Tensor) or not isinstance(live[key], torch.Tensor):
        return key in live
    return nn.parameter.is_lazy(live[key]) or value.shape == live[key].shape


def _placed(module: nn.Module, live: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """`weights` under the module's keys. A library's own loader is asked for what plain renaming leaves over."""
    base = {key: value for key, value in weights.items() if not key.startswith(_OF_PEFT)}
    adapter = {key: value for key, value in weights.items() if key not in base}

    def fitting(given: Mapping[str, Any]) -> int:
        return sum(_fits(live, *entry) for entry in given.items())

    placed: dict[str, Any] = {}
    for part, convert in ((base, hugging_face.base_weights), (adapter, hugging_face.adapter_weights)):
        given = _renamed(module, live, part)
        if fitting(given) < min(len(given), len(live)):
            given = max(given, _renamed(module, live, convert(module, part)), key=fitting)
        placed |= given
    return placed


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else 0


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:20]) + f" and {len(keys) - 20} more" * (len(keys) > 20)


@dataclass
class Fit:
    loaded: list[str]
    misfits: list[str]
    """A line for each kind of key that was not loaded."""
    fault: str | None
    """Why the module cannot be said to start from these weights."""


def load_weights(name: str, module: nn.Module, weights: Mapping[str, Any], left_out: Mapping[str, int]) -> Fit:
    """Loads the weights that fit. `left_out` has the checksum of each that a checkpoint skipped as frozen."""
    live = clean_state(module)
    given = _placed(module, live, {str(key): value for key, value in weights.items() if value is not None})
    fitting = {key: value for key, value in given.items() if _fits(live, key, value)}
    load_clean_state(module, fitting, strict=False)
    log.info("init_from: loaded %d of the %d entries of %s", len(fitting), len(live), name)
    frozen = {key: checksum for key, checksum in _renamed(module, live, left_out).items() if key in live}
    tied = {memory_of(live[key]) for key in fitting} - {None}
    filled = {key for key in live if key in fitting or key in frozen or memory_of(live[key]) in tied}
    missing = [key for key in live if key not in given and key not in filled]
    if fitting and hasattr(module, "peft_config"):  # A base model has no adapter, and an adapter no base.
        has_adapter = any(map(_ADAPTER.search, fitting))
        missing = [key for key in missing if bool(_ADAPTER.search(key)) == has_adapter]
    misfits = {
        "missing keys": missing,
        "unexpected keys": [key for key in given if key not in live],
        "keys of another shape, left as they were": [key for key in given if key in live and key not in fitting],
    }

    def is_under_half(measure: Callable[[Any], int]) -> bool:
        """Of both sides: a backbone may be a small part of the model, and the model a small part of the file."""
        sides = ((live, filled), (given, fitting))
        return all(
            2 * sum(measure(side[key]) for key in part) < sum(map(measure, side.values())) for side, part in sides
        )

    fault = None
    if not fitting or is_under_half(lambda _: 1) or is_under_half(_size):
        fault = (
            f"under half of the weights fit {name}: {len(fitting)} of its {len(live)} entries.\n"
            "  Build the model as it was saved. To take only what fits, leave out init_from, and load that part\n"
            "  in your code with load_state_dict(weights, strict=False)."
        )
    elif any(_ADAPTER.search(key) for key in given if key not in fitting):
        fault = (
            f"the weights hold an adapter that does not fit {name}.\n"
            "  Wrap the model with the same peft config, or save the weights after merge_and_unload()."
        )
    elif other := [key for key, checksum in frozen.items() if digest(live[key]) != checksum]:
        fault = (
            f"the checkpoint leaves out {name}.{other[0]} ({KEY}checkpoint.frozen=skip), and this model has another.\n"
            f"  Write the whole weights with `python {PROGRAM} export RUN -o whole.pt`, "
            f"and give {KEY}init_from=whole.pt."
        )
    return Fit(list(fitting), [f"{name} has {what}: {_some(keys)}" for what, keys in misfits.items() if keys], fault)
