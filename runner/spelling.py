"""How this process's user types a command and the runner's keys. Messages have these words in their f-strings."""

from dataclasses import dataclass


@dataclass
class Word:
    text: str

    def __str__(self) -> str:
        return self.text


PROGRAM = Word("-m runner")
"""What follows `python` or `torchrun`, quoted for a shell."""
KEY = Word("")
"""What stands before a key of the runner's, such as `checkpoint.mode`."""
GROUP = Word("")
"""What stands before one of its groups, such as `device`."""


def spell_for_script(program: str) -> None:
    PROGRAM.text, KEY.text, GROUP.text = program, "runner.", "runner/"
