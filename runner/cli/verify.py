"""`python -m runner verify +exp=NAME`: short runs, with and without kills, compared bit for bit."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from runner.cli.train import compose
from runner.config import pieces
from runner.config.template import resolve
from runner.errors import RunnerError
from runner.launch.job import Job
from runner.launch.task import Task
from runner.position import plural
from runner.process.ranks import Ranks

if TYPE_CHECKING:
    from runner.verify.probe import Boundary, Limits


class _Collect(Task):
    found: Job | None = None

    def __call__(self, config: DictConfig) -> None:
        self.found = self.job(config)


def _fail(comparison: str, difference: str | None, causes: list[str]) -> int:
    print(f"NOT EXACT: {comparison}.")
    if difference:
        print(f"  First difference: {difference}")
    for cause in causes[:8]:
        print(f"  Cause: {cause}")
    return 1


def _coverage(boundaries: "list[Boundary]") -> str:
    """What was run, and what was not."""
    furthest = {each.position[:-1]: each.loops[-1] for each in boundaries}
    spans: dict[tuple[object, str], str] = {}
    missed: dict[str, None] = {}
    for key, loop in furthest.items():
        units, count, total = plural(loop["unit"]), loop["count"], loop["total"]
        span = f"{units} 0 to {count - 1}" + ("" if total is None else f" of {total}")
        if count:
            spans[key[::2], span] = span + " in each" * (len(key) > 1)
        if total is None or count < total:
            missed[f"Later {units} were not run: {'--inner' if len(key) > 1 else '--steps'} N covers more."] = None
    for which, span in spans.items():
        if sum(other[0] == which[0] for other in spans) > 1:
            spans[which] = span.replace(" in each", " in some")
    return "\n  ".join([f"Exact: state, batches, metrics and result match over {', '.join(spans.values())}.", *missed])


def _verify(job: Job, scratch: Path, limits: "Limits") -> int:
    from runner.verify.causes import causes_of, first_difference
    from runner.verify.probe import to_cross_ends, to_find_ends
    from runner.verify.trial import run_trial

    print("Running it twice, unstopped", flush=True)
    reference = run_trial(job, scratch / "reference", limits, [0])
    further = to_find_ends(reference.boundaries, limits)
    scout = run_trial(job, scratch / "scout", further, [0]) if further.reach and not reference.error else reference
    if (limits := to_cross_ends(scout.boundaries, limits)).reach:
        reference = run_trial(job, scratch / "longer", limits, [0])
    if reference.error:
        print(f"The experiment fails even when it is not stopped:\n{reference.error}")
        return 1
    if not reference.boundaries:
        return _fail("it has no loop, so a stopped run starts again", None, ["Loop over run.epochs or run.steps."])
    if all(key.startswith("the global") for each in reference.boundaries for key in each.state):
        return _fail("nothing is tracked, so a stopped run starts again", None, ["Give the model to run.track."])
    again = run_trial(job, scratch / "again", limits, [0])
    if found := first_difference(reference, again):
        cause = "a nondeterministic kernel, the clock, or an unseeded generator such as np.random.default_rng()."
        return _fail("two unstopped runs differ", found.text, [f"{cause} Seed it from run.cfg.seed and track it."])

    print("Running it with 2 workers", flush=True)
    if found := first_difference(reference, run_trial(job, scratch / "workers", limits, [2])):
        cause = (
            "state inside the dataset, such as its own generator, of which each worker has a copy. Draw from the\n"
            "    global generators (random, np.random, torch) instead: they are seeded for each batch."
        )
        if job.template["loader"]["_target_"] == "runner.loader.Plain":
            cause = "loader=plain seeds each worker, not each batch. Use loader=seeded."
        return _fail("0 workers and 2 give different runs", found.text, [] if found.what == "error" else [cause])

    kills = sum(each.position[-1] > 0 for each in reference.boundaries)
    print(f"Running it with SIGKILL at each of its {kills} boundaries, at 0 and 2 workers in turn", flush=True)
    killed = run_trial(job, scratch / "killed", limits, [0, 2], kills=True)
    found = first_difference(reference, killed)
    causes = causes_of(reference, again, killed, found)
    if found or causes:
        unknown = "something that changes in the loop is not tracked, where the check cannot see it."
        return _fail("a resumed run differs from an unstopped one", found and found.text, causes or [unknown])  # type: ignore[arg-type]
    print(_coverage(reference.boundaries))
    return 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner verify",
        description="Prove that an experiment resumes exactly, or name what it forgets to track.",
    )
    parser.add_argument("overrides", nargs="+", help="+exp=NAME and key=value, as for a run")
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="iterations of each top-level loop (default: 3 epochs, or 12 steps or a short pass)",
    )
    parser.add_argument("--inner", type=int, metavar="N", help="iterations of each loop inside another (default: 6)")
    arguments = parser.parse_intermixed_args(argv)
    for flag, count in (("--steps", arguments.steps), ("--inner", arguments.inner)):
        if count is not None and count < 1:
            raise RunnerError(f"{flag} must be at least 1, not {count}")
    if Ranks.from_environment().world_size > 1:
        raise RunnerError("verify runs as one process. Start it without torchrun or srun.")
    task = _Collect()
    compose(arguments.overrides, task)
    assert task.found is not None
    pieces.check(resolve(task.found.template))
    from runner.verify.probe import Limits

    with tempfile.TemporaryDirectory(prefix="runner-verify-") as scratch:
        return _verify(task.found, Path(scratch), Limits(arguments.steps, arguments.inner))
