"""Has a command find the runs that are in its mirror, and not yet on this disk."""

import os
import re
from pathlib import Path

from runner.checkpoint.catalog import saved_steps
from runner.config import identity
from runner.config.keys import Config
from runner.directory import Timestamped
from runner.directory.names import CHECKPOINTS, STEP_FILE
from runner.directory.record import RunRecord
from runner.errors import PartedError, RunnerError
from runner.launch import awaiting
from runner.launch.init_source import root_of, split_step
from runner.launch.plan import Plan, make_plan
from runner.launch.spec import RunSpec
from runner.mirror import agent, copies, index
from runner.mirror.address import Address, configured, is_mirrored
from runner.mirror.fetching import complete, pull
from runner.mirror.synced import Synced
from runner.spelling import KEY


def _below(folder: Path, root: Path) -> str | None:
    whole, root = (Path(os.path.abspath(each)) for each in (folder, root))
    return whole.relative_to(root).as_posix() if root in whole.parents else None


def _address(folder: Path, settings: Config, mirror: str) -> Address:
    """A run that has been moved keeps its place in the mirror."""
    if (synced := Synced.of(folder)).mirror == mirror:
        return synced.address
    return Address(
        mirror, _below(folder, root_of(settings)) or f"{identity.folder_name(settings['name'])}/{folder.name}"
    )


def address_of(plan: Plan) -> Address | None:
    mirror = configured(plan.spec.settings["directory"])
    return _address(plan.folder, plan.spec.settings, mirror) if mirror else None


def is_owed(plan: Plan) -> bool:
    """Whether the run's mirror lacks something."""
    return (address := address_of(plan)) is not None and Synced.of(plan.folder).owes(plan.folder, address)


def _alike(plan: Plan, own: Address) -> dict[str, index.Entry]:
    """The mirror's runs that the plan could mean. The same config may lie there under another label or hash."""
    home = own.name.rpartition("/")[0]
    if plan.directory is None or not own.name.endswith(f"-{plan.id[:8]}"):
        return {own.name: agent.call(index.newest, own)}
    names = re.compile(re.escape(home) + "/[^/]*" + f"-{plan.id[:8]}" * (not plan.spec.rules))

    def is_meant(name: str, entry: index.Entry) -> bool:
        if name == own.name or not entry.record:
            return name == own.name or (entry.is_held and name.endswith(f"-{plan.id[:8]}"))
        record = RunRecord.of(entry.record)
        is_past = isinstance(plan.directory, Timestamped) and record.status == "finished"
        is_same = record.id == plan.id or plan.spec.differences(record.params, most_values=0) == {}
        return is_same and not is_past

    found = agent.call(index.entries, Address(own.mirror, home), names)
    return {own.name: index.Entry()} | {name: entry for name, entry in found.items() if is_meant(name, entry)}


def _bring(plan: Plan, address: Address, folder: Path, entry: index.Entry, waits: bool) -> bool:
    """A run that has ended leaves its checkpoints in the mirror until something needs them."""
    entry = agent.call(index.outwait, address, entry) if waits and entry.is_held else entry
    if entry.is_held:
        raise index.running_error(address, entry)
    if not entry.copy and (synced := Synced.of(folder)).copies and synced.address == address:
        synced.copies = []  # It has been deleted there.
        synced.write(folder)
    record = RunRecord.of(entry.record) if entry.record else None
    has_ended = record is not None and record.status in ("finished", "paused")
    try:
        return pull(
            address, folder, copies.records if has_ended or plan.overwrites(record) else copies.everything, entry
        )
    except PartedError:
        if not plan.overwrites(record):
            raise
        return False


def plan_with_mirror(spec: RunSpec, waits: bool) -> Plan:
    """If it `waits`, that is until another machine has lost the run, or has shown that it is at it."""
    plan = make_plan(spec)
    if (own := address_of(plan)) is None:
        return plan
    if plan.parent is not None and plan.branch is not None:
        parent = _address(plan.parent, spec.settings, own.mirror)
        if pull(parent, plan.parent, copies.everything, agent.call(index.newest, parent)):
            plan = make_plan(spec)
            own = _address(plan.folder, spec.settings, own.mirror)
    has_come = [
        _bring(
            plan,
            Address(own.mirror, name),
            plan.folder.with_name(Path(name).name) if name != own.name else plan.folder,
            entry,
            waits,
        )
        for name, entry in _alike(plan, own).items()
    ]
    return make_plan(spec) if any(has_come) else plan


def _check_loses_no_steps(plan: Plan, record: RunRecord | None) -> None:
    """A run that started again would replace the mirror's copy. Only `clean` asks for that, of a paused trial."""
    synced = Synced.of(plan.folder)
    has_steps = synced.copies and any(
        STEP_FILE.fullmatch(name.removeprefix(f"{CHECKPOINTS}/")) for name in synced.seals
    )
    if has_steps and not (record and record.status == "paused") and not saved_steps(plan.folder / CHECKPOINTS):
        raise RunnerError(
            f"{plan.folder} has lost its checkpoints, and {synced.address} has earlier ones.\n"
            f"  To go on from those, move the folder away. To start again, add {KEY}overwrite=true."
        )


def fetch_for_training(plan: Plan, record: RunRecord | None) -> None:
    """The rest of the run, and the records of those that its `init_from` may name."""
    settings, root = plan.spec.settings, root_of(plan.spec.settings)
    if not plan.overwrites(record):
        complete(plan.folder, copies.everything)
        _check_loses_no_steps(plan, record)
    if settings["init_from"] is None or (mirror := configured(settings["directory"])) is None:
        return
    text = split_step(str(settings["init_from"]))[0]
    if not is_mirrored(text) and not os.path.isfile(os.path.expanduser(text)):
        for name, entry in agent.call(index.entries, Address(mirror)).items():
            if entry.record and awaiting.is_source(plan, root / name, RunRecord.of(entry.record)):
                pull(Address(mirror, name), root / name, copies.records, entry)


def fetch_for_moving(plan: Plan) -> None:
    """A run that has come from another mirror may have left files there."""
    if Synced.of(plan.folder).address != address_of(plan):
        complete(plan.folder, copies.everything)
