"""Writes `system.jsonl` from a thread of its own, and gives the hints that its readings call for."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from runner.device import cuda, nvml
from runner.diagnostics.hints import GrowingWorkers, SlowData
from runner.diagnostics.memory import measure, process_tree, total
from runner.errors import require_number
from runner.spelling import KEY

if TYPE_CHECKING:
    import torch

_COST_SHARE = 0.008
_STOP_SECONDS = 5.0
# The name that torch gives its workers. A tracker's or a compiler's helper process is not one.
_WORKER_NAME = "pt_data_worker"


class _Progress(NamedTuple):
    clock: float
    step: int
    samples: int
    waited: float


class _Tree(NamedTuple):
    cpu_seconds: float | None
    memory: int | None
    workers: dict[int, dict[str, int | None]]


class Sampler:
    """`counters` gives the loop's step, samples delivered and seconds waited for data, all cumulative.

    No row is written once `lost` says that the folder is another's.
    """

    def __init__(
        self,
        path: Path,
        counters: Callable[[], tuple[int, int, float]],
        device: torch.device,
        interval: float,
        lost: Callable[[], object] = lambda: None,
    ) -> None:
        require_number(f"{KEY}diagnostics.interval", interval, 0.01)
        self._path, self._lost = path, lost
        self._counters = counters
        self._device = device
        self._interval = min(interval, threading.TIMEOUT_MAX)
        self._slow_data: SlowData | None = SlowData()
        self._growing_workers: GrowingWorkers | None = GrowingWorkers()
        self._progress: _Progress | None = None
        self._cpu_seconds: float | None = None
        self._failed = False
        self._logging = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="runner-sampler", daemon=True)

    def start(self) -> None:
        # A worker forked while this thread writes to a stream would inherit the stream's lock, held for ever.
        # For the same reason the thread imports nothing new and writes its rows without a buffer.
        lock = self._logging
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
        try:
            self._progress = self._read_progress()
            self._cpu_seconds = _read_tree(memory=False).cpu_seconds
            self._read_gpu()
        except Exception as error:
            self._report(error)
        with contextlib.suppress(RuntimeError):  # The process may have no thread left to start.
            self._thread.start()

    def stop(self) -> None:
        """Writes the last row. A driver or a disk that hangs holds the run up for a few seconds at most."""
        if self._thread.is_alive():  # Never so in a forked child.
            self._stopping.set()
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        pause, last = self._interval, False
        while not last:
            last = self._stopping.wait(pause)
            began = time.thread_time()
            try:
                self._sample(give_hints=not last)
            except Exception as error:
                self._report(error)
            # The kernel walks every page of every process, so the cost grows with the run's memory.
            pause = max(self._interval, (time.thread_time() - began) / _COST_SHARE)

    def _sample(self, give_hints: bool) -> None:
        now = self._read_progress()
        before, self._progress = self._progress or now, now
        tree = _read_tree(memory=True)
        cpu_before, self._cpu_seconds = self._cpu_seconds, tree.cpu_seconds
        seconds = now.clock - before.clock

        def rate(new: float | None, old: float | None, scale: float = 1.0) -> float | None:
            if new is None or old is None or seconds <= 0:
                return None
            return float(f"{max(new - old, 0) / seconds * scale:.5g}")

        waiting = rate(now.waited, before.waited)
        gpu_memory, gpu_utilization = self._read_gpu()
        # Without new batches the workers are starting, or idle, and neither says anything about them.
        if give_hints and now.samples > before.samples:
            self._give_hints(now, tree)
        row = {
            "time": round(time.time(), 3),
            "step": now.step,
            "steps_per_second": rate(now.step, before.step),
            "samples_per_second": rate(now.samples, before.samples),
            "data_wait": waiting and min(waiting, 1.0),  # A wait is counted when it ends, so it can overflow.
            "memory": tree.memory,
            "worker_private": total(_private(worker, len(tree.workers)) for worker in tree.workers.values()),
            "cpu_percent": rate(tree.cpu_seconds, cpu_before, 100),
            "gpu_memory": gpu_memory,
            "gpu_utilization": gpu_utilization,
        }
        if not self._lost():
            _append(self._path, json.dumps(row, allow_nan=False).encode() + b"\n")

    def _give_hints(self, now: _Progress, tree: _Tree) -> None:
        if self._slow_data and (hint := self._slow_data.observe(now.clock, now.waited)):
            self._slow_data = None
            self._warn(hint)
        heaps = {pid: heap for pid, worker in tree.workers.items() if (heap := worker.get("heap"))}
        if self._growing_workers and (hint := self._growing_workers.observe(heaps)):
            self._growing_workers = None
            self._warn(hint)

    def _read_progress(self) -> _Progress:
        return _Progress(time.monotonic(), *self._counters())

    def _read_gpu(self) -> tuple[int | None, int | None]:
        import torch

        if self._device.type == "mps":
            return torch.mps.driver_allocated_memory(), None
        if self._device.type != "cuda":
            return None, None
        index, started = self._device.index or 0, torch.cuda.is_initialized()
        try:
            card = (cuda.cards() if started else nvml.cards())[index]
        except (nvml.NvmlError, IndexError):
            return None, None
        if card.used is None and started:
            return torch.cuda.memory_reserved(index), card.utilization
        return card.used, card.utilization

    def _report(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            self._warn(f"{self._path.name} may miss rows: {error!r}. The run is not affected.")

    def _warn(self, message: str) -> None:
        with self._logging, contextlib.suppress(Exception):
            logging.getLogger("runner").warning("%s", message)


def _read_tree(memory: bool) -> _Tree:
    seconds, sizes, workers = [], [], {}
    with contextlib.suppress(psutil.Error):
        for process in process_tree():
            with contextlib.suppress(psutil.Error), process.oneshot():
                # The time of a child that has ended moves to its parent, so the sum does not fall.
                seconds.append(sum(process.cpu_times()[:4]))
                if memory:
                    figures = measure(process.pid)
                    sizes.append(figures.get("pss"))
                    if process.name() == _WORKER_NAME:
                        workers[process.pid] = figures
    return _Tree(sum(seconds) if seconds else None, total(sizes), workers)


def _private(worker: dict[str, int | None], workers: int) -> int | None:
    """A worker's USS without the pages of a `SharedList` or a mapped file that it alone happens to have read.

    The kernel's sums do not give that. But `anonymous` is private + inherited, and `heap` is
    private + inherited / (workers + 1) while the run and all its workers share the inherited pages.
    """
    uss, heap, anonymous = worker.get("uss"), worker.get("heap"), worker.get("anonymous")
    if uss is None or heap is None or anonymous is None:
        return uss
    return min(max(heap - (anonymous - heap) // workers, 0), uss)


def _append(path: Path, line: bytes) -> None:
    with open(path, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        # A kill or a full disk may have torn the last line. Readers are spared it.
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.seek(0)
            file.truncate(file.readall().rfind(b"\n") + 1)
        file.write(line)
