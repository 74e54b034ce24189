"""Which run a job means, and whether it may go on. Writes nothing of its own."""

import dataclasses
import functools
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, pieces
from runner.config.arguments import key_of
from runner.config.keys import Config, ours, setting, with_ours
from runner.config.resolving import resolve, stored_form
from runner.config.sameness import Rules, spelt
from runner.config.variables import Variables, digests_in
from runner.direction import unclear_mode
from runner.directory import Directory, Named, Timestamped, foreign
from runner.directory.folder import check_is_ours, recover
from runner.directory.lock import running_error
from runner.directory.names import CHECKPOINTS, IMPORTS, METRICS, RECORD, REPLACED
from runner.directory.record import FORMAT, has_sound_record, read_record
from runner.directory.store import RunStore
from runner.errors import RunnerError
from runner.files import exists, read_json, revive
from runner.launch import modes
from runner.launch.changed_inputs import check_inputs
from runner.launch.changed_variables import check_variables, doubtful, unknown_values, which_is_it
from runner.launch.ignored_keys import check_ignored_keys
from runner.launch.init_digest import check_weights
from runner.launch.job import Job
from runner.launch.stored_config import read_origin, stored_template
from runner.launch.twins import Twin, Twins
from runner.process.ranks import Ranks
from runner.snapshot.bundled import is_upgraded
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode

Record = dict[str, Any]


def scheduler_job() -> str | None:
    env = os.environ
    return env.get("SUBMITIT_LOCAL_JOB_ID") or env.get("SLURM_JOB_ID") or env.get("TORCHELASTIC_RUN_ID")


def is_requeue(record: Record | None) -> bool:
    """Whether a scheduler has started this very job again, rather than a person repeating its command."""
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "SUBMITIT_LOCAL_JOB_ID")
    again = any(os.environ.get(name, "0") != "0" for name in counters)
    if record and record.get("saved_by") and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        # torchrun counts no restart when a node joins.
        again |= record["status"] != "finished" and str(record["saved_by"]["ranks"]) != os.environ.get("WORLD_SIZE")
    return again and (record is None or record.get("job") == scheduler_job())


class Branch(NamedTuple):
    """How a child run leaves its parent."""

    id: str
    step: int
    ranks: int | None
    """The child's number, if the parent cannot go on exactly with that."""
    is_same: bool
    """Whether it has the parent's config."""

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.id, self.step) if self.ranks is None else (self.id, self.step, self.ranks)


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
    branch: "Branch | None" = None
    link: Record | None = None
    """For a child that is trained again in another place, how it left its parent."""

    @property
    def settings(self) -> Config:
        """The runner's keys."""
        return ours(self.config)

    @functools.cached_property
    def stored(self) -> Config:
        return stored_form(self.template, self.job.sources.project, self.config)

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return identity.parameters(self.stored, self.job.sources.project)

    def twins(self, secrets: Collection[str] = ()) -> Twins:
        return Twins(self.job, self.template, self.config, self.folder.parent, self.branch and self.branch.key, secrets)

    def locate(self) -> Path:
        if self.directory is not None:
            label = identity.label(self.job.overrides, identity.counted(self.stored, self.job.sources.project))
            label = label if self.job.step is None else f"from={self.job.step},{label}".removesuffix(",default")
            self.folder = Path(self.directory.locate(identity.folder_name(self.settings["name"]), label, self.id))
        return self.folder

    def overwrites(self, record: Record | None) -> bool:
        return bool(self.settings["overwrite"]) and not (record and is_requeue(record))

    def wants_saved_code(self, record: Record | None) -> bool:
        implied, code = (
            self.job.stored is not None or (record is not None and is_requeue(record)),
            self.settings["code"],
        )
        return bool(code == "saved" or (code is None and (implied or self.upgraded())))

    def upgraded(self) -> bool:
        """Whether the run has work to go on with, and its code has changed by an upgrade of the runner alone."""
        code, sources = RunCode(self.folder), self.job.sources
        finished = (read_json(self.folder / RECORD) or {}).get("status") == "finished"
        changed = code.edited(sources) if finished or saved_steps(self.folder / CHECKPOINTS) else []
        return bool(changed) and all(is_upgraded(file, code.files[file].sha256, sources) for file in changed)

    def inspect(self) -> Record | None:
        """The run's record, if it exists. Raises when the command must be refused."""
        folder, resume = self.folder, self.settings["resume"]
        check_is_ours(folder)
        recover(folder)
        record = read_record(folder)
        if record and record["status"] == "running":
            raise running_error(folder)
        if record is None:
            check_ignored_keys(self.job, self.config, folder.parent)
        self.check(record, resume)
        return record

    def check(self, record: Record | None, resume: Any) -> None:
        folder, steps = self.folder, saved_steps(self.folder / CHECKPOINTS)
        if self.overwrites(record):
            return
        if (record is None or not steps) and os.path.isdir(folder) and not (folder / REPLACED).exists():
            _check_may_start(folder, record)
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
        if record and (
            has_work or (record["id"] == self.id and is_loopless(record, folder) and foreign.checkpoints(folder))
        ):
            self.check_code(folder, record)

    def check_code(self, folder: Path, record: Record) -> None:
        has_result = record["status"] == "finished" and folder == self.folder
        if not (has_result and self.job.stored):  # Whoever names a finished run asks for what it has stored.
            check_weights(self.settings, folder, record, has_result)
        if self.settings["code"] != "current" and not (has_result and self.wants_saved_code(record)):
            check_inputs(folder, self.job.sources.project, has_result)
        code = RunCode(folder)
        changed = code.edited(self.job.sources)
        if code.is_damaged and self.settings["code"] != "current" and not _has_whole_copy(folder, code, self.job):
            raise RunnerError(
                f"{folder / IMPORTS} is damaged, and the run has no whole copy of its code to compare today's with.\n"
                "  code=current    continue with today's code, if you know that it is the same\n"
                "  overwrite=true  start again"
            )
        if not changed or self.settings["code"] == "current":
            return
        lost = code.lost(self.job.sources)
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


def is_loopless(record: Record, folder: Path) -> bool:
    """Whether the run has never been in a loop of ours, so that any checkpoints are someone else's."""
    has_looped = record.get("unit") or record.get("position") or saved_steps(folder / CHECKPOINTS)
    return not record.get("takes_run", True) or not has_looped


def _has_whole_copy(folder: Path, code: RunCode, job: Job) -> bool:
    snapshot = ours(stored_template(folder, job.sources.project))["snapshot"]
    return bool(code.files) and snapshot.get("_target_") == "runner.snapshot.Project"


def _check_may_start(folder: Path, record: Record | None) -> None:
    """Starting from 0 replaces what the folder holds, so a sound record must say that this is no finished work."""
    if record and record["status"] == "finished":
        return
    left = [name for name in RunStore(folder).checkpoints() if not os.path.islink(folder / name)]
    if not has_sound_record(folder):
        if left or (exists(folder / METRICS) and (folder / METRICS).stat().st_size):
            raise RunnerError(
                f"{folder} has {'checkpoints' if left else 'metrics'}, but has lost its records, and may have "
                f"finished.\n  Put back a copy of {RECORD}, or start again with overwrite=true."
            )
    elif left and record and record.get("saved_by"):
        raise RunnerError(
            f"{folder} has lost the checkpoints that it could go on from, and still has {left[0]}.\n"
            "  Put them back, or start again with overwrite=true."
        )


def make_plan(job: Job) -> Plan:
    written, config = ours(job.template).get("checkpoint"), resolve(job.template)
    if isinstance(written, dict) and written.get("monitor") and written.get("mode", "") is None:
        policy = ours(config)["checkpoint"]
        if policy["monitor"] and policy["mode"] != "min":
            return _with_mode_unset(job, config)
    plan = _plan(job, config)
    if not os.path.isdir(plan.folder) and (job.stored is None or modes.is_typed(job.overrides, "monitor")):
        modes.check_mode(plan.settings, job.overrides)
    return plan


def _with_mode_unset(job: Job, config: Config) -> Plan:
    """The same command may have stored a run while the default mode was `min`."""
    policy = ours(config)["checkpoint"]
    today = _plan(job, config) if policy["mode"] else None
    if today is not None and os.path.isdir(today.folder):
        return today
    template = with_ours(job.template, checkpoint=ours(job.template)["checkpoint"] | {"mode": "min"})
    earlier = _plan(dataclasses.replace(job, template=template), resolve(template))
    origin = read_origin(earlier.folder) if os.path.isdir(earlier.folder) else {}
    if origin.get("id") != earlier.id or origin.get("format", FORMAT) > 2 or modes.is_typed(origin["command"]):
        if today is None:
            raise unclear_mode(policy["monitor"])
        return today
    if today is None:
        return earlier
    if today.settings["overwrite"]:
        return today
    raise RunnerError(
        f"This command stored {earlier.folder}, which took the lowest {policy['monitor']} for its best.\n"
        "  checkpoint.mode=max  train a new run that keeps the highest\n"
        "  checkpoint.mode=min  go on with the stored run as it is"
    )


def _plan(job: Job, config: Config) -> Plan:
    template, project = job.template, job.sources.project
    pieces.check(config)
    settings = ours(config)
    if settings["entry"] == pieces.STOCK_TRAINER:
        pieces.check_trainer(config, template)
    if settings["resume"] is True and settings["overwrite"]:
        raise RunnerError("resume=true goes on with the run, and overwrite=true starts it again. Give one of them.")
    if settings["init_from"] and job.script and not job.script.takes_run:
        raise RunnerError(
            "init_from loads weights into the experiment's model, and this function takes no `run`.\n"
            "  Write `def main(cfg, run):`, or load the weights yourself."
        )
    if job.stored is None and not isinstance(settings["resume"], bool | None):
        raise RunnerError("resume=PATH and resume=latest take a run's own config, so give them on the command line.")
    name, branch = identity.folder_name(settings["name"]), None
    if job.stored is not None:
        record = read_record(job.stored) or {}
        check_variables(job.stored, record, template, job)
        earlier = stored_template(job.stored, project)
        before = resolve(earlier)
        if ours(before)["seed"] is None and settings["seed"] == setting(record["params"], "seed"):
            template = with_ours(template, seed=None)  # Naming the seed that was drawn changes nothing.
            config = with_ours(config, seed=None)
        stored = stored_form(template, project, config)
        is_same = _is_same_run(record, stored_form(earlier, project, before), stored, project)
        ranks = _other_ranks(job.stored, record)
        if is_same and job.step is None and (ranks is None or record["status"] == "finished"):
            origin = job.stored / record["parent"]["dir"] if record.get("parent") else None
            if not _is_elsewhere(job, ours(before), settings):
                return Plan(job, template, config, record["id"], job.stored, origin)
            if settings["overwrite"]:
                label = identity.label(record["command"], identity.counted(stored, project))
                folder = Path(_directory(job, settings).locate(name, label, record["id"]))
                return Plan(job, template, config, record["id"], folder, origin, link=record.get("parent"))
        if settings["init_from"] != ours(before)["init_from"]:
            raise RunnerError(
                "resume=PATH goes on from that run's weights, so init_from cannot apply. Give one of them."
            )
        branch = Branch(record["id"], parent_step(job.stored) if job.step is None else job.step, ranks, is_same)
    directory = _directory(job, settings)
    with Importer(job.sources):
        plan = Plan(job, template, config, "", Path(name), job.stored, directory, branch)
        plan.id = identity.digest(str(settings["name"]), identity.counted(plan.stored, project), branch and branch.key)
        plan.locate()
    _prefer_twin(plan)
    return _as_submitted(plan) if is_requeue(None) else plan


def _directory(job: Job, settings: Config) -> Directory:
    with Importer(job.sources):
        return pieces.build("directory", pieces.group_nodes(settings)["directory"])  # type: ignore[no-any-return]


def _is_elsewhere(job: Job, before: Config, settings: Config) -> bool:
    """Whether the command asks for another place than that of the run which it names."""
    old, new = (pieces.group_nodes(each)["directory"] for each in (before, settings))
    if any(key_of(each).removeprefix("runner.") == "directory.root" for each in job.overrides):
        assert job.stored is not None
        root = Path(os.path.expanduser(str(new["root"]))).resolve()
        if root not in (*job.stored.resolve().parents, *(each.resolve() for each in job.stored.absolute().parents)):
            return True
    return bool(old | {"root": None} != new | {"root": None})


def _other_ranks(folder: Path, record: Record) -> int | None:
    """Today's number of ranks, if a run's checkpoint is bound to another."""
    saved = record.get("saved_by") or {"ranks": (record.get("hardware") or {}).get("world_size")}
    count = Ranks.from_environment().world_size
    is_bound = not saved.get("elastic") and saved["ranks"] not in (None, count) and saved_steps(folder / CHECKPOINTS)
    return count if is_bound else None


def _is_same_run(record: Record, before: Config, now: Config, project: Path) -> bool:
    rules, variables = Rules.of(ours(now)["directory"]), Variables(str(ours(before)["entry"]), project)
    digested = {key: value for key, value in record["params"].items() if digests_in(value)}
    old, new = (
        rules.settled(identity.parameters(before, project) | digested),
        rules.settled(identity.parameters(now, project)),
    )
    return (str(ours(before)["name"]), old.keys()) == (str(ours(now)["name"]), new.keys()) and all(
        spelt(old[key]) == spelt(new[key]) or variables.is_same(old[key], new[key]) for key in old
    )


def _prefer_twin(plan: Plan) -> None:
    """A run that counts as the job's may have another hash: it is from before a rule, or from an earlier release."""
    own = read_record(plan.folder) if os.path.isdir(plan.folder) else None
    is_own = own is not None and own["id"] == plan.id
    if own and is_own and (own["status"] == "finished" or not Rules.of(plan.settings["directory"])):
        return
    twin = next(filter(functools.partial(_may_serve, plan), plan.twins().same()), None)
    if twin is None and not is_own and plan.settings["resume"] is not False:
        twin = _but_for_secrets(plan)
    if twin and twin.record["id"] != plan.id:
        plan.id, plan.folder, plan.directory = twin.record["id"], twin.folder, None


def _may_serve(plan: Plan, twin: Twin) -> bool:
    if isinstance(plan.directory, Named):
        return twin.folder == plan.folder
    return not isinstance(plan.directory, Timestamped) or twin.record["status"] != "finished"


def _but_for_secrets(plan: Plan) -> Twin | None:
    """Refuses a job that is a stored run's if a variable is a secret. Gives a run whose values of those are unknown."""
    names, today = doubtful(plan.params), Variables(str(plan.settings["entry"]), plan.job.sources.project)
    for twin in filter(functools.partial(_may_serve, plan), plan.twins(names).same() if names else ()):
        stored, unknown = spelt(twin.record["params"]), unknown_values(twin.record, plan.params)
        changed = sorted(
            name
            for name in names
            if name not in unknown and today.stand_in(name) not in stored and today.text(name) not in stored
        )
        if unknown and not changed:
            return twin
        has_work = saved_steps(twin.folder / CHECKPOINTS) or foreign.checkpoints(twin.folder)
        is_replaced = twin.folder == plan.folder and plan.settings["overwrite"]
        if (has_work or twin.record["status"] in ("finished", "running")) and not is_replaced:
            raise which_is_it(twin.folder, changed or sorted(names), plan.template)
    return None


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
            template = stored_template(folder, plan.job.sources.project)
            check_variables(folder, record, template, plan.job)
            return Plan(plan.job, template, resolve(template), record["id"], folder, plan.parent)
    return plan
