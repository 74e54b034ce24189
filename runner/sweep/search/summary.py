"""What a search ends with: its best trials, what it has cost, and the command to rerun them."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from runner.config.concealing import Concealer
from runner.directory.record import RUNGS
from runner.results.ranking import BETTER, count
from runner.results.tables import print_table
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


def summarise(ranked: Sequence[Trial], goal: Goal, keys: Sequence[str], rerun_with: Sequence[str]) -> None:
    """`keys` are the dimensions, and `rerun_with` the overrides of the command that is printed."""
    sound, hide = [trial for trial in ranked if trial.losses[trial.rung] < math.inf], Concealer().override
    name, rows = f"best {goal.monitor}" if goal.monitor else "result", []
    for trial in sound[: max(_SHOWN, len(winners(ranked)) * any(each.rung < END for each in ranked))]:
        values = dict(hide(each).partition("=")[::2] for each in trial.overrides)
        reached = "finished" if trial.rung == END else f"paused at 1/{RUNGS[trial.rung]}"
        run = trial.record.id[:8] if trial.record else ""
        rows.append([run, goal.score(trial.losses[trial.rung]), reached, *(values[key] for key in keys)])
    print()
    if rows:
        print_table(["run", name, "status", *(key.lstrip("+") for key in keys)], rows)
        print(f"Ranked by {name}: {BETTER[goal.mode]} is better.\n")
    print(f"{count(len(ranked), 'trial')}: {tally(Counter(map(_status, ranked)))}")
    if known := [steps for trial in ranked if (steps := trial.steps()) and steps[1]]:
        used, whole = sum(each[0] for each in known), sum(each[1] for each in known)
        print(f"They took {count(used, 'step')}: {used / whole:.1%} of about {whole:,.0f} for running all to the end.")
    if best := [trial.record.id[:8] for trial in winners(ranked)[:_RERUN] if trial.record]:
        command = shlex.join(["rerun", *best, *map(hide, rerun_with)])
        print(f"To train the best on more seeds:\n  python {PROGRAM} {command}", flush=True)
