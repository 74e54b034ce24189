"""The `checkpoints/` folder: finding where to resume, saving, the best files, and pruning.

The rename of `step-<n>.pt` is the one commit point. That file lists the best files that stood when it
was saved and the checkpoints on the way to it. They are kept for as long as it is among the newest.
"""

import functools
import logging
import math
import os
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeVar

from runner.checkpoint import layout
from runner.checkpoint.catalog import Catalog, Entry, saved_steps, step_file, write_lasting
from runner.checkpoint.draft import Draft, Hooks
from runner.checkpoint.policy import Checkpoints, anchors, kept
from runner.checkpoint.shards import Opened, ShardWriting, check_shards, open_shards, remove_replaced
from runner.checkpoint.storage import Payload, Storage
from runner.checkpoint.writer import Writer
from runner.directory.hold import Hold
from runner.directory.names import BEST, BEST_FILE, DAMAGED, LATEST, SHARDS, UNFINISHED, listing
from runner.directory.record import check_format
from runner.errors import DamagedError, RunnerError, suggest
from runner.files import PARTIAL, exists, is_passing, patiently, point, remove
from runner.position import Way
from runner.process.ranks import Ranks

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
        self, folder: Path, policy: Checkpoints, storage: Storage, writes: bool, hold: Hold, ranks: Ranks
    ) -> None:
        self.folder = folder
        self.best: list[dict[str, Any]] = []
        """The top scores, best first: `score`, `step` and `file`."""
        self.cost = 0.0
        """Seconds that the last save took, in the loop and behind it."""
        self.catalog: Catalog = {}
        self.writer = Writer(folder, hold)
        self._policy, self._storage, self._writes, self._hold = policy, storage, writes, hold
        self._ranks = ranks
        self._damaged: list[Path] = []
        self._newest_best, self._sharded = "", False
        self._remade: list[Path] | None = []
        """The best files that a replay has written. None once the folder has been rewound."""

    def find(self, usable: Callable[[dict[str, Any]], bool]) -> Payload | None:
        """The newest sound checkpoint that is `usable`, or None when the run must start from 0."""
        lame: Payload | None = None
        for step in saved_steps(self.folder):
            payload = self.read_step(step)
            if payload is None or not usable(payload["_runner"]):
                continue
            best = payload["_runner"]["best"][:1]
            if not best or not best[0]["file"] or self._is_sound(self.folder / best[0]["file"]):
                return payload
            lame = lame or payload  # An earlier step makes the lost best file again.
        if lame is not None:
            log.warning("The best checkpoint is lost. The best from here on takes its place.")
            del lame["_runner"]["best"][0]
            return lame
        if self._damaged:
            raise RunnerError(
                f"{self.folder} holds no sound checkpoint to resume from: "
                f"{', '.join(path.name for path in self._damaged)} cannot be loaded.\n"
                "  Put back a copy, or start again with overwrite=true."
            )
        return None

    def choose(self, wanted: str) -> Payload:
        """For an evaluation: the checkpoint of a step, or else the newest, with the best on disk now."""
        steps = saved_steps(self.folder)
        if wanted.isdigit() and int(wanted) not in steps:
            raise RunnerError(
                f"{self.folder} has no step {wanted}. {suggest(wanted, ['best', 'latest', *map(str, steps)])}"
            )
        if wanted.isdigit():
            payload: Payload | None = self.read(step_file(self.folder, int(wanted)))
        else:  # A loop that only scores may be working on the best weights.
            payload = self.find(lambda saved: saved["trains"]) or self.find(lambda _: True)
        if payload is None or not payload["_runner"]["position"]:
            raise RunnerError(f"{self.folder} holds no checkpoint of a loop, so there is nothing to evaluate.")
        if wanted == "best" and (self.folder / BEST).exists():
            payload["_runner"]["best"] = [{"file": BEST}]
        return payload

    def read(self, path: Path) -> Payload:
        self._end_if_lost()  # The file would be another run's.
        payload = _from_storage(self._storage.read, path)
        if not isinstance(payload, dict) or not isinstance(payload.get("_runner"), dict):
            raise DamagedError(f"{path} is damaged (it is not a checkpoint of the runner)")
        check_format(payload["_runner"].get("format"), path)
        layout.upgrade(payload)
        if index := payload["_runner"].get("shards"):
            self._sharded = True
            check_shards(self.folder, index, self._ranks)
        return payload

    def shards_of(self, payload: Payload) -> Opened | None:
        return open_shards(self.folder, index) if (index := payload["_runner"].get("shards")) else None

    @functools.cached_property
    def _shards(self) -> ShardWriting:
        return ShardWriting(self._ranks)

    def read_step(self, step: int) -> Payload | None:
        """None for one that is gone or damaged."""
        path = step_file(self.folder, step)
        try:
            return self.read(path) if path not in self._damaged and exists(path) else None
        except DamagedError as error:
            self._note_damage(path, error)
        return None

    def _is_sound(self, path: Path) -> bool:
        if path not in self._damaged:
            try:
                self.read(path) if self._sharded else _from_storage(self._storage.check, path)
            except DamagedError as error:
                self._note_damage(path, error)
        return path not in self._damaged

    def _note_damage(self, path: Path, error: DamagedError) -> None:
        log.warning("%s. Looking for an earlier checkpoint.", error)
        self._damaged.append(path)

    def rewind(self, saved: dict[str, Any] | None) -> None:
        """Makes the folder what it was when `saved` was written, or empty."""
        step, self._remade = saved["step"] if saved else -1, None
        self.catalog = {other: Entry(*entry) for other, entry in saved["catalog"].items()} if saved else {}
        if not self._writes:
            return
        self.flush()
        for path in self._damaged:
            if path.exists():
                remove(path.with_name(path.name + DAMAGED))
                os.replace(path, path.with_name(path.name + DAMAGED))
                log.warning("%s is set aside as %s", path, path.name + DAMAGED)
        self._damaged = []
        self._link(LATEST, step_file(self.folder, step).name if saved else None)
        self._link(BEST, self.best[0]["file"] if self.best else None)
        for name in (name for name in listing(self.folder) if name.endswith(PARTIAL)):
            remove(self.folder / name)
        steps = saved_steps(self.folder)
        self.catalog = {other: entry for other, entry in self.catalog.items() if other in steps}
        self._prune()

    def rank(self, score: float, step: int, serial: int, keep: bool) -> str | None:
        """Enters a score among the best, and returns the file to write for it. A tie keeps the earlier."""
        if math.isnan(score):
            return None
        name = f"best-{step}-{serial}.pt" if keep and self._policy.keep_best else None
        entry = {"score": score, "step": step, "file": name}
        ranked = sorted([*self.best, entry], key=lambda e: e["score"], reverse=self._policy.mode == "max")
        ranked = ranked[: max(self._policy.keep_best, 1)]
        if not any(other is entry for other in ranked):
            return None
        self.writer.wait()  # The writer reads the list.
        self.best = ranked
        return name

    def _prepared(self, path: Path, draft: Draft) -> Payload:
        if draft.own is not None:
            draft.payload["_runner"]["shards"] = self._shards.index(path, draft.tensors or {})
        return {"draft": draft}

    def _commit(
        self, path: Path, draft: Draft, after: Callable[[], None] = _nothing, before: Callable[[], None] = _nothing
    ) -> None:
        """In the writer's thread. With shards, on all ranks, which then fail or succeed together."""
        index = draft.payload["_runner"].get("shards")

        def begin() -> None:
            self._hold.check()
            self.folder.mkdir(exist_ok=True)
            before()
            if index and draft.own is not None:
                self._shards.write(self.folder, index, draft.own)

        def end() -> None:
            if self._writes:
                self._hold.check()
                self._storage.write(path, draft.payload)
                self._hold.check()
                if index:
                    remove_replaced(self.folder, index)
                after()

        for action in (begin, end):
            self._shards.together(action) if index else action()

    def save_best(self, name: str, capture: Callable[[], Draft]) -> None:
        """A replay writes only a file that has been pruned since, which `load_best` may need on the way."""
        path, replaying = self.folder / name, self._remade is not None

        def after() -> None:
            if not replaying:
                self._link(BEST, self.best[0]["file"])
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
        self._newest_best = name
        if not self.writer.insist(
            lambda staged: self._commit(path, staged["draft"], after), self._prepared(path, draft)
        ):
            raise self.writer.failure("the best checkpoint")

    def save(self, draft: Draft, way: Way, lasting: bool, hooks: Hooks) -> None:
        """Writes a step in the background."""
        if not self._retry_best():
            return  # This step would name a best file that does not exist.
        began, (step, position) = time.monotonic(), (draft.payload["_runner"][key] for key in ("step", "position"))
        path, best, best_files = step_file(self.folder, step), self.best, self._best_files()

        def write(staged: Payload) -> None:
            draft: Draft = staged["draft"]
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
            listed = {other: tuple(entry) for other, entry in catalog.items()}
            draft.payload["_runner"].update(best=best, catalog=listed, nonfinite=nonfinite)

            def after() -> None:
                self.catalog = catalog
                hooks.after()
                self._link(LATEST, path.name)
                self._prune()

            self._commit(path, draft, after, hooks.before)
            self.cost = time.monotonic() - began

        self.writer.write(write, self._prepared(path, draft))

    def keep_newest(self) -> int | None:
        """Keeps the newest checkpoint for good, and gives its step. Not while another thread writes."""
        if not self._writes or not self.catalog:
            return None
        step = max(self.catalog)
        self.catalog[step] = self.catalog[step]._replace(lasting=True)
        return step

    def save_unfinished(self, payload: Payload) -> None:
        """A state that no run may go on from."""
        self.flush()
        self.writer.write(lambda staged: self._commit(self.folder / UNFINISHED, Draft(staged)), payload)

    def flush(self) -> None:
        """Returns once the best state is on disk."""
        if not self._retry_best():
            raise self.writer.failure("the best checkpoint")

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
        self._link(LATEST, step_file(self.folder, max(catalog)).name)
        self._prune()

    def close(self) -> None:
        self.writer.wait()
        for path in self._remade or ():  # The replay did not arrive, and leaves the folder as it was.
            if path.exists() and not self._hold.loss():
                self._storage.delete(path)

    def _end_if_lost(self) -> None:
        if loss := self._hold.loss():
            raise loss

    def _retry_best(self) -> bool:
        self._end_if_lost()
        return self.writer.settle(still_wanted=self._newest_best in self._best_files())

    def _best_files(self) -> list[str]:
        return [entry["file"] for entry in self.best if entry["file"]]

    def _link(self, link: str, target: str | None) -> None:
        self._hold.check()
        if target is None:
            (self.folder / link).unlink(missing_ok=True)
        elif not (self.folder / link).is_symlink() or os.readlink(self.folder / link) != target:
            point(self.folder / link, self.folder / target)

    def _prune(self) -> None:
        self._hold.check()
        write_lasting(self.folder, self.catalog)
        for step in saved_steps(self.folder):
            if step not in self.catalog:
                self._storage.delete(step_file(self.folder, step))
        needed = {*self._best_files(), *(name for entry in self.catalog.values() for name in entry.best)}
        for name in listing(self.folder):
            if BEST_FILE.fullmatch(name) and name not in needed:
                self._storage.delete(self.folder / name)
        names = set(listing(self.folder))
        for name in (name for name in names if name.endswith(SHARDS)):
            if names.isdisjoint(f"{name.removesuffix(SHARDS)}.pt{ending}" for ending in ("", DAMAGED)):
                remove(self.folder / name)
