"""Taking a run's folder, and filling it: config, records, code, and what a child inherits."""

import logging
import os
import secrets
import time
import uuid
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps
from runner.config import pieces, yaml_text
from runner.config.keys import COMMAND_KEYS, with_ours
from runner.config.resolving import place
from runner.config.sameness import PROJECT_DIR, portable, spelt
from runner.config.template import literal
from runner.directory import foreign, journal
from runner.directory.folder import Folder, check_is_ours
from runner.directory.names import (
    CHECKPOINTS,
    CODE,
    CONFIG,
    IMPORTS,
    INPUTS,
    LOG,
    METRICS,
    ORIGIN,
    RECORD,
    SYSTEM,
)
from runner.directory.record import Origin, RunRecord, Times, read_record
from runner.files import atomic_write, shown, taking_turns, write_json
from runner.inexact import inexact, marking
from runner.inputs.record import note_inputs
from runner.launch.changed_inputs import accept_inputs
from runner.launch.environment import git_state
from runner.launch.inheriting import inherit
from runner.launch.plan import Plan
from runner.launch.refusals import others_checkpoints
from runner.launch.scheduler import scheduler_job
from runner.snapshot import config_files
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode, note_imports

log = logging.getLogger("runner")
_CHANGING = (RECORD, ORIGIN, CONFIG, LOG, SYSTEM)


def take(plan: Plan) -> Folder:
    made = [path for path in (plan.folder, *plan.folder.parents) if not os.path.lexists(path)]
    if not made:
        return Folder(plan.folder, [])
    plan.folder.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(plan.folder.parent):  # Two spellings of one config must not make a folder each.
        check_is_ours(plan.locate())
        made[:1] = [] if plan.folder.exists() else [plan.folder]
        plan.folder.mkdir(exist_ok=True)
        return Folder(plan.folder, made if made[:1] == [plan.folder] else [])


def read_code(plan: Plan) -> tuple[dict[Path, bytes], bool]:
    """Today's snapshot, and whether it also takes any other module once that is imported."""
    sources, entry = plan.spec.sources, plan.spec.entry
    script = entry.file(plan.spec)
    with Importer(sources):
        snapshot = pieces.build("snapshot", plan.spec.settings["snapshot"])
        # Ours walks the frozen copy. Another may want files that a sweep does not freeze.
        follows = getattr(snapshot, "follows_imports", False)
        files = list(snapshot.files((sources.sweep_copy if follows else None) or sources.project, script))
    if follows:
        files += config_files(sources, entry.config_folders(sources) or ())
    return sources.read(files), follows


def fill(plan: Plan, folder: Folder, record: RunRecord | None, code: dict[Path, bytes]) -> list[str]:
    """Makes the folder ready to train in. `record` is what it held.

    Gives the files that an earlier attempt has left, unless the run has a checkpoint of its own.
    """
    path, overwrite, sources = plan.folder, plan.overwrites(record), plan.spec.sources
    saved_code, has_steps = plan.wants_saved_code(record), bool(saved_steps(path / CHECKPOINTS))
    if saved_code and not overwrite and plan.upgraded():
        log.info("The bundled experiment has changed with the runner. This run goes on with its saved code.")
    theirs = others_checkpoints(record, path) if record else []
    folder.open()
    if overwrite and record and (moved := theirs if record.takes_run else foreign.entries(path)):
        log.info("The earlier run's own files are kept in %s", folder.put_away(moved))
    left = foreign.files(path) if record and (overwrite or not has_steps) else []
    if record is None or overwrite or record.id != plan.id or not (theirs or has_steps):
        record, saved_code = _start_again(plan, folder, record, saved_code)
        if theirs and overwrite:  # No loop is going to begin, and a stop must not bring the earlier run back.
            folder.outlasts_stop = True
    else:
        code = {
            file: content for file, content in code.items() if file.suffix == ".py" or not (path / CODE / file).exists()
        }
        folder.store.keep(*_CHANGING)
        record = record.but(params=_with_todays_secrets(plan, record))
        if theirs:
            message = "%s is from an earlier attempt. It is up to your trainer whether it goes on from there."
            log.info(message, theirs[0])
    imported = RunCode(path) if has_steps or theirs or plan.parent or saved_code else None
    is_edited = imported and (imported.retouched if plan.spec.settings["code"] == "current" else imported.edited)(
        sources
    )
    reasons = accept_inputs(folder, sources.project) if plan.spec.settings["code"] == "current" else []
    if (is_edited or reasons) and not saved_code:
        folder.retire_code()
    elif imported and imported.is_damaged:
        folder.replace(IMPORTS, imported.record())
    note_imports(folder.store)
    if not saved_code:
        # A copy that differs from today's file in its comments is the one that the recorded hash is of.
        retouched = {file for file in RunCode(path).retouched(sources) if (path / CODE / file).exists()}
        folder.store.write({f"{CODE}/{file.as_posix()}": text for file, text in code.items() if file not in retouched})
    is_trial = record.is_trial or plan.spec.rung is not None
    folder.begin(record, job=scheduler_job(), takes_run=plan.spec.entry.takes_run, is_trial=is_trial)
    with marking(record.inexact, folder.update):  # At once, or a stop in the first seconds would lose the mark.
        for reason in reasons:
            inexact(reason)
    note_inputs(folder.store)
    (path / INPUTS).touch()
    return left


def _start_again(plan: Plan, folder: Folder, earlier: RunRecord | None, saved_code: bool) -> tuple[RunRecord, bool]:
    """The new record, and whether the run is to use code that is saved in it."""
    path, overwrite = plan.folder, plan.overwrites(earlier)
    same = earlier if earlier and earlier.id == plan.id and not overwrite else None
    keep_code = saved_code and same is not None
    if earlier is not None and not overwrite:
        log.info("%s has no checkpoint, and starts again.", path)
    finished = earlier is not None and earlier.status == "finished"
    folder.replaces_work = overwrite and (finished or bool(saved_steps(path / CHECKPOINTS)))
    theirs = (METRICS,) if same and not same.takes_run else ()
    written = journal.read(path)["written"] if overwrite else {}
    folder.clear(everything=overwrite, spare=((CODE, IMPORTS) if keep_code else ()) + theirs)
    if written:
        journal.write(path, {"written": dict.fromkeys(written, journal.EARLIER)})
    folder.store.keep(*_CHANGING)
    if not keep_code:
        note_imports(folder.store)
    link = (plan.link or (earlier and earlier.parent)) if plan.branch is None else None
    record = _new_record(plan, same)
    if plan.parent is not None:
        record = inherit(plan, plan.parent, record, link or {})
    config = with_ours(place(plan.spec.seeded_as(record).stored, shown(path)), **COMMAND_KEYS)
    with atomic_write(path / CONFIG) as file:
        file.write(yaml_text.dump(literal(config)).encode())
    write_origin(plan, folder, record)
    return record, keep_code or (saved_code and plan.parent is not None)


def _with_todays_secrets(plan: Plan, record: RunRecord) -> dict[str, Any]:
    """A run's parameters. A variable may have been called a secret since they were stored, or the reverse."""
    stored, params = record.params, plan.spec.params
    keys = [key for key in stored.keys() & params.keys() if "<secret:" in spelt([stored[key], params[key]])]
    return stored | {key: plan.spec.seeded_as(record).params[key] for key in keys}


def write_origin(plan: Plan, folder: Folder, record: RunRecord) -> None:
    spec, project = plan.spec, plan.spec.sources.project
    template = yaml_text.dump(portable(with_ours(spec.template, **COMMAND_KEYS), project))
    origin = Origin(record, template, str(project) if PROJECT_DIR in template else None, spec.schemas, spec.entry.hydra)
    folder.ownership.check()
    write_json(folder.path / ORIGIN, origin.stored())


def _new_record(plan: Plan, earlier: RunRecord | None) -> RunRecord:
    spec, project, now = plan.spec, plan.spec.sources.project, time.time()
    if spec.settings["seed"] is None:
        source = earlier or (read_record(plan.parent) if plan.parent else None)
        spec = spec.seeded_as(source) if source else spec.with_settings(seed=secrets.randbelow(2**31))
    same = (earlier or read_record(plan.folder)) if plan.directory is None else None
    folders = spec.entry.config_folders(spec.sources)
    return RunRecord(
        id=plan.id,
        status="running",
        uid=uuid.uuid4().hex,
        name=str(plan.spec.settings["name"]),
        exp=spec.entry.exp,
        params=spec.params,
        choices=spec.choices,
        config_name=spec.config_name,
        configs=None if folders is None else list(map(str, folders)),
        has_rules=bool(spec.rules),
        rerun_of=spec.rerun_of,
        program=spec.entry.program,
        command=spec.overrides if same is None or same.command is None else same.command,
        project=os.path.relpath(project, plan.folder.resolve()),
        git=git_state(project),
        times=Times(created=now, updated=now, finished=None, seconds=0.0, launched=spec.began),
    )
