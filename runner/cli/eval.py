"""`python -m runner eval RUN`: the code below a run's loop, on one of its checkpoints."""

import argparse
import contextlib
import functools
import logging
import os
import shlex
import sys
from typing import Any

from omegaconf import DictConfig

from runner.cli.train import check_is_run_of, compose
from runner.config import pieces
from runner.config.arguments import key_of, quote
from runner.config.compose import Refusal
from runner.config.keys import ours, setting, with_ours
from runner.config.resolving import resolve, secrets_in
from runner.directory.record import read_record
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError
from runner.launch import entry, environment
from runner.launch.attempt import show_result
from runner.launch.script import Script
from runner.launch.task import Task
from runner.logger import format_values
from runner.results import load_run
from runner.results.tables import print_json
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode


class _Evaluation(Task):
    checkpoint = "best"
    answer: dict[str, Any]

    def __call__(self, config: DictConfig) -> None:
        try:
            self._evaluate(config)
        except RunnerError as error:
            if isinstance(error, MisuseError):
                raise
            raise Refusal(str(error)) from None

    def _evaluate(self, config: DictConfig) -> None:
        job = self.job(config)
        assert job.stored is not None
        folder, record = job.stored, read_record(job.stored) or {}
        drawn = {"seed": setting(record["params"], "seed")} if ours(job.template)["seed"] is None else {}
        template = with_ours(job.template, **drawn)
        resolved = resolve(template)
        pieces.check(with_ours(resolved, logger={}))
        saved = ours(resolved)["code"] != "current"
        if saved and (lost := RunCode(folder).lost(job.sources)):
            raise RunnerError(f"{lost[0]} has changed, and {folder} has no copy of it.\n  To use today's: code=current")
        environment.import_torch()
        from runner.drivers.evaluation import Evaluation

        secrets = secrets_in(template)
        context = Context(record["id"], record["uid"], record["name"], secrets=secrets)
        drive = functools.partial(Evaluation, wanted=self.checkpoint)
        with (
            Importer(job.sources, folder.absolute() if saved else None) as importer,
            entry.prepared(job, template, folder, record, context, importer, drive, writes=False) as prepared,
        ):
            result = secrets.hide(entry.storable(prepared.call()))
        assert prepared.driver is not None
        metrics = prepared.driver.metrics
        self.answer = {"dir": str(folder), "checkpoint": self.checkpoint, "result": result, "metrics": metrics}


def main(argv: list[str], script: Script | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m runner eval",
        description="Restore a checkpoint with the run's own config and code, and run what stands below its loop.",
    )
    parser.add_argument("run", help="a run's folder, or the start of its hash")
    parser.add_argument("overrides", nargs="*", help="key=value, as for a run")
    parser.add_argument("--checkpoint", default="best", metavar="best|latest|STEP")
    parser.add_argument("--root", default="runs", help="where a hash is looked up (default: runs)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.checkpoint not in ("best", "latest") and not arguments.checkpoint.isdecimal():
        raise RunnerError(f"--checkpoint takes best, latest or a step's number, not {arguments.checkpoint!r}")
    prefix = "runner." if script else ""
    for key in set(map(key_of, arguments.overrides)) & {prefix + key for key in ("resume", "overwrite", "init_from")}:
        raise RunnerError(f"eval only reads the run, so it takes no {key}. Leave it out.")
    task, run = _Evaluation(script), load_run(arguments.run, arguments.root)
    check_is_run_of(run, script, shlex.join(["eval", *argv]))
    if script is not None and not script.takes_run:
        raise RunnerError(f"{script.name} takes no `run`, so {run.dir} has no checkpoint of the runner's to evaluate.")
    task.checkpoint = arguments.checkpoint
    if arguments.json:
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
        logging.disable(logging.INFO)
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        compose([f"{prefix}resume={quote(os.path.join('.', run.dir))}", *arguments.overrides], task)
    if arguments.json:
        print_json(task.answer)
    else:
        print("\n".join(filter(None, [format_values(task.answer["metrics"]), show_result(task.answer["result"])])))
    return 0
