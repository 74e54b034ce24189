"""The place of an object, as the experiment would write it."""

import re
from collections.abc import Iterable
from typing import Any

from runner.state.graph import atoms
from runner.state.graph.kinds import ATTRIBUTES, WRAPPED


def spelt(root: str, steps: Iterable[str]) -> str:
    """A root's name and the steps from it, as the experiment would write them."""
    path = root.rpartition(":")[2].rstrip("'") + "".join(steps)
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path).lstrip(".")


def step(section: int, key: Any) -> str:
    if section == ATTRIBUTES:
        return "" if key in (WRAPPED, "cell_contents") else f".{key}"
    return f"[{key!r}]" if atoms.is_atom(type(key)) else f"[<{type(key).__name__}>]"
