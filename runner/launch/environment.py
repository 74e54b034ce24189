"""What the promise is conditional on: library versions, hardware and threads."""

import gc
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import runner
from runner.device import accelerator, layout
from runner.directory.record import RunRecord
from runner.inexact import inexact

if TYPE_CHECKING:
    import torch


def import_torch(*more: str) -> None:
    """Imports torch with the garbage collector off, and keeps the collector off those objects for good."""
    if all(name in sys.modules for name in ("runner.run", *more)):
        return
    enabled = gc.isenabled()
    gc.disable()
    try:
        for name in ("torch", "runner.run", *more):
            __import__(name)
    finally:
        gc.freeze()
        if enabled:
            gc.enable()


def git_state(project: Path) -> dict[str, Any] | None:
    if not any((folder / ".git").exists() for folder in (project, *project.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.run(command, cwd=project, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = output.decode(errors="replace").splitlines()
    headers = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# "))
    return {
        "commit": headers.get("branch.oid"),
        "branch": headers.get("branch.head"),
        "dirty": len(lines) > len(headers),
    }


def _processor() -> str:
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()


def set_threads(wanted: Any, recorded: int | None, cpus: int) -> None:
    """CPU results depend on the thread count, so a resume takes the recorded one unless told otherwise."""
    import torch

    usual = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else min(torch.get_num_threads(), cpus)
    torch.set_num_threads(wanted if isinstance(wanted, int) else recorded or usual)


def describe(device: "torch.device", world_size: int) -> dict[str, dict[str, Any]]:
    import numpy
    import torch

    versions: dict[str, Any] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "runner": runner.__version__,
    }
    model = _processor()
    if device.type == "cuda":
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        model = torch.cuda.get_device_name(device)
    elif device.type not in ("cpu", "mps") and hasattr(torch, device.type):
        model = accelerator.model(device.type, device.index or 0)
    hardware = {"device": device.type, "model": model, "threads": torch.get_num_threads(), "world_size": world_size}
    return {"versions": versions, "hardware": hardware}


def card_of(device: "torch.device") -> str:
    """By the machine's number for it: to a process that sees only one card, any card is `cuda:0`."""
    if device.type != "cuda":
        return str(device)
    index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return f"gpu {(visible[index].strip()[:12] if index < len(visible) else '') or index}"


def recorded_cards(record: RunRecord, world_size: int) -> list[list[int]] | None:
    return layout.that_matters(record.hardware, record.fixed_ranks is None, world_size)


def mark_changes(record: RunRecord, now: dict[str, dict[str, Any]]) -> None:
    before = {"versions": record.versions or {}, "hardware": dict(record.hardware or {})}
    if (
        before["hardware"].get("device") not in (None, "cpu", "cuda")
        and before["hardware"].get("model") == _processor()
    ):
        del before["hardware"]["model"]  # Its own was not recorded.
    harmless = ["world_size", "runner"] + ["layout"] * (not recorded_cards(record, now["hardware"]["world_size"]))
    changes = [
        f"{key} {before[part][key]} -> {value}"
        for part, values in now.items()
        for key, value in values.items()
        if before[part].get(key, value) != value and key not in harmless
    ]
    if changes:
        inexact(f"These have changed since the run began: {'; '.join(changes)}.")
