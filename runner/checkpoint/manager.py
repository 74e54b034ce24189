"""The `checkpoints/` folder: finding where to resume, saving, the best files, and pruning.

The rename of `step-<n>.pt` is the one commit point. That file lists the best files that stood when it
was saved and the checkpoints on the way to it. They are kept for as long as it is among the newest.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import TypeVar

from runner.checkpoint.catalog import Catalog, Entry, read_lasting, saved_steps, step_file, with_shards
from runner.checkpoint.contents import Checkpoint, CheckpointMeta, Score
from runner.checkpoint.draft import Draft, Hooks
from runner.checkpoint.files import CheckpointFiles
from runner.checkpoint.policy import Checkpoints, anchors, kept
from runner.checkpoint.shards import Opened, ShardWriting, check_shards, open_shards, shard_names
from runner.checkpoint.storage import Storage
from runner.checkpoint.writer import Writer
from runner.directory.names import BEST, LATEST, UNFINISHED, is_checkpoint, listing, step_of
from runner.directory.ownership import Ownership
from runner.directory.store import RunStore
from runner.errors import DamagedError, RunnerError, SaveError, suggest
from runner.files import exists, is_passing, patiently
from runner.inexact import inexact
from runner.position import Way
from runner.process.carrying import carry
from runner.process.ranks import Ranks
from runner.spelling import KEY

log = logging.getLogger("runner")
T = TypeVar("T")


def _from_storage(read: Callable[[Path], T], path: Path) -> T:
    def attempt(path: Path) -> T:
        try:
            return read(path)
        except DamagedError as error:  # A user's storage may call every failure damage.
            cause = error.__cause__ or error.__context__
            raise cause if cause and is_passing(cause) else error from None

    return patiently(attempt, path)


def _nothing() -> None:
    pass


class Manager:
    def __init__(
        self, folder: Path, policy: Checkpoints, storage: Storage, writes: bool, ownership: Ownership, ranks: Ranks
    ) -> None:
        self.folder = folder
        self.best: list[Score] = []
        """The top scores, best first."""
        self.cost = 0.0
        """Seconds that the last save took, in the loop and behind it."""
        self.catalog: Catalog = {}
        self.writer = Writer(folder, ownership)
        self._policy, self._storage, self._writes, self._ownership = policy, storage, writes, ownership
        self._ranks, self._files = ranks, CheckpointFiles(RunStore(folder.parent), storage)
        self._went_back = self._owes_lasting = False
        self._again: tuple[str, Callable[[], None]] | None = None
        """The file that was written last, and how to write it once more."""
        self._damaged: list[Path] = []
        self._newest_best, self._sharded = "", False
        self._remade: list[Path] | None = []
        """The best files that a replay has written. None once the folder has been rewound."""

    def find(
        self, usable: Callable[[CheckpointMeta], bool], needs_best: bool = True, passes_later: bool = False
    ) -> Checkpoint | None:
        """The newest sound checkpoint that is `usable`, or None when the run must start from 0.

        With `passes_later`, newer ones are sound too, and stay until the run has come as far.
        """
        lame: Checkpoint | None = None
        passed: list[int] = []
        for step in saved_steps(self.folder):
            checkpoint = self.read_step(step)
            if checkpoint is None or not usable(checkpoint.meta):
                continue
            best = checkpoint.meta.best[:1]
            if not needs_best or not best or not best[0]["file"] or self._is_sound(self.folder / best[0]["file"]):
                self._went_back = passes_later or bool(passed)
                return checkpoint
            lame, passed = lame or checkpoint, [*passed, step]  # An earlier step makes the lost best file again.
        if lame is not None:
            lost = lame.meta.best.pop(0)
            inexact(
                f"Its best checkpoint, of step {lost['step']}, was lost, and a later one has taken its place.",
                f"If you have a copy of {lost['file']}, give it to {KEY}init_from= or torch.load.",
            )
            return lame
        if self._damaged:
            raise RunnerError(
                f"{self.folder} holds no sound checkpoint to resume from: "
                f"{', '.join(path.name for path in self._damaged)} cannot be loaded.\n"
                f"  Put back a copy, or start again with {KEY}overwrite=true."
            )
        return None

    def choose(self, wanted: str) -> Checkpoint:
        """For an evaluation: the checkpoint of a step, or else the newest, with the best on disk now."""
        steps = saved_steps(self.folder)
        if wanted.isdigit() and int(wanted) not in steps:
            raise RunnerError(
                f"{self.folder} has no step {wanted}. {suggest(wanted, ['best', 'latest', *map(str, steps)])}"
            )
        if wanted.isdigit():
            checkpoint: Checkpoint | None = self.read(step_file(self.folder, int(wanted)))
        else:  # A loop that only scores may be working on the best weights.
            checkpoint = self.find(lambda saved: saved.trains, False) or self.find(lambda _: True, False)
        if checkpoint is None or not checkpoint.meta.position:
            raise RunnerError(f"{self.folder} holds no checkpoint of a loop, so there is nothing to evaluate.")
        if wanted == "best" and (self.folder / BEST).exists():
            checkpoint.meta.best = [Score(score=math.nan, step=0, file=BEST)]
        elif self._damaged:
            raise RunnerError(
                f"{self._damaged[0]} is damaged.\n  To score an earlier one: --checkpoint {checkpoint.meta.step}"
            )
        return checkpoint

    def read(self, path: Path) -> Checkpoint:
        self._end_if_lost()  # The file would be another run's.
        checkpoint = Checkpoint.of(_from_storage(self._storage.read, path), path)
        if index := checkpoint.meta.shards:
            self._sharded = True
            check_shards(self.folder, index, self._ranks)
        return checkpoint

    def share(self, name: str) -> None:
        """On all ranks, before they read a checkpoint that this process may have written."""
        if self._ranks.apart:
            files = with_shards(self.folder / name) if self._ranks.rank == 0 else {}
            carry(self._ranks, files, set(self._ranks.apart.values()), self.folder)

    def shards_of(self, checkpoint: Checkpoint) -> Opened | None:
        return open_shards(self.folder, index) if (index := checkpoint.meta.shards) else None

    @functools.cached_property
    def _shards(self) -> ShardWriting:
        return ShardWriting(self._ranks)

    def read_step(self, step: int) -> Checkpoint | None:
        """None for one that is gone or damaged, or that is a copy of another step."""
        path = step_file(self.folder, step)
        try:
            checkpoint = self.read(path) if path not in self._damaged and exists(path) else None
        except DamagedError as error:
            self._note_damage(path, error)
            return None
        return checkpoint if checkpoint and checkpoint.meta.step == step else None

    def _is_sound(self, path: Path) -> bool:
        if path not in self._damaged:
            try:
                is_plain = not self._sharded and self._files.is_ours(path.name)
                _from_storage(self._storage.check, path) if is_plain else self.read(path)
            except DamagedError as error:
                self._note_damage(path, error)
        return path not in self._damaged

    def _note_damage(self, path: Path, error: DamagedError) -> None:
        log.warning("%s. Looking for an earlier checkpoint.", error if exists(path) else f"{path} is missing")
        self._damaged.append(path)

    def rewind(self, saved: CheckpointMeta | None) -> None:
        """Makes the folder what it was when `saved` was written, or empty. A sound later step stays for now."""
        step, self._remade = saved.step if saved else -1, None
        self.catalog = dict(saved.catalog) if saved else {}
        if not self._writes:
            return
        self.writer.wait()
        self._ownership.check()
        for path in self._damaged:
            self._files.set_damaged_aside(path.name)
        self._damaged, steps = [], saved_steps(self.folder)
        self.catalog = {other: entry for other, entry in self.catalog.items() if other in steps}
        latest, named = step_file(self.folder, step).name if saved else None, self._best_files()
        named += [n for other, each in self.catalog.items() for n in (step_file(self.folder, other).name, *each.best)]
        self._files.adopt([latest, *self._best_files()[:1]] if latest else [], named)
        self.flush()
        if self._went_back:
            later = (name for name in listing(self.folder) if is_checkpoint(name) and step_of(name) > step)
            self._files.leave_ahead(later, for_good=False)
        with contextlib.suppress(DamagedError):
            lasting = (names for other, names in read_lasting(self.folder).items() if other > step)
            self._files.leave_ahead((n for names in lasting for n in names if step_of(n) > step), for_good=True)
        self._files.link(LATEST, latest)
        self._files.delete_unfinished()
        self._prune()

    @property
    def best_file(self) -> str | None:
        return self.best[0]["file"] if self.best else None

    def rank(self, score: float, step: int, serial: int, keep: bool) -> str | None:
        """Enters a score among the best, and returns the file to write for it. A tie keeps the earlier."""
        if math.isnan(score) or score == (math.inf if self._policy.mode == "min" else -math.inf):
            return None
        name = f"best-{step}-{serial}.pt" if keep and self._policy.keep_best else None
        entry = Score(score=score, step=step, file=name)
        ranked = sorted([*self.best, entry], key=lambda e: e["score"], reverse=self._policy.mode == "max")
        ranked = ranked[: max(self._policy.keep_best, 1)]
        if not any(other is entry for other in ranked):
            return None
        self.writer.wait()  # The writer reads the list.
        self.best = ranked
        return name

    def _prepared(self, path: Path, draft: Draft) -> Draft:
        if draft.own is not None:
            draft.checkpoint.meta.shards = self._shards.index(path, draft.tensors or {})
        return draft

    def _commit(
        self, path: Path, draft: Draft, after: Callable[[], None] = _nothing, before: Callable[[], None] = _nothing
    ) -> None:
        """In the writer's thread. With shards, on all ranks, which then fail or succeed together."""
        index = draft.checkpoint.meta.shards

        def announce() -> None:
            if self._writes:
                self._ownership.check()
                self.folder.mkdir(exist_ok=True)
                self._files.begin(path.name, shard_names(index))

        def write() -> None:
            self._ownership.check()
            self._storage.write(path, draft.checkpoint.payload())
            self._ownership.check()
            self._files.written(path.name, shard_names(index))

        def again() -> None:
            announce()
            write()

        def begin() -> None:
            self._ownership.check()
            before()
            if index and draft.own is not None:
                self._shards.write(self.folder, index, draft.own)

        def end() -> None:
            if self._writes:
                write()
                self._again = path.name, again
                after()

        def deliver() -> None:
            if index:
                self._shards.deliver(self.folder, index)

        for action in (announce, begin, *[deliver] * bool(self._ranks.apart), end):
            self._shards.together(action) if index else action()

    def save_best(self, name: str, capture: Callable[[], Draft]) -> None:
        """A replay writes only a file that has been pruned since, which `load_best` may need on the way."""
        path, replaying = self.folder / name, self._remade is not None

        def after() -> None:
            if not replaying:
                self._prune()

        if self._remade is not None:
            is_there = self._writes and path.exists() and path not in self._damaged
            if self._ranks.most("a best checkpoint", is_there)[0]:
                return
            self._remade += [path] * self._writes
            self._damaged = [other for other in self._damaged if other != path]
        draft = capture()
        if not self._writes and draft.own is None:
            return
        if not self._retry_best():
            raise self.writer.failure("a best checkpoint")
        self._newest_best, self._again = name, None
        if not self.writer.insist(lambda staged: self._commit(path, staged, after), self._prepared(path, draft)):
            raise self.writer.failure("the best checkpoint")

    def save(self, draft: Draft, way: Way, lasting: bool, hooks: Hooks) -> None:
        """Writes a step in the background."""
        self._owes_lasting = lasting = lasting or self._owes_lasting
        if not self._retry_best():
            return  # This step would name a best file that does not exist.
        self._mend(last=False)
        self._again = None
        if self.catalog and self._writes and self._files.was_written_over(f"step-{max(self.catalog)}.pt"):
            del self.catalog[max(self.catalog)]
        began, step, position = time.monotonic(), draft.checkpoint.meta.step, draft.checkpoint.meta.position
        path, best, best_files = step_file(self.folder, step), self.best, self._best_files()

        def write(draft: Draft) -> None:
            found = (
                [draft.nonfinite()] if draft.own is None else self._shards.behind.gather("a write", draft.nonfinite())
            )
            nonfinite = hooks.nonfinite(next(filter(None, found), None))
            if not hooks.admits():
                return
            lasts = lasting or (step in self.catalog and self.catalog[step].lasting)
            catalog = self.catalog | {step: Entry(position, best_files, [], lasts)}
            catalog[step].anchors.extend(anchors(catalog, way))
            catalog = kept(catalog, self._policy.keep_last)
            meta = draft.checkpoint.meta
            meta.best, meta.catalog, meta.nonfinite = best, catalog, nonfinite

            def after() -> None:
                self.catalog, self._owes_lasting = catalog, False
                hooks.after()
                self._files.link(LATEST, path.name)
                self._prune()

            self._commit(path, draft, after, hooks.before)
            self.cost = time.monotonic() - began

        instead = "The next checkpoint that can be written is kept for good in its place."
        self.writer.write(write, self._prepared(path, draft), *[instead] * lasting)

    def keep_newest(self) -> int | None:
        """Keeps the newest checkpoint for good, and gives its step. Not while another thread writes."""
        if not self._writes or not self.catalog:
            return None
        step = max(self.catalog)
        self.catalog[step] = self.catalog[step]._replace(lasting=True)
        return step

    def save_unfinished(self, checkpoint: Checkpoint) -> None:
        """A state that no run may go on from."""
        self.flush()
        self._again = None
        self.writer.write(lambda staged: self._commit(self.folder / UNFINISHED, staged), Draft(checkpoint))

    def flush(self, last: bool = False) -> None:
        """Returns once the best state is on disk, and at the `last` call the newest too."""
        if not self._retry_best():
            raise self.writer.failure("the best checkpoint")
        self._mend(last)

    def finish(self, scoring: Container[int], resumable: bool) -> None:
        """Drops what only a resume would have needed, and all that lies in the top-level loops `scoring`."""
        self.flush()
        if not self._writes or not self.catalog:
            return
        trained = {step: e for step, e in self.catalog.items() if not e.position or e.position[0] not in scoring}
        catalog = kept(trained or self.catalog, self._policy.keep_last, resumable)
        last = catalog[max(catalog)].position[:1]
        unneeded = (
            [] if resumable else [s for s, entry in catalog.items() if entry.position[:1] == last and not entry.lasting]
        )
        self.catalog = catalog | {step: catalog[step]._replace(best=[]) for step in unneeded if step != max(catalog)}
        self._ownership.check()
        self._files.link(LATEST, step_file(self.folder, max(catalog)).name)
        self._prune()

    def close(self) -> None:
        self.writer.wait()
        if self._remade and not self._ownership.loss():  # The replay did not arrive, and leaves the folder as it was.
            self._files.delete(path.name for path in self._remade)

    def _end_if_lost(self) -> None:
        if loss := self._ownership.loss():
            raise loss

    def _retry_best(self) -> bool:
        self._end_if_lost()
        return self.writer.settle(still_wanted=self._newest_best in self._best_files())

    def _best_files(self) -> list[str]:
        return [entry["file"] for entry in self.best if entry["file"]]

    def _mend(self, last: bool) -> None:
        """For a checkpoint that something has written over, as root can through a link."""
        again = self._again if self.writer.has_copy else None
        newest = max(self.catalog, default=None)
        names = self._best_files()[:1] + ([] if newest is None else [step_file(self.folder, newest).name])
        for name in filter(self._files.was_written_over, names if self._writes and self._remade is None else ()):
            is_needed = last or name in self._best_files()
            if again and again[0] == name and (is_needed or self.catalog[step_of(name)].lasting):
                again[1]()
            elif is_needed:
                raise SaveError(
                    f"Something has written over the checkpoint {self.folder / name}, perhaps through {BEST} or "
                    f"{LATEST}.\n  Those names are the runner's. Save your own files under others, and repeat the "
                    f"command with {KEY}code=current."
                )

    def _prune(self) -> None:
        self._ownership.check()
        self._files.link(BEST, self.best_file)
        self._files.prune(self.catalog, self._best_files())
