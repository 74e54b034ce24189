"""NVIDIA cards as the driver reports them. Asking starts no CUDA and creates no context."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from runner.errors import RunnerError

GIB = 2**30
_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_MPS_SERVER = "nvidia-cuda-mps"  # The kernel keeps 15 characters of a name.


class NvmlError(RunnerError):
    """NVML cannot answer: there is no driver, or it does not work."""


class MismatchError(NvmlError):
    """The loaded driver is not the installed one."""


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    memory: int | None


@dataclass(frozen=True)
class Card:
    """One reading of a card. Sizes are in bytes; what the platform cannot report is None."""

    index: int
    """The place among the visible cards: the N of `cuda:N`, not nvidia-smi's number."""
    uuid: str
    name: str
    total: int | None = None
    used: int | None = None
    free: int | None = None
    utilization: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    mode: str = "shared"
    """Or `exclusive` (one process at a time), or `prohibited` (none)."""


def _optional(query: Callable[[Any], Any], argument: Any) -> Any:
    import pynvml

    try:
        return query(argument)
    except (pynvml.NVMLError, UnicodeDecodeError):  # Some drivers give names that are not UTF-8.
        return None


def _is_mps_server(pid: int) -> bool:
    import pynvml

    name = _optional(pynvml.nvmlSystemGetProcessName, pid)
    if name is None:  # In a container the pid is the host's, and only the daemon's pipe can be seen.
        return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
    return bool(os.path.basename(name).startswith(_MPS_SERVER))


def _read(index: int, handle: Any) -> Card:
    import pynvml

    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    mode = _MODES.get(_optional(pynvml.nvmlDeviceGetComputeMode, handle), "shared")
    if mode == "exclusive" and any(_is_mps_server(process.pid) for process in running or ()):
        mode = "shared"  # The daemon's server is the card's one process for good, and runs go through it.
    return Card(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        total=None if memory is None else memory.total,
        used=None if memory is None else memory.used,
        free=None if memory is None else memory.free,
        utilization=None if rates is None else rates.gpu,
        processes=None if running is None else tuple(GpuProcess(p.pid, p.usedGpuMemory) for p in running),
        mode=mode,
    )


def _slices(handle: Any) -> list[Any]:
    """The MIG instances of a card. One in that mode is no device itself."""
    import pynvml

    if not (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        return []
    places = range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (_optional(lambda at: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, at), at) for at in places)
    return [each for each in found if each is not None]


def _visible_handles(visible: str | None) -> list[Any]:
    """Reads CUDA_VISIBLE_DEVICES as torch does: a bad entry ends the list, and a repeated one empties it."""
    import pynvml

    handles = {}
    for number in range(pynvml.nvmlDeviceGetCount()):
        # A card that has fallen off the bus, or that a cgroup hides, is not there for CUDA either.
        handle = _optional(pynvml.nvmlDeviceGetHandleByIndex, number)
        if handle is not None and (uuid := _optional(pynvml.nvmlDeviceGetUUID, handle)):
            handles[uuid] = handle
    if visible is None:
        return list(handles.values())

    uuids = list(handles)
    chosen: dict[str, Any] = {}
    for entry in visible.split(","):
        if visible.startswith("MIG-"):
            handles[entry] = _optional(pynvml.nvmlDeviceGetHandleByUUID, entry)
            matches = [entry] if entry.startswith("MIG-") and handles[entry] is not None else []
        elif visible.startswith("GPU-"):
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        else:
            digits = re.match(r"\s*\+?([0-9]+)", entry)
            matches = uuids[int(digits[1]) :][:1] if digits else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen[matches[0]] = handles[matches[0]]
    return list(chosen.values())


@contextlib.contextmanager
def _session() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError as error:
        raise NvmlError(f"NVML's binding cannot be imported ({error}): pip install nvidia-ml-py") from None
    try:
        pynvml.nvmlInit()  # Counted, so the shutdown leaves NVML open for torch and for other threads.
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise NvmlError("no NVIDIA driver is installed") from None
        kind = MismatchError if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH else NvmlError
        raise kind(f"the NVIDIA driver does not answer (NVML: {error})") from None


def whole_cards() -> list[Card]:
    """Every card of the machine, whatever CUDA_VISIBLE_DEVICES says."""
    with _session():
        return [_read(index, handle) for index, handle in enumerate(_visible_handles(None))]


def newest_cuda() -> str | None:
    """The newest CUDA that the driver supports, such as 12.4."""
    with contextlib.suppress(NvmlError), _session() as pynvml:
        version = pynvml.nvmlSystemGetCudaDriverVersion()
        return f"{version // 1000}.{version % 1000 // 10}"
    return None


def cards() -> list[Card]:
    """The visible cards, in the order of CUDA_VISIBLE_DEVICES. Raises `NvmlError` when NVML cannot answer."""
    with _session():
        handles = _visible_handles(os.environ.get("CUDA_VISIBLE_DEVICES"))
        # CUDA lists no whole card beside a MIG instance.
        handles = [each for handle in handles for each in _slices(handle)] or handles
        return [_read(index, handle) for index, handle in enumerate(handles)]


def why_none() -> str:
    """Why a driver that answers shows no card."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return "the NVIDIA driver lists no card"
    return f"CUDA_VISIBLE_DEVICES={visible!r} leaves no card visible"


def owner(pid: int) -> dict[str, str | None]:
    """The `user` and the `name` of a process on a card."""
    import psutil

    try:
        process = psutil.Process(pid)
        return {"user": process.username(), "name": process.name()}
    except psutil.Error:  # It has ended, or belongs to another container.
        return {"user": None, "name": None}
