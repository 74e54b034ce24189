"""The default launcher: a fresh process for each job, several at a time."""

import contextlib
import os
import signal
import time
from collections.abc import Container, Iterator
from multiprocessing.connection import wait

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from runner.device import available_cpus
from runner.directory.names import LOG
from runner.directory.tickets import this_job
from runner.errors import RunnerError, require_choice, require_integer
from runner.front_ends.script_loader import select
from runner.front_ends.task import Task
from runner.launch import output
from runner.launch.plan import Plan
from runner.launch.spec import Outcome
from runner.launch.stopping import TRY_AGAIN
from runner.process.ranks import Ranks
from runner.process.signals import catchable
from runner.sweep.child import Child, safe_start_method
from runner.sweep.display import Display
from runner.sweep.jobs import Job
from runner.sweep.notices import Notices
from runner.sweep.queue import Queue, Queued, Schedule
from runner.sweep.slots import count_slots


def _run_job(task: Task, config: DictConfig, context: HydraContext | None) -> Outcome:
    if context is None:  # A spawned process starts with nothing of Hydra's.
        task.front_end.start_spawned(config)
        context = HydraContext(None, Callbacks(config))  # type: ignore[arg-type]
    task.outcomes = []
    with contextlib.suppress(SystemExit):
        returned = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
        if not task.outcomes:
            return Outcome("failed", 1, message=repr(returned._return_value))
    return task.outcomes[0]


class Local(Queued):
    def __init__(self, n_jobs: int | str = "auto", fail_fast: bool = False, start_method: str = "auto") -> None:
        if n_jobs not in ("auto", -1):
            require_integer("hydra.launcher.n_jobs", n_jobs, 1)
        if not isinstance(fail_fast, bool):
            raise RunnerError(f"hydra.launcher.fail_fast must be true or false, not {fail_fast!r}")
        require_choice("hydra.launcher.start_method", start_method, ("auto", "fork", "spawn"))
        if Ranks.from_environment().world_size > 1:
            raise RunnerError(
                "-m starts its own processes, so it cannot run as several ranks.\n"
                "  Use hydra/launcher=slurm with tasks_per_node."
            )
        self._n_jobs, self._fail_fast, self._method = n_jobs, fail_fast, start_method
        self._running: dict[Job, tuple[Child, Plan]] = {}
        self._signal, self._signalled = 0, 0.0

    def _start_method(self) -> str:
        return safe_start_method() if self._method == "auto" else self._method

    def _most_jobs(self) -> int:
        """Asked only once a job has to start, as a sweep that has finished never imports torch."""
        if not isinstance(self._n_jobs, int) or self._n_jobs < 0:
            option, gpus = (select(self.jobs.master, f"device.{key}") for key in ("_target_", "gpus"))
            self._n_jobs = count_slots(option, list(gpus) if OmegaConf.is_list(gpus) else gpus, self._start_method())
        return self._n_jobs

    def run(self, schedule: Schedule, most: int) -> int:
        task = self.jobs.task
        slots, task.quiet, halted = 1, True, False
        with self._catching(), Display() as display, contextlib.closing(Notices(self.jobs)) as notices:
            queue = Queue(self.jobs, schedule, display, takes_over=True)

            def halts() -> bool:
                return bool(self._signal) or (self._fail_fast and queue.has_failure)

            while self._running or (queue and not halts()):
                if cancelled := notices.cancelled():
                    queue.cancel(cancelled)
                    self._send(signal.SIGTERM, cancelled)
                if len(self._running) < slots and (taken := queue.take(halts)):
                    slots = min(self._most_jobs(), most)
                    task.cpus = max(available_cpus() // slots, 1)
                    notices.started(taken[0], taken[2])
                    self._start(*taken)
                    display.started(taken[0], taken[2])
                    continue
                if halts() and not self._signal and not halted:
                    halted = True
                    self._send(signal.SIGTERM)
                notices.post([] if halts() else queue.waiting, self._running)
                wait([child.waitable for child, _ in self._running.values()], 0.25 if queue else 0)
                for job, (child, plan) in list(self._running.items()):
                    if child.done():
                        del self._running[job]
                        queue.settle(job, child.value or self._lost(child, plan, halted))
                        child.process.close()
                display.refresh()
        return 128 + self._signal if self._signal else int(halts())

    def _start(self, job: Job, config: DictConfig, plan: Plan) -> None:
        method = self._start_method()
        context = self.jobs.context if method == "fork" else None
        self._running[job] = Child(method, _run_job, self.jobs.task, config, context), plan
        if self._signal:  # It came while the process was starting.
            self._running[job][0].process.terminate()

    def _lost(self, child: Child, plan: Plan, halted: bool) -> Outcome:
        """The outcome of a job that ended without a word."""
        code, folder = child.process.exitcode, plan.locate()
        if self._signal or halted or code == -signal.SIGTERM:
            return Outcome("stopped", 128 + (self._signal or signal.SIGTERM), folder, params=plan.spec.params)
        if code - 128 in catchable() or code == TRY_AGAIN:  # Its grace period ran out, or it hung.
            return Outcome("stopped", code, folder, params=plan.spec.params)
        message = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        message += ", which the kernel sends when memory runs out" if code == -signal.SIGKILL else ""
        output.append(folder / LOG, f"The job's process died: {message}\n")
        return Outcome("died", 1, folder, message=message, params=plan.spec.params)

    def _send(self, number: int, only: Container[Job] | None = None) -> None:
        for job, (child, _) in list(self._running.items()):
            with contextlib.suppress(OSError, ValueError):
                if child.process.exitcode is None and (only is None or job in only):
                    os.kill(child.process.pid, number)

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        def handle(number: int, frame: object) -> None:
            if not self._signal:
                self._signal, self._signalled = number, time.monotonic()
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving every running job. A second signal leaves at once.\n")
                # The jobs get a Ctrl-C from the terminal too, and would take another SIGINT for a second one.
                self._send(signal.SIGTERM if number == signal.SIGINT else number)
            elif time.monotonic() - self._signalled > 0.2 and (number == signal.SIGINT or not this_job()):
                self._send(signal.SIGKILL)

        previous = {number: signal.signal(number, handle) for number in catchable()}
        try:
            yield
        finally:
            self._send(signal.SIGTERM)  # Some are left only after an error here.
            for number, handler in previous.items():
                signal.signal(number, handler)
