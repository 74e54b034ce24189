"""`python -m runner eval RUN`: the code below a run's loop, on one of its checkpoints."""

import argparse
import contextlib
import functools
import logging
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from runner.cli.train import check_is_run_of, compose
from runner.config import pieces
from runner.config.arguments import key_of, quote
from runner.config.keys import ours, setting, with_ours
from runner.directory.record import RunRecord, read_record
from runner.directory.view import viewing
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError
from runner.front_ends.base import FrontEnd
from runner.front_ends.compose import Refusal
from runner.front_ends.task import Task
from runner.launch import entry, environment
from runner.launch.attempt import show_result
from runner.launch.changed_variables import check_variables
from runner.launch.init_source import initial_weights
from runner.launch.masks import masks_of
from runner.launch.spec import RunSpec
from runner.logger import format_values
from runner.mirror.copies import everything
from runner.process.ranks import Ranks
from runner.results import StoredRun
from runner.results.obtaining import obtain
from runner.results.tables import print_json
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode
from runner.spelling import KEY, PROGRAM


class Evaluating(Task):
    checkpoint = "best"
    on_arrival: Callable[[Any], object] = id
    answer: dict[str, Any] | None = None
    """None on a rank other than 0."""

    def __call__(self, config: DictConfig) -> None:
        record = self.resumes and read_record(self.resumes)
        assert self.resumes and record
        # A sharded model may fit in no one process. Any other is scored by each process alone.
        ranks = Ranks.from_environment() if (record.saved_by or {}).get("sharded") else Ranks()
        if ranks.rank:
            logging.getLogger("runner").setLevel(logging.ERROR)
        try:
            spec = self.spec(config).seeded_as(record)
            with ranks.joined(default_group=spec.entry.makes_default_group):
                self._evaluate(spec, self.resumes, record, ranks)
        except RunnerError as error:
            if isinstance(error, MisuseError):
                raise
            raise Refusal(str(error)) from None

    def _evaluate(self, spec: RunSpec, folder: Path, record: RunRecord, ranks: Ranks) -> None:
        template, resolved = spec.template, spec.config
        check_variables(folder, record, spec)
        pieces.check(with_ours(resolved, logger={}))
        saved = ours(resolved)["code"] != "current"
        if saved and (lost := RunCode(folder).lost(spec.sources)):
            raise RunnerError(
                f"{lost[0]} has changed, and {folder} has no copy of it.\n  To use today's: {KEY}code=current"
            )
        environment.import_torch()
        from runner.drivers.evaluation import Evaluation

        secrets = masks_of(template, spec.sources.project).secrets
        weights = initial_weights(ours(resolved), needed=False)
        context = Context(record.id, record.uid, record.name, ranks=ranks, init_from=weights, secrets=secrets)
        drive = functools.partial(Evaluation, wanted=self.checkpoint, on_arrival=self.on_arrival)
        with (
            Importer(spec.sources, folder.absolute() if saved else None) as importer,
            viewing(folder.absolute(), "eval", keeps=self.on_arrival is id and not ranks.rank) as view,
            entry.prepared(spec, folder, record, context, importer, drive, view) as prepared,
        ):
            result = entry.agreed(ranks.gather("the end", secrets.hide(entry.storable(prepared.call()))))
        assert prepared.driver is not None
        answer = {
            "dir": str(folder),
            "checkpoint": self.checkpoint,
            "result": result,
            "metrics": prepared.driver.metrics,
        }
        self.answer = None if ranks.rank else answer


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    def checkpoint(text: str) -> str:
        if text not in ("best", "latest") and not text.isdecimal():
            raise RunnerError(f"--checkpoint takes best, latest or a step's number, not {text!r}")
        return text

    parser.add_argument("run", help="a run's folder, or the start of its hash")
    parser.add_argument("--checkpoint", type=checkpoint, metavar="best|latest|STEP")
    parser.add_argument("--root", default="runs", help="where a hash is looked up (default: runs)")


def chosen_checkpoint(run: StoredRun, typed: str | None) -> str:
    """The best by default, or the latest for a run that was to keep no best."""
    is_kept = setting(run.params, "checkpoint.monitor") and setting(run.params, "checkpoint.best") is not False
    wanted = typed or ("best" if is_kept else "latest")
    if wanted == "best" and "best" not in run.checkpoints and run.checkpoints:
        raise RunnerError(f"{run.dir} has no best checkpoint.\n  For its last weights: --checkpoint latest")
    return wanted


def evaluate(task: Evaluating, run: StoredRun, overrides: list[str], command: list[str]) -> None:
    """`command` is what was typed after the program."""
    front_end = task.front_end
    for key in set(map(key_of, overrides)) & {f"{KEY}{key}" for key in ("resume", "overwrite", "init_from")}:
        raise RunnerError(f"eval only reads the run, so it takes no {key}. Leave it out.")
    check_is_run_of(run, front_end, shlex.join(command))
    if not front_end.takes_run:
        raise RunnerError(f"The function takes no `run`, so {run.dir} has no checkpoint of the runner's to evaluate.")
    compose([f"{KEY}resume={quote(os.path.join('.', run.dir))}", *overrides], task)


def main(argv: list[str], front_end: FrontEnd) -> int:
    parser = argparse.ArgumentParser(
        f"python {PROGRAM} eval",
        description="Restore a checkpoint with the run's own config and code, and run what stands below its loop.",
    )
    add_checkpoint_arguments(parser)
    parser.add_argument("overrides", nargs="*", help="key=value, as for a run")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(argv)
    task, run = Evaluating(front_end), obtain(arguments.run, arguments.root, everything)
    task.checkpoint = chosen_checkpoint(run, arguments.checkpoint)
    if arguments.json:
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
        logging.disable(logging.INFO)
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        evaluate(task, run, arguments.overrides, ["eval", *argv])
    if task.answer and arguments.json:
        print_json(task.answer)
    elif task.answer:
        print("\n".join(filter(None, [format_values(task.answer["metrics"]), show_result(task.answer["result"])])))
    return 0
