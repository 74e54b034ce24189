"""A search, in the place of Hydra's own sweeper."""

import contextlib
import logging
import random
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

from runner.config.arguments import key_of, quote
from runner.config.keys import ours
from runner.config.overrides import parse
from runner.direction import unclear_mode
from runner.directory.names import CODE
from runner.errors import RunnerError
from runner.front_ends.loaders import PLAIN_SWEEP
from runner.front_ends.task import JobError
from runner.launch.spec import RunSpec
from runner.spelling import KEY, PROGRAM
from runner.sweep.display import tell_causes
from runner.sweep.jobs import Job, Jobs, composed_as, look
from runner.sweep.queue import Queued
from runner.sweep.search.halving import Halving
from runner.sweep.search.proposals import Proposals
from runner.sweep.search.space import Choice, Interval, Space
from runner.sweep.search.summary import summarise, winners
from runner.sweep.search.trial import Goal

log = logging.getLogger("runner")
_USUAL_TRIALS = 27
_MOST_CHECKED = 50
_SEEDS = ("seed", "runner.seed")


class Search(Sweeper):
    def __init__(self, max_batch_size: int | None, params: dict[str, Any] | None = None) -> None:
        self._params = [f"{key}={value}" for key, value in (params or {}).items()]

    def setup(self, **given: Any) -> None:
        self.config, self.launcher = given["config"], Plugins.instance().instantiate_launcher(**given)

    def sweep(self, arguments: list[str]) -> None:
        if not isinstance(launcher := self.launcher, Queued):
            raise RunnerError("A search pauses its trials, which takes hydra/launcher=local or hydra/launcher=slurm.")
        jobs = launcher.jobs
        options, parser = jobs.task.search, OverridesParser.create(jobs.context.config_loader)
        assert options is not None
        given = parser.parse_overrides([*self._params, *arguments])
        space = Space(given)
        _check_space(space, options.sampler)
        spec = _spec(jobs, space.overrides(space.draw(random.Random(0))))
        goal = _goal(spec, options.prunes)
        _check_alike(jobs, space, spec, goal, options.prunes)
        if spec.settings["device"].get("threads") == "auto":  # A share of the CPUs would follow the number of jobs.
            space = Space([*given, *parse([f"{KEY}device.threads=1"])])
        count = min(options.trials or (space.size if options.sampler == "grid" else _USUAL_TRIALS), space.size)
        if spec.settings["code"] == "saved":
            jobs.task.saved_code = _code_of(jobs, Proposals(space, options.sampler, spec.settings["seed"]).ask())
        halving = Halving(Proposals(space, options.sampler, spec.settings["seed"]), goal, count, options.prunes)
        code = launcher.run(halving.due, count)
        halving.due()  # Takes in the jobs that have ended last.
        outcomes = [trial.outcome for trial in halving.trials if trial.outcome and trial.outcome.status != "refused"]
        tell_causes([*filter(None, [halving.halt]), *outcomes])  # One refusal stands for all.
        if code or halving.halt:
            is_refused = not code and halving.halt and halving.halt.status == "refused"
            log.error("The search has not ended. %sRepeat the command to go on.", "Mend that. " * bool(is_refused))
            raise JobError(code or (2 if is_refused else 1))
        with contextlib.suppress(OSError):
            summarise(halving.ranked(), goal, list(space.dimensions), self._rerun_with(spec))
        if any(trial.deaths for trial in halving.trials):
            log.error("A trial that was killed again and again ranks last. Repeat the command to try it again.")
            raise JobError(1)
        if not winners(halving.ranked()):
            log.error("No trial has finished with a finite score.")
            raise JobError(1)

    def _rerun_with(self, spec: RunSpec) -> list[str]:
        hydra: Any = self.config and self.config.hydra
        root, first = str(spec.settings["directory"].get("root", "runs")), spec.settings["seed"]
        seed = "seed" if ours(spec.template)["seed"] == "${seed}" else f"{KEY}seed"
        launcher = [each for each in hydra.overrides.hydra if each != PLAIN_SWEEP and "launcher" in key_of(each)]
        place = [f"{KEY}directory.root={root if root.isidentifier() else quote(root)}"] * (root != "runs")
        return [f"{seed}={','.join(str(first + n) for n in range(5))}", *place, *launcher]


def _spec(jobs: Jobs, overrides: tuple[str, ...]) -> RunSpec:
    with composed_as(config := jobs.config(Job(0, overrides))):
        spec = jobs.task.spec(config)
        spec.settings  # noqa: B018  # Resolved while Hydra has this job's config.
    return spec


def _code_of(jobs: Jobs, overrides: tuple[str, ...]) -> Path | None:
    """That of the first trial. New trials must have it too, or they could not be compared with the others."""
    plan, _ = look(jobs.task, jobs.config(Job(0, overrides)))
    return (plan.folder / CODE).absolute() if plan and (plan.folder / CODE).is_dir() else None


def _check_space(space: Space, sampler: str) -> None:
    if not space.dimensions:
        raise RunnerError(
            "There is nothing to search. Give a key several values, as in width=16,64,256 or\n"
            "  'lr=tag(log, interval(1e-5, 1))', here or under hydra.sweeper.params."
        )
    for key in (key for key in space.dimensions if key.lstrip("+") in _SEEDS):
        raise RunnerError(
            f"{key} cannot be searched, as the luckiest seed would be called the best. Give it one value.\n"
            f"  Afterwards, train the best trials on more seeds with: python {PROGRAM} rerun RUN {key}=0,1,2"
        )
    for key, each in space.dimensions.items() if sampler == "grid" else ():
        if isinstance(each, Interval) and not each.is_whole:
            raise RunnerError(f"{key} is an interval, which has no grid. List its values, or leave out --sampler grid.")


def _goal(spec: RunSpec, prunes: bool) -> Goal:
    settings = spec.settings
    policy = settings["checkpoint"]
    monitor, mode = policy.get("monitor"), policy.get("mode")
    if settings["seed"] is None:
        raise RunnerError(f"The seed decides which trials a search has, so it cannot be null. Add {KEY}seed=0.")
    if settings["overwrite"] or settings["resume"] is not None:
        raise RunnerError(
            f"A search goes on with its trials by itself, so it takes no {KEY}overwrite and no {KEY}resume.\n"
            f"  To start again, give it another {KEY}name, or delete its runs with `python {PROGRAM} rm`."
        )
    if monitor and not mode:
        raise unclear_mode(monitor)
    to_the_end = f"add --no-pruning{'' if mode else f' {KEY}checkpoint.mode=max (or min)'} to run each to its end"
    if not monitor and (prunes or not mode):
        raise RunnerError(
            f"A search compares its trials by {KEY}checkpoint.monitor, which is not set.\n"
            f"  Set it to a metric that the loop logs, or {to_the_end} and compare the results."
        )
    if prunes and not spec.entry.takes_run:
        raise RunnerError(f"The function takes no `run`, so its trials cannot be paused. Let it, or {to_the_end}.")
    if prunes and policy.get("keep_last", 0 if policy["_target_"].endswith(".Nothing") else 1) == 0:
        raise RunnerError(f"Trials that keep no checkpoint cannot be paused. Keep one, or {to_the_end}.")
    return Goal(monitor, mode)


def _check_alike(jobs: Jobs, space: Space, spec: RunSpec, goal: Goal, prunes: bool) -> None:
    """The choices are composed first, so that a misspelt one is found before anything trains."""
    point = space.draw(random.Random(0))
    for key, dimension in space.dimensions.items():
        for value in range(min(dimension.size, _MOST_CHECKED)) if isinstance(dimension, Choice) else ():
            other = _spec(jobs, space.overrides(point | {key: value}))
            if (_goal(other, prunes), other.settings["seed"]) != (goal, spec.settings["seed"]):
                raise RunnerError(
                    f"{key} changes {KEY}checkpoint.monitor, its mode or the seed, so the trials could not be compared."
                    "\n  Give those one value on the command line."
                )
