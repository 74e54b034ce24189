"""What to tell the user about an operation that has no deterministic kernel."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from runner.inexact import inexact
from runner.spelling import GROUP

_COMPLAINT = re.compile(
    r"(\S[^\n]*?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
    r"|is not deterministic because it uses (CuBLAS)"
)
# By a part of the kernel's name. The first that fits is given.
_REWRITES = {
    "avg_pool3d": "reshape each window into dimensions of its own, and take their mean",
    "median": "take the middle of x.sort(dim, stable=True)",
    "put_": "use index_put_, or assign to x.view(-1)[index]",
    "attention": "call it inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or use {group}seeding=exact",
    "cublas": "set CUBLAS_WORKSPACE_CONFIG=:4096:8 before the process starts",
}
Frames = Iterable[tuple[FrameType, int]]


def operation_in(message: str) -> str | None:
    """The kernel that one of torch's errors or warnings calls nondeterministic."""
    match = _COMPLAINT.search(message)
    return match and re.split(r"""Error(?:: |\(["'])""", match[1] or match[2])[-1]


def _place(frames: Frames) -> str:
    """The innermost line of the user's own code. `frames` go inwards."""
    installed = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])]
    installed += [str(Path(file).parent) for file in [getattr(sys.modules.get("torch"), "__file__", None)] if file]
    for frame in reversed(traceback.StackSummary.extract(frames)):
        path = Path(frame.filename)
        library = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, installed))
        if not library and not frame.filename.startswith(("<frozen", "<string")):
            return f"\n  at {os.path.relpath(path)}, line {frame.lineno}: {frame.line}"
    return ""


def describe(operation: str, frames: Frames) -> str:
    """Where the operation ran, and how else to write it, as lines to follow a headline."""
    text = _place(frames)
    if "backward" in operation:
        text += "\n  It is part of the backward pass. torch.autograd.set_detect_anomaly(True) shows the forward call."
    rewrite = next((rewrite for part, rewrite in _REWRITES.items() if part in operation.lower()), None)
    return text + (f"\n  To make it deterministic, {rewrite.format(group=GROUP)}." if rewrite else "")


class OncePerOperation:
    """A `warnings.showwarning`. Python's own memory of warnings is wiped whenever a library changes a filter."""

    def __init__(self, others: Callable[..., None]) -> None:
        self._others = others
        self._told: set[str] = set()

    def __call__(self, message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        operation = operation_in(str(message))
        if operation is None:
            self._others(message, *arguments, **keywords)
        else:
            frames = reversed(list(traceback.walk_stack(sys._getframe())))
            advice = "" if operation in self._told else describe(operation, frames).strip()
            self._told.add(operation)
            inexact(f"{operation} is not deterministic, so a repeated or resumed run may end with other bits.", advice)
