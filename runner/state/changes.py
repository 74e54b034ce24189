"""The state of a run: what its loops have changed, of all that they can still read."""

import itertools
import re
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.secrets import Secrets, reveal
from runner.config.variables import slow_digest
from runner.position import Position
from runner.state import entries, modules, sharded, views
from runner.state.digest import digest
from runner.state.entries import PATCH, Tracked
from runner.state.graph import atoms, parts, project
from runner.state.graph.baseline import Baseline
from runner.state.graph.decoding import Decoder
from runner.state.graph.encoding import Encoder
from runner.state.graph.matching import Claim
from runner.state.graph.patch import Blank
from runner.state.ignoring import is_ignored
from runner.state.registry import Registry
from runner.state.shown import Shown, fetch
from runner.state.views import Address
from runner.state.weights import optimised

_NAMED = "name:"
_MOST_CONSTANTS = 256


@dataclass
class Outcome:
    """What a restore could not do, each as a sentence."""

    faults: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """What other hardware or libraries may explain."""
    hints: list[str] = field(default_factory=list)
    """What may explain a difference, if one shows."""


class Changes:
    def __init__(self, registry: Registry, device: torch.device, secrets: Secrets) -> None:
        self.baseline: Baseline | None = None
        self.other_roots: Callable[[], dict[str, Any]] = dict
        """What the run itself holds for the experiment, such as a loader's dataset."""
        self.streams: Callable[[], Collection[Any]] = tuple
        """Their loaders save these."""
        self.on_cut: Callable[[str], None] = lambda name: None
        """Told when a gradient reaches a restored tensor that has lost its graph."""
        self.lost: list[str] = []
        """What the latest capture found to have changed, and could not save."""
        self.unmakeable: list[str] = []
        self.saved_variables: list[str] | None = None
        """The variables that the first capture found to have changed."""
        self._registry, self._device, self._secrets = registry, device, secrets
        self._entered: list[dict[str, Any]] = []
        """The live variables when each open loop began."""

    def variables(self) -> dict[str, Any]:
        found, ignored = self._registry.variables.read(), self._registry.ignored.names
        return {key: each for key, each in found.items() if key.rpartition(":")[2] not in ignored} if ignored else found

    def look(self, here: Position, thorough: bool = True) -> None:
        self._registry.look(here, self._registry.variables.read(), thorough)

    def enter(self, frame: FrameType, here: Position, thorough: bool) -> list[str]:
        """When a loop begins. Only a top-level one walks the graph. Gives the names that are new to the loop."""
        registry = self._registry
        if len(here) == 1:
            project.include(frame.f_globals)
        registry.variables.heads.append((frame, frame.f_lasti))
        self._entered.append(variables := self.variables())
        return registry.enter(here, registry.variables.read() if registry.ignored.names else variables, thorough)

    def begin(self) -> None:
        """Takes the baseline of the top-level loop that has been entered."""
        registry = self._registry
        named = {_NAMED + name: each for name, each in registry.tracked.items()}
        trained = {id(p): p for each in registry.originals.values() for p in optimised(each)}
        assumed = set(trained)
        for (name, *_), module in registry.originals.items():
            own = set(map(id, modules.state_tensors(module))) if isinstance(module, nn.Module) else set()
            assumed |= own if name in registry.tracked or name in registry.filled or own & trained.keys() else set()
        roots = named | self._entered[0] | self.other_roots()
        hidden = registry.ignored.keys_of if registry.ignored.names else None
        self.baseline = Baseline(roots, named, hidden, self._sealed(), assumed, registry.variables.modules())

    def _sealed(self) -> set[int]:
        registry = self._registry
        return ({*map(id, self.streams())} | registry.ignored.objects) - set(map(id, registry.originals.values()))

    def leave(self) -> None:
        self._registry.variables.heads.pop()
        self._entered.pop()
        if not self._entered:
            self.baseline = self.baseline and self.baseline.close()
            self._registry.rest()

    def resting(self) -> set[str]:
        """The found modules and tensors that are as they were when the top-level loop began."""

        def has_changed(tensor: torch.Tensor) -> bool:
            node = baseline.index.get(id(tensor)) if baseline else None
            if node is None or baseline is None or not (found := baseline.group_of(node))[0].marks:
                return True
            return baseline.is_rewritten(*found)

        baseline, found = self.baseline, self._registry.found.items()
        own = {name: modules.state_tensors(each) for name, each in found if isinstance(each, nn.Module)}
        return {name for name, tensors in own.items() if not any(map(has_changed, tensors))}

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
        changes, variables, first, last = baseline.changes(), self.variables(), self._entered[0], self._entered[-1]
        same = [key for key, each in variables.items() if key in first and atoms.are_equal(first[key], each)]
        stable = [key for key, each in variables.items() if key in last and last[key] is each]
        named = {_NAMED + name: registry.objects[name] for name in saved}
        roots = named | {key: each for key, each in variables.items() if key not in same} | self.other_roots()
        firm = [id(each) for each in registry.tracked.values() if not parts.is_instance(each)]
        is_secret = (lambda text: self._secrets.hide(text) != text or reveal(text) != text) if self._secrets else None
        encoder = Encoder(
            baseline, self._device, Shown(saved), registry.variables.variable_of, is_secret, self._sealed()
        )
        graph = encoder.encode(roots, changes, firm)
        self.lost = self._unexcused([*encoder.lost, *self._unreduced()])
        self.unmakeable = self._unexcused(encoder.unmakeable)
        if self.saved_variables is None:
            self.saved_variables = [key.rpartition(":")[2] for key in variables if key not in same]
            self.saved_variables += [re.split(r"[.\[']", each)[0] for each in encoder.edited]
        about = {
            "depth": len(self._entered),
            "frames": list(registry.variables.frames()),
            "reset": [key for key in same if key not in stable],
            "stable": stable if len(self._entered) > 1 else [],
            "lost": self._unexcused(self._unreduced()),
            "secret": encoder.secrets and _digest_of(encoder.secret_texts()),
        }
        constants = self._constants(changes.rewritten)
        value = {"graph": graph, "about": about, "constants": constants, **encoder.tensors}
        return saved | {PATCH: {"value": value, "born": (0,), "notes": {}, "found": True}}

    def _unreduced(self) -> list[str]:
        found = ((address, each) for address, each in self._registry.originals.items() if isinstance(each, nn.Module))
        names = [views.spell(address) for address, each in found if sharded.has_unreduced_gradients(each)]
        return [f"the gradients of {name} that FSDP has not reduced yet" for name in names]

    def _unexcused(self, names: Collection[str]) -> list[str]:
        """Less what is ignored, and what lies in an object that has a state dict of its own."""
        registry = self._registry
        own = (
            [views.spell(at) for at, each in registry.originals.items() if entries.has_own_state(each)] if names else []
        )
        return [name for name in names if not is_ignored(name, [*own, *registry.ignored.names])]

    def _constants(self, changed: Container[int] = ()) -> dict[str, int]:
        """The digests of the first arrays that the loop only reads. A resume builds these again."""

        def found(baseline: Baseline) -> Iterator[tuple[str, int]]:
            for group in (each for each in baseline.arrays() if not each.is_pinned and not each.in_set):
                for node, (mark, layout) in enumerate(zip(group.marks, group.layouts, strict=True), group.first):
                    if mark is not None and mark[1] is not None and layout.strides is not None and node not in changed:
                        yield (
                            baseline.spell(node),
                            digest(np.frombuffer(mark[1], np.uint8)) if type(mark[1]) is bytes else mark[1],
                        )

        return dict(itertools.islice(found(self.baseline), _MOST_CONSTANTS)) if self.baseline else {}

    def restore(self, saved: Tracked, here: Position, same_code: bool, spared: Collection[Address] = ()) -> Outcome:
        """What stands at the addresses `spared` is left alone."""
        registry, baseline, value = self._registry, self.baseline, saved[PATCH]["value"]
        assert baseline is not None
        named = {name: entry for name, entry in saved.items() if name != PATCH}
        entries.load_own_states(registry, named, self._device)
        models = (each for each in entries.noted(registry, named) if "state" not in each[2])
        owners = {id(parts.inner_module(live)): address for address, live, *_ in models}
        variables, about = self.variables(), value["about"]
        stable = set(about["stable"] if about["depth"] == len(self._entered) else ())
        with entries.fitting("an object"):
            decoder = Decoder(value["graph"], fetch(saved), self._device, baseline, same_code, owners)
            decoder.on_cut, decoder.cell_of = self.on_cut, registry.variables.cell_of
            for name, live in registry.tracked.items():
                decoder.match(_NAMED + name, live, Claim.ALL)
            for name, live in [*self.other_roots().items(), *(pair for pair in variables.items() if pair[0] in stable)]:
                decoder.match(name, live, Claim.THIS)
            for name, live in variables.items():
                decoder.match(name, live, Claim.NOTHING)
            decoder.apply({*decoder.unfit, *spared})
        self._bind(decoder, about, stable)
        for name, entry in named.items():
            made = decoder.made[decoder.patch.saved["roots"][_NAMED + name]]
            if type(made) is not Blank or name in registry.objects:
                made = registry.objects[name] if type(made) is Blank else made
                is_tracked = name in registry.tracked or not (entry["found"] or name in registry.found)
                registry.name(name, made if is_tracked else parts.inner_module(made), entry["born"], is_tracked)
                registry.filled |= {name} if entry["filled"] else set()
            elif made.name is not None:
                decoder.missed[name] = None
        self.look(here)
        self._load_views(named, decoder.unfit, spared)
        return self._outcome(decoder, value, same_code)

    def _bind(self, decoder: Decoder, about: dict[str, Any], stable: Container[str]) -> None:
        variables, first = self._registry.variables, self._entered[0]
        values = {key: first[key] for key in about["reset"] if key in first}
        # A function that has been renamed or moved is known by its depth.
        frames = list(variables.frames())
        today = (
            dict(zip(about["frames"], frames, strict=False))
            if about["depth"] == len(self._entered) and len(frames) == len(about["frames"])
            else {}
        )
        for key, number in decoder.patch.saved["roots"].items():
            # What the open iteration had set before this loop began, the replay has set again, by today's code.
            is_replayed = key in stable and atoms.is_atom(type(decoder.made[number]))
            frame, _, name = key.rpartition(":")
            key = f"{frame if frame in frames else today.get(frame)}:{name}"
            if not is_replayed and variables.find(key) and name not in self._registry.ignored.names:
                values[key] = decoder.noted(decoder.made[number])
        variables.bind({key: each for key, each in values.items() if type(each) is not Blank})

    def _load_views(self, named: Tracked, unfit: Container[Address], spared: Container[Address]) -> None:
        """A module's state dict has the last word. Those of other models count where the patch did not fit."""
        for address, live, note, view in entries.noted(self._registry, named):
            with entries.fitting(views.spell(address)):
                if address in spared or view is None:
                    continue
                if isinstance(live, nn.Module):
                    modules.load_clean_state(live, view)
                    modules.set_modes(live, note.get("modes", {}))
                elif isinstance(live, Optimizer):
                    if address in unfit or sharded.is_zero(live) or not entries.is_as_noted(live, note):
                        entries.load_optimizer(live, view, note)
                elif address in unfit:
                    live.load_state_dict(view)

    def _outcome(self, decoder: Decoder, value: dict[str, Any], same_code: bool) -> Outcome:
        missed = self._unexcused([*decoder.missed, *(n for n, is_data in decoder.gone.items() if is_data or same_code)])
        faults = [f"{name} changed in the loop, and could not be put back" for name in dict.fromkeys(missed)]
        faults += [f"The checkpoint lacks {name}" for name in value["about"]["lost"]]
        if (texts := decoder.made[decoder.patch.listed("secrets")].tolist()) and _digest_of(texts) != value["about"][
            "secret"
        ]:
            faults.append("The loop has kept text that held a secret, and that secret has another value now")
        now = self._constants() if same_code else {}
        other = self._unexcused([name for name, was in value["constants"].items() if now.get(name, was) != was])
        differences = [f"The code above the loop gives {name} other values than before" for name in other]
        return Outcome(faults, differences, self.hints() + ["a set has come back in another order"] * decoder.reordered)

    def hints(self) -> list[str]:
        baseline = self.baseline
        names = self._unexcused([baseline.spell(node) for node in baseline.unseen[:4]]) if baseline else []
        return [f"{name} may hold state that cannot be saved" for name in names]


def _digest_of(texts: list[str]) -> str:
    return slow_digest("a checkpoint", "", "\0".join(texts))
