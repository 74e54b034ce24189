"""The `seeding` group: one seed for every generator, and how strict the kernels must be."""

import hashlib
import os
import random
import sys
import warnings
from typing import Protocol

from runner.seeding.operations import OncePerOperation

__all__ = ["Exact", "Fast", "Seeding", "Warn", "seed_everything"]
_VECTOR_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def derive(*parts: object) -> int:
    """A 128-bit seed. Hashed, never added, so that seed 0's second pass is not seed 1's first."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest(), "little")


def seed_everything(seed: int) -> None:
    """Seeds Python, NumPy, and torch on every device."""
    import numpy as np
    import torch

    from runner.seeding import numpy_bits

    numpy_bits.install()
    random.seed(seed)
    np.random.seed(seed if 0 <= seed < 2**32 else derive(seed) % 2**32)
    torch.manual_seed(seed)


class Seeding(Protocol):
    def apply(self, seed: int) -> None:
        """Called before the experiment is imported, and again before its function runs."""


class Exact:
    """Deterministic kernels only: an operation that has none raises."""

    def apply(self, seed: int) -> None:
        _choose_kernels("error")
        seed_everything(seed)


class Warn:
    """Deterministic kernels where they exist, and one warning for each operation that has none."""

    def apply(self, seed: int) -> None:
        _choose_kernels("warn")
        if not isinstance(warnings.showwarning, OncePerOperation):
            warnings.showwarning = OncePerOperation(warnings.showwarning)
        seed_everything(seed)


class Fast:
    """Allows nondeterministic kernels, and lets cuDNN pick the fastest."""

    def apply(self, seed: int) -> None:
        _choose_kernels("default")
        seed_everything(seed)


def _tell_libraries() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("FLASH_ATTENTION_DETERMINISTIC", "1")  # Hugging Face's.
    wanted = os.environ.setdefault("TORCHINDUCTOR_DETERMINISTIC", "1") == "1"
    # The compiler reads its variable on import, which a sweep's launcher or a notebook has done already.
    compiler = sys.modules.get("torch._inductor.config")
    if wanted and compiler is not None:
        compiler.deterministic = True  # type: ignore[attr-defined]


def _call_vector_functions() -> None:
    """MKL picks a kernel at a process's first call. If several threads make that call together, one of them now and
    then gets a less exact kernel. A resume would meet this in the middle of a run, as in Adam's square root."""
    import torch

    for dtype in (torch.float32, torch.float64):
        one = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _VECTOR_FUNCTIONS.split():
            getattr(torch, name)(one)


def _choose_kernels(mode: str) -> None:
    if wanted := mode != "default":
        _tell_libraries()
    import torch
    import torch.utils.deterministic

    _call_vector_functions()
    # The same switch as `use_deterministic_algorithms`, which spends seconds importing the compiler.
    torch.set_deterministic_debug_mode(mode)
    # Filling every new tensor costs time, and helps only code that reads memory it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = wanted
    torch.backends.cudnn.benchmark = not wanted
