"""Environment variables that reach `cfg` and nothing else."""

import copy
import os
import re
from dataclasses import dataclass
from typing import Any

_LOOKS_SECRET = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?)(_|$)|(token|(^|_|api)key)(_id|_\d+)?$"
)
_OF_A_MODEL = re.compile(
    r"(^|_)((pad|eos|bos|unk|mask|sep|cls|start|end|stop|special|placeholder|max|min|num|per)_token"
    r"|(text|label|input|output|target|image|data|column|prompt|sort|metric|score|cache|split|loss|obs|rng)_key)(_id)?$"
)
_MASK = re.compile(r"<secret:([^<>]+)>")
_SHORTEST = 6  # Hiding a shorter value would garble text that merely contains it.


def looks_secret(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower())
    return bool(_LOOKS_SECRET.search(words)) and not _OF_A_MODEL.search(words)


def mask(name: str) -> str:
    return f"<secret:{name}>"


@dataclass(frozen=True)
class Secrets:
    """Holds names only, since a job is pickled into a file on its way to a cluster."""

    names: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.names)

    def hide(self, value: Any) -> Any:
        """`value` with a mask wherever its text holds a secret."""
        if not self.names:
            return value
        known = {text: mask(name) for name in self.names if len(text := os.environ.get(name, "")) >= _SHORTEST}
        pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))
        return _replaced(value, pattern, lambda match: known[match[0]]) if known else value

    def reveal(self, value: Any) -> Any:
        """The inverse, with today's secrets."""
        return _replaced(value, _MASK, lambda match: os.environ.get(match[1], match[0])) if self.names else value


def _replaced(value: Any, pattern: re.Pattern[str], new: Any) -> Any:
    if type(value) is str:
        return pattern.sub(new, value)
    if isinstance(value, dict):
        changed = copy.copy(value)  # A state dict keeps its class.
        changed.update({key: _replaced(item, pattern, new) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, pattern, new) for item in value)
    return value
