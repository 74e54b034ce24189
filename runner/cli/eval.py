"""`python -m runner eval RUN`: the code below a run's loop, on one of its checkpoints."""

import argparse
import contextlib
import functools
import logging
import os
import sys
from typing import Any

from omegaconf import DictConfig

from runner.cli.train import compose
from runner.config import pieces
from runner.config.arguments import key_of, quote
from runner.config.compose import Refusal
from runner.config.template import resolve
from runner.directory.names import CODE, IMPORTS
from runner.directory.record import read_record
from runner.drivers.context import Context
from runner.errors import MisuseError, RunnerError
from runner.launch import entry, environment
from runner.launch.attempt import show_result
from runner.launch.task import Task
from runner.logger import format_values
from runner.results import load_run
from runner.results.tables import print_json
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources, differing, read_imports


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
        drawn = {"seed": record["params"]["seed"]} if job.template["seed"] is None else {}
        resolved: dict[str, Any] = resolve(job.template | drawn) | {"logger": {}}
        pieces.check(resolved)
        saved, imports = resolved["code"] != "current", read_imports(folder / IMPORTS)
        lost = differing(imports, job.sources, Sources(folder / CODE))
        if saved and lost:
            raise RunnerError(f"{lost[0]} has changed, and {folder} has no copy of it.\n  To use today's: code=current")
        environment.import_torch()
        from runner.drivers.evaluation import Evaluation

        context = Context(record["id"], record["uid"], record["name"])
        drive = functools.partial(Evaluation, wanted=self.checkpoint)
        prepared = entry.prepared(resolved, folder, record, context, job.sources, drive)
        with Importer(job.sources, folder.absolute() if saved else None), prepared as (function, run, driver, _), run:
            result = entry.storable(function(run))
        metrics = driver.metrics
        self.answer = {"dir": str(folder), "checkpoint": self.checkpoint, "result": result, "metrics": metrics}


def main(argv: list[str]) -> int:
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
    for key in {key_of(override) for override in arguments.overrides} & {"resume", "overwrite", "init_from"}:
        raise RunnerError(f"eval only reads the run, so it takes no {key}. Leave it out.")
    task, folder = _Evaluation(), load_run(arguments.run, arguments.root).dir
    task.checkpoint = arguments.checkpoint
    if arguments.json:
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        compose([f"resume={quote(os.path.join('.', folder))}", *arguments.overrides], task)
    if arguments.json:
        print_json(task.answer)
    else:
        print("\n".join(filter(None, [format_values(task.answer["metrics"]), show_result(task.answer["result"])])))
    return 0
