"""The `checkpoints/` folder: finding where to resume, saving, the best files, and pruning.

The rename of `step-<n>.pt` is the one commit point. That file lists the best files that stood when it
was saved and the checkpoints on the way to it. They are kept for as long as it is among the newest.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeVar

from runner.checkpoint import layout
from runner.checkpoint.catalog import Catalog, Entry, saved_steps, step_file
from runner.checkpoint.policy import Checkpoints, anchors, kept
from runner.checkpoint.storage import Payload, Storage
from runner.checkpoint.writer import Writer
from runner.directory.hold import Hold
from runner.directory.names import BEST, BEST_FILE, DAMAGED, LATEST, UNFINISHED, listing
from runner.directory.record import check_format
from runner.errors import DamagedError, RunnerError, suggest
from runner.files import PARTIAL, exists, is_passing, patiently, point, remove
from runner.position import Way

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


class Manager:
    def __init__(self, folder: Path, policy: Checkpoints, storage: Storage, writes: bool, hold: Hold) -> None:
        self.folder = folder
        self.best: list[dict[str, Any]] = []
        """The top scores, best first: `score`, `step` and `file`."""
        self.cost = 0.0
        """Seconds that the last save took, in the loop and behind it."""
        self.catalog: Catalog = {}
        self.writer = Writer(folder, hold)
        self._policy, self._storage, self._writes, self._hold = policy, storage, writes, hold
        self._damaged: list[Path] = []
        self._newest_best = ""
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
        return payload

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
                _from_storage(self._storage.check, path)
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
        return name if self._writes else None

    def save_best(self, name: str, capture: Callable[[], Payload]) -> None:
        """A replay writes only a file that has been pruned since, which `load_best` may need on the way."""
        path, replaying = self.folder / name, self._remade is not None

        def write(payload: Payload) -> None:
            self._storage.write(path, payload)
            if not replaying:
                self._link(BEST, self.best[0]["file"])
                self._prune()

        if self._remade is not None:
            if path.exists() and path not in self._damaged:
                return
            self._remade.append(path)
            self._damaged = [other for other in self._damaged if other != path]
        if not self._retry_best():
            raise self.writer.failure("a best checkpoint")
        self._newest_best = name
        if not self.writer.insist(write, capture()):
            raise self.writer.failure("the best checkpoint")

    def save(self, payload: Payload, way: Way, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Writes a step in the background. `before` and `after` run there too, around the commit."""
        if not self._retry_best():
            return  # This step would name a best file that does not exist.
        began, saved = time.monotonic(), payload["_runner"]
        step, position = saved["step"], saved["position"]
        catalog = self.catalog | {step: Entry(position, self._best_files(), [])}
        catalog[step].anchors.extend(anchors(catalog, way))
        catalog = kept(catalog, self._policy.keep_last)
        saved.update(best=self.best, catalog={other: tuple(entry) for other, entry in catalog.items()})

        def write(payload: Payload) -> None:
            before()
            self._hold.check()
            self._storage.write(step_file(self.folder, step), payload)
            self._hold.check()
            self.catalog = catalog
            after()
            self._link(LATEST, step_file(self.folder, step).name)
            self._prune()
            self.cost = time.monotonic() - began

        self.writer.write(write, payload)

    def save_unfinished(self, payload: Payload) -> None:
        """A state that no run may go on from."""
        self.flush()
        self.writer.write(lambda staged: self._storage.write(self.folder / UNFINISHED, staged), payload)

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
        unneeded = [] if resumable else [step for step, entry in catalog.items() if entry.position[:1] == last]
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
        for step in saved_steps(self.folder):
            if step not in self.catalog:
                self._storage.delete(step_file(self.folder, step))
        needed = {*self._best_files(), *(name for entry in self.catalog.values() for name in entry.best)}
        for name in listing(self.folder):
            if BEST_FILE.fullmatch(name) and name not in needed:
                self._storage.delete(self.folder / name)
