"""The state of a run: what its loops have changed, of all that they can still read."""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch
from torch import nn

from runner.config.secrets import Secrets, reveal
from runner.config.variables import slow_digest
from runner.position import Position
from runner.state import best, constants, entries, late_modules, modules, sharded, views, weight_copies
from runner.state.digest import digest
from runner.state.entries import PATCH, Tracked
from runner.state.function_caches import FunctionCaches
from runner.state.graph import atoms
from runner.state.graph.baseline import Baseline
from runner.state.graph.encoding import Encoder
from runner.state.graph.kinds import is_instance
from runner.state.ignoring import is_ignored
from runner.state.registry import Registry
from runner.state.shown import Shown
from runner.state.weights import optimised

log = logging.getLogger("runner")
NAMED, LATE = "name:", "late module:"


class Changes:
    def __init__(self, registry: Registry, device: torch.device, secrets: Secrets) -> None:
        self.baseline: Baseline | None = None
        self.caches: FunctionCaches | None = None
        self.unwritten: dict[str, tuple[list[Any], int]] = {}
        """Arrays that a resume has built with other values, and their digest. That is harmless if they get written."""
        self.other_roots: Callable[[], dict[str, Any]] = dict
        """What the run itself holds for the experiment, such as a loader's dataset."""
        self.streams: Callable[[], Collection[Any]] = tuple
        """Those that are read in place. Their loaders put them back."""
        self.on_cut: Callable[[str], None] = lambda name: None
        """Told when a gradient reaches a restored tensor that has lost its graph."""
        self.lost: list[str] = []
        """What the latest capture found to have changed, and could not save."""
        self.unmakeable: list[str] = []
        self.saved_variables: list[str] | None = None
        """The variables that the first capture found to have changed."""
        self._registry, self._device, self._secrets = registry, device, secrets
        self.entered: list[dict[str, Any]] = []
        """The live variables when each open loop began."""
        self._hooks, self._needed = contextlib.ExitStack(), set[str]()
        self.rounds: dict[str, int] = {}
        """The counts of the plain loops around the top-level one. A resume cannot move those, and must meet them."""
        self.modules_before: set[str] = set()
        """Those that had been imported when the top-level loop began."""

    def variables(self) -> dict[str, Any]:
        found, ignored = self._registry.variables.read(), self._registry.ignored.names
        return {key: each for key, each in found.items() if key.rpartition(":")[2] not in ignored} if ignored else found

    def look(self, here: Position, thorough: bool = True) -> None:
        self._registry.look(here, self._registry.variables.read(), thorough)

    def enter(self, frame: FrameType, here: Position, thorough: bool) -> list[str]:
        """When a loop begins. Only a top-level one walks the graph. Gives the names that are new to the loop."""
        registry = self._registry
        registry.variables.enter(frame)
        self.entered.append(variables := self.variables())
        return registry.enter(here, registry.variables.read() if registry.ignored.names else variables, thorough)

    def begin(self) -> None:
        """Takes the baseline of the top-level loop that has been entered."""
        registry = self._registry
        named = {NAMED + name: each for name, each in registry.tracked.items()}
        trained = {id(p): p for each in registry.originals.values() for p in optimised(each)}
        assumed = set(trained)
        for (name, *_), module in registry.originals.items():
            own = set(map(id, modules.state_tensors(module))) if isinstance(module, nn.Module) else set()
            assumed |= own if name in registry.tracked or name in registry.filled or own & trained.keys() else set()
        roots = named | self.entered[0] | self.other_roots()
        hidden = registry.ignored.keys_of if registry.ignored.names else None
        self.modules_before, self.rounds = set(sys.modules), registry.variables.rounds()
        self.baseline = Baseline(roots, named, hidden, self._sealed(), assumed, registry.variables.modules())
        self.caches = FunctionCaches(self.baseline)

    def _sealed(self) -> set[int]:
        registry = self._registry
        return ({*map(id, self.streams())} | registry.ignored.objects) - set(map(id, registry.originals.values()))

    def leave(self) -> None:
        self._registry.variables.heads.pop()
        self.entered.pop()
        if not self.entered:
            if self.baseline:
                self.baseline.close()
            self.baseline = self.caches = None
            self._registry.rest()

    def never_written(self) -> list[str]:
        return [name for name, (arrays, was) in self.unwritten.items() if digest(arrays) == was]

    def resting(self) -> set[str]:
        """The found modules and tensors that are as they were when the top-level loop began."""
        baseline, found = self.baseline, self._registry.found.items()
        own = {name: modules.state_tensors(each) for name, each in found if isinstance(each, nn.Module)}
        return {name for name, tensors in own.items() if baseline and not any(map(baseline.has_changed, tensors))}

    def capture_best(self) -> Tracked:
        copies = weight_copies.updated(self._registry, self.baseline) if self.baseline else {}
        return best.capture(self._registry, self._device, self.resting(), copies)

    def named(self) -> Tracked:
        resting = self.resting()
        names = (name for name in self._registry.objects if name not in resting)
        return {name: entries.entry_of(self._registry, name, self._device) for name in names}

    def capture(self) -> Tracked:
        """It shares tensors with the live objects."""
        registry, baseline, saved = self._registry, self.baseline, self.named()
        if baseline is None:
            return saved
        baseline.hidden = registry.ignored.keys_of if registry.ignored.names else None
        changes, variables, first, last = baseline.differences(), self.variables(), self.entered[0], self.entered[-1]
        same = [key for key, each in variables.items() if key in first and atoms.are_equal(first[key], each)]
        stable = [key for key, each in variables.items() if key in last and last[key] is each]
        named = {NAMED + name: registry.objects[name] for name in saved}
        roots = named | {key: each for key, each in variables.items() if key not in same} | self.other_roots()
        late = late_modules.variables(self.modules_before, baseline)
        roots |= {LATE + name: own for name, own in late.items()}
        roots |= self.caches.changed() if self.caches else {}
        firm = [id(each) for each in registry.tracked.values() if not is_instance(each)]
        is_secret = (lambda text: self._secrets.hide(text) != text or reveal(text) != text) if self._secrets else None
        encoder = Encoder(
            baseline, self._device, Shown(saved), registry.variables.variable_of, is_secret, self._sealed()
        )
        graph = encoder.encode(roots, changes, firm)
        self._hooks.close()
        for name, tensor in encoder.with_graphs:
            self._hooks.enter_context(tensor.register_hook(functools.partial(self._graph_is_needed, name)))
        unreduced = self.unexcused(self._unreduced())
        self.lost = self.unexcused(encoder.lost) + unreduced
        self.unmakeable = self.unexcused(encoder.unmakeable)
        if self.saved_variables is None:
            self.saved_variables = [key.rpartition(":")[2] for key in variables if key not in same]
            self.saved_variables += [re.split(r"[.\[']", each)[0] for each in encoder.edited]
        about = {
            "depth": len(self.entered),
            "frames": list(registry.variables.frames()),
            "names": sorted(registry.variables.names()),
            "late": list(late),
            "rounds": self.rounds,
            "reset": [key for key in same if key not in stable],
            "stable": stable if len(self.entered) > 1 else [],
            "lost": unreduced,
            "secret": encoder.secrets and digest_of_secrets(encoder.secret_texts()),
        }
        read_only = constants.digests(baseline, changes.rewritten)
        value = {"graph": graph, "about": about, "constants": read_only, **encoder.tensors}
        return saved | {PATCH: {"value": value, "born": (0,), "notes": {}, "found": True}}

    def _graph_is_needed(self, name: str, _: torch.Tensor) -> None:
        if name not in self._needed:
            self._needed.add(name)
            log.warning(
                "%s had an autograd graph at the last save, which no checkpoint holds, and a gradient has now gone\n"
                "  through it. A resume from such a save is refused. Call backward() in the iteration of its forward.",
                name,
            )

    def _unreduced(self) -> list[str]:
        found = ((address, each) for address, each in self._registry.originals.items() if isinstance(each, nn.Module))
        names = [views.spell(address) for address, each in found if sharded.has_unreduced_gradients(each)]
        return [f"the gradients of {name} that FSDP has not reduced yet" for name in names]

    def unexcused(self, names: Collection[str]) -> list[str]:
        """Less what is ignored, and what lies in an object that has a state dict of its own."""
        registry = self._registry
        own = (
            [views.spell(at) for at, each in registry.originals.items() if entries.has_own_state(each)] if names else []
        )
        return [name for name in names if not is_ignored(name, [*own, *registry.ignored.names])]

    def hints(self) -> list[str]:
        baseline = self.baseline
        names = self.unexcused([baseline.spell(node) for node in baseline.unseen[:4]]) if baseline else []
        return [f"{name} may hold state that cannot be saved" for name in names]


def digest_of_secrets(texts: list[str]) -> str:
    return slow_digest("a checkpoint", "", "\0".join(texts))
