"""Stops a `Run` of the test's own, in this process, and goes on with it."""

import contextlib
import ctypes

from project import assert_same, rows, tracked

from runner import Run
from runner.checkpoint import BestAndLatest

CONFIG = {"first": 2, "second": 5, "last": 2, "lr": 0.05, "batch_size": 4}


class Crash(BaseException):
    pass


def outside(seen):
    """Gives a function that appends to a list, where a resume cannot reach the list and put it back."""
    return ctypes.PYFUNCTYPE(None, ctypes.py_object)(([] if seen is None else seen).append)


def attempt(folder, main, stop=None, crash=None, ran=None, **checkpoint):
    """`main(run, tick)`, whose `tick(run)` asks for a stop at one step, or loses all since the last save at one."""

    note = outside(ran)

    def tick(run):
        note(run.step)
        if run.step == crash:
            raise Crash
        if run.step == stop:
            run.stop()

    with contextlib.suppress(Crash), Run(folder, CONFIG, checkpoint=BestAndLatest(**checkpoint)) as run:
        return main(run, tick)


def ending(folder, result):
    links = [folder / "checkpoints" / name for name in ("latest.pt", "best.pt")]
    return [result, rows(folder), [tracked(link) for link in links if link.exists()]]


def assert_resumes_everywhere(tmp_path, main, **checkpoint):
    """Stops at each step in turn, by `run.stop` and by a crash. Gives the result."""
    ran = []
    expected = ending(tmp_path / "whole", attempt(tmp_path / "whole", main, ran=ran, **checkpoint))
    for how, every in (("stop", None), ("crash", 1), ("crash", 3)):
        folder = tmp_path / f"{how}-{every}"
        for step in ran:
            assert attempt(folder, main, **{how: step}, every_steps=every, **checkpoint) is None
        assert_same(ending(folder, attempt(folder, main, **checkpoint)), expected)
    return expected[0]


class Interrupted(Exception):
    pass


def run_with(folder, main, stop=None, **checkpoint):
    """Calls `main(run, tick)`, where `tick(step)` raises at the start of iteration `stop`."""

    def tick(step):
        if step == stop:
            raise Interrupted

    try:
        with Run(folder, checkpoint=BestAndLatest(every_steps=1, **checkpoint)) as run:
            return main(run, tick)
    except Interrupted:
        return None


def assert_resumes(tmp_path, main, length, **checkpoint):
    expected = run_with(tmp_path / "unstopped", main, **checkpoint)
    for stop in range(1, length):
        run_with(tmp_path / "stopped", main, stop, **checkpoint)
    assert_same(run_with(tmp_path / "stopped", main, **checkpoint), expected)
    return expected
