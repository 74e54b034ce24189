"""Whether a top-level loop goes on with the model that earlier ones trained, as the weights themselves show."""

import weakref
from typing import NamedTuple

from torch import nn

from runner.state import sharded
from runner.state.digest import device_digest
from runner.state.registry import Registry
from runner.state.views import spell
from runner.state.weights import has_values


def tracked_parameters(registry: Registry) -> dict[str, list[nn.Parameter]]:
    """Those of each tracked module that have values."""
    found = {spell(address): each for address, each in registry.originals.items() if isinstance(each, nn.Module)}
    for module in found.values():
        sharded.reshard(module)
    return {name: [p for p in each.parameters() if has_values(sharded.local(p))] for name, each in found.items()}


class _Weight(NamedTuple):
    parameter: "weakref.ref[nn.Parameter]"
    digest: int

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "_Weight":
        return cls(weakref.ref(parameter), device_digest(parameter))

    def has_changed(self) -> bool:
        return (parameter := self.parameter()) is None or device_digest(parameter) != self.digest


class Lineage:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._at_entry: list[list[_Weight]] = []
        """For each tracked module, its weights that could train."""
        self._trained: list[list[_Weight]] = []
        """For each module that the last training loop changed, those weights as the runner left them."""
        self._continued: list[bool] = []
        self.has_trained = False

    def _modules(self) -> list[list[nn.Parameter]]:
        return list(tracked_parameters(self._registry).values())

    def enter(self) -> None:
        modules = self._modules()
        self._trained = [own for own in self._trained if not any(weight.has_changed() for weight in own)]
        earlier = [{id(weight.parameter()) for weight in own} for own in self._trained]
        self._continued = [any(each <= set(map(id, own)) for each in earlier) for own in modules]
        self._at_entry = [[_Weight.of(p) for p in own if p.requires_grad] for own in modules]

    def moved(self) -> tuple[bool, bool]:
        """Whether the open loop has changed any module, and one that came to it as an earlier loop left it."""
        self._modules()
        moved = [any(weight.has_changed() for weight in own) for own in self._at_entry]
        return any(moved), any(each and continued for each, continued in zip(moved, self._continued, strict=True))

    def leave(self) -> None:
        self._modules()
        pairs = ([(old, _Weight.of(p)) for old in own if (p := old.parameter()) is not None] for own in self._at_entry)
        trained = list(filter(None, ([new for old, new in own if old.digest != new.digest] for own in pairs)))
        moved = {id(weight.parameter()) for own in trained for weight in own}
        resting = [own for own in self._trained if not any(id(weight.parameter()) in moved for weight in own)]
        self._trained, self._at_entry, self._continued = [*resting, *trained], [], []
        self.has_trained |= bool(trained)

    def restored(self) -> None:
        """After `load_best`. The experiment may go on from either state."""
        self._modules()
        alive = (own for own in self._trained if all(weight.parameter() is not None for weight in own))
        loaded = [[_Weight.of(p) for weight in own if (p := weight.parameter()) is not None] for own in alive]
        states = {tuple((id(each.parameter()), each.digest) for each in own): own for own in (*self._trained, *loaded)}
        self._trained = list(states.values())
