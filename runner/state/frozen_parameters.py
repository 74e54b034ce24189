"""`checkpoint.frozen=skip`: parameters that are still as the code above the loop built them are left out."""

import contextlib
import functools
import logging
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.diagnostics.formats import format_bytes
from runner.errors import RunnerError
from runner.spelling import KEY
from runner.state import modules
from runner.state.digest import device_digest, digest
from runner.state.entries import Tracked
from runner.state.registry import Registry
from runner.state.views import Address, spell

_LARGE = 100 * 2**20


@dataclass
class _Base:
    parameter: torch.Tensor
    stamp: int
    checksum: int
    copy: torch.Tensor | None = None
    """Made before a later loop or a restore changes the parameter, for a best state from before that."""

    def is_as_built(self) -> bool:
        return self.copy is None and device_digest(self.parameter) == self.stamp

    def keep(self) -> None:
        self.copy = self.parameter.detach().to("cpu", copy=True)


class FrozenParameters:
    def __init__(self, registry: Registry, skips: bool) -> None:
        self._registry, self._skips, self._hinted = registry, skips, False
        self._bases: dict[int, _Base] = {}
        self._seen: dict[int, torch.Tensor] = {}

    def _entries(self, names: Collection[str]) -> Iterator[tuple[Address, str, torch.Tensor]]:
        for address, module in self._registry.distinct(names).items():
            entries = module.state_dict(keep_vars=True) if isinstance(module, nn.Module) else {}
            clean = modules.key_cleaner(module) if entries else str
            found = ((key, each) for key, each in entries.items() if isinstance(each, nn.Parameter))
            found = ((key, each) for key, each in found if not nn.parameter.is_lazy(each))
            yield from ((address, clean(key), each) for key, each in found if modules.memory_of(each.detach()))

    def enter(self, hints: bool) -> None:
        """When a top-level loop begins, before anything is restored in it."""
        if not self._skips and (self._hinted or not hints):
            return
        registry = self._registry
        optimizers = (each for each in registry.originals.values() if isinstance(each, Optimizer))
        held = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        names = [name for name, born in registry.born.items() if len(born) == 1]
        parameters = {id(p): p for _, _, p in self._entries(names)}
        still = {key: p for key, p in parameters.items() if not p.requires_grad and key not in held}
        if not self._skips:
            self._hint(*(sum(p.nbytes for p in each.values()) for each in (still, parameters)))
            return
        self._bases = {key: base for key, base in self._bases.items() if key in parameters}
        for key, base in self._bases.items():
            if key not in still and base.is_as_built():
                base.keep()
        self._bases |= {key: _Base(p, device_digest(p), digest(p)) for key, p in still.items() if key not in self._seen}
        self._seen = parameters

    def _hint(self, frozen: int, size: int) -> None:
        if frozen > max(_LARGE, 3 * (size - frozen)):  # An optimizer keeps two moments of each that trains.
            self._hinted = True
            logging.getLogger("runner").info(
                f"Most of each checkpoint is frozen parameters (%s). {KEY}checkpoint.frozen=skip leaves them out.",
                format_bytes(frozen),
            )

    def leave_out(self, tracked: Tracked) -> None:
        for address, key, parameter in self._entries(tracked) if self._bases else ():
            base = self._bases.get(id(parameter))
            if base is not None and base.is_as_built():
                _state_at(tracked, address)[key] = None
                tracked[address[0]].setdefault("frozen", {})[address, key] = base.checksum

    def foresee(self, tracked: Tracked) -> None:
        """Copies those that have changed on the way to a checkpoint. An earlier best state may have left them out."""
        for address, key, parameter in self._entries(tracked) if self._bases else ():
            base = self._bases.get(id(parameter))
            with contextlib.suppress(
                LookupError, TypeError, AttributeError
            ):  # The name may be another object's by then.
                stored = _state_at(tracked, address)[key]
                if base and base.is_as_built() and stored is not None and digest(stored) != base.checksum:
                    base.keep()

    def put_in(self, tracked: Tracked) -> None:
        self.foresee(tracked)
        wanted = {place: checksum for entry in tracked.values() for place, checksum in entry.get("frozen", {}).items()}
        for address, key, parameter in self._entries(tracked) if wanted else ():
            if (address, key) in wanted:
                base = self._bases.get(id(parameter))
                tensor = parameter.detach() if base is None or base.copy is None else base.copy
                checksum = base.checksum if base and (base.copy is not None or base.is_as_built()) else digest(tensor)
                if checksum != wanted[address, key]:
                    raise self._refusal(
                        f"{spell(address)}.{key}", base is not None and base.checksum == wanted[address, key]
                    )
                _state_at(tracked, address)[key] = tensor

    def _refusal(self, name: str, has_changed: bool) -> RunnerError:
        start = f"The checkpoint leaves out {name} ({KEY}checkpoint.frozen=skip)"
        if has_changed:
            return RunnerError(
                f"{start}, which the loop has changed since.\n  Repeat the command, which builds it again."
            )
        return RunnerError(
            f"{start}, and it is another one now.\n"
            f"  Build the model from the same base weights, or start again with {KEY}overwrite=true."
        )


def _state_at(tracked: Tracked, address: Address) -> dict[str, Any]:
    return functools.reduce(operator.getitem, address[1:], tracked[address[0]]["value"])  # type: ignore[no-any-return]
