"""The `checkpoints/` folder: what is in it, what may go, and the thread that writes it.

The rename of `step-<n>.pt` is the one commit point. That file lists the best files that stood when it
was saved, and they are kept for as long as it is, so any kept step can be resumed with its own best.
"""

import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps, step_file
from runner.checkpoint.policy import Checkpoints
from runner.checkpoint.storage import Payload, Storage
from runner.checkpoint.writer import Writer
from runner.directory.names import BEST, BEST_FILE, DAMAGED, LATEST, listing
from runner.directory.record import check_format
from runner.errors import DamagedError, RunnerError, suggest
from runner.files import PARTIAL, point, remove

log = logging.getLogger("runner")


class Manager:
    def __init__(self, folder: Path, policy: Checkpoints, storage: Storage, writes: bool) -> None:
        self.folder = folder
        self.best: list[dict[str, Any]] = []
        """The top scores, best first: `score`, `step` and `file`."""
        self.cost = 0.0
        """Seconds that the last save took, in the loop and behind it."""
        self.writer = Writer(folder)
        self._policy, self._storage, self._writes = policy, storage, writes
        self._needs: dict[int, list[str]] = {}
        self._damaged: list[Path] = []
        self._newest_best = ""

    def find(self, usable: Callable[[dict[str, Any]], bool]) -> Payload | None:
        """The newest sound checkpoint that is `usable`, or None when the run must start from 0."""
        lame: Payload | None = None
        for step in saved_steps(self.folder):
            payload = self._read(step_file(self.folder, step))
            if payload is None or not usable(payload["_runner"]):
                continue
            best = payload["_runner"]["best"][:1]
            if not best or not best[0]["file"] or self._read(self.folder / best[0]["file"]) is not None:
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
        payload = self.read(step_file(self.folder, int(wanted))) if wanted.isdigit() else self.find(lambda _: True)
        if payload is None or not payload["_runner"]["loop"]:
            raise RunnerError(f"{self.folder} holds no checkpoint of a loop, so there is nothing to evaluate.")
        if wanted == "best" and (self.folder / BEST).exists():
            payload["_runner"]["best"] = [{"file": BEST}]
        return payload

    def read(self, path: Path) -> Payload:
        payload = self._storage.read(path)
        if not isinstance(payload, dict) or not isinstance(payload.get("_runner"), dict):
            raise DamagedError(f"{path} is damaged (it is not a checkpoint of the runner)")
        check_format(payload["_runner"].get("format"), path)
        return payload

    def _read(self, path: Path) -> Payload | None:
        if path in self._damaged:
            return None
        try:
            payload: Payload = self.read(path)
        except DamagedError as error:
            log.warning("%s. Looking for an earlier checkpoint.", error)
            self._damaged.append(path)
            return None
        return payload

    def rewind(self, saved: dict[str, Any] | None) -> None:
        """Makes the folder what it was when `saved` was written, or empty."""
        step = saved["step"] if saved else -1
        if saved:
            self.best = saved["best"]
            self._needs = saved["needs"]
        if not self._writes:
            return
        for path in self._damaged:
            if path.exists():
                os.replace(path, path.with_name(path.name + DAMAGED))
                log.warning("%s is set aside as %s", path, path.name + DAMAGED)
        self._link(LATEST, step_file(self.folder, step).name if saved else None)
        self._link(BEST, self.best[0]["file"] if self.best else None)
        for later in (other for other in saved_steps(self.folder) if other > step):
            self._storage.delete(step_file(self.folder, later))
        for name in (name for name in listing(self.folder) if name.endswith(PARTIAL)):
            remove(self.folder / name)
        self._prune(self._policy.keep_last + 1)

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

    def save_best(self, name: str, payload: Payload) -> None:
        def write(payload: Payload) -> None:
            self._storage.write(self.folder / name, payload)
            self._link(BEST, self.best[0]["file"])
            self._prune(None)

        if not self._retry_best():
            raise self.writer.failure("a best checkpoint")
        self._newest_best = name
        if not self.writer.insist(write, payload):
            raise self.writer.failure("the best checkpoint")

    def save(self, payload: Payload, before: Callable[[], None], last: bool) -> None:
        """Writes a step in the background. `before` runs there too, ahead of the commit."""
        if not self._retry_best():
            return  # This step would name a best file that does not exist.
        began, saved = time.monotonic(), payload["_runner"]
        kept = saved_steps(self.folder)[: self._policy.keep_last]
        needs = {step: self._needs.get(step, []) for step in kept} | {saved["step"]: self._best_files()}
        saved.update(best=self.best, needs=needs)

        def write(payload: Payload) -> None:
            before()
            self._storage.write(step_file(self.folder, saved["step"]), payload)
            self._needs = needs
            self._link(LATEST, step_file(self.folder, saved["step"]).name)
            self._prune(self._policy.keep_last + last)  # A resume may have to run the last iteration again.
            self.cost = time.monotonic() - began

        self.writer.write(write, payload)

    def flush(self) -> None:
        """Returns once the best state is on disk."""
        if not self._retry_best():
            raise self.writer.failure("the best checkpoint")

    def finish(self) -> None:
        """Drops what only a resume would have needed."""
        self.flush()
        if self._writes:
            self._needs = {}
            self._prune(self._policy.keep_last)

    def _retry_best(self) -> bool:
        return self.writer.settle(still_wanted=self._newest_best in self._best_files())

    def _best_files(self) -> list[str]:
        return [entry["file"] for entry in self.best if entry["file"]]

    def _link(self, link: str, target: str | None) -> None:
        if target is None:
            (self.folder / link).unlink(missing_ok=True)
        else:
            point(self.folder / link, self.folder / target)

    def _prune(self, keep: int | None) -> None:
        steps = saved_steps(self.folder)
        kept = steps[:keep]
        for step in steps[len(kept) :]:
            self._storage.delete(step_file(self.folder, step))
        needed = {*self._best_files(), *(name for step in kept for name in self._needs.get(step, []))}
        for name in listing(self.folder):
            if BEST_FILE.fullmatch(name) and name not in needed:
                self._storage.delete(self.folder / name)
