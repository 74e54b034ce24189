"""Where two trials first differ, and which variable is to blame."""

import itertools
from dataclasses import dataclass

from runner.config.keys import leaves
from runner.observers.check.findings import UNSET, is_clock_name, is_ignored
from runner.position import Position
from runner.verify.trial import Trial


@dataclass
class Difference:
    what: str
    """`loops`, `batches`, `state`, `metrics`, `result` or `error`."""
    position: Position
    text: str


def first_difference(first: Trial, second: Trial) -> Difference | None:
    """Metrics and results that come from a clock, or are named as times or memory, are expected to differ."""

    def is_excused(key: str) -> bool:
        return is_clock_name(key) or is_ignored(key, first.boundaries[-1].excused)

    last = first.boundaries[-1].position
    clocks = {path for trial in (first, second) for each in trial.boundaries for path in each.clocks}
    clocks |= first.boundaries[-1].excused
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
            if mine.state.get(key) != theirs.state.get(key) and not is_ignored(key, clocks):
                return Difference("state", at, f"{key}, after {when}")
    if second.error:
        return Difference("error", last, f"the run failed:\n{second.error}")
    absent: dict[str, int] = {}
    for row, other in itertools.zip_longest(first.rows, second.rows, fillvalue=absent):
        for key in {**row, **other}:
            if repr(row.get(key)) != repr(other.get(key)) and not is_excused(key):
                step = (row or other)["step"]
                ahead = next((each for each in first.boundaries if each.step > step), first.boundaries[-1])
                when = ahead.after if len(ahead.loops) == 1 and ahead.step == step + 1 else f"step {step}"
                return Difference(
                    "metrics", ahead.position, f"the metric {key} at {when}: {row.get(key)} and {other.get(key)}"
                )
    results = [dict(leaves(trial.result)) for trial in (first, second)]
    if any(
        repr(results[0].get(key)) != repr(results[1].get(key)) for key in results[0] | results[1] if not is_excused(key)
    ):
        return Difference("result", last, f"the result: {first.result} and {second.result}")
    return None


def causes_of(reference: Trial, again: Trial, killed: Trial, difference: Difference | None) -> list[str]:
    """What the check found at the first restore where it matters.

    What also differs between two unstopped runs is a timer. What the source does not show to be read again is
    passed over too, unless nothing else explains a real difference.
    """
    sure: dict[str, str] = {}
    unsure: dict[str, str] = {}
    for restored in (each for each in killed.boundaries if each.restored):
        if sure or (difference is not None and restored.position > difference.position):
            break
        one, other = (each.unsaved if (each := trial.at(restored.position)) else {} for trial in (reference, again))
        for was, now in restored.differences:
            if one.get(was.route) == other.get(was.route) and (was.matters or now != UNSET):
                values = f"unstopped:       {was.shown}\n    after restoring: {now}   (at {restored.where})"
                text = f"{was.finding.problem}.\n    {values}\n    fix: {was.finding.fix}"
                (sure if was.matters else unsure).setdefault(was.finding.fix, text)
    for finding in (finding for trial in (reference, killed) for each in trial.boundaries for finding in each.findings):
        sure.setdefault(finding.fix, str(finding))
    return list((sure or (unsure if difference else {})).values())
