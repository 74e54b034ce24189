"""How many jobs run at once under `n_jobs=auto`."""

import contextlib
import logging
import platform
import sys
from multiprocessing.connection import wait

from runner.device import accelerator, available_cpus, cuda, usable_gpu_count
from runner.device.choice import Gpus, narrow, parse_gpus
from runner.errors import RunnerError
from runner.launch.environment import import_torch
from runner.sweep.child import Child


def _built_for_a_device() -> bool:
    import_torch()
    import torch

    if torch.backends.cuda.is_built() or getattr(torch.version, "xpu", None):
        return True
    return torch.accelerator.current_accelerator() is not None


def _ask_torch(gpus: Gpus) -> tuple[int, str | None]:
    """How many devices a job chooses from, and the warning if a visible card is not one of them."""
    import torch

    with contextlib.suppress(RunnerError):  # Each job is then refused, with the cause.
        if cuda.why_unavailable() is None:
            return sum(card.mode != "prohibited" for card in narrow(cuda.cards(), parse_gpus(gpus))), None
        if kind := accelerator.kind():
            return len(narrow(accelerator.cards(kind), parse_gpus(gpus))), None
    return (1, None) if torch.backends.mps.is_available() else (0, cuda.idle_card_warning())


def count_slots(option: str | None, gpus: Gpus, method: str) -> int:
    """One for each device that the option can take, else one for each CPU."""
    if option in ("runner.device.Cpu", "runner.device.Mps"):
        return available_cpus() if option.endswith("Cpu") else 1
    if option == "runner.device.Auto" and (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return 1  # Each of these has MPS, and asking would take seconds.
    if method != "fork" or _built_for_a_device():
        child = Child(method, _ask_torch, gpus)  # Asking starts the driver, and this process has yet to fork.
        while not child.done():
            wait([child.waitable], 0.25)
        count, warning = child.value or (0, None)
    else:
        count, warning = 0, cuda.idle_card_warning()
    if warning and option == "runner.device.Auto":  # The jobs say so only in their logs.
        logging.getLogger("runner").warning("%s", warning)
    return count or usable_gpu_count(gpus) or available_cpus()
