"""Puts a checkpoint's state back into today's objects and variables, and says what could not be."""

import re
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.inexact import inexact
from runner.position import Position
from runner.state import constants, entries, late_modules, liveness, modules, sharded, views
from runner.state.changes import LATE, NAMED, Changes, digest_of_secrets
from runner.state.digest import digest
from runner.state.entries import PATCH, Tracked
from runner.state.graph import atoms
from runner.state.graph.decoding import Decoder
from runner.state.graph.kinds import inner_module
from runner.state.graph.matching import Claim
from runner.state.graph.patch import Blank
from runner.state.registry import Registry
from runner.state.shown import fetch
from runner.state.views import Address


@dataclass
class Outcome:
    """What a restore could not do, each as a sentence."""

    faults: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    """What other hardware or libraries may explain."""
    hints: list[str] = field(default_factory=list)
    """What may explain a difference, if one shows."""


class Restoring:
    def __init__(self, changes: Changes, registry: Registry, device: torch.device) -> None:
        self._changes, self._registry, self._device = changes, registry, device

    def restore(self, saved: Tracked, here: Position, same_code: bool, spared: Collection[Address] = ()) -> Outcome:
        """What stands at the addresses `spared` is left alone."""
        registry, baseline, value = self._registry, self._changes.baseline, saved[PATCH]["value"]
        assert baseline is not None
        named = {name: entry for name, entry in saved.items() if name != PATCH}
        entries.load_own_states(registry, named, self._device)
        models = (each for each in entries.noted(registry, named) if "state" not in each[2])
        owners = {id(inner_module(live)): address for address, live, *_ in models}
        variables, about = self._changes.variables(), value["about"]
        stable = set(about["stable"] if about["depth"] == len(self._changes.entered) else ())
        late = late_modules.import_again(about["late"] if same_code else (), baseline)
        with entries.fitting("an object"):
            decoder = Decoder(value["graph"], fetch(saved), self._device, baseline, same_code, owners)
            decoder.on_cut, decoder.cell_of = self._changes.on_cut, registry.variables.cell_of
            for name, live in registry.tracked.items():
                decoder.match(NAMED + name, live, Claim.ALL)
            kept = {key: each for key, each in variables.items() if key in stable}
            for name, live in (self._changes.other_roots() | kept).items():
                decoder.match(name, live, Claim.THIS)
            for name, live in variables.items():
                decoder.match(name, live, Claim.NOTHING)
            for name, own in late_modules.variables(self._changes.modules_before, baseline).items():
                decoder.match(LATE + name, own, Claim.ALL)
            decoder.apply({*decoder.unfit, *spared})
        for name in about["late"] if same_code else ():
            if name in late:
                vars(late[name]).update(decoder.root(LATE + name))
            else:
                decoder.missed[name] = None
        if self._changes.caches:
            self._changes.caches.restore(decoder)
        homeless = self._bind(decoder, about, stable, same_code)
        if not same_code and registry.variables.names() - set(about["names"]):  # One may have another name now.
            for name in [*homeless, *(name for name, is_data in decoder.gone.items() if not is_data)][:1]:
                inexact(f"{name} had changed in the loop, and today's code has nothing of that name to give it to.")
        self._name(decoder, named)
        self._changes.look(here)
        self._load_views(named, decoder.unfit, spared)
        return self._outcome(decoder, value, same_code)

    def _name(self, decoder: Decoder, named: Tracked) -> None:
        """The loop may have put another object under a name."""
        registry = self._registry
        for name, entry in named.items():
            made = decoder.made[decoder.patch.saved["roots"][NAMED + name]]
            if type(made) is not Blank or name in registry.objects:
                made = registry.objects[name] if type(made) is Blank else made
                is_tracked = name in registry.tracked or not (entry["found"] or name in registry.found)
                registry.name(name, made if is_tracked else inner_module(made), entry["born"], is_tracked)
                registry.filled |= {name} if entry["filled"] else set()
            elif made.name is not None:
                decoder.missed[name] = None

    def _bind(self, decoder: Decoder, about: dict[str, Any], stable: Container[str], same_code: bool) -> list[str]:
        """Gives the saved variables that no open function has."""
        variables, first, homeless = self._registry.variables, self._changes.entered[0], []
        values = {key: first[key] for key in about["reset"] if key in first}
        # A function that has been renamed or moved is known by its depth.
        frames = list(variables.frames())
        today = (
            dict(zip(about["frames"], frames, strict=False))
            if about["depth"] == len(self._changes.entered) and len(frames) == len(about["frames"])
            else {}
        )
        for key, number in decoder.patch.saved["roots"].items():
            # What the open iteration had set before this loop began, the replay has set again, by today's code.
            is_replayed = key in stable and atoms.is_atom(type(decoder.made[number]))
            frame, _, name = key.rpartition(":")
            if frame not in about["frames"] or is_replayed or name in self._registry.ignored.names:
                continue
            namesakes = [each for each in first if each.endswith(f":{name}") and not same_code]
            key = f"{frame if frame in frames else today.get(frame)}:{name}"
            key = namesakes[0] if not variables.find(key) and len(namesakes) == 1 else key
            if variables.find(key):
                values[key] = decoder.noted(decoder.made[number])
            else:
                homeless.append(name)
        variables.bind({key: each for key, each in values.items() if type(each) is not Blank})
        return homeless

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
        gone = [name for name, is_data in decoder.gone.items() if is_data or same_code]
        missed = self._changes.unexcused([*decoder.missed, *gone])
        faults = [f"{name} changed in the loop, and could not be put back" for name in dict.fromkeys(missed)]
        faults += [f"The checkpoint lacks {name}" for name in value["about"]["lost"]]
        for key, was in value["about"].get("rounds", {}).items() if same_code else ():
            if (now := self._changes.rounds.get(key, was)) != was:
                faults.append(
                    f"{key.rpartition(':')[2]} was {was} in this round of the loop around the run's, and is {now} now. "
                    "Take out any code that resumes by itself"
                )
        texts = decoder.made[decoder.patch.listed("secrets")].tolist()
        if texts and digest_of_secrets(texts) != value["about"]["secret"]:
            faults.append("The loop has kept text that held a secret, and that secret has another value now")
        other = self._other_constants(value["constants"]) if same_code else []
        differences = [f"The code above the loop gives {name} other values than before" for name in other]
        hints = self._changes.hints() + ["a set has come back in another order"] * decoder.reordered
        return Outcome(faults, differences, hints)

    def _other_constants(self, saved: constants.Digests) -> list[str]:
        """What `empty` gives differs by chance. Whether such an array was only a buffer shows by the run's end."""
        changes, baseline = self._changes, self._changes.baseline
        if baseline is None or not (other := constants.differing(baseline, saved)):
            return []
        frames = (each.f_code for each in self._registry.variables.frames().values())
        empty = set[str]().union(*map(liveness.left_empty, [*frames, *baseline.codes()]))
        names = changes.unexcused(other)
        buffers = (name for name in names if not empty.isdisjoint(re.findall(r"\w+", name)))
        changes.unwritten |= {name: (other[name], digest(other[name])) for name in buffers}
        return [name for name in names if name not in changes.unwritten]
