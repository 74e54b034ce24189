"""Notices a run that has stopped moving. A thread looks at counters that the loop keeps anyway."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from runner.diagnostics import debugger_active, hang_killer, stacks
from runner.loader import rereading
from runner.observers.listener import Listener
from runner.observers.view import View
from runner.process.signals import HUNG, Signals, blocked
from runner.spelling import KEY

log = logging.getLogger("runner")
LEAST_STALL_SECONDS, _TIMES_USUAL = 300.0, 20
_ANSWER_SECONDS, _KILLER_SECONDS = 3.0, 10.0


class Watchdog(Listener):
    def __init__(self, view: View, file: Path, hang_seconds: float | None, signals: Signals) -> None:
        """With no `hang_seconds` it only writes the stacks, once."""
        self._view, self._limit, self._signals = view, hang_seconds, signals
        self._exit, self._done = contextlib.ExitStack(), threading.Event()
        self._descriptor = self._exit.enter_context(stacks.listening(file))
        self._killer: Any = None
        self._has_posted = False
        if hang_seconds is not None and not debugger_active():
            arguments = [str(os.getpid()), str(hang_seconds + _KILLER_SECONDS), f"{KEY}diagnostics.hang_seconds"]
            command = [sys.executable, "-I", "-S", hang_killer.__file__, *arguments]
            with blocked():
                self._killer = self._exit.enter_context(subprocess.Popen(command, 0, stdin=subprocess.PIPE))
            self._exit.callback(self._killer.kill)
        self._thread = threading.Thread(target=self._watch, daemon=True, name="runner-watchdog")
        self._thread.start()

    def _progress(self) -> tuple[int, ...]:
        view = self._view
        return (
            view.loops.step,
            view.loaders.usage.samples,
            view.loops.clock,
            view.state.history.rows,
            self._signals.saving,
            rereading.progress(),
        )

    def _reread(self) -> int:
        """Tells the other ranks how far this one has read a stream again, and gives the sum of what all have told."""
        with contextlib.suppress(RuntimeError):  # The ranks' store has gone with its host.
            return sum(map(int, self._view.ranks.post("reread", str(rereading.progress()), 0).values()))
        return 0

    def _watch(self) -> None:
        tick = min((self._limit or LEAST_STALL_SECONDS) / 4, 1)
        seen, still, longest = self._progress(), 0.0, 0.0
        reread, looked = 0, False
        while not self._done.wait(tick):  # It counts its waits, as the clock also runs while a job is suspended.
            if self._killer is not None:
                with contextlib.suppress(OSError):
                    self._killer.stdin.write(b".")
            limit = self._limit or max(LEAST_STALL_SECONDS, _TIMES_USUAL * longest)
            now, waits = self._progress(), False
            # A rank that waits for another to read its stream again is not stalled. It looks early, and at the end.
            if now[-1] != seen[-1] or (still + tick >= limit / 4 and not looked) or still + tick >= limit:
                before, reread = reread, self._reread()
                waits, looked = looked and reread != before, True
            if now != seen or waits:
                longest = max(longest, still + tick) if seen[2] else longest
                seen, still, looked = now, 0.0, False
                if self._has_posted:
                    self._view.ranks.take_back("stall")
                    self._has_posted = False
            elif (still := still + tick) >= limit:
                with contextlib.suppress(OSError):
                    if (self._limit or (longest and self._view.loops.open)) and self._stalled(still):
                        return
                still = 0.0

    def _stalled(self, seconds: float) -> bool:
        """Says whether the stacks were written, and not so while any rank stands in a debugger."""
        ranks, own = self._view.ranks, [*self._progress()[:2], stacks.waits_for_ranks(), stacks.is_paused()]
        told, self._has_posted = {ranks.rank: own}, True
        with contextlib.suppress(RuntimeError):  # The ranks' store has gone with its host.
            told = {
                rank: json.loads(word) for rank, word in ranks.post("stall", json.dumps(own), _ANSWER_SECONDS).items()
            }
        if any(each[-1] for each in told.values()):
            return False
        if self._descriptor is not None:
            time.sleep(0.2 * (ranks.rank % 8))  # One after another.
            stacks.write(self._descriptor, f"rank {ranks.rank}", self._killer and self._killer.pid)
        text = f"The run has not moved for {seconds:.0f} s, at step {own[0]}.{self._behind(told)}"
        text += " The stacks are in run.log"
        if self._limit is None:
            log.warning(f"%s. It goes on. To end a run that hangs, set {KEY}diagnostics.hang_seconds.", text)
            return True
        if ranks.rank and ranks.rank == min(told) and self._descriptor is not None:  # Rank 0 cannot say it.
            os.write(self._descriptor, f"{text}.\n".encode())
            logging.getLogger("runner.rank").error("%s.", text)
        if ranks.world_size > 1:
            time.sleep(2 + 2 * bool(ranks.rank))  # torchrun ends all ranks when one has left, and rank 0 has to report.
        self._signals.leave(HUNG, text)
        return True

    def _behind(self, told: dict[int, list[Any]]) -> str:
        count = self._view.ranks.world_size
        if silent := [rank for rank in range(count) if rank not in told]:
            return f" Rank {', '.join(map(str, silent))} does not answer."
        places = {rank: (waits, step) for rank, (step, _, waits, _) in told.items()}
        behind = [rank for rank, place in places.items() if place == min(places.values())]
        return f" Rank {', '.join(map(str, behind))} is behind." if len(behind) < count else ""

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._exit.close()
