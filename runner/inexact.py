"""The one way to a run's `*` mark."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

log = logging.getLogger("runner")
_MOST_REASONS = 20


@dataclass
class _Mark:
    reasons: list[str]
    report: Callable[..., None]
    said: set[str] = field(default_factory=set)


_attempts: list[_Mark] = []


def inexact(reason: str, advice: str = "") -> None:
    """Says that the run may differ from one that was never stopped. `reason` is a sentence, and is stored.

    Call it in the run's own process, on any rank. Rank 0 hears of the others' reasons at the next save.
    """
    mark = _attempts[-1] if _attempts else _Mark([], lambda **_: None)
    if reason not in mark.said and len(mark.said) < _MOST_REASONS:
        mark.said.add(reason)
        log.warning("This run is not exact, and is marked so:\n  %s%s", reason, advice and f"\n  {advice}")
    if reason not in mark.reasons and len(mark.reasons) < _MOST_REASONS:
        mark.reasons.append(reason)
        mark.report(inexact=list(mark.reasons))


def is_marked() -> bool:
    return bool(_attempts and _attempts[-1].reasons)


def share_reasons(gather: Callable[[list[str]], list[list[str]]]) -> None:
    """On all ranks together: each takes on the reasons of the others."""
    own = list(_attempts[-1].reasons) if _attempts else []
    for reason in (reason for reasons in gather(own) for reason in reasons if reason not in own):
        inexact(reason)


@contextlib.contextmanager
def marking(earlier: Iterable[str] = (), report: Callable[..., None] = lambda **_: None) -> Iterator[None]:
    """For one attempt at a run, which has the `earlier` reasons already. `report` takes fields of `run.json`."""
    _attempts.append(_Mark(list(earlier), report))
    try:
        yield
    finally:
        _attempts.pop()
