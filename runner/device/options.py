"""The options of the `device` group."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from runner.device import accelerator, cuda
from runner.device.choice import Gpus, narrow, parse_gpus
from runner.device.layout import Peers
from runner.device.nvml import Card
from runner.device.reserve import claim, usable_gpu_count
from runner.errors import RunnerError, require_integer, require_number, suggest
from runner.spelling import GROUP, KEY, PROGRAM

if TYPE_CHECKING:
    import torch


class Device(Protocol):
    def acquire(self, local_rank: int | None = None) -> AbstractContextManager[tuple[torch.device, str]]:
        """Holds a device for the run, and gives it with a short reason for the banner.

        `local_rank` is the process's place among several ranks on this machine, which need a card each.
        """
        ...


def like_before(node: dict[str, Any], hardware: Mapping[str, Any] | None) -> dict[str, Any]:
    """The group's config, told what the run has computed on so far. A user's option may not take that."""
    if not hardware or node.get("_target_") not in ("runner.device.Auto", "runner.device.Cuda"):
        return node
    return node | {"recorded": "cpu" if hardware.get("device") == "cpu" else hardware.get("model")}


class _Option:
    """Every option takes every key, so an experiment that sets one still runs with `device=cpu`."""

    def __init__(
        self, threads: int | str = "auto", gpus: Gpus = None, min_free_gb: float = 0, recorded: str | None = None
    ) -> None:
        if threads != "auto":
            require_integer(f"{KEY}device.threads, unless auto,", threads, 1)
        require_number(f"{KEY}device.min_free_gb", min_free_gb, 0)
        self._gpus = parse_gpus(gpus)
        self._min_free_gb = min_free_gb
        self._recorded = recorded
        self.peers: Peers | None = None

    @contextlib.contextmanager
    def _claimed(self, kind: str, local_rank: int | None) -> Iterator[tuple[torch.device, str]]:
        """Holds the least-loaded device of this type."""
        import torch

        def read_cards() -> list[Card]:
            return narrow(cuda.cards() if kind == "cuda" else accelerator.cards(kind), self._gpus)

        with claim(read_cards, self._min_free_gb, local_rank, self._recorded, self.peers) as (card, reason):
            # Otherwise pinned memory and a bare "cuda" would create a context on card 0.
            (torch.cuda.set_device if kind == "cuda" else torch.accelerator.set_device_index)(card.index)
            yield torch.device(kind, card.index), reason


class Cpu(_Option):
    """The CPU."""

    @contextlib.contextmanager
    def acquire(self, local_rank: int | None = None) -> Iterator[tuple[torch.device, str]]:
        import torch

        yield torch.device("cpu"), "device=cpu"


class Mps(_Option):
    """The GPU of a Mac."""

    @contextlib.contextmanager
    def acquire(self, local_rank: int | None = None) -> Iterator[tuple[torch.device, str]]:
        import torch

        if not torch.backends.mps.is_available():
            raise RunnerError(
                f"{GROUP}device=mps needs a Mac with a Metal GPU and a torch built for it.\n"
                f"  {GROUP}device=auto takes what this machine has."
            )
        if local_rank is not None:
            raise RunnerError(
                f"{GROUP}device=mps cannot serve several ranks. Start one process, or use {GROUP}device=cpu."
            )
        yield torch.device("mps"), "device=mps"


class Cuda(_Option):
    """The least-loaded visible card."""

    @contextlib.contextmanager
    def acquire(self, local_rank: int | None = None) -> Iterator[tuple[torch.device, str]]:

        if problem := cuda.why_unavailable():
            raise RunnerError(
                f"{GROUP}device=cuda needs a GPU that torch can use: {problem}.\n"
                f"  {GROUP}device=auto falls back to the CPU; `python {PROGRAM} gpus` lists the cards."
            )
        with self._claimed("cuda", local_rank) as taken:
            yield taken


class Auto(_Option):
    """The least-loaded visible card, else another accelerator, else MPS, else the CPU."""

    @contextlib.contextmanager
    def acquire(self, local_rank: int | None = None) -> Iterator[tuple[torch.device, str]]:
        import torch

        problem = cuda.why_unavailable()
        kind = None if problem is None else accelerator.kind()
        mover = "device=cuda" if problem is None else "device.gpus=0" if kind else "device=mps"
        has_mps = local_rank is None and torch.backends.mps.is_available()
        if self._recorded == "cpu" and self._gpus is None and (problem is None or kind or has_mps):
            yield torch.device("cpu"), f"where the run began; {mover} moves it"
        elif kind and local_rank is not None and not accelerator.serves_ranks(kind):
            logging.getLogger("runner").warning(
                "Training on the CPU: this torch cannot sum %s tensors across ranks.\n"
                "  Start one process, or install the vendor's backend for torch.distributed.",
                kind,
            )
            yield torch.device("cpu"), f"{kind} cannot serve several ranks"
        elif problem is None or kind:
            with self._claimed(kind or "cuda", local_rank) as taken:
                yield taken
        elif self._gpus is not None and not usable_gpu_count(self._gpus):
            raise RunnerError(
                f"{KEY}device.gpus={self._gpus} names a GPU, but {problem}.\n"
                f"  {KEY}device.gpus=null or {GROUP}device=cpu runs without one."
            )
        elif has_mps:
            yield torch.device("mps"), "this Mac's GPU"
        else:
            if warning := cuda.idle_card_warning():
                logging.getLogger("runner").warning("%s", warning)
            yield torch.device("cpu"), problem


def parse_device(text: str | int | torch.device) -> torch.device:
    """The device for `auto`, `cpu`, `mps`, `cuda`, `cuda:N` or `N`. Raises `RunnerError` if it is not there.

    `auto` and `cuda` give the least-loaded card. The card becomes torch's current one, but stays unclaimed:
    `reserve_gpu` holds a claim.
    """
    options: dict[str, type[Device]] = {"auto": Auto, "cpu": Cpu, "cuda": Cuda, "mps": Mps}
    name = str(text).strip().lower()
    option: Device
    if numbered := re.fullmatch(r"(?:cuda:)?([0-9]+)", name):
        option = Cuda(gpus=int(numbered[1]))
    elif name.removesuffix(":0") in options:  # A tensor on MPS says that it is on "mps:0".
        option = options[name.removesuffix(":0")]()
    else:
        raise RunnerError(f"There is no device {text!r}. {suggest(name, [*options, 'cuda:N'])}")
    with option.acquire() as (device, _):
        return device
