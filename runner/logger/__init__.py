"""The `logger` group: where metric rows go, besides `metrics.jsonl`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

__all__ = ["Console", "Logger", "RunInfo"]

_MOST_ITEMS = 32


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told about its run."""

    dir: Path
    name: str
    uid: str
    """32 hex digits. The same across resumes; new for a run that starts again, and for a child run."""
    config: Mapping[str, Any]
    step: int
    """The iteration that this process starts at."""
    history: Callable[[], Iterator[dict[str, Any]]]
    """The rows of `metrics.jsonl` that stand, less those that `log` has refused and will be given again.

    Rows sent past these before a crash will be sent again too.
    """


class Logger(Protocol):
    """Used on rank 0 only. What a constructor raises refuses the run. A call that raises is made again later."""

    def open(self, run: RunInfo) -> None: ...

    def log(self, step: int, values: Mapping[str, Any]) -> None: ...

    def close(self, status: str) -> None: ...


def _items(value: Any) -> int:
    return sum(map(_items, value)) if isinstance(value, list) else 1


def brief(value: Any) -> Any:
    """A logged value for one line of a terminal: the file of a picture, and only the size of a long list."""
    if isinstance(value, list) and (items := _items(value)) > _MOST_ITEMS:
        return f"[{items:,} values]"
    if not isinstance(value, dict):
        return value
    from runner.directory.media import pointer_in  # This package imports only the standard library until it is used.

    pointer = pointer_in(value)
    return pointer.path if pointer else {key: brief(item) for key, item in value.items()}


def format_values(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={brief(v)}" for k, v in values.items())


class Console:
    """Prints each row."""

    def open(self, run: RunInfo) -> None:
        pass

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        logging.getLogger("runner").info("step %d  %s", step, format_values(values))

    def close(self, status: str) -> None:
        pass
