"""Where two trials first differ, and which variable is to blame."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from runner.position import Position
from runner.verify.probe import Boundary, Variable
from runner.verify.trial import Trial

_CLOCK = re.compile(
    r"(^|[^a-z])(time[sr]?|runtime|clock|seconds?|secs?|ms|minutes|elapsed|duration|latency|eta|speed|throughput"
    r"|per_s|[sf]ps|mem|memory)($|[^a-z])",
    re.IGNORECASE,
)


@dataclass
class Difference:
    what: str
    """`loops`, `batches`, `state`, `metrics`, `result` or `error`."""
    position: Position
    text: str


def _is_clock(key: str) -> bool:
    return bool(_CLOCK.search(key.rpartition(").")[2]))


def first_difference(first: Trial, second: Trial) -> Difference | None:
    """Metrics and `run.state` values that are named as times or memory are expected to differ."""
    last = first.boundaries[-1].position
    for mine in first.boundaries:
        at, when, theirs = mine.position, mine.after, second.at(mine.position)
        if theirs is None and second.error:
            break
        if theirs is None:
            return Difference("loops", at, f"only one of them ran {when}")
        for index, (one, other) in enumerate(itertools.zip_longest(mine.batches, theirs.batches)):
            if one != other:
                return Difference("batches", at, f"batch {index} of {when}, from loader {(one or other)[0]!r}")
        for key in {**mine.state, **theirs.state}:
            if mine.state.get(key) != theirs.state.get(key) and not (key.startswith("run.state") and _is_clock(key)):
                return Difference("state", at, f"{key}, after {when}")
    if second.error:
        return Difference("error", last, f"the run failed:\n{second.error}")
    absent: dict[str, int] = {}
    for row, other in itertools.zip_longest(first.rows, second.rows, fillvalue=absent):
        for key in {**row, **other}:
            if repr(row.get(key)) != repr(other.get(key)) and not _is_clock(key):
                step = (row or other)["step"]
                ahead = next((each for each in first.boundaries if each.step > step), first.boundaries[-1])
                when = ahead.after if len(ahead.loops) == 1 and ahead.step == step + 1 else f"step {step}"
                return Difference(
                    "metrics", ahead.position, f"the metric {key} at {when}: {row.get(key)} and {other.get(key)}"
                )
    if repr(first.result) != repr(second.result):
        return Difference("result", last, f"the result: {first.result} and {second.result}")
    return None


def _differs(name: str, one: Boundary | None, other: Boundary | None) -> bool:
    if one is None or other is None:
        return False
    checks = [each.variables[name].mark.check if name in each.variables else None for each in (one, other)]
    return checks[0] != checks[1]


def lost_variables(reference: Trial, again: Trial, killed: Trial, difference: Difference | None) -> Iterator[str]:
    """What a restore left otherwise than the unstopped run had it, at the first restore where that matters.

    A timer also differs between two unstopped runs. A temporary is not read again, or is the same
    one iteration later. Either is passed over, unless nothing else explains a real difference.
    """
    unsure: list[str] = []
    for restored in (each for each in killed.boundaries if each.restored):
        step, before = restored.position, reference.at(restored.position)
        then = next((each.position for each in reference.boundaries if each.position > step), step)
        if before is None or (difference is not None and step > difference.position):
            break
        sure: list[str] = []
        others: list[str] = []
        for name, variable in before.variables.items():
            if not _differs(name, before, restored) or _differs(name, before, again.at(step)):
                continue
            now = restored.variables.get(name)
            lasts = _differs(name, reference.at(then), killed.at(then))
            certain = now is not None and variable.mark.kind != "dataset" and (variable.carried or lasts)
            (sure if certain else others).append(_describe(name, variable, now, restored))
        if sure:
            yield from sure
            return
        unsure = others or unsure
    if difference is not None:
        yield from unsure


def _describe(name: str, was: Variable, now: Variable | None, restored: Boundary) -> str:
    values = (
        f"    unstopped:       {was.mark.shown}\n"
        f"    after restoring: {now.mark.shown if now else 'not set'}   (at {restored.where})"
    )
    if was.owner:
        attribute = name.rpartition(".")[2]
        return (
            f"{name} is not restored: the state_dict of {was.owner} is incomplete.\n{values}\n"
            f"    fix: add {attribute} to its state_dict() and load_state_dict(), or in a module make it a buffer"
        )
    start = now.mark.shown if now and now.mark.kind == "scalar" else "..."
    fix = {
        "trackable": f"run.track({name}={name})",
        "tensor": f"run.track({name}={name}) if it changes in place, else s = run.state({name}=...) and use s.{name}",
        "scalar": f"s = run.state({name}={start}), and use s.{name}",
    }.get(was.mark.kind, f"give it state_dict() and load_state_dict(), and run.track({name}={name})")
    return (
        f"{name} ({restored.place}) changes in the loop and is not tracked.\n{values}\n    fix, above the loop: {fix}"
    )
