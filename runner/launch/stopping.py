"""What a stopped run tells its user and its scheduler: what was saved, what was lost, and whether to requeue it."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.catalog import saved_steps
from runner.directory import foreign
from runner.directory.names import CHECKPOINTS
from runner.directory.record import RunRecord
from runner.directory.tickets import this_job
from runner.launch.scheduler import is_requeue
from runner.position import describe
from runner.process.ranks import Ranks
from runner.process.signals import ASKED, HUNG, OWN_CAUSES, PAUSED, TOLD
from runner.spelling import KEY, PROGRAM

if TYPE_CHECKING:
    from runner.drivers.training import Training

TRY_AGAIN = 75  # EX_TEMPFAIL
_MOST_STALLS = 2


def exit_status(number: int) -> int:
    return 0 if number == PAUSED else TRY_AGAIN if number in OWN_CAUSES else 128 + number


def stalls_so_far(record: RunRecord | None) -> int:
    """How many attempts in a row of this scheduler's job have ended with no new checkpoint."""
    return record.stalls if record and is_requeue(record) else 0


def is_unwanted_restart(record: RunRecord | None) -> bool:
    """torchrun restarts its ranks after any stop."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and is_requeue(record)
    return is_restart and record is not None and record.stopped_by == OWN_CAUSES[TOLD]


class Stop:
    def __init__(
        self, number: int, folder: Path, driver: "Training | None", stalls: int, at_once: bool, called: bool
    ) -> None:
        """`at_once` is for a stop that could not wait for a boundary, and `called` once the function has been."""
        self._number, self._folder, self._driver, self._at_once = number, folder, driver, at_once
        self._saved = driver.saving.saved if driver else None
        self._step = None if called and not driver else next(iter(saved_steps(folder / CHECKPOINTS)), None)
        loopless = called and self._step is None and not (driver and driver.loops.phases)
        self._theirs = foreign.checkpoints(folder) if loopless else []
        self._stalls = 0 if self._theirs or (self._saved and self._saved.new) else stalls + 1
        self._cause = OWN_CAUSES.get(number) or signal.Signals(number).name
        queued = "SLURM_JOB_ID" in os.environ or "SUBMITIT_LOCAL_JOB_ID" in os.environ
        self._gives_up = queued and self._stalls >= _MOST_STALLS and number not in (ASKED, PAUSED, TOLD)
        self.status = "paused" if number == PAUSED else "stopped"
        self.code = 1 if self._gives_up else exit_status(number)

    def fields(self) -> dict[str, Any]:
        """For `run.json`, which shows where the run will go on from."""
        fields: dict[str, Any] = {"step": self._step or 0, "stalls": self._stalls, "stopped_by": self._cause}
        return fields | (
            {"position": self._saved.loops if self._saved else None} if self._saved or not self._step else {}
        )

    def requeue_if_hung(self) -> None:
        """Slurm requeues no job for its exit status. torchrun restarts one itself, while it has restarts left."""
        env = os.environ
        restarts = int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) > int(env.get("TORCHELASTIC_RESTART_COUNT", 0))
        if self._number == HUNG and "SLURM_JOB_ID" in env and not restarts and not self._gives_up:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(["scontrol", "requeue", str(this_job())], timeout=30)

    def message(self, cwd: Path, ranks: Ranks) -> str:
        """`cwd` is the folder from which the command will read a relative path."""
        cause = self._cause
        place = describe(self._saved.loops) if self._saved else f"step {self._step}"
        if self._theirs:
            lines = [
                f"Stopped by {cause}. The runner saved nothing, as the function has no loop of the run's.",
                f"It will run again from the top, with its own {self._theirs[0].name} in the run's folder.",
            ]
        elif self._step is None:
            lines = [f"Stopped by {cause}. Nothing was saved, so the run will start again from 0."]
        elif self._number == PAUSED:
            lines = [f"Paused by {cause} at {place}."]
        elif self._saved and self._saved.new and not self._at_once:
            lines = [f"Stopped by {cause}, saved at {place}."]
        else:
            lines = [f"Stopped by {cause}. The last checkpoint is at {place}."]
        lines += self._loss()
        if self._gives_up:
            lines.append(
                f"This job has been stopped {self._stalls} times in a row without a new checkpoint, so it is not\n"
                "  requeued again. Give it a longer time limit, or shorter iterations with run.enumerate."
            )
        shown = self._folder.relative_to(cwd) if self._folder.is_relative_to(cwd) else self._folder
        count, one_node = ranks.world_size, ranks.local_size == ranks.world_size
        is_free = self._saved is not None and self._saved.elastic
        launcher = f"torchrun --nproc-per-node={count}" if count > 1 and one_node else "python"
        command = f"{launcher} {PROGRAM} {shlex.quote(f'{KEY}resume={shown}')}"
        again = f", on {count} ranks again" if count > 1 and not is_free else ""
        return "\n".join(lines) + (" " if len(lines) == 1 else "\n") + f"To go on{again}:\n  {command}"

    def _loss(self) -> list[str]:
        driver = self._driver
        if not self._at_once or driver is None or driver.live_since is None:
            return []
        seconds = time.monotonic() - (self._saved.time if self._saved else driver.live_since)
        loops = driver.loops.summary()
        lines = [f"{seconds:.1f} s of work are lost" + (f", up to {describe(loops)}." if loops else ".")]
        if loops and driver.context.signals.saves and self._number != HUNG:
            lines.append(
                "A run saves between the iterations of its innermost loop. To stop inside a long one, loop over its\n"
                f"  batches with `for i, batch in run.enumerate(loader)`, or raise {KEY}checkpoint.grace_seconds."
            )
        return lines
