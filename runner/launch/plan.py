"""Which run a job means, and whether it may go on. Writes nothing of its own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, pieces
from runner.config.keys import leaves
from runner.config.template import Config, resolve
from runner.directory import Directory
from runner.directory.folder import check_is_ours, recover
from runner.directory.lock import running_error
from runner.directory.names import CHECKPOINTS, CODE, IMPORTS, RECORD, REPLACED
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import read_json, revive
from runner.launch.job import Job
from runner.launch.stored_config import stored_template
from runner.snapshot.bundled import is_upgraded
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources, differing, read_imports

Record = dict[str, Any]


def scheduler_job() -> str | None:
    env = os.environ
    return env.get("SUBMITIT_LOCAL_JOB_ID") or env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID")


def is_requeue(record: Record | None) -> bool:
    """Whether a scheduler has started this very job again, rather than a person repeating its command."""
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "SUBMITIT_LOCAL_JOB_ID")
    again = any(os.environ.get(name, "0") != "0" for name in counters)
    return again and (record is None or record.get("job") == scheduler_job())


@dataclass
class Plan:
    job: Job
    template: Config
    config: Config
    """Resolved, but for a seed yet to be drawn and the run's folder."""
    id: str
    folder: Path
    parent: Path | None = None
    directory: Directory | None = None

    @property
    def params(self) -> dict[str, Any]:
        return dict(leaves(identity.identity(self.config)))

    def locate(self) -> Path:
        if self.directory is not None:
            label = identity.label(self.job.overrides, identity.identity(self.config))
            self.folder = Path(self.directory.locate(identity.folder_name(self.config["name"]), label, self.id))
        return self.folder

    def overwrites(self, record: Record | None) -> bool:
        return bool(self.config["overwrite"]) and not (record and is_requeue(record))

    def wants_saved_code(self, record: Record | None) -> bool:
        implied = self.job.stored is not None or (record is not None and is_requeue(record))
        return bool(self.config["code"] == "saved" or (self.config["code"] is None and (implied or self.upgraded())))

    def upgraded(self) -> bool:
        """Whether the run has work to go on with, and its code has changed by an upgrade of the runner alone."""
        imports, sources = read_imports(self.folder / IMPORTS), self.job.sources
        finished = (read_json(self.folder / RECORD) or {}).get("status") == "finished"
        changed = differing(imports, sources) if finished or saved_steps(self.folder / CHECKPOINTS) else []
        return bool(changed) and all(is_upgraded(file, dict(imports.values())[file], sources) for file in changed)

    def inspect(self) -> Record | None:
        """The run's record, if it exists. Raises when the command must be refused."""
        folder, resume = self.folder, self.config["resume"]
        check_is_ours(folder)
        recover(folder)
        record = read_record(folder)
        if record and record["status"] == "running":
            raise running_error(folder)
        self.check(record, resume)
        return record

    def check(self, record: Record | None, resume: Any) -> None:
        folder, steps = self.folder, saved_steps(self.folder / CHECKPOINTS)
        if self.overwrites(record):
            return
        if record is None and steps and not (folder / REPLACED).exists():
            raise RunnerError(
                f"{folder} has checkpoints, but has lost its records.\n  Start again with overwrite=true."
            )
        has_work = record is not None and (record["status"] == "finished" or bool(steps))
        if record and has_work and record["id"] != self.id:
            lines = [
                f"{folder} holds a run with another config:",
                *identity.difference(revive(record["params"]), self.params),
            ]
            raise RunnerError("\n".join(lines) + "\n  Choose another name, or replace it with overwrite=true.")
        if resume is True and not has_work:
            raise RunnerError(
                f"resume=true, but {folder} has nothing to resume.\n  Check the overrides, or leave it out to start."
            )
        if resume is False and has_work and not is_requeue(record):
            raise RunnerError(
                f"resume=false, but {folder} exists.\n  Leave it out to go on, or start again with overwrite=true."
            )
        if record and has_work:
            self.check_code(folder, record)

    def check_code(self, folder: Path, record: Record) -> None:
        imports = read_imports(folder / IMPORTS)
        changed = differing(imports, self.job.sources)
        if not changed or self.config["code"] == "current":
            return
        lost = differing(imports, self.job.sources, Sources(folder / CODE))
        if self.wants_saved_code(record) and (not lost or (record["status"] == "finished" and folder == self.folder)):
            return
        saved, current = "continue with the code saved in the run", "continue with the edited code"
        if record["status"] == "finished" and folder == self.folder:
            saved, current = "print the stored result, as the run has finished", "the same: the edit would not run"
        elif lost:
            saved = f"is not possible: the run has no copy of {lost[0]}"
        raise RunnerError(
            f"{folder} was saved by code that has changed since: {', '.join(map(str, changed))}\n"
            f"  code=saved      {saved}\n"
            f"  code=current    {current}\n"
            "  overwrite=true  start again"
        )


def make_plan(job: Job) -> Plan:
    template, config = job.template, resolve(job.template)
    pieces.check(config)
    if config["entry"] == pieces.STOCK_TRAINER:
        pieces.check_trainer(config, template)
    if config["resume"] is True and config["overwrite"]:
        raise RunnerError("resume=true goes on with the run, and overwrite=true starts it again. Give one of them.")
    if job.stored is None and not isinstance(config["resume"], bool | None):
        raise RunnerError("resume=PATH and resume=latest take a run's own config, so give them on the command line.")
    name, parent = identity.folder_name(config["name"]), None
    if job.stored is not None:
        record = read_record(job.stored) or {}
        before = resolve(stored_template(job.stored))
        if config["seed"] == record["params"].get("seed"):  # Naming the seed that was drawn changes nothing.
            config, template = config | {"seed": before["seed"]}, template | {"seed": before["seed"]}
        old, new = (identity.digest(str(each["name"]), identity.identity(each), None) for each in (before, config))
        if old == new:
            origin = job.stored / record["parent"]["dir"] if record.get("parent") else None
            return Plan(job, template, config, record["id"], job.stored, origin)
        if config["init_from"] != before["init_from"]:
            raise RunnerError(
                "resume=PATH goes on from that run's weights, so init_from cannot apply. Give one of them."
            )
        parent = record["id"], parent_step(job.stored)
    with Importer(job.sources):
        directory = pieces.build("directory", config["directory"])
        digest = identity.digest(str(config["name"]), identity.identity(config), parent)
        plan = Plan(job, template, config, digest, Path(name), job.stored, directory)
        plan.locate()
    return _as_submitted(plan) if is_requeue(None) else plan


def parent_step(folder: Path) -> int:
    if (read_record(folder) or {}).get("status") == "running":
        raise running_error(folder)
    steps = saved_steps(folder / CHECKPOINTS)
    if not steps:
        raise RunnerError(f"{folder} has no checkpoint to go on from. Start a new run, without resume=.")
    return steps[0]


def _as_submitted(plan: Plan) -> Plan:
    """A requeued job goes on with its own run, even if a YAML file has been edited while it waited."""
    home = plan.folder.parent
    for folder in [plan.folder, *(home.iterdir() if home.is_dir() else [])]:
        record = read_record(folder) if os.access(folder, os.R_OK | os.X_OK) else None
        if record and is_requeue(record) and record["command"] == plan.job.overrides:
            template = stored_template(folder)
            return Plan(plan.job, template, resolve(template), record["id"], folder, plan.parent)
    return plan
