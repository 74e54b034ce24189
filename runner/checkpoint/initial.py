"""`init_from`: weights, and nothing else, from a run or a state-dict file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.checkpoint import archive
from runner.errors import DamagedError, RunnerError
from runner.state.modules import load_weights

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


def _is_weights(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, torch.Tensor) for item in value.values())


class InitialWeights:
    """Loads each module as it is tracked, so that the code below `run.track` already sees the weights."""

    def __init__(self, path: Path | None, optional: bool) -> None:
        self._path = path
        self._content: Any = None
        self._loaded = 0
        self._modules: list[tuple[str, nn.Module]] = []
        if path is not None and (path.exists() or not optional):  # A resume gets by without the file.
            try:
                self._content = archive.read(path, foreign=True)
            except DamagedError as error:
                raise RunnerError(f"init_from: {error}.\n  Give a run, or a state dict saved by torch.save.") from None
            if not isinstance(self._content, Mapping):
                raise RunnerError(f"init_from: {path} holds a {type(self._content).__name__}, not a state dict.")

    def apply(self, objects: Mapping[str, Any]) -> None:
        if self._content is None:
            return
        found = {name: value for name, value in objects.items() if isinstance(value, nn.Module)}
        named = {name: self._content[name] for name in found if _is_weights(self._content.get(name))}
        if "model" in found and "model" not in named:
            named["model"] = self._main_weights()
        self._modules += found.items()
        for name, weights in named.items():
            self._loaded += load_weights(name, found[name], weights)

    def _main_weights(self) -> Any:
        candidates = [*(self._content.get(key) for key in _USUAL_KEYS), self._content]
        nested = [value for key, value in self._content.items() if key != "_runner"]
        return next(filter(_is_weights, candidates + nested), {})

    def check_used(self) -> None:
        """At the start of the loop. With no module of the file's names, nor a `model`, the first gets the weights."""
        if self._content is not None and not self._loaded and self._modules and "model" not in dict(self._modules):
            self._loaded += load_weights(*self._modules[0], self._main_weights())
        content, self._content = self._content, None
        if content is not None and not self._loaded:
            raise RunnerError(
                f"init_from: nothing in {self._path} fits a tracked module. It holds: "
                f"{', '.join(map(str, list(content)[:8]))}\n  Check the path, and that the model is given to run.track."
            )
