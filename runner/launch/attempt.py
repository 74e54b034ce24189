"""One attempt at a run, from its plan to its final status."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra.core

from runner.checkpoint.catalog import saved_steps
from runner.checkpoint.storage import WeightsSource
from runner.config.keys import Config, ours
from runner.diagnostics.failure import explain
from runner.directory import foreign, stop_requests
from runner.directory.folder import Folder, code_version
from runner.directory.lock import is_locked, outwait_remote_holder
from runner.directory.names import CHECKPOINTS, LOG
from runner.directory.ownership import Ownership
from runner.directory.record import RunRecord, read_record
from runner.drivers.context import Context
from runner.errors import LostError, MisuseError, RunnerError, RunningError, SaveError
from runner.files import full_disk, is_passing
from runner.inexact import inexact, marking, share_reasons
from runner.inputs.recording import Recording
from runner.launch import (
    earlier_runs,
    entry,
    environment,
    folder_setup,
    late_rows,
    mirrored_runs,
    output,
    refusals,
    stopping,
)
from runner.launch.init_digest import record_weights
from runner.launch.init_source import initial_weights
from runner.launch.masks import Masks, masks_of
from runner.launch.mirroring import Mirroring
from runner.launch.other_disks import on_each_disk
from runner.launch.plan import Plan
from runner.launch.scheduler import scheduler_job
from runner.launch.spec import Outcome, RunSpec
from runner.mirror import agent
from runner.process.ranks import Ranks
from runner.process.signals import OUSTED, TOLD, Signals, Stopped
from runner.process.start import started_at
from runner.snapshot.importer import Importer
from runner.spelling import KEY

if TYPE_CHECKING:
    from runner.drivers.training import Training

log = logging.getLogger("runner")


def launch(spec: RunSpec) -> Outcome:
    spec.entry.enter()
    attempt = _Attempt(spec)
    with attempt.ranks.joined(default_group=spec.entry.makes_default_group):
        with attempt.signals, attempt.holding:
            outcome = attempt.mirrored(attempt.run())
        if outcome.code > 128:
            attempt.signals.pass_on(outcome.code - 128)
        if outcome.status in ("stopped", "paused", "refused"):
            attempt.ranks.outlast_first()
    return outcome


def show_result(result: Any) -> str:
    return f"result: {json.dumps(result, ensure_ascii=False)}"


class _Attempt:
    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.ranks = Ranks.from_environment()
        relayed = spec.quiet or self.ranks.world_size > 1 or "SLURM_JOB_ID" in os.environ
        self.signals = Signals(abandon=self._abandon, relayed=relayed)
        self.signals.deferred = True  # The folder is not to be left half made.
        self.plan: Plan | None = None
        self.folder: Folder | None = None
        self.holding = contextlib.ExitStack()
        self._mirroring: Mirroring | None = None
        self._last: Outcome | None = None
        """Once only the upload is left."""
        self._path: Path | None = None
        self._ownership = Ownership()
        self._driver: Training | None = None
        self._stalls, self._masks, self._called = 0, Masks(), False
        self._warnings: list[str] = []
        self._left: list[str] = []
        """Files from an earlier attempt, which someone else's trainer may go on from."""
        self._cwd = Path.cwd()
        if self.ranks.rank:
            log.setLevel(logging.ERROR)

    def run(self) -> Outcome:
        with contextlib.chdir(self._cwd), contextlib.ExitStack() as stack:  # The experiment may leave it.
            start: Any = None
            commands = self.ranks.gather("the start", self.spec.overrides)
            if self.ranks.rank == 0:
                try:
                    self.ranks.check_same(commands)
                    with agent.halted_by(lambda: self.signals.number):
                        start = self._claim()
                except Exception as error:
                    start = self._ended_by(_as_refusal(error) if isinstance(error, OSError) else error, stack)
            start = self.ranks.gather("the start", start)[0]
            if isinstance(start, Outcome):
                return start
            try:
                self._masks = masks_of(start[0], self.spec.sources.project)
                file = self.folder.path / LOG if self.folder else None
                stack.enter_context(output.captured(file, self.spec.quiet, *self._masks))
                for warning in self._warnings:
                    log.warning("%s", warning)
                return self._train(stack, *start)
            except BaseException as error:
                self.signals.deferred = True
                return self._ended_by(error, stack)

    def _claim(self) -> Outcome | tuple[Any, ...]:
        self.plan = plan = mirrored_runs.plan_with_mirror(self.spec, waits=True)
        if scheduler_job():  # Nobody is there to repeat a command that a killed job's lease has refused.
            outwait_remote_holder(plan.folder, lambda: self.signals.number)
            if self.signals.number and is_locked(plan.folder):
                return self._stopped(self.signals.number)
        record = refusals.inspect(plan)
        if stopping.is_unwanted_restart(record):
            log.error("%s was stopped on purpose, so torchrun's restart trains nothing.", plan.folder)
            return self._outcome("stopped", stopping.TRY_AGAIN)
        outcome = earlier_runs.stored_outcome(plan, record, self.ranks.world_size)
        if outcome is None:
            refusals.check_is_not_queued(plan.folder)
            mirrored_runs.fetch_for_training(plan, record)
            starts = record is None or plan.overwrites(record) or not saved_steps(plan.folder / CHECKPOINTS)
            weights = initial_weights(plan.spec.settings, needed=starts and plan.parent is None)
            code, follows = folder_setup.read_code(plan)
            self._hold(folder_setup.take(plan))
            record = read_record(plan.folder)  # Another process may have come and gone meanwhile.
            refusals.check(plan, record)
            outcome = earlier_runs.stored_outcome(plan, record, self.ranks.world_size)
        if outcome is None or mirrored_runs.is_owed(plan):
            self._begin_mirroring(plan, plan.overwrites(record), trains=outcome is None)
        if outcome is not None and outcome.status != "finished":  # Another job of the search has been here first.
            return outcome
        if outcome is not None:
            log.info(
                "%s has finished already%s.\n%s",
                plan.folder,
                earlier_runs.ignored(plan, record),
                show_result(outcome.result),
            )
            for warning in outcome.warnings:
                log.warning("%s", warning)
            late_rows.send(plan, record)
            return outcome
        assert self.folder is not None
        self.holding.enter_context(stop_requests.listening(self.folder.path, lambda: self.signals.request(TOLD)))
        self._warnings += earlier_runs.about_unknown_values(plan, record)
        if record is None and plan.parent is None and self.spec.names_near_matches:
            self._warnings += earlier_runs.about_new_run(plan)
        self._stalls = stopping.stalls_so_far(record)
        self._left = folder_setup.fill(plan, self.folder, record, code)
        record = self.folder.record
        assert record is not None
        return plan.spec.seeded_as(record).template, plan.folder, record, weights, follows, self._ownership

    def _hold(self, folder: Folder) -> Folder:
        self.folder, self._ownership = folder, folder.ownership
        self.holding.callback(folder.release)
        return folder

    def _begin_mirroring(self, plan: Plan, replaces: bool, trains: bool) -> None:
        if address := mirrored_runs.address_of(plan):
            if self.folder is None:
                mirrored_runs.fetch_for_moving(plan)
            folder = self.folder or self._hold(Folder(plan.folder, []))
            self._mirroring = Mirroring(address, folder, replaces, trains, lambda: self.signals.request(OUSTED))

    def mirrored(self, outcome: Outcome, at_once: bool = False) -> Outcome:
        """What the outcome is once the last upload has arrived, or has not."""
        if self._mirroring is None:
            return outcome
        self._last, self.signals.saving = outcome, True
        outcome = self._mirroring.end(outcome, self.signals, at_once)
        self._last = outcome
        return outcome

    def _train(
        self,
        stack: contextlib.ExitStack,
        template: Config,
        path: Path,
        record: RunRecord,
        weights: WeightsSource | None,
        follows: bool,
        ownership: Ownership,
    ) -> Outcome:
        if self.ranks.world_size > 1:
            path, weights, ownership = on_each_disk(self.ranks, path, weights, ownership)
        spec, folder, signals, self._path = self.spec.but(template=template), self.folder, self.signals, path.absolute()
        self._ownership = ownership
        environment.import_torch()  # With signals deferred: an exception inside its C++ start-up would abort.
        if number := self.ranks.most("the start", signals.number)[0]:
            raise Stopped(number)
        signals.deferred = self.ranks.world_size > 1
        from runner.drivers.training import Training

        config = spec.config
        diagnostics, link = ours(config)["diagnostics"], record.parent or {}
        inputs = Recording(spec.sources.project, path.absolute(), config, self._masks.in_logs, ownership, self.ranks)
        context = Context(
            record.id,
            record.uid,
            record.name,
            str(code_version(path)),
            spec.cpus,
            self.ranks,
            signals,
            init_from=weights,
            sample_every=diagnostics["interval"] if diagnostics["enabled"] else None,
            secrets=self._masks.secrets,
            stops_on_nan=diagnostics.get("on_nan") == "stop",
            hang_seconds=diagnostics.get("hang_seconds"),
            began=spec.began if spec.quiet else started_at(),  # A local sweep has one allowance.
            repeats=link["id"] if link.get("same") else None,
            probe=spec.probe,
            rung=spec.rung,
            parent_step=link.get("step", 0),
            parent_phases=link.get("phases", 1),
        )
        if folder is not None:

            def commit() -> None:
                inputs.before_loop()
                folder.commit()

            context = dataclasses.replace(context, report=folder.update, commit=commit, ownership=ownership)
        stack.enter_context(marking(record.inexact, context.report))
        if "ranks" in link:
            inexact(
                f"It went on from step {link['step']} with {link['ranks']} rank(s), and its parent had another number."
            )
        if folder is not None and weights is not None:
            record_weights(weights, record, folder.update)
        importer = Importer(spec.sources, path.absolute(), ownership=ownership if folder else None, copies=follows)
        stack.enter_context(importer)
        with inputs, entry.prepared(spec, path, record, context, importer, Training) as prepared:
            self._driver = driver = prepared.driver
            inputs.mark_new_versions()
            if folder is not None and self.plan is not None and not (driver and driver.resumed and record.hardware):
                folder.update(**prepared.environment)
                folder_setup.write_origin(self.plan, folder, folder.record or record)
            if driver is None or (folder is not None and folder.outlasts_stop):
                context.commit()
            if driver is None:  # No boundary is going to look for a signal.
                signals.deferred = False
                if signals.number:
                    signals.stop(signals.number)
            self._called = True
            with self._noting_reads(driver):
                result = prepared.call()
            signals.deferred = True
            if (number := signals.overheard or signals.raised * signals.number) and not (
                driver and driver.loops.phases
            ):
                raise Stopped(number)  # A handler of the function's own has cut its work short.
            inputs.close()
            share_reasons(functools.partial(self.ranks.gather, "the end"))
            results = self.ranks.gather("the end", self._masks.secrets.hide(entry.storable(result)))
            if driver is not None and driver.stepping.used:
                driver.agreement.check_values(
                    [each if isinstance(each, dict) else {"The result": each} for each in results]
                )
            result = entry.agreed(results)
            if folder is not None:
                folder.update(status="finished", result=result)
                if driver is not None:
                    driver.tidy()
        log.info("%s", show_result(result))
        return self._outcome("finished", 0, result=result)

    @contextlib.contextmanager
    def _noting_reads(self, driver: "Training | None") -> Iterator[None]:
        assert self._path is not None
        with foreign.reads(self._path, self._left) as read:
            try:
                yield
            finally:
                if read and not (driver and driver.loops.phases):
                    inexact(
                        f"It has read {read[0]}, which an earlier attempt had left, so it has resumed by itself.",
                        f"The order of data and the random numbers may differ. {KEY}overwrite=true starts again.",
                    )

    def _outcome(self, status: str, code: int, **fields: Any) -> Outcome:
        fields = self._masks.secrets.hide(fields)
        if self.plan is not None:
            fields.update(folder=self.plan.folder, params=self.plan.spec.params)
        return Outcome(status, code, **fields)

    def _spare_earlier_run(self) -> None:
        """An overwrite that ends before its loop has begun replaces nothing."""
        if self.folder is not None and self.folder.replaces_work and self.folder.roll_back():
            self.folder.record = None
            log.error("The loop had not begun, so the earlier run in %s is kept as it was.", self.folder.path)

    def _mark(self, **fields: Any) -> None:
        self._spare_earlier_run()
        if self.folder is not None and self.folder.record:
            with contextlib.suppress(OSError, LostError):  # The run then shows as died, and resumes all the same.
                self.folder.commit()
                if error := fields.get("error"):
                    fields["error"] = error | self._masks.in_logs.hide({k: error[k] for k in ("message", "traceback")})
                self.folder.update(**fields)

    def _lost_rank(self, failure: dict[str, Any]) -> Outcome:
        log.error("Rank %d ends, as another rank has ended. Its output or run.log has the cause.", self.ranks.rank)
        self._mark(status="failed", error=failure)
        return self._outcome("failed", 1, message=f"{failure['type']}: {failure['message']}")

    def _lost_folder(self, loss: LostError) -> Outcome:
        log.error("%s", loss)
        self.ranks.report_failure(_describe(loss, None, ""))
        return self._outcome("failed", 1, message=str(loss).partition("\n")[0])

    def _abandon(self, number: int) -> int:
        try:
            return self.mirrored(self._last or self._stopped(number, at_once=True), at_once=True).code
        finally:
            if self.folder is not None:
                self.folder.give_up()

    def _stopped(self, number: int, at_once: bool = False) -> Outcome:
        if self.folder is not None and (loss := self._ownership.loss()):
            return self._lost_folder(loss)
        if failure := self.ranks.reported_failure():
            return self._lost_rank(failure)
        self._spare_earlier_run()
        if self.folder is None or not self.folder.record:
            return self._outcome("stopped", stopping.exit_status(number))
        stop = stopping.Stop(number, self.folder.path, self._driver, self._stalls, at_once, self._called)
        self._mark(status=stop.status, **stop.fields())
        log.log(logging.ERROR if stop.code else logging.INFO, "%s", stop.message(self._cwd, self.ranks))
        if not self.spec.quiet:  # The job is a whole sweep's.
            stop.requeue_if_hung()
        return self._outcome(stop.status, stop.code)

    def _ended_by(self, error: BaseException, stack: contextlib.ExitStack) -> Outcome:
        if self.folder is not None and (loss := self._ownership.loss()):
            if isinstance(error, Exception) and not isinstance(error, RunnerError):
                log.error("%s", _trace(error))
            return self._lost_folder(loss)
        number = error.number if isinstance(error, Stopped) else self.signals.number
        if isinstance(error, KeyboardInterrupt):
            number = signal.SIGINT
        if number and not isinstance(error, SaveError):
            if not isinstance(error, Stopped | KeyboardInterrupt):  # Such as a worker of the user's that it killed.
                log.warning("While stopping: %s: %s", type(error).__name__, str(error).strip().partition("\n")[0])
            return self._stopped(number)
        if self.ranks.lost(error):
            return self._lost_rank(self.ranks.reported_failure() or _describe(error, None, _trace(error)))
        refused = isinstance(error, RunnerError) and not isinstance(error, MisuseError | SaveError)
        if refused:
            if self.folder is not None:
                with contextlib.suppress(OSError):
                    if self.folder.roll_back():
                        stack.close()
                        self.folder.record = None
            logging.getLogger("runner" if self.ranks.rank == 0 else "runner.rank").error("%s", error)
            self.ranks.report_failure(_describe(error, None, ""))
            self._mark(status="failed", error=_describe(error, None, ""))
            return self._outcome("running" if isinstance(error, RunningError) else "refused", 2, message=str(error))
        if (cause := full_disk(error)) and not isinstance(error, SaveError):
            error = SaveError(
                f"Could not write {cause.filename or 'a file'}: {cause.strerror}.\n"
                "  Earlier checkpoints are whole. Free some space, and repeat the command."
            )
        reason, advice = explain(error)
        trace = str(error) if isinstance(error, SaveError) else _trace(error)
        text = "\n".join(filter(None, [f"On rank {self.ranks.rank}:" if self.ranks.rank else "", trace, advice]))
        log.error("%s", text)
        if self.ranks.rank and self._path is not None and not self._ownership.loss():
            output.append(self._path / LOG, self._masks.in_logs.hide(text) + "\n")
        if self.folder is not None and not self.folder.record:
            self.folder.roll_back()
        self.ranks.report_failure(_describe(error, reason, trace))
        self._mark(status="failed", error=_describe(error, reason, trace))
        return self._outcome(
            "failed", 1, message="out of memory" if reason == "oom" else f"{type(error).__name__}: {error}"
        )


def _as_refusal(error: OSError) -> RunnerError:
    if is_passing(error):
        return RunnerError(f"The filesystem failed: {error}\n  Repeat the command once it answers.")
    return RunnerError(
        f"Cannot make the run's folder: {error.filename or ''}: {error.strerror}\n"
        f"  Make room or allow writing there, or put runs elsewhere with {KEY}directory.root=PATH."
    )


def _trace(error: BaseException) -> str:
    """The whole traceback, less the launcher's frames above the experiment."""
    frames = error.__traceback__
    above = (Path(__file__).parent, Path(__file__).parents[1] / "front_ends", Path(hydra.core.__file__).parent)
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent in above:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text + ("\nTo end a run, return from its function." if isinstance(error, SystemExit) else "")


def _describe(error: BaseException, reason: str | None, trace: str) -> dict[str, Any]:
    return {"type": type(error).__name__, "message": str(error)[:2000], "reason": reason, "traceback": trace[-20000:]}
