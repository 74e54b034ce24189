"""Where two trials first differ."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.keys import leaves
from runner.state.ignoring import is_ignored
from runner.verify.trial import Trial


@dataclass
class Difference:
    what: str
    """`loops`, `weights`, `metrics`, `result` or `error`."""
    text: str


def _other_values(first: Trial, second: Trial) -> Iterator[tuple[str, Difference]]:
    """Each metric and each part of the result that differs, with its name."""
    absent: dict[str, Any] = {}
    for row, other in itertools.zip_longest(first.rows, second.rows, fillvalue=absent):
        for key in (key for key in {**row, **other} if key != "time" and repr(row.get(key)) != repr(other.get(key))):
            step = (row or other)["step"]
            ahead = next((each for each in first.boundaries if each.step > step), first.boundaries[-1])
            when = ahead.after if len(ahead.loops) == 1 and ahead.step == step + 1 else f"step {step}"
            yield key, Difference("metrics", f"the metric {key} at {when}: {row.get(key)} and {other.get(key)}")
    one, other = (dict(leaves(trial.result)) for trial in (first, second))
    for key in (key for key in one | other if repr(one.get(key)) != repr(other.get(key))):
        yield key or "the result", Difference("result", f"the result: {first.result} and {second.result}")


def unsteady(first: Trial, second: Trial) -> list[str]:
    """What differs between two unstopped runs, as a time does."""
    return list(dict.fromkeys(key for key, _ in _other_values(first, second)))


def _earliest_sign(first: Trial, second: Trial) -> str | None:
    for mine in first.boundaries:
        if (theirs := second.at(mine.position)) is None:
            return None
        for index, (one, other) in enumerate(itertools.zip_longest(mine.batches, theirs.batches)):
            if one != other:
                return f"batch {index} of {mine.after}, from loader {(one or other)[0]!r}"
        if mine.weights != theirs.weights:
            return None
        for key in (key for key, each in mine.generators.items() if each != theirs.generators.get(key)):
            return f"{key}, after {mine.after}"
    return None


def first_difference(first: Trial, second: Trial, left_out: Collection[str]) -> Difference | None:
    """In the weights, the metrics or the result. Its text begins with a batch or a generator that differed sooner."""
    found = _in_outcome(first, second, left_out)
    if found and found.what != "error" and (sign := _earliest_sign(first, second)):
        found.text = f"{sign}, and then {found.text}"
    return found


def _in_outcome(first: Trial, second: Trial, left_out: Collection[str]) -> Difference | None:
    ignored = first.boundaries[-1].ignored
    for mine in first.boundaries:
        if (theirs := second.at(mine.position)) is None and second.error:
            break
        if theirs is None:
            return Difference("loops", f"only one of them ran {mine.after}")
        for key, each in mine.weights.items():
            if each != theirs.weights.get(key, each) and not is_ignored(key, ignored):
                return Difference("weights", f"{key}, after {mine.after}")
    if second.error:
        return Difference("error", f"the run failed:\n{second.error}")
    others = _other_values(first, second)
    return next((found for key, found in others if key not in left_out and not is_ignored(key, ignored)), None)
