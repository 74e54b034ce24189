"""Masks for secrets in text that the experiment prints, logs, returns or tracks."""

import copy
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

_LOOKS_SECRET = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?)(_|$)|(token|(^|_|api)key)(_id|_\d+)?$"
    r"|(^|_)(pass|pwd|auth|authorization)$"
)
_OF_A_MODEL = re.compile(
    r"(^|_)((pad|eos|bos|unk|mask|sep|cls|start|end|stop|special|placeholder|max|min|num|per)_token"
    r"|(text|label|input|output|target|image|data|column|prompt|sort|metric|score|cache|split|loss|obs|rng)_key"
    r"|(forward|backward|first|second|single|one|two|multi|low|high|band)_pass)(_id)?$"
)
URL_PASSWORD = re.compile(
    r"(://[^\s:/@<]*:|[?&;]\w*?(?:pwd|token|secret|api_?key|sig|signature)=|\bpassword=)"
    r"((?<=:)[^\s/]+(?=@)|(?<==)<hidden \d+>|(?<==)[^\s&;'\"]+)",
    re.I,
)
"""What leads up to the password, and the password."""
_MASK = re.compile(r"<(secret|oc\.env|password):([^<>#]+)(?:#\w+)?>")
_SHORT = 6  # A shorter value is masked only as a whole word, since other words may contain it.


@functools.lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower())
    return bool(_LOOKS_SECRET.search(words)) and not _OF_A_MODEL.search(words) and name != "PWD"


def password_in(text: str) -> str | None:
    return match[2] if (match := URL_PASSWORD.search(text)) else None


def mask(name: str) -> str:
    return f"<secret:{name}>"


class Secrets:
    def __init__(self, masks: Mapping[str, str] | None = None) -> None:
        """`masks` are by the text that each hides."""
        self.masks = {text: each for text, each in (masks or {}).items() if text.strip()}
        words = (
            re.escape(text) if len(text) >= _SHORT else rf"(?<!\w){re.escape(text)}(?!\w)"
            for text in sorted(self.masks, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join([r"<(?:secret|oc\.env|password):[^<>]+>", *words]))

    def __bool__(self) -> bool:
        return bool(self.masks)

    def hide(self, value: Any) -> Any:
        """`value` with a mask wherever its text holds a secret."""
        return _replaced(value, self._pattern, lambda match: self.masks.get(match[0], match[0])) if self else value


def reveal(value: Any) -> Any:
    """`value` with today's text in the place of each mask."""

    def today(match: re.Match[str]) -> str:
        text = os.environ.get(match[2], match[0])
        return (password_in(text) or match[0]) if match[1] == "password" else text

    return _replaced(value, _MASK, today)


def _replaced(value: Any, pattern: re.Pattern[str], new: Callable[[re.Match[str]], str]) -> Any:
    if type(value) is str:
        return pattern.sub(new, value)
    if isinstance(value, dict):
        changed = copy.copy(value)  # A state dict keeps its class.
        changed.update({key: _replaced(item, pattern, new) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, pattern, new) for item in value)
    return value
