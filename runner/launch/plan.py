"""Which run a spec means. Writes nothing."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, pieces
from runner.config.arguments import key_of
from runner.config.keys import ours, setting
from runner.config.sameness import spelt
from runner.config.variables import digests_in
from runner.direction import unclear_mode
from runner.directory import Directory, Named, Timestamped, foreign
from runner.directory.lock import running_error
from runner.directory.names import CHECKPOINTS
from runner.directory.record import Parent, RunRecord, last_written, read_origin, read_record
from runner.errors import RunnerError
from runner.launch import modes
from runner.launch.changed_variables import check_variables, doubtful, unknown_values, which_is_it
from runner.launch.near_matches import Match, Nearby
from runner.launch.scheduler import is_requeue
from runner.launch.spec import RunSpec
from runner.launch.stored_config import stored_template
from runner.process.ranks import Ranks
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode
from runner.spelling import KEY, PROGRAM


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
    spec: RunSpec
    id: str
    folder: Path
    parent: Path | None = None
    directory: Directory | None = None
    branch: Branch | None = None
    link: Parent | None = None
    """For a child that is trained again in another place, how it left its parent."""

    def nearby(self, spec: RunSpec | None = None) -> Nearby:
        return Nearby(spec or self.spec, self.folder.parent, self.branch and self.branch.key)

    def locate(self) -> Path:
        if self.directory is not None:
            label = identity.label(self.spec.overrides, self.spec.counted)
            label = label if self.spec.step is None else f"from={self.spec.step},{label}".removesuffix(",default")
            self.folder = Path(self.directory.locate(identity.folder_name(self.spec.settings["name"]), label, self.id))
        return self.folder

    def overwrites(self, record: RunRecord | None) -> bool:
        return bool(self.spec.settings["overwrite"]) and not (record and is_requeue(record))

    def wants_saved_code(self, record: RunRecord | None) -> bool:
        implied, code = self.spec.resumes is not None or (record and is_requeue(record)), self.spec.settings["code"]
        return bool(code == "saved" or (code is None and (implied or self.upgraded())))

    def upgraded(self) -> bool:
        """Whether the run has work to go on with, and only files that come with the runner have changed."""
        record, sources = last_written(self.folder), self.spec.sources
        has_work = (record and record.status == "finished") or saved_steps(self.folder / CHECKPOINTS)
        changed = RunCode(self.folder).edited(sources) if has_work else []
        return bool(changed) and all(map(sources.is_bundled, changed))


def make_plan(spec: RunSpec) -> Plan:
    written = ours(spec.template).get("checkpoint")
    if isinstance(written, dict) and written.get("monitor") and written.get("mode", "") is None:
        policy = spec.settings["checkpoint"]
        if policy["monitor"] and policy["mode"] != "min":
            return _with_mode_unset(spec)
    plan = _plan(spec)
    if not os.path.isdir(plan.folder) and (spec.resumes is None or modes.is_typed(spec.overrides, "monitor")):
        modes.check_mode(plan.spec.settings, spec.overrides)
    return plan


def _with_mode_unset(spec: RunSpec) -> Plan:
    """The same command may have stored a run while the default mode was `min`."""
    policy = spec.settings["checkpoint"]
    today = _plan(spec) if policy["mode"] else None
    if today is not None and os.path.isdir(today.folder):
        return today
    earlier = _plan(spec.with_settings(checkpoint=ours(spec.template)["checkpoint"] | {"mode": "min"}))
    first = read_origin(earlier.folder).record if os.path.isdir(earlier.folder) else None
    if first is None or first.id != earlier.id or "min_by_default" not in first.migrated:
        if today is None:
            raise unclear_mode(policy["monitor"])
        return today
    if today is None:
        return earlier
    if today.spec.settings["overwrite"]:
        return today
    raise RunnerError(
        f"This command stored {earlier.folder}, which took the lowest {policy['monitor']} for its best.\n"
        f"  {KEY}checkpoint.mode=max  train a new run that keeps the highest\n"
        f"  {KEY}checkpoint.mode=min  go on with the stored run as it is"
    )


def _plan(spec: RunSpec) -> Plan:
    _check_settings(spec)
    identity.folder_name(spec.settings["name"])
    return _new_plan(spec) if spec.resumes is None else _from_stored(spec, spec.resumes)


def _check_settings(spec: RunSpec) -> None:
    settings = spec.settings
    pieces.check(spec.config)
    if settings["entry"] == pieces.STOCK_TRAINER:
        pieces.check_trainer(spec.config, spec.template)
    if settings["resume"] is True and settings["overwrite"]:
        raise RunnerError(
            f"{KEY}resume=true goes on with the run, and {KEY}overwrite=true starts it again. Give one of them."
        )
    if settings["init_from"] and not spec.entry.takes_run:
        raise RunnerError(
            "init_from loads weights into the experiment's model, and this function takes no `run`.\n"
            "  Write `def main(cfg, run):`, or load the weights yourself."
        )
    if spec.resumes is None and not isinstance(settings["resume"], bool | None):
        raise RunnerError(
            f"{KEY}resume=PATH and {KEY}resume=latest take a run's own config, so give them on the command line."
        )


def _new_plan(spec: RunSpec, branch: Branch | None = None) -> Plan:
    """For the run that has the spec's identity, whether it is stored already or not."""
    digest = identity.digest(str(spec.settings["name"]), spec.counted, branch and branch.key)
    plan = Plan(spec, digest, Path(), spec.resumes, _directory(spec), branch)
    with Importer(spec.sources):
        plan.locate()
    _prefer_stored(plan)
    return _as_submitted(plan) if is_requeue(None) else plan


def _from_stored(spec: RunSpec, folder: Path) -> Plan:
    """For `resume=PATH`: that run itself, or a child of it."""
    record = read_record(folder)
    if record is None:
        raise RunnerError(f"{folder} is no longer a run. `python {PROGRAM} ls` lists the runs.")
    check_variables(folder, record, spec)
    before = spec.but(template=stored_template(folder, spec.sources.project))
    if before.settings["seed"] is None and spec.settings["seed"] == setting(record.params, "seed"):
        spec = spec.with_settings(seed=None)  # Naming the seed that was drawn changes nothing.
    # Its own config is resolved anew, as that may depend on the machine. Only the record has a variable's old value.
    params = before.as_json(before.params) | {key: each for key, each in record.params.items() if digests_in(each)}
    is_same = spec.is_same_run(str(before.settings["name"]), before.template, params)
    count = Ranks.from_environment().world_size
    ranks = count if record.fixed_ranks not in (None, count) and saved_steps(folder / CHECKPOINTS) else None
    if is_same and spec.step is None and (ranks is None or record.status == "finished"):
        parent = folder / record.parent["dir"] if record.parent else None
        if not _is_elsewhere(spec, before, folder):
            return Plan(spec, record.id, folder, parent)
        if spec.settings["overwrite"]:
            name, label = (
                identity.folder_name(spec.settings["name"]),
                identity.label(record.command or (), spec.counted),
            )
            return Plan(
                spec, record.id, Path(_directory(spec).locate(name, label, record.id)), parent, link=record.parent
            )
    if spec.settings["init_from"] != before.settings["init_from"]:
        raise RunnerError(
            f"{KEY}resume=PATH goes on from that run's weights, so {KEY}init_from cannot apply. Give one of them."
        )
    return _new_plan(spec, Branch(record.id, parent_step(folder) if spec.step is None else spec.step, ranks, is_same))


def _directory(spec: RunSpec) -> Directory:
    with Importer(spec.sources):
        return pieces.build("directory", pieces.group_nodes(spec.settings)["directory"])  # type: ignore[no-any-return]


def _is_elsewhere(spec: RunSpec, before: RunSpec, folder: Path) -> bool:
    """Whether the command asks for another place than that of the run which it names."""
    old, new = (pieces.group_nodes(each.settings)["directory"] for each in (before, spec))
    if any(key_of(each).removeprefix("runner.") == "directory.root" for each in spec.overrides):
        root = Path(os.path.expanduser(str(new["root"]))).resolve()
        if root not in (*folder.resolve().parents, *(each.resolve() for each in folder.absolute().parents)):
            return True
    return bool(old | {"root": None} != new | {"root": None})


def _prefer_stored(plan: Plan) -> None:
    """The same run may have another hash: it is from before a rule, or from an earlier release."""
    own = read_record(plan.folder) if os.path.isdir(plan.folder) else None
    is_own = own is not None and own.id == plan.id
    if own and is_own and (own.status == "finished" or not plan.spec.rules):
        return
    found = next(iter(_same_runs(plan, plan.spec)), None)
    if found is None and not is_own and plan.spec.settings["resume"] is not False:
        found = _but_for_secrets(plan)
    if found and found.record.id != plan.id:
        plan.id, plan.folder, plan.directory = found.record.id, found.folder, None


def _same_runs(plan: Plan, spec: RunSpec) -> list[Match]:
    """Those that the plan's `directory` could have given."""
    found = plan.nearby(spec).same()
    if isinstance(plan.directory, Named):
        return [each for each in found if each.folder == plan.folder]
    return [each for each in found if not isinstance(plan.directory, Timestamped) or each.record.status != "finished"]


def _but_for_secrets(plan: Plan) -> Match | None:
    """Refuses a job that is a stored run's if a variable is a secret. Gives a run whose values of those are unknown."""
    spec, names, today = plan.spec, doubtful(plan.spec.params), plan.spec.environment
    for match in _same_runs(plan, spec.but(doubted=names)) if names else ():
        stored, unknown = spelt(match.record.params), unknown_values(match.record, spec.params)
        changed = sorted(
            name
            for name in names
            if name not in unknown and today.stand_in(name) not in stored and today.text(name) not in stored
        )
        if unknown and not changed:
            return match
        has_work = saved_steps(match.folder / CHECKPOINTS) or foreign.checkpoints(match.folder)
        is_replaced = match.folder == plan.folder and spec.settings["overwrite"]
        if (has_work or match.record.status in ("finished", "running")) and not is_replaced:
            raise which_is_it(match.folder, changed or sorted(names), spec.template)
    return None


def parent_step(folder: Path) -> int:
    if (record := read_record(folder)) and record.status == "running":
        raise running_error(folder)
    steps = saved_steps(folder / CHECKPOINTS)
    if not steps:
        raise RunnerError(f"{folder} has no checkpoint to go on from. Start a new run, without {KEY}resume=.")
    return steps[0]


def _as_submitted(plan: Plan) -> Plan:
    """A requeued job goes on with its own run, even if a YAML file has been edited while it waited."""
    home = plan.folder.parent
    for folder in [plan.folder, *(home.iterdir() if home.is_dir() else [])]:
        record = read_record(folder) if os.access(folder, os.R_OK | os.X_OK) else None
        if record and is_requeue(record) and record.command == plan.spec.overrides:
            spec = plan.spec.but(template=stored_template(folder, plan.spec.sources.project))
            check_variables(folder, record, spec)
            return Plan(spec, record.id, folder, plan.parent)
    return plan
