"""`python -m runner search`: tunes settings, and pauses the trials that fall behind."""

import argparse
from importlib import metadata

from runner.cli.train import compose
from runner.config.arguments import key_of
from runner.errors import RunnerError, require_integer
from runner.front_ends.base import FrontEnd
from runner.front_ends.loaders import PLAIN_SWEEP
from runner.front_ends.task import JobError, SearchOptions, Task
from runner.spelling import KEY, PROGRAM
from runner.sweep import use_sweeper


def _check_optuna() -> None:
    found = next((each.version for each in metadata.distributions(name="optuna")), None)
    if found is None or int(found.partition(".")[0]) < 4:
        first = f"Optuna {found} is too old. Remove hydra-optuna-sweeper, which pins it.\n  " if found else ""
        raise RunnerError(
            f"{first}A search needs the `optuna` extra. In a clone of the runner: pip install '.[optuna]'"
        )


def main(argv: list[str], front_end: FrontEnd) -> int:
    parser = argparse.ArgumentParser(
        f"python {PROGRAM} search",
        usage="%(prog)s [options] [+exp=NAME] KEY=A,B,C 'KEY=tag(log, interval(A, B))' ...",
        description="Search the keys that have several values. Weak trials are paused, and the best go on.",
        allow_abbrev=False,
    )
    parser.add_argument("--trials", type=int, metavar="N", help="how many configs (default: 27, or the whole grid)")
    parser.add_argument("--sampler", choices=("tpe", "random", "grid"), default="tpe", help="(default: tpe)")
    parser.add_argument("--no-pruning", action="store_true", help="run every trial to its end")
    args, rest = parser.parse_known_args(argv)
    if args.trials is not None:
        require_integer("--trials", args.trials, 1)
    for each in (each for each in rest if key_of(each) in ("hydra/sweeper", f"{KEY}resume")):
        raise RunnerError(f"A search starts its own trials, so it takes no {key_of(each)}. Leave it out.")
    _check_optuna()

    from runner.sweep.search.sweeper import Search

    use_sweeper(Search)
    task = Task(front_end)
    task.search = SearchOptions(args.trials, args.sampler, not args.no_pruning)
    try:
        compose([*rest, PLAIN_SWEEP, *["-m"] * (not {"-m", "--multirun"} & set(rest))], task)
    except JobError as error:
        return error.code
    return 0
