"""The results of work in the background: a `Future`, or what `Pool.apply_async` gives. Only a finished one is data."""

import threading
import time
from concurrent import futures
from multiprocessing.pool import ApplyResult
from typing import Any

CLASSES = (futures.Future, ApplyResult)
_PATIENCE_SECONDS = 2


def wait_for(jobs: list[Any]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for job in jobs:
        left = max(deadline - time.monotonic(), 0)
        job.wait(left) if isinstance(job, ApplyResult) else futures.wait([job], left)


def read(job: Any) -> list[Any]:
    """Its result alone, or nothing."""
    if isinstance(job, ApplyResult):
        return [job.get()] if job.ready() and job.successful() else []
    return [job.result()] if job.done() and not job.cancelled() and job.exception() is None else []


def make(kind: Any, *_: Any) -> Any:
    return object.__new__(kind)


def write(job: Any, state: list[Any]) -> None:
    """One that the way to the checkpoint has started ends first."""
    (result,) = state
    if isinstance(job, ApplyResult):
        job.wait() if vars(job) else None
        vars(job).update(_event=(ready := threading.Event()), _success=True, _value=result)
        ready.set()
    else:
        futures.wait([job] if vars(job) else [])
        futures.Future.__init__(job)
        job.set_result(result)
