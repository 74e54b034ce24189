"""Puts a patch into today's objects, and makes the new ones. No class or function that it names is called."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from runner.state.graph import opaque, parts
from runner.state.graph.array_filling import ArrayFiller
from runner.state.graph.arrays import ArrayReader
from runner.state.graph.baseline import Baseline, Differences
from runner.state.graph.filling import Filler
from runner.state.graph.kinds import ATTRIBUTES, ITEMS, MEMBERS, PAIRS
from runner.state.graph.making import Maker
from runner.state.graph.matching import Claim
from runner.state.graph.patch import Blank, Patch
from runner.state.graph.values import Values


class Decoder(Values):
    def __init__(
        self,
        saved: dict[str, Any],
        fetch: Callable[[Any], torch.Tensor],
        device: torch.device,
        baseline: Baseline | None = None,
        same_code: bool = True,
        owners: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__(Patch(saved, baseline or Baseline({})), same_code, owners or {})
        self.reordered = False
        """Whether a set has come back in another order."""
        self.on_cut: Callable[[str], None] = lambda name: None
        self.cell_of: Callable[[str], Any] = lambda name: None
        self._fetch, self._device = fetch, device

    def match(self, name: str, live: Any, claim: Claim) -> None:
        """Tells what a root holds now."""
        if name in self.patch.saved["roots"] and not self.ready[number := self.patch.saved["roots"][name]]:
            self.matching.root(number, live, claim)

    def root(self, name: str) -> Any:
        """After `apply`. A `Blank` for one that is not there."""
        return self.noted(self.made[self.patch.saved["roots"][name]])

    def apply(self, skipped: Collection[Any] = ()) -> None:
        """Of what lies under the owners `skipped`, only arrays are written."""
        self.skipped, patch = skipped, self.patch
        maker, filler = Maker(self, self._device, unpack), Filler(self)
        with parts.no_collection():
            replayed = patch.baseline.differences()
            self.match_below_places()
            maker.make_empty(self.cell_of)
            ArrayFiller(self, self.on_cut).fill(ArrayReader(patch.saved["arrays"], self._device, self._fetch))
            maker.make_fixed(hashing=False)
            if not self.ready.all():  # A member of a frozenset needs its attributes for its hash.
                filler.fill_columns([ATTRIBUTES])
                maker.make_fixed(hashing=True)
            if not self.ready.all():
                raise ValueError("it refers to values that it does not hold")
            for number, name in patch.recast.items():
                maker.recast(number, name)
            self._fill(filler, replayed)
        self.reordered = filler.reordered
        for number, saved, name in patch.saved.get("marks", ()):
            if saved is not None and not self.blank[number] and opaque.opaque_digest(self.made[number]) != saved:
                self.missed[name] = None

    def _fill(self, filler: Filler, replayed: Differences) -> None:
        """What the way to the checkpoint has changed, and the patch does not name, goes back to the baseline."""
        baseline, homed = self.patch.baseline, self.homed
        whole = {id(live) for number, live in homed.items() if self.is_whole(number)}
        edits = [each for each in self.patch.edits if each.number in homed and not self.is_whole(each.number)]
        edits = [each for each in edits if not self.is_skipped(each.number)]
        done = {(id(homed[edit.number]), edit.section) for edit in edits}
        for sections in ([ATTRIBUTES, ITEMS], [PAIRS, MEMBERS]):  # Keys are hashed once they are whole.
            for node, section in ((node, s) for node, own in replayed.edited.items() for s in own if s in sections):
                if id(live := baseline.object(node)) not in whole and (id(live), section) not in done:
                    filler.edit(live, section)
            filler.fill_columns(sections)
            for edit in (edit for edit in edits if edit.section in sections):
                filler.edit(homed[edit.number], edit.section, edit)
        for node in (node for node in replayed.rewritten if id(baseline.object(node)) not in whole):
            baseline.revert(node)


def unpack(packed: dict[str, Any], device: torch.device) -> Any:
    decoder = Decoder(packed["patch"], packed["tensors"].__getitem__, device)
    decoder.apply()
    value = decoder.root("value")
    if decoder.missed:
        raise TypeError(
            f"it holds {next(iter(decoder.missed))}, which the code above the loop does not define or import"
        )
    return None if type(value) is Blank else value
