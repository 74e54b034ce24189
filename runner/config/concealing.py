"""Keeps what was typed or written in clear, and looks like a secret, out of names, tables, pages and loggers."""

import re
from collections.abc import Mapping
from typing import Any

from runner.config.secrets import URL_PASSWORD, Secrets, looks_secret

_STAND_IN = re.compile(r"""['"]?(<(secret|oc\.env):[^<>]+>|<hidden( \d+)?>|\$\{[^{}]*\}|none|null|)['"]?""", re.I)
_EVEN_AS_NUMBER = re.compile(r"secret|passw|passphrase", re.I)
_OVERRIDE = re.compile(r"^([^=]+)(=)(.*)", re.S)
_IN_BRACES = re.compile(r"(?<=[{, ])(\w+)(: *)([^,{}\[\]]+)")
_YAML_LINE = re.compile(r"([\w.-]+)(: )(.+)")


class Concealer:
    """Numbers what it hides, so that values which differ still do."""

    def __init__(self) -> None:
        self._masks: dict[str, str] = {}

    def _mask(self, text: str) -> str:
        if _STAND_IN.fullmatch(text):
            return text
        return self._masks.setdefault(text, f"<hidden {len(self._masks) + 1}>" if self._masks else "<hidden>")

    def value(self, value: Any, key: str = "") -> Any:
        """`value` may be a whole config."""
        if isinstance(value, Mapping):
            return {name: self.value(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, key) for item in value]
        name = key.rpartition(".")[2]
        if (isinstance(value, str) or (type(value) is int and _EVEN_AS_NUMBER.search(name))) and looks_secret(name):
            return self._mask(str(value))
        return URL_PASSWORD.sub(lambda match: match[1] + self._mask(match[2]), value) if type(value) is str else value

    def _pair(self, match: re.Match[str]) -> str:
        key, sign, text = match.groups()
        hidden = self.value(int(text) if text.isdecimal() else text, key.lstrip("+~"))
        return match[0] if isinstance(hidden, int) or text in ("true", "false") else f"{key}{sign}{hidden}"

    def override(self, word: str) -> str:
        return _OVERRIDE.sub(self._pair, _IN_BRACES.sub(self._pair, word))

    def yaml(self, text: str) -> str:
        return str(self.value(_YAML_LINE.sub(self._pair, text)))

    def mentions(self, value: Any) -> Any:
        """Hides what it has hidden so far in other text too, such as a traceback."""
        return self.value(Secrets(self._masks).hide(value))
