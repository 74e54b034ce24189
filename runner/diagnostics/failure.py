"""Recognising the failures whose traceback does not say what to do."""

import contextlib
import errno
import os
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from runner.device import nvml
from runner.diagnostics.formats import format_bytes
from runner.diagnostics.gpu import gpu_memory
from runner.diagnostics.live import live_tensors
from runner.seeding import operations
from runner.spelling import GROUP, KEY

_GPU_OOM = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( driver)?( error:)? out of memory"
    r"|(CU|HIP)[A-Z_]+_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|Invalid buffer size: [\d.]+ Gi?B"
)
_CPU_OOM = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|Caught \w*MemoryError in "  # NumPy's, raised in a loader worker, comes back as a RuntimeError.
)
_NO_SHARED_MEMORY = re.compile(
    r"worker \(pid \d+\) is killed by signal: Bus error"
    r"|unable to (write to|resize|allocate shared memory\(shm\) for) file </torch_"
)
_KILLED = re.compile(r"worker \(pid \d+\) is killed by signal: Killed")
_EXITED = re.compile(r"DataLoader worker \(pid\(s\) [\d, ]+\) exited unexpectedly")
_READY_TWICE = re.compile(r"Expected to mark a variable ready only once")

_SMALLER_STEP = """\
  lower the batch size, and accumulate gradients to make up for it
  evaluate under torch.no_grad()
  keep loss.item() or loss.detach(), not loss, which holds its whole graph
  use torch.autocast or torch.utils.checkpoint"""
_SMALLER_WORKERS = """\
  lower loader.num_workers, or the loader's prefetch_factor
  keep long lists of records in runner.loader.SharedList, so that workers do not copy them
  ask for more memory for the job or the container"""
_REENTRANT = """\
Reentrant activation checkpointing hides parameters from run.parallel, which takes them for unused.
  Call torch.utils.checkpoint.checkpoint with use_reentrant=False. For a Hugging Face model:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
  Or use run.parallel(model, find_unused_parameters=False), which gives up exact resume on three or more ranks."""


def is_oom(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, is a failed allocation on a GPU or the CPU."""
    return any(_on_gpu(cause) or _on_cpu(cause) for cause in _causes(error))


def explain(error: BaseException) -> tuple[str | None, str]:
    """The reason for `run.json`, and text for the user. Call it while the error's frames are alive."""
    with contextlib.suppress(Exception):  # Nothing that goes wrong here may hide the error itself.
        causes = list(_causes(error))
        if any(_says(cause, _NO_SHARED_MEMORY) for cause in causes):
            return "oom", _report(
                "Shared memory is the likely cause: loader workers pass their batches through it.",
                [_shared_memory],
                "  enlarge /dev/shm (in Docker: --shm-size=8g)\n"
                f"  lower {KEY}loader.num_workers, the batch size, or the loader's prefetch_factor",
            )
        if any(_says(cause, _KILLED) or _lost_a_worker(cause) for cause in causes):
            return "oom", _report(
                "A loader worker was killed by SIGKILL. Memory is the likely cause: the kernel sends that "
                "signal when the machine or the job runs out of memory.",
                [_host_memory],
                _SMALLER_WORKERS,
            )
        if any(map(_on_gpu, causes)):
            return "oom", _report("The run is out of memory on the GPU.", [_tensors, _cards], _SMALLER_STEP)
        if any(map(_on_cpu, causes)):
            advice = f"{_SMALLER_STEP}\n{_SMALLER_WORKERS}"
            return "oom", _report("The run is out of memory on the CPU.", [_tensors, _host_memory], advice)
        for cause in reversed(causes):
            if isinstance(cause, RuntimeError) and (operation := operations.operation_in(str(cause))):
                return None, _nondeterministic(operation, cause)
        if any(_says(cause, _READY_TWICE) and _in_reentrant_checkpoint(cause) for cause in causes):
            return None, _REENTRANT
    return None, ""


def _nondeterministic(operation: str, error: BaseException) -> str:
    return (
        f"torch cannot run {operation} deterministically, which {GROUP}seeding=exact asks for."
        f"{operations.describe(operation, traceback.walk_tb(error.__traceback__))}\n"
        "Or allow it, as a new run that may end with other bits when it is repeated or resumed:\n"
        f"  {GROUP}seeding=warn    deterministic kernels where they exist, and a warning for each that does not\n"
        f"  {GROUP}seeding=fast    the fastest kernels"
    )


def _in_reentrant_checkpoint(error: BaseException) -> bool:
    # Only that kind runs a backward pass of its own from there.
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code.co_name == "backward" and "checkpoint" in code.co_qualname.lower() for code in codes)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    # Not `__context__`: a fault in the code that handles an out-of-memory error is a fault of its own.
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return isinstance(error, RuntimeError) and pattern.search(str(error)) is not None


def _on_cpu(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or _says(error, _CPU_OOM)


def _on_gpu(error: BaseException) -> bool:
    typed = isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))
    return (typed and not _on_cpu(error)) or _says(error, _GPU_OOM)


def _lost_a_worker(error: BaseException) -> bool:
    # torch names the signal only when its SIGCHLD handler wins a race. Otherwise it says "exited
    # unexpectedly" or lets a broken connection through, and only the iterator's processes know why.
    if isinstance(error, ConnectionError | EOFError | FileNotFoundError) or _says(error, _EXITED):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "_try_get_data":
                codes = {worker.exitcode for worker in getattr(frame.f_locals.get("self"), "_workers", ())}
                # After any other death, it is the loader that has killed the remaining workers.
                return codes - {None, 0} == {-signal.SIGKILL}
    return False


def _report(headline: str, sections: list[Callable[[], str]], advice: str) -> str:
    parts = [headline]
    for section in sections:
        with contextlib.suppress(Exception):  # With no memory left, looking can fail too.
            parts.append(section())
    return "\n".join([*filter(None, parts), "What to change:", advice])


def _tensors() -> str:
    heading = "Largest live tensors (what autograd saved for the backward pass is not visible):"
    return "\n  ".join([heading, *live_tensors().table().splitlines()])


def _host_memory() -> str:
    machine = psutil.virtual_memory()
    return (
        f"This process holds {format_bytes(psutil.Process().memory_info().rss)}. The machine has "
        f"{format_bytes(machine.available)} available of {format_bytes(machine.total)}; "
        "a job's limit may be lower."
    )


def _shared_memory() -> str:
    usage = shutil.disk_usage("/dev/shm")
    return f"/dev/shm has {format_bytes(usage.free)} free of {format_bytes(usage.total)}."


def _cards() -> str:
    import torch

    if torch.backends.mps.is_available():
        return f"This process holds {format_bytes(torch.mps.driver_allocated_memory())} of the GPU's memory."
    cards = gpu_memory()
    # A failure on the very first allocation leaves no trace of which card it was.
    return "\n".join(map(_card, [card for card in cards if card["reserved"]] or cards))


def _card(card: dict[str, Any]) -> str:
    size = {key: format_bytes(card[key]) for key in ("used", "total", "allocated", "reserved", "peak")}
    lines = [
        f"cuda:{card['index']} ({card['name']}): {size['used']} used of {size['total']}. This process: "
        f"{size['allocated']} allocated, {size['reserved']} reserved, peak {size['peak']}."
    ]
    others = [process for process in card["processes"] or () if process["pid"] != os.getpid()]
    for process in sorted(others, key=lambda process: -(process["memory"] or 0)):
        lines.append(f"also on it: pid {process['pid']}{_owner(process['pid'])}, {format_bytes(process['memory'])}")
    if others:
        lines.append(f"{KEY}device.min_free_gb keeps a run off a card that is this full.")
    if card["reserved"] - card["allocated"] > 0.2 * card["reserved"]:
        lines.append("Much is reserved but unused: try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    return "\n  ".join(lines)


def _owner(pid: int) -> str:
    owner = nvml.owner(pid)
    # Any user of the machine can choose a process's name, and `repr` spells out what would steer a terminal.
    return repr(f" ({owner['name']}, {owner['user']})")[1:-1] if owner["user"] else ""
