"""The run's one loop: the only place that saves and restores."""

import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from runner import frames
from runner.checkpoint import Checkpoints, file, layout
from runner.checkpoint.monitor import is_misspelt
from runner.checkpoint.store import Payload, Store
from runner.directory.names import CHECKPOINTS
from runner.errors import MisuseError, RunnerError, SaveError, suggest
from runner.loader.cursor import Loader
from runner.outputs.history import History
from runner.outputs.means import Means, combine
from runner.seeding import derive, generators, seed_everything
from runner.session import Session
from runner.state import modules, rank_differences, settings
from runner.state.encoding import pack, unpack
from runner.state.registry import NAMESPACE, Registry
from runner.watch import Watch

log = logging.getLogger("runner")


class Loop:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        device: torch.device,
        seed: int,
        policy: Checkpoints,
        history: History,
        session: Session,
    ) -> None:
        self.folder, self.device, self.policy, self.history, self.session = (folder, device, policy, history, session)
        self.registry = Registry(device)
        self.means = Means()
        self.restored_means: dict[str, Any] = {}
        self.loaders: dict[str, Loader] = {}
        self.positions: dict[str, Any] = {}
        """The saved states of loaders that this process has not made yet."""
        self.parallel: list[nn.parallel.DistributedDataParallel] = []
        self.step = 0
        """The iteration under way, which is also the number completed."""
        self.clock = -1
        """Like `step`, but apart from it above the loop."""
        self.total: int | None = None
        self.unit: str | None = None
        self._config, self._seed, self._ranks = config, seed, session.ranks
        self.store = Store(folder / CHECKPOINTS, policy, self._ranks.rank == 0 and not session.evaluate)
        self._found = self._find()
        self.resumed = self._found is not None
        self._settings: settings.Settings = {}
        self._watch: Watch | None = None
        self._ended = self._abandoned = self._capped = self._hinted = self._lacks_best = False
        self._late_error: Exception | None = None
        self._code: frames.LoopCode | None = None
        self._muted: list[dict[str, Any]] = []
        self._variables: list[str] = []

    def _find(self, before: float = math.inf) -> Payload | None:
        wanted = self.session.evaluate
        if wanted:
            return self.store.choose(wanted)

        def usable(saved: dict[str, Any]) -> bool:
            return bool(saved["loop"] and saved["step"] < before and not (saved["provisional"] and self._is_own(saved)))

        found = self.store.find(usable)
        if len(set(self._ranks.gather("the start", found and found["_runner"]["step"]))) > 1:
            raise RunnerError(f"The ranks see different checkpoints in {self.folder}. Put it on a shared filesystem.")
        if found and len(found["_runner"]["ranks"]) != self._ranks.world_size:
            count = len(found["_runner"]["ranks"])
            raise RunnerError(
                f"{self.folder} was saved by {count} rank(s), and cannot go on exactly with {self._ranks.world_size}.\n"
                f"  Run it with {count}, start a new run from its weights with init_from=PATH, or use overwrite=true."
            )
        return found

    def _is_own(self, saved: dict[str, Any]) -> bool:
        """Whether this run wrote a checkpoint, rather than its parent."""
        return bool(saved["id"] == self.session.id)

    @property
    def _saves(self) -> bool:
        return bool(self.registry.objects and self.policy.keep_last and not self.session.evaluate)

    def iterate(self, total: int, unit: str) -> Iterator[int]:
        if self.unit is not None:
            raise MisuseError(
                "A run has one loop, and this is its second, which a resume could not re-enter.\n"
                "  Join them into one loop that switches on its counter, or use a plain range() for this one."
            )
        self.total, self.unit = total, unit
        return self._iterations(total)

    def _iterations(self, total: int) -> Iterator[int]:
        session, ranks, store, due = self.session, self._ranks, self.store, self.policy.due
        signals, observer, alone = session.signals, session.observer, ranks.world_size == 1
        self._code = code = frames.LoopCode(frames.loop_frame())
        self._enter(total, code)
        saves, saved_at, second = self._saves, monotonic(), self.step + 1
        end = self.step if session.evaluate else min(total, observer.limit(self)) if observer else total
        self._capped = end < total
        if observer:
            observer.boundary(self, frames.loop_frame())
        signals.deferred = saves or not alone
        reseeds_cudnn = self.device.type == "cuda" and modules.has_rnn_dropout(self.registry.originals.values())
        changed = not self.resumed or self.step < end
        try:
            while self.step < end:
                self.clock = self.step
                if reseeds_cudnn:
                    torch.cuda.set_rng_state(torch.cuda.get_rng_state(self.device), self.device)
                yield self.step
                self.step = step = self.step + 1
                if step == end:
                    break
                stop, save = signals.number, saves and due(step, monotonic() - saved_at, store.cost)
                if not alone:
                    stop, save = ranks.most("the end of an iteration", stop, save and ranks.rank == 0)  # type: ignore[assignment]
                if stop:
                    signals.number = stop
                    self.save_now(provisional=False)
                    signals.stop(stop)
                if save:
                    self._save(provisional=False)
                    saved_at = monotonic()
                elif saves and step == second:  # The optimizer has its state by now.
                    self._check_variables()
                    store.rehearse(self.registry.capture())
                if observer:
                    observer.boundary(self, frames.loop_frame())
        except GeneratorExit:
            self._abandoned = not self._ended
            try:  # Python would only print what a closing generator raises.
                if self._abandoned and frames.left_on_purpose(frames.loop_frame()):
                    self._leave_early()
            except Exception as error:
                self._late_error = error
            raise
        # The last iteration's variables die with the process. If the code below reads them, a resume
        # has to run that iteration again, and so cannot start from the checkpoint at the end.
        self._leave(changed, provisional=code.leaks_locals())
        if observer and changed:
            observer.boundary(self, frames.loop_frame())
        if not session.evaluate and (stop := ranks.most("the end of the loop", signals.number)[0]):
            signals.stop(stop)

    def _enter(self, total: int, code: frames.LoopCode) -> None:
        self.registry.seal()
        self.registry.capture()  # What a checkpoint cannot hold should stop the run now, not at its first save.
        self._settings = settings.read_settings(self.registry)
        variables = frames.local_variables(code.frame)
        held = [name for name, value in self.registry.objects.items() if variables.get(name) is value]
        self._variables = [name for name in held if name in code.assigned and code.may_read(name)]
        found, self._found = self._found, None
        saved = found["_runner"] if found else None
        at_end = saved and saved["step"] == total and self._is_own(saved) and not self.session.evaluate
        if at_end and code.leaks_locals():
            found = self._find(before=total)  # The code below the loop has been edited to read its variables.
            saved, self.resumed = found["_runner"] if found else None, found is not None
        if found and saved:
            self._restore(found, total)
        reseed = saved is not None and saved["seed"] != self._seed
        if reseed or (saved is None and self._ranks.rank):  # Ranks build one model, and then draw apart.
            seed_everything(derive(self._seed, self._ranks.rank, self.step) % 2**63)
        self._open(saved)
        for row in () if saved else self._muted:
            self.record(row)
        if self.session.evaluate == "best":
            self.load_best()
        if self._ranks.rank == 0 and not self.session.evaluate:
            self._watch = Watch(self, variables)
            self.report()

    def _open(self, saved: dict[str, Any] | None) -> None:
        """Makes the folder what it was at a checkpoint, or at the very start."""
        if self.history.opened:
            return
        self._ranks.most("the start of the loop")
        self.session.commit()
        self.store.rewind(saved)
        info = {"name": self.session.name, "uid": self.session.uid, "config": self._config}
        self.history.open(saved and saved["history"], dir=self.folder, step=self.step, **info)

    def _restore(self, payload: Payload, total: int) -> None:
        saved, evaluate = payload["_runner"], self.session.evaluate
        share = saved["ranks"][self._ranks.rank if self._ranks.rank < len(saved["ranks"]) else 0]
        tracked = layout.tracked_in(payload)
        rank_differences.lay_over(tracked, share["differences"])
        self.registry.check_names(tracked)
        self.step = saved["step"]
        if not evaluate and (self.step > total or (self.step == total and not self._is_own(saved))):
            raise RunnerError(
                f"The checkpoint is at {self.unit} {self.step} and the loop ends at {total}, so the new settings\n"
                "  would train nothing. Make the loop longer too, or leave out resume= to train from the start."
            )
        if not evaluate and saved["unit"] != self.unit:
            raise RunnerError(
                f"The checkpoint counts {saved['unit']}s, and the loop now counts {self.unit}s.\n"
                "  Start a new run from its weights with init_from=PATH."
            )
        if evaluate or (self._is_own(saved) and saved["code"] == self.session.code):
            self.registry.restore(tracked)
        else:
            settings.NewSettings(self.registry, saved["settings"], self._settings).restore(tracked)
        if saved["monitor"] != [self.policy.monitor, self.policy.mode]:
            saved["best"] = []
        own = unpack(share["own"], self.device)
        self.means.sums, self.positions = own["means"], own["loaders"]
        self.restored_means = combine([(own["means"], {})])
        for name in self.loaders.keys() & self.positions.keys():
            self.loaders[name].load_state_dict(self.positions.pop(name))
        for model, sync in zip(self.parallel, own["broadcasts"], strict=False):
            model.require_forward_param_sync = sync
        generators.set_global_states(own["generators"], self.device)
        if self.step == total and not self.session.id:  # With no launcher, nothing compares the settings.
            log.warning("%s is at the loop's end, so nothing is trained. To start anew, use a new folder.", self.folder)
        elif not evaluate:
            log.info("Resuming at %s %d of %d", self.unit, self.step, total)

    def _check_variables(self) -> None:
        if self._code is None or not self._variables or self.session.observer:
            return
        variables = frames.local_variables(self._code.frame)
        for name in self._variables:
            if variables.get(name, self.registry.objects[name]) is not self.registry.objects[name]:
                raise MisuseError(
                    f"{name} was bound to a new object inside the loop, and the checkpoint would hold the old one.\n"
                    "  Change it in place, or make and track both above the loop, or keep a tensor in run.state."
                )

    def _save(self, provisional: bool) -> None:
        self._check_variables()
        tracked, ranks = self.registry.capture(), self._ranks
        own = {
            "generators": generators.global_states(self.device),
            "loaders": self.positions | {name: loader.state_dict() for name, loader in self.loaders.items()},
            "means": self.means.read(),
            "broadcasts": [model.require_forward_param_sync for model in self.parallel],
        }
        packed = [pack(own, "the loader's state")]
        differences: list[Any] = [{}]
        if ranks.world_size > 1:
            differences = rank_differences.differences(ranks, self.registry, tracked, self.parallel)
            packed = ranks.collect(packed[0])
        if ranks.rank:
            return
        payload = layout.assemble(
            tracked,
            id=self.session.id,
            code=self.session.code,
            seed=self._seed,
            step=self.step,
            unit=self.unit,
            loop=self.unit is not None,
            provisional=provisional,
            monitor=[self.policy.monitor, self.policy.mode],
            history=self.history.state_dict(),
            settings=self._settings,
            ranks=[{"own": one, "differences": other} for one, other in zip(packed, differences, strict=True)],
        )
        try:
            self.history.flush()
        except SaveError as error:  # The checkpoint would count rows that are not there.
            self.store.wait()
            self.store.error = error
            return
        self.store.save(payload, before=self.history.sync, last=self._ended)

    def save_now(self, provisional: bool) -> None:
        if not self._saves:
            return
        signals = self.session.signals
        signals.saving = True
        try:
            self._save(provisional)
            self.store.wait()
            if self._ranks.most("the end of a save", self.store.error is not None)[0]:
                raise self.store.failure("the last state")
            self.report()
        finally:
            signals.saving = False

    def _leave(self, changed: bool, provisional: bool) -> None:
        self._ended, self._abandoned, self.clock = True, False, self.step
        self._ranks.most("the end of the loop")
        try:
            if changed:
                self.save_now(provisional)
        finally:
            self._code = None
        self.stop_watching()
        self.session.signals.deferred = self._ranks.world_size > 1

    def _leave_early(self) -> None:
        self.step += 1
        self._leave(changed=True, provisional=True)  # Only running that iteration again would repeat its `break`.

    def _settle(self) -> None:
        """Ends a loop that was left unseen: by an exception that was caught, or while tqdm held its iterator."""
        if self.session.signals.raised:
            self.session.signals.stop(self.session.signals.number)
        if self._late_error is not None:
            raise self._late_error
        if self._code is not None and (self._abandoned or self._code.was_left()) and sys.exception() is None:
            self._leave_early()

    def record(self, values: dict[str, Any]) -> dict[str, Any]:
        """Writes one row, and keeps the state if the row is among the best."""
        self._settle()
        row = combine(self._ranks.gather("run.log", (self.means.read(), values)))
        self.means.sums = {}
        for name in row.keys() & {"step", "time"}:
            raise MisuseError(f"Every row has its own {name!r}. Log this value under another name.")
        if not row or self._found is not None:  # On a resume, what is logged above the loop is already there.
            self._muted += [row] if row else []
            return row
        self._open(None)
        self.history.append(self.step, row)
        monitor = self.policy.monitor
        if monitor in row and row[str(monitor)] is not None and not self.session.evaluate:
            self._compete(str(monitor), row[str(monitor)])
        elif monitor and monitor not in self.history.names and not self._hinted and is_misspelt(monitor, row):
            self._hinted = True
            log.warning("checkpoint.monitor is %s, which is not logged so far. %s", monitor, suggest(monitor, row))
        return row

    def _compete(self, monitor: str, score: Any) -> None:
        if not isinstance(score, int | float):
            raise MisuseError(f"{monitor} is checkpoint.monitor, so it must be one number, not {score!r}.")
        name = self.store.rank(float(score), self.step, self.history.rows, keep=bool(self.registry.objects))
        if name is not None:
            tracked = self.registry.capture(gradients=False)
            self.store.save_best(
                name, layout.assemble(tracked, id=self.session.id, step=self.step, monitor=monitor, score=float(score))
            )

    def load_best(self) -> None:
        self._settle()
        if self._found is not None or self.session.evaluate not in (None, "best"):
            return
        self.store.flush()
        self._ranks.most("run.load_best")
        name = self.store.best[0]["file"] if self.store.best else None
        if name is None:
            self._check_monitor(needed=True)
            why = "no best checkpoint was kept" if self.policy.monitor else "checkpoint.monitor is not set"
            if not self._lacks_best:
                log.warning("load_best leaves the latest state in place, as %s.", why)
            self._lacks_best = True
            return
        payload = file.read(self.store.folder / name)
        self._ranks.most("run.load_best")  # Rank 0 must not prune the file before all have read it.
        tracked = {key: entry for key, entry in layout.tracked_in(payload).items() if not key.startswith(NAMESPACE)}
        if payload["_runner"].get("id") != self.session.id:  # The parent's, whose schedule may be of another kind.
            tracked = {
                k: entry for k, entry in tracked.items() if not isinstance(self.registry.objects.get(k), LRScheduler)
            }
        self.registry.restore(tracked)

    def _check_monitor(self, needed: bool) -> None:
        monitor, names = self.policy.monitor, self.history.names
        if monitor and monitor not in names and self._ended and not self._capped:
            message = f"checkpoint.monitor is {monitor}, which was never logged. {suggest(monitor, names)}"
            if needed or is_misspelt(monitor, names):
                raise RunnerError(message)
            log.warning("%s", message)

    def finish(self) -> None:
        """After the experiment's function has returned."""
        self._settle()
        if self.unit is not None and self.registry.sealed and not self._ended:  # Its iterator is still held.
            self._leave_early()
        if self._found is not None:
            raise RunnerError(
                f"{self.folder} has a checkpoint, but the experiment ran no loop to restore it into.\n"
                "  Loop over run.epochs or run.steps, or start again with overwrite=true."
            )
        self._open(None)
        self.record({})
        if not self._ended:
            if self.registry.objects and self.history.rows > 2:
                log.warning("There was no run.epochs or run.steps loop, so a stop would have lost all progress.")
            self._ended, self.unit = True, None
            self.save_now(provisional=True)
        self._check_monitor(needed=False)
        self.history.flush()
        self.history.sync()
        self.store.flush()
        self.report()

    def report(self) -> None:
        best = self.store.best
        goal = {"monitor": self.policy.monitor, "mode": self.policy.mode}
        self.session.report(step=self.step, total=self.total, unit=self.unit, best=goal | best[0] if best else None)

    def stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()
