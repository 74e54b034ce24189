"""`python -m runner verify +exp=NAME`: short runs, with and without kills, compared bit for bit."""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from runner.cli.train import compose
from runner.config import pieces
from runner.config.keys import ours
from runner.errors import RunnerError
from runner.front_ends.base import FrontEnd
from runner.front_ends.compose import Refusal
from runner.front_ends.task import Task
from runner.launch.spec import RunSpec
from runner.position import plural
from runner.process.ranks import Ranks
from runner.spelling import GROUP, PROGRAM

if TYPE_CHECKING:
    from runner.verify.probe import Boundary, Limits


class _Verification(Task):
    """Runs while Hydra does, whose resolvers the config may call."""

    limits: "Limits"
    ranks, status = 1, 0

    def __call__(self, config: DictConfig) -> None:
        try:
            spec = self.spec(config)
            pieces.check(spec.config)
            with tempfile.TemporaryDirectory(prefix="runner-verify-") as scratch:
                self.status = _verify(spec, Path(scratch), self.limits, self.ranks)
        except RunnerError as error:
            raise Refusal(str(error)) from None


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
    return "\n  ".join([f"Exact: weights, metrics and result match over {', '.join(spans.values())}.", *missed])


def _verify(spec: RunSpec, scratch: Path, limits: "Limits", ranks: int) -> int:
    from runner.verify import trial
    from runner.verify.causes import first_difference, unsteady
    from runner.verify.probe import to_cross_ends, to_find_ends

    run_trial = functools.partial(trial.run_trial, ranks=[ranks])
    print("Running it twice, unstopped" + f", on {ranks} ranks" * (ranks > 1), flush=True)
    reference = run_trial(spec, scratch / "reference", limits, [0])
    further = to_find_ends(reference.boundaries, limits)
    scout = run_trial(spec, scratch / "scout", further, [0]) if further.reach and not reference.error else reference
    if (limits := to_cross_ends(scout.boundaries, limits)).reach:
        reference = run_trial(spec, scratch / "longer", limits, [0])
    if reference.error:
        print(f"The experiment fails even when it is not stopped:\n{reference.error}")
        return 1
    if not reference.boundaries:
        return _fail("it has no loop, so a stopped run starts again", None, ["Loop over run.epochs or run.steps."])
    again = run_trial(spec, scratch / "again", limits, [0])
    left_out = unsteady(reference, again)
    differs = functools.partial(first_difference, reference, left_out=left_out)
    if found := differs(again):
        cause = "a nondeterministic kernel, the clock, or an unseeded generator such as np.random.default_rng()."
        return _fail("two unstopped runs differ", found.text, [f"{cause} Seed it from run.cfg.seed."])

    print("Running it with 2 workers", flush=True)
    if found := differs(run_trial(spec, scratch / "workers", limits, [2])):
        cause = (
            "state inside the dataset, such as its own generator, of which each worker has a copy. Draw from the\n"
            "    global generators (random, np.random, torch) instead: they are seeded for each batch."
        )
        if ours(spec.template)["loader"]["_target_"] == "runner.loader.Plain":
            cause = f"{GROUP}loader=plain seeds each worker, not each batch. Use {GROUP}loader=seeded."
        return _fail("0 workers and 2 give different runs", found.text, [] if found.what == "error" else [cause])

    counts = [ranks]
    if ranks > 1 and reference.boundaries[-1].microbatches:
        print("Running it on 1 rank", flush=True)
        counts, found = (
            list(range(ranks, 0, -1)),
            differs(run_trial(spec, scratch / "alone", limits, [0], ranks=[1])),
        )
        if found or not reference.elastic:
            cause = (
                "something depends on the number of ranks. Each rank sees only its own microbatches: change\n"
                "    state outside the loop over them, and give values from inside it to run.average."
            )
            return _fail(f"1 rank and {ranks} give different runs", found and found.text, [cause])  # type: ignore[arg-type]

    kills = sum(each.position[-1] > 0 for each in reference.boundaries)
    print(f"Running it with SIGKILL at each of its {kills} boundaries, at 0 and 2 workers in turn", flush=True)
    killed = run_trial(spec, scratch / "killed", limits, [0, 2], kills=True, ranks=counts)
    if found := differs(killed):
        unknown = "state that no checkpoint can hold, as in a library's module, another process or a file."
        causes = (
            []
            if found.what == "error"
            else [f"perhaps {hint}." for hint in reference.boundaries[-1].hints] or [unknown]
        )
        return _fail("a resumed run differs from an unstopped one", found.text, causes)
    print(_coverage(reference.boundaries))
    if left_out:
        print(f"  Left out, as two unstopped runs differ in them: {', '.join(left_out)}.")
    if ranks > 1:
        print(
            f"  That is on 1 to {ranks} ranks."
            if counts[1:]
            else f"  That is on {ranks} ranks. Another number needs microbatches."
        )
    return 0


def main(argv: list[str], front_end: FrontEnd) -> int:
    parser = argparse.ArgumentParser(
        f"python {PROGRAM} verify",
        description="Prove that an experiment resumes exactly, or show where it first differs.",
        epilog="Give +exp=NAME, key=value and Hydra's flags as for a run.",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="iterations of each top-level loop (default: 3 epochs, or 12 steps or a short pass)",
    )
    parser.add_argument("--inner", type=int, metavar="N", help="iterations of each loop inside another (default: 6)")
    parser.add_argument(
        "--ranks", type=int, default=1, metavar="N", help="run it on N ranks, and with microbatches on 1 to N"
    )
    arguments, rest = parser.parse_known_args(argv)
    for flag, count in (("--steps", arguments.steps), ("--inner", arguments.inner), ("--ranks", arguments.ranks)):
        if count is not None and count < 1:
            raise RunnerError(f"{flag} must be at least 1, not {count}")
    if Ranks.from_environment().world_size > 1:
        raise RunnerError("verify runs as one process. Start it without torchrun or srun.")
    if not rest and front_end.entry is None:
        parser.error("name an experiment, as in +exp=NAME")
    if "-m" in rest or "--multirun" in rest:
        raise RunnerError("verify takes one config. Leave out -m.")
    if not front_end.takes_run:
        raise RunnerError(
            "The function takes no `run`, so the runner saves nothing, and there is no resume of its own to verify.\n"
            "  For an exact one, write `def main(cfg, run)`, and loop over run.epochs."
        )
    from runner.verify.probe import Limits

    task = _Verification(front_end)
    task.limits, task.ranks = Limits(arguments.steps, arguments.inner), arguments.ranks
    compose(rest, task)
    return task.status
