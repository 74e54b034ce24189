"""Messages name commands and keys as `python -m runner` takes them. This spells them as a user's script does."""

import re
from dataclasses import dataclass

from runner.config.keys import GROUPS
from runner.errors import RunnerError

PROGRAM = "python -m runner"
_START = r"(?<![^\s(`'])"  # Not inside a path, or after `runner.`
_OPTIONS = "auto|cpu|cuda|mps|exact|warn|fast|seeded|plain|none|latest|project|script|hashed|named|timestamped|NAME"
_KEY = re.compile(
    rf"{_START}(\+*)((?:code|overwrite|resume|init_from|name(?==OTHER))=|(?:{'|'.join(GROUPS)}|diagnostics)\.(?!py\b|pt\b)[a-z_]+\b(?!\(|:))"
)
_GROUP = re.compile(rf"{_START}((?:{'|'.join(GROUPS)})=(?:{_OPTIONS})\b|checkpoint/storage)")
_LAUNCHED = re.compile(r"(torchrun \S+) -m runner")


class Unworded(RunnerError):
    """A refusal whose commands are spelt for their own program already."""


@dataclass(frozen=True)
class Wording:
    script: str | None = None
    """What follows `python` to start it, quoted for a shell."""

    def __call__(self, text: str) -> str:
        if self.script is None:
            return text
        traced = "Traceback (most recent" in text  # Its indented lines are the user's code.
        return "\n".join(line if traced and line.startswith("  ") else self._line(line) for line in text.split("\n"))

    def _line(self, line: str) -> str:
        line = _GROUP.sub(r"runner/\1", _KEY.sub(r"\1runner.\2", line))
        return _LAUNCHED.sub(lambda match: f"{match[1]} {self.script}", line).replace(PROGRAM, f"python {self.script}")
