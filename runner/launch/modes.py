"""Refuses a `checkpoint.mode` that would keep the worst model, unless the user has asked for just that."""

from collections.abc import Iterable

from runner.config.arguments import key_of
from runner.config.keys import Config
from runner.direction import usual_mode
from runner.errors import RunnerError
from runner.spelling import KEY


def is_typed(overrides: Iterable[str], key: str = "mode") -> bool:
    return any(key_of(each).removeprefix("runner.") == f"checkpoint.{key}" for each in overrides)


def check_mode(settings: Config, overrides: list[str]) -> None:
    """A file's mode is for the file's monitor, and another monitor may have been typed."""
    monitor, mode = (settings["checkpoint"].get(key) for key in ("monitor", "mode"))
    usual = usual_mode(monitor) if isinstance(monitor, str) and mode else None
    if usual not in (None, mode) and not is_typed(overrides):
        raise RunnerError(
            f"{KEY}checkpoint.mode is {mode}, "
            f"so the {'lowest' if mode == 'min' else 'highest'} {monitor} would count as "
            f"best.\n  Add {KEY}checkpoint.mode={usual}, or type {KEY}checkpoint.mode={mode} to insist."
        )
