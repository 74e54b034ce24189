"""Marks a stored run whose later gradients differ from those that its release would have given."""

import torch
from torch import Tensor

from runner.inexact import inexact


class RoundedScale:
    """Whether one rank saved the run under a release that scaled 16-bit gradients by a rounded number."""

    def __init__(self) -> None:
        self._rounded = False

    def check(self, scale: float, parameters: list[Tensor]) -> None:
        kinds = {p.dtype for p in parameters if p.is_cpu and p.grad is not None} if self._rounded else ()
        if any(kind.itemsize == 2 and torch.tensor(scale, dtype=kind, device="cpu").item() != scale for kind in kinds):
            self._rounded = False
            inexact("The mean of 16-bit gradients is now more precise than in the release that saved the run.")

    def state_dict(self) -> bool:
        return self._rounded

    def load_state_dict(self, state: bool) -> None:
        self._rounded = state
