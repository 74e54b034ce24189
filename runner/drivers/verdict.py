"""What becomes of a resume that would not be exact."""

from collections.abc import Sequence

from runner.drivers.base import Driver
from runner.errors import RunnerError
from runner.inexact import inexact
from runner.spelling import KEY

_MOST = 6


def _remedy() -> str:
    return (
        f"To go on all the same, marked as not exact, add {KEY}checkpoint.on_inexact=continue.\n"
        "  For an exact resume, seed what the code above the loop makes, and keep state in plain objects, "
        "or in a tracked\n"
        "  one with state_dict() and load_state_dict(). What does not matter can be named in run.ignore."
    )


def goes_on(driver: Driver) -> bool:
    return driver.options.on_inexact == "continue"


def judge(driver: Driver, faults: Sequence[str], hints: Sequence[str] = (), excuse: str | None = None) -> None:
    """Refuses the resume, or marks the run if there is an `excuse` or the user has asked for that."""
    if not faults:
        return
    if excuse is None and not goes_on(driver):
        lines = [*faults[:_MOST], *(f"Perhaps because {hint}" for hint in hints)]
        raise RunnerError(
            "This resume would not be exact:\n" + "".join(f"  {line}.\n" for line in lines) + f"  {_remedy()}"
        )
    for fault in faults[:_MOST]:
        inexact(f"{fault}{excuse or ''}.")
