"""`init_from`: weights, and nothing else, from a run, a state-dict file or safetensors."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from runner.checkpoint import archive, safetensor_files
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.shards import Opened, check_shards, open_shards
from runner.checkpoint.storage import Storage, WeightsSource
from runner.checkpoint.successors import Successors
from runner.errors import DamagedError, RunnerError
from runner.files import patiently
from runner.process.ranks import Ranks
from runner.spelling import GROUP
from runner.state import hugging_face, sharded
from runner.state.digest import device_digest
from runner.state.entries import Tracked
from runner.state.foreign_weights import Fit, load_weights
from runner.state.graph.arrays import are_equal
from runner.state.graph.memory import has_values, write
from runner.state.modules import state_tensors

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


def _is_weights(value: Any) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(item, torch.Tensor) or sharded.is_mark(item) for item in value.values()
    )


def _ways_to_copy(module: nn.Module) -> list[list[Any]]:
    state, weights = [each for each in module.state_dict().values() if torch.is_tensor(each)], list(module.parameters())
    floating = [each for each in state if each.is_floating_point()]
    return [state, floating, weights, [p for p in weights if p.requires_grad]]


def _are_equal(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
    pairs = zip(one, other, strict=True)
    return len(one) == len(other) and all(has_values(a) and has_values(b) and are_equal(a, b) for a, b in pairs)


def _digests(module: nn.Module) -> list[int]:
    return [device_digest(each) for each in module.parameters() if has_values(each)]


def _read(source: WeightsSource, storage: Storage | None) -> Mapping[str, Any]:
    path, custom = source.path, source.custom_storage
    if not custom and safetensor_files.holds_safetensors(path):
        return safetensor_files.read(path)
    if not custom and path.is_dir() and (files := safetensor_files.pickled_weights(path)):
        return {key: value for file in files for key, value in _read(WeightsSource(file), None).items()}
    unknown_storage = RunnerError(
        f"init_from: {path} was written by the storage {custom}, which this run does not use.\n"
        f"  Give this run the same {GROUP}checkpoint/storage, or export the weights as a state dict or as safetensors."
    )
    try:
        if custom and source.same_storage and storage is not None:
            return patiently(storage.read, path.resolve())
        content = patiently(lambda file: archive.read(file, foreign=True), path)
    except DamagedError as error:
        if custom and not source.same_storage:
            raise unknown_storage from None
        raise RunnerError(
            f"init_from: {error}.\n  Give a run, safetensors, or a state dict saved by torch.save."
        ) from None
    if custom and not (isinstance(content, Mapping) and "_runner" in content):
        raise unknown_storage
    if not isinstance(content, Mapping):
        raise RunnerError(f"init_from: {path} holds a {type(content).__name__}, not a state dict.")
    return content


class InitialWeights:
    """Loads each module as it is tracked, so that the code below `run.track` already sees the weights.

    They are `optional` for a run that has a checkpoint: it has started already, and is not judged again.
    """

    def __init__(
        self, source: WeightsSource | None, optional: bool, storage: Storage | None = None, ranks: Ranks | None = None
    ) -> None:
        self._path = source.path if source else None
        self._content: Any = None
        self._entries: Tracked = {}
        self._by_name_only = False
        self._optional = optional
        self._taken: list[Any] = []
        """The state dicts of which something was loaded."""
        self._unfit: list[tuple[Any, Fit]] = []
        self._successors = Successors()
        self._shards: Opened | None = None
        self._modules: list[tuple[str, nn.Module]] = []
        if source is not None and (source.path.exists() or not optional):  # A resume gets by without the file.
            self._by_name_only = not source.custom_storage and safetensor_files.holds_safetensors(source.path)
            self._content = _read(source, storage)
            own = Checkpoint.of(self._content, source.path) if "_runner" in self._content else None
            self._entries = own.tracked if own else {}
            if index := own and own.meta.shards:
                try:
                    check_shards(source.path.parent, index, ranks or Ranks())
                except DamagedError as error:
                    raise RunnerError(f"init_from: {error}.\n  Name another checkpoint of that run.") from None
                self._shards = open_shards(source.path.parent, index)

    def apply(self, objects: Mapping[str, Any]) -> None:
        found = {name: value for name, value in objects.items() if isinstance(value, nn.Module)}
        if self._content is None:
            self._successors.tracked(found)
            return
        named = {name: self._content[name] for name in found if _is_weights(self._content.get(name))}
        if "model" in found and "model" not in named:
            named["model"] = self._main_weights()
        self._modules += found.items()
        for name, weights in named.items():
            self._load(name, found[name], weights)

    @property
    def is_waiting(self) -> bool:
        return self._content is not None and not self._taken and not self._modules

    def fill(self, found: Mapping[str, Any], lists: Iterable[list[torch.Tensor]]) -> set[str]:
        """For modules that nobody has tracked, when the first loop begins. A copy that the experiment has made of one,
        as for an average, gets the weights too. Gives the names of all that have changed."""
        modules = {name: each for name, each in found.items() if isinstance(each, nn.Module)}
        modules = dict(sorted(modules.items(), key=lambda pair: not any(p.requires_grad for p in pair[1].parameters())))
        before = {name: _digests(each) for name, each in modules.items()}
        sources = [own for each in modules.values() for own in _ways_to_copy(each)]
        shadows = [(own, each) for each in lists for own in sources if _are_equal(own, each)]
        self.apply(modules)
        self.check_used()
        for theirs, own in (pair for source, shadow in shadows for pair in zip(source, shadow, strict=True)):
            write(own, theirs.detach())
        filled = {name for name, each in modules.items() if _digests(each) != before[name]}
        copies = {name: other for name in modules.keys() - filled for other in filled if before[name] == before[other]}
        for name, other in copies.items():
            for own, theirs in zip(*(state_tensors(modules[each]) for each in (name, other)), strict=False):
                write(own, theirs) if own.shape == theirs.shape else None
        return filled | copies.keys()

    def _load(self, name: str, module: nn.Module, saved: Any) -> None:
        weights = saved if self._shards is None else sharded.filled(saved, self._shards, module.state_dict().values())
        frozen: Any = next((each.get("frozen", {}) for each in self._entries.values() if each["value"] is saved), {})
        left_out = {key: checksum for (_, key), checksum in frozen.items()}
        fit = load_weights(name, module, {**self._base_for(module), **weights}, left_out)
        if not fit.loaded:  # They may be meant for a module that is tracked later.
            self._unfit.append((saved, fit))
            return
        self._taken.append(saved)
        self._successors.loaded(name, module, fit.loaded)
        self._judge(fit)

    def _base_for(self, module: nn.Module) -> Mapping[str, Any]:
        """The weights that an adapter was trained on, for a model that was built from a config and so has none."""
        model = hugging_face.base_in(module)
        base = self._path and safetensor_files.base_of_adapter(self._path)
        if not base or model is None or model.name_or_path or (self._optional and not base.is_dir()):
            return {}
        if not base.is_dir():
            raise RunnerError(
                f"init_from: {self._path} holds only an adapter for {base}, and the model has random weights.\n"
                f'  Build it with from_pretrained("{base}").'
            )
        content = _read(WeightsSource(base), None)
        return dict(content.get("model", content))

    def _judge(self, fit: Fit) -> None:
        if fit.fault and not self._optional:
            raise RunnerError("\n  ".join([f"init_from: {fit.fault}", *fit.misfits]))
        for line in fit.misfits:
            logging.getLogger("runner").warning("init_from: %s", line)

    def _main_weights(self) -> Any:
        candidates = [*(self._content.get(key) for key in _USUAL_KEYS), self._content]
        nested = [value for key, value in self._content.items() if key != "_runner" and not self._by_name_only]
        return next(filter(_is_weights, candidates + nested), {})

    def check_used(self) -> None:
        """At the start of the loop. With no module of the file's names, nor a `model`, the first gets the weights."""
        self._successors.check()
        if self._content is not None and not self._taken and self._modules and "model" not in dict(self._modules):
            self._load(*self._modules[0], self._main_weights())
        content, self._content = self._content, None
        if content is not None and not self._taken:
            raise RunnerError(
                f"init_from: nothing in {self._path} fits a module of the experiment. It holds: "
                f"{', '.join(map(str, list(content)[:8]))}\n"
                "  Check the path, and that the model is made above the first loop."
            )
        unfit, taken, self._unfit, self._taken = self._unfit, self._taken, [], []
        for weights, fit in unfit:
            if any(weights.keys() == each.keys() for each in taken):
                fit.fault = None
            self._judge(fit)
