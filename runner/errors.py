"""Errors that name their cause and remedy, and the helpers that word them."""

import difflib
from collections.abc import Iterable


class RunnerError(Exception):
    """A refusal. The command prints the message without a traceback and exits with status 2."""


class RunningError(RunnerError):
    """Another process holds the run."""


class MisuseError(RunnerError):
    """The experiment's code broke a rule of `Run`. It fails the run, and keeps its traceback."""


class SaveError(RunnerError):
    """State that the run depends on could not be written. It fails the run."""


class LostError(SaveError):
    """The run's folder is no longer this process's to write."""


class DivergedError(SaveError):
    """A value is NaN or infinite, under `diagnostics.on_nan=stop`. It fails the run, and nothing more is saved."""


class UnreadableError(RunnerError):
    """The filesystem would not give a file, which says nothing about its content."""


class DamagedError(RunnerError):
    """A checkpoint is not as it was written."""


class MirrorError(RunnerError):
    """The mirror's store has failed, and may answer again."""


class GoneError(MirrorError):
    """The store has no such object."""


class DeniedError(MirrorError):
    """The store has refused, and would again."""


class PartedError(RunnerError):
    """A run's folder and its mirror each have something that the other has not."""


def closest(name: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The option that `name` is most likely a misspelling of."""
    matches = difflib.get_close_matches(name, [str(option) for option in options], n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name and lists the others."""
    names = sorted(str(option) for option in options)
    match = closest(name, names)
    listing = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return (f"Did you mean {match}? " if match else "") + f"Available: {listing or 'none'}"


def require_integer(key: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise RunnerError(f"{key} must be a whole number of at least {minimum}, not {value!r}")


def require_number(key: str, value: object, minimum: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= minimum:
        raise RunnerError(f"{key} must be a number of at least {minimum}, not {value!r}")


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise RunnerError(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")
