"""How text from `${oc.env:NAME}` is stored, as `<oc.env:NAME#digest>`, and when two stored values are the same."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.sameness import portable, spelt
from runner.config.secrets import URL_PASSWORD, looks_secret, mask, password_in

_DIGESTED = re.compile(r"<oc\.env:([^<>#]+)#(\w+)>")
_STAND_IN = re.compile(r"(<(?:secret|oc\.env):[^<>]+>)")


def may_be_secret(name: str) -> bool:
    return looks_secret(name) or password_in(os.environ.get(name, "")) is not None


def is_stored_as_it_is(name: str, text: str) -> bool:
    is_simple = re.fullmatch(r"true|false|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.I)
    return not text or (not may_be_secret(name) and bool(is_simple or os.path.exists(os.path.expanduser(text))))


@functools.cache
def slow_digest(salt: str, name: str, text: str) -> str:
    """Slow, so that trying out passwords against it is too."""
    return hashlib.scrypt(
        os.fsencode(text), salt=os.fsencode(f"{salt}\0{name}"), n=2**15, r=8, p=1, maxmem=2**26, dklen=8
    ).hex()


def digests_in(value: Any) -> dict[str, str]:
    """By the variable's name."""
    return dict(_DIGESTED.findall(spelt(value)))


def as_secrets(text: str, names: Collection[str]) -> str:
    """Stored text as it would be if those variables were read by `${secret:}`."""
    return _DIGESTED.sub(lambda match: mask(match[1]) if match[1] in names else match[0], text)


def holds(stored: Any, other: Any, entry: str) -> bool:
    """Whether `other` is `stored` with the digests' true text in it, or with those variables as secrets."""
    if len(parts := _DIGESTED.split(spelt(stored))) == 1:
        return False
    match = re.fullmatch(r"(<[^<>]+>|(?:[^\\]|\\.)*?)".join(map(re.escape, parts[::3])), spelt(other))
    return match is not None and all(
        found in (f"<oc.env:{name}#{digest}>", mask(name))
        or (not re.search(r'(?<!\\)"|^<', found) and slow_digest(entry, name, json.loads(f'"{found}"')) == digest)
        for name, digest, found in zip(parts[1::3], parts[2::3], match.groups(), strict=True)
    )


@dataclass(frozen=True)
class Variables:
    """Today's environment, for the runs of one function."""

    entry: str
    """The salt."""
    project: Path

    def digest(self, name: str, text: str | None = None) -> str:
        return slow_digest(self.entry, name, portable(os.environ.get(name, "") if text is None else text, self.project))

    def stand_in(self, name: str) -> str:
        return f"<oc.env:{name}#{self.digest(name)}>"

    def text(self, name: str) -> str:
        """As it would stand in a spelt parameter."""
        return spelt(portable(os.environ.get(name, ""), self.project))[1:-1]

    def is_same(self, stored: Any, now: Any) -> bool:
        """Whether a run's parameter is today's. It may have been stored in clear, or before it was called a secret."""
        parts = _STAND_IN.split(spelt(now))
        pattern = "".join(self._forms(part) if index % 2 else re.escape(part) for index, part in enumerate(parts))
        return re.fullmatch(pattern, spelt(stored)) is not None or holds(stored, now, self.entry)

    def _forms(self, stand_in: str) -> str:
        kind, name = re.split("[:#]", stand_in[1:-1])[:2]
        forms, text = [re.escape(stand_in)], self.text(name)
        if kind == "secret":
            forms += [rf"<oc\.env:{re.escape(name)}#\w+>", *['[^<>"]*'] * looks_secret(name)]
            if match := URL_PASSWORD.search(text):
                forms.append(re.escape(text[: match.start(2)]) + '[^<>"]*' + re.escape(text[match.end(2) :]))
        return f"(?:{'|'.join([*forms, *[re.escape(text)] * bool(text)])})"
