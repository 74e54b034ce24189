"""What a search ends with: its best trials, what it has cost, and the command to rerun them."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from runner.config.concealing import Concealer
from runner.directory.record import RUNGS
from runner.results import StoredRun
from runner.results.listing import INEXACT
from runner.results.ranking import BETTER, count
from runner.results.tables import print_table, printable
from runner.results.versions import versions_of
from runner.spelling import PROGRAM
from runner.sweep.display import tally
from runner.sweep.search.trial import END, Goal, Trial

_SHOWN, _RERUN = 5, 3


def _status(trial: Trial) -> str:
    if trial.outcome and trial.outcome.status not in ("finished", "paused"):
        return trial.outcome.status
    return "not finite" if trial.losses[trial.rung] == math.inf else "finished" if trial.rung == END else "paused"


def winners(ranked: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in ranked if _status(trial) == "finished"]


def _steps_to_the_end(ranked: Sequence[Trial]) -> float:
    """A trial that is paused is taken to go on as the winner did from its first rung."""
    winner = next((trial.record for trial in winners(ranked)), None)
    if winner is None:
        return 0
    growth = winner.step / max(winner.rungs[0]["step"], 1) if winner.rungs else 1
    return sum(
        trial.record.rungs[0]["step"] * growth if trial.record and _status(trial) == "paused" else trial.steps
        for trial in ranked
    )


def _notes(ranked: Sequence[Trial]) -> list[str]:
    runs = [StoredRun(t.outcome.folder, t.record) for t in ranked if t.outcome and t.outcome.folder and t.record]
    notes = [
        f"The trials used different versions of {', '.join(each.changed[:3])}, so their scores may not be comparable."
        for each in versions_of(runs).values()
        if each.changed
    ]
    if marked := sum(bool(run.record.inexact) for run in runs):
        notes.append(f"Not exact: in {count(marked, 'trial')}, {INEXACT}. `ls` marks them.")
    return notes


def summarise(ranked: Sequence[Trial], goal: Goal, keys: Sequence[str], rerun_with: Sequence[str]) -> None:
    """`keys` are the dimensions, and `rerun_with` the overrides of the command that is printed."""
    sound, hide = [trial for trial in ranked if trial.losses[trial.rung] < math.inf], Concealer().override
    name, rows = f"best {goal.monitor}" if goal.monitor else "result", []
    has_folds = goal.monitor and any(trial.record and trial.record.earlier_bests for trial in ranked)
    name = f"mean {name}" if has_folds else name
    for trial in sound[:_SHOWN]:
        values = dict(hide(each).partition("=")[::2] for each in trial.overrides)
        reached = "finished" if trial.rung == END else f"paused at 1/{RUNGS[trial.rung]}"
        run = trial.record.id[:8] if trial.record else ""
        rows.append([run, goal.score(trial.losses[trial.rung]), reached, *(values[key] for key in keys)])
    print()
    if rows:
        print_table(["run", name, "status", *(key.lstrip("+") for key in keys)], rows)
        over = ", over the models that each trial has trained" if has_folds else ""
        print(f"Ranked by {name}{over}: {BETTER[goal.mode]} is better.", *map(printable, _notes(ranked)), "", sep="\n")
    print(f"{count(len(ranked), 'trial')}: {tally(Counter(map(_status, ranked)))}")
    used = sum(trial.steps for trial in ranked)
    if whole := _steps_to_the_end(ranked):
        print(f"They took {count(used, 'step')}: {used / whole:.1%} of about {whole:,.0f} for running all to the end.")
    if best := [trial.record.id[:8] for trial in winners(ranked)[:_RERUN] if trial.record]:
        command = shlex.join(["rerun", *best, *map(hide, rerun_with)])
        print(f"To train the best on more seeds:\n  python {PROGRAM} {command}", flush=True)
