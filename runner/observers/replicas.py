"""Refuses a run whose ranks are training different weights, and marks a resume that sums them in another order."""

from collections.abc import Iterable

from torch import nn

from runner.errors import RunnerError
from runner.inexact import inexact
from runner.loop.stack import Exit, Loop
from runner.observers.listener import Listener
from runner.observers.view import View
from runner.state.digest import device_digest
from runner.state.variables import local_variables

_DATA_PARALLEL = (
    "Each rank trains its own copy on a part of the data. Train through forward = run.parallel(model), and call\n"
    "  forward, not model. If you reduce the gradients yourself, start all ranks from the same weights."
)
_MICROBATCHES = (
    "Call backward() inside the loop over microbatches, and use none of its values, such as the last loss,\n"
    "  after it. Outside it, let nothing depend on the rank: no seed, no `if run.rank`."
)


class Replicas(Listener):
    """Compares every bit of the weights that train: before each save, when a top-level loop ends, and at its
    boundaries 1, 2, 4 and so on, which finds a mistake at once and costs a long run next to nothing."""

    def __init__(self, view: View) -> None:
        self._view, self._boundaries = view, 0

    def enter(self, loop: Loop, new: list[str]) -> None:
        view = self._view
        if len(loop.key) == 1:
            self._boundaries = 0
        if view.replaying and view.ranks.world_size > 2:  # A sum of two has one order.
            held = (
                *view.state.parallel,
                *view.state.registry.originals.values(),
                *local_variables(loop.frame).values(),
            )
            if _regroups_gradients(each for each in held if isinstance(each, nn.Module)):
                inexact(
                    "DDP sums its first gradients in another order than later ones, and a resume starts it anew.",
                    "Give it find_unused_parameters=True and no static_graph, as run.parallel does by default.",
                )

    def iterated(self, loop: Loop) -> None:
        if not self._view.replaying:
            self._boundaries += 1
            if self._boundaries.bit_count() == 1:
                self.compare()

    def leave(self, loop: Loop, how: Exit) -> None:
        if len(loop.key) == 1 and how is not Exit.ERROR and not self._view.saves:  # A save compares them.
            self.compare()

    def compare(self) -> None:
        ranks, place = self._view.ranks, "a comparison of the weights"
        if ranks.world_size == 1:
            return
        own = {name: (tuple(each.shape), device_digest(each)) for name, each in self._view.state.replicas().items()}
        summary = hash(tuple(own.values())) >> 2
        highest, lowest = ranks.most(place, summary, -summary)
        if highest == -lowest:
            return
        # A weight of another name or shape, as in a pipeline's next stage, is no copy of this one.
        checksums: dict[tuple[str, tuple[int, ...]], set[int]] = {}
        for weights in ranks.gather(place, own):
            for name, (shape, checksum) in weights.items():
                checksums.setdefault((name, shape), set()).add(checksum)
        if parted := [name for (name, _), found in checksums.items() if len(found) > 1]:
            raise self._refusal(parted)

    def _refusal(self, names: list[str]) -> RunnerError:
        roots = ", ".join(dict.fromkeys(repr(name.partition(".")[0].partition("[")[0]) for name in names))
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        cause = f"The ranks' weights differ at step {self._view.loops.step}: {names[0]}{more}."
        if self._view.stepping.used:
            return RunnerError(f"{cause} Microbatches need the same on all.\n  {_MICROBATCHES}")
        return RunnerError(
            f"{cause}\n  {_DATA_PARALLEL}\n"
            "  If you reset the weights after the first loop began, the ranks drew apart: load a copy made before it.\n"
            f"  If they are meant to differ, as in local SGD or a model that you shard by hand: run.per_rank({roots})"
        )


def _regroups_gradients(models: Iterable[nn.Module]) -> bool:
    wrappers = (m for model in models for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    return any(each.static_graph or not each.find_unused_parameters for each in wrappers)
