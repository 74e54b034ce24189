"""Drives the experiment's function past its training, on one checkpoint. Changes nothing that the run stored."""

import logging
from collections.abc import Callable
from typing import Any

from runner.checkpoint.contents import Checkpoint, Score
from runner.checkpoint.initial import InitialWeights
from runner.checkpoint.replay import Replay
from runner.drivers.base import Driver, Setup
from runner.drivers.context import Context
from runner.errors import RunnerError
from runner.loop.stack import Exit, Loop
from runner.microbatches.stepping import summed
from runner.outputs.means import combine
from runner.outputs.media import MediaFiles
from runner.spelling import KEY
from runner.state.weights import weights_version

log = logging.getLogger("runner")


class Evaluation(Driver):
    """A top-level loop that trains runs no iteration. Above the checkpoint's own, it leaves the state that it ended
    with, and from there on the checkpoint's. A `run.enumerate` that only scores runs as usual."""

    trains = False

    def __init__(
        self, setup: Setup, context: Context, wanted: str, on_arrival: Callable[[Driver], object] = id
    ) -> None:
        """`wanted` is `best`, `latest` or a step."""
        super().__init__(setup, context, writes=False)
        self.resumed, self._on_arrival = True, on_arrival
        # Frozen parameters that a checkpoint leaves out may have come from there.
        source = context.init_from if self.options.frozen == "skip" else None
        self.initial = InitialWeights(source, optional=True, storage=setup.storage, ranks=self.ranks)
        self.artifact_folders = [setup.folder / "eval", setup.folder]
        self.metrics: dict[str, Any] = {}
        self._wanted, self._replay = wanted, Replay(self.checkpoints, self.checkpoints.choose(wanted))
        self.prepare_for(self._replay.target)
        self._arrived = self._told = False
        self._best: list[Score] = []
        self._from_training: dict[str, Any] = {}
        self._weights: object = None

    @property
    def repeating(self) -> bool:
        return not self._arrived and self.loops.phases > 0

    def enter(self, loop: Loop) -> None:
        self._enter_state(loop)
        if len(loop.key) == 1:
            self.state.frozen_parameters.enter(hints=False)
        replay, key = self._replay, loop.key
        if len(key) > 1:
            return
        trained = replay.is_open(key) or (key in replay.ended and replay.ended[key].trained)
        if loop.unit == "batch" and not trained:
            self._weights = weights_version(self.state.registry)
            return
        loop.more, self._weights = False, None
        if key < replay.position[:1]:
            if end := replay.skip_to_end(loop.position):
                self._restore(end)
            elif key in replay.ended and replay.ended[key].length:
                raise RunnerError(
                    f"The checkpoint at the end of loop {key[0] + 1} is gone, so the code below that loop would see "
                    "no training.\n"
                    f"  Put back a copy, or score the weights in a run of their own, with {KEY}init_from=."
                )
            return
        self._restore(replay.target, complete=replay.is_open(key))
        self._arrived, self.metrics = True, {}
        self.load_best()
        self._on_arrival(self)

    def _restore(self, checkpoint: Checkpoint, complete: bool = False) -> None:
        saved, tracked, registry = checkpoint.meta, self.tracked_in(checkpoint), self.state.registry
        if (
            len(saved.ranks) != self.ranks.world_size
            and not self._told
            and any(each["differences"] for each in saved.ranks)
            and self.checkpoints.shards_of(checkpoint)
        ):
            self._told = True
            log.warning(
                "The run's %d ranks each had state of their own, such as BatchNorm statistics. Rank 0's is used here,\n"
                "  so the scores may differ from the run's.",
                len(saved.ranks),
            )
        members = self.state.own_members(saved.ranks, merges=self.stepping.used, alike=self.stepping.used)
        inner = {name for name in tracked.keys() - registry.objects.keys() if len(tracked[name]["born"]) > 1}
        if complete:
            registry.check_names({name: entry for name, entry in tracked.items() if name not in inner})
        self.state.restore_for_scoring(tracked, self.is_same_code(saved), in_its_loop=not self._arrived)
        unmade = inner - registry.objects.keys() - self.agreement.ignored if complete and self._on_arrival is id else ()
        for name in (name for name in unmade if "modes" in tracked[name]["notes"].get((name,), {})):
            raise RunnerError(
                f"The module {name} is made inside the loop, which eval does not run, and it cannot be restored.\n"
                f"  Make it above the loop or, if the score does not need it, call run.ignore({name!r}). "
                f"Then add {KEY}code=current."
            )
        self.state.restore_members(members)
        self._from_training = combine(
            [(each, {}) for each in (members["means"], *summed(members.get("microbatches", {})))]
        )
        self._best = self.best_in(saved)
        self.loops.step = saved.step

    def boundary(self, loop: Loop) -> None:
        pass

    def leave(self, loop: Loop, how: Exit) -> None:
        trained = len(loop.key) == 1 and self._weights not in (None, weights_version(self.state.registry))
        self.state.changes.leave()
        if trained and how is not Exit.ERROR:
            raise RunnerError(
                "A run.enumerate after this checkpoint changes the weights, so the score would not be the\n"
                "  checkpoint's. Let the run finish, and evaluate its best or latest checkpoint."
            )

    def write_row(self, values: dict[str, Any]) -> dict[str, Any]:
        media = MediaFiles(self.artifact_folders[0], self.context.ownership)
        row = media.add(self._row(values), self.loops.step, 0, writes=self._arrived, below="eval/")
        media.flush()
        self.metrics |= dict(item for item in row.items() if item not in self._from_training.items())
        return row

    def load_best(self) -> None:
        if self._best and self._best[0]["file"] and (self._wanted == "best" or not self._arrived):
            self.restore_best(self._best[0]["file"])

    def stop(self) -> None:
        pass

    def finish(self) -> None:
        self.loops.settle(returned=True)
        if not self._arrived:
            raise self._replay.lost()
        self.log({})
