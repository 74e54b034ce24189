"""Taking a run's folder, and filling it: config, records, code, and what a child inherits."""

import contextlib
import fcntl
import logging
import os
import secrets
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, pieces, yaml_text
from runner.config.keys import COMMAND_KEYS, Config, setting, with_ours
from runner.config.resolving import place, stored_form
from runner.config.sameness import PROJECT_DIR, Rules, portable, spelt
from runner.config.template import literal
from runner.directory import foreign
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
from runner.directory.record import FORMAT, read_record
from runner.files import atomic_write, shown, write_json
from runner.inputs.record import note_inputs
from runner.launch.changed_inputs import accept_inputs
from runner.launch.environment import git_state
from runner.launch.hydra_job import config_folders
from runner.launch.inheriting import inherit
from runner.launch.plan import Plan, Record, is_loopless, scheduler_job
from runner.snapshot import config_files
from runner.snapshot.importer import Importer
from runner.snapshot.imports import RunCode, note_imports

log = logging.getLogger("runner")
_CHANGING = (RECORD, ORIGIN, CONFIG, LOG, SYSTEM)


@contextlib.contextmanager
def _one_at_a_time(home: Path) -> Iterator[None]:
    """Two spellings of one config, started together, must not make a folder each."""
    descriptor = os.open(home, os.O_RDONLY)
    try:
        for _ in range(100):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
                continue
            except OSError:  # Not every filesystem can lock a folder.
                pass
            break
        yield
    finally:
        os.close(descriptor)


def take(plan: Plan) -> Folder:
    made = [path for path in (plan.folder, *plan.folder.parents) if not os.path.lexists(path)]
    if not made:
        return Folder(plan.folder, [])
    plan.folder.parent.mkdir(parents=True, exist_ok=True)
    with _one_at_a_time(plan.folder.parent):
        check_is_ours(plan.locate())
        made[:1] = [] if plan.folder.exists() else [plan.folder]
        plan.folder.mkdir(exist_ok=True)
        return Folder(plan.folder, made if made[:1] == [plan.folder] else [])


def read_code(plan: Plan) -> tuple[dict[Path, bytes], bool]:
    """Today's snapshot, and whether it also takes any other module once that is imported."""
    job, sources = plan.job, plan.job.sources
    script = job.script.file if job.script else sources.module_file(plan.settings["entry"].partition(":")[0])
    with Importer(sources):
        snapshot = pieces.build("snapshot", plan.settings["snapshot"])
        # Ours walks the frozen copy. Another may want files that a sweep does not freeze.
        follows = getattr(snapshot, "follows_imports", False)
        files = list(snapshot.files((sources.frozen if follows else None) or sources.project, script))
    if follows and job.hydra is not None:
        files += config_files(sources, config_folders(job.hydra.config, sources.frozen or sources.project))
    return sources.read(files), follows


def fill(plan: Plan, folder: Folder, record: Record | None, code: dict[Path, bytes]) -> list[str]:
    """Makes the folder ready to train in. `record` is what it held.

    Gives the files that an earlier attempt has left, unless the run has a checkpoint of its own.
    """
    path, overwrite, sources = plan.folder, plan.overwrites(record), plan.job.sources
    saved_code, has_steps = plan.wants_saved_code(record), bool(saved_steps(path / CHECKPOINTS))
    if saved_code and not overwrite and plan.upgraded():
        log.info("The bundled experiment has changed with the runner. This run goes on with its saved code.")
    theirs = foreign.checkpoints(path) if record and is_loopless(record, path) else []
    folder.open()
    if overwrite and record and (moved := theirs if record.get("takes_run", True) else foreign.entries(path)):
        log.info("The earlier run's own files are kept in %s", folder.put_away(moved))
    left = foreign.files(path) if record and (overwrite or not has_steps) else []
    if record is None or overwrite or record["id"] != plan.id or not (theirs or has_steps):
        record, saved_code = _start_again(plan, folder, record, saved_code)
        if theirs and overwrite:  # No loop is going to begin, and a stop must not bring the earlier run back.
            folder.outlasts_stop = True
    else:
        code = {
            file: content for file, content in code.items() if file.suffix == ".py" or not (path / CODE / file).exists()
        }
        folder.store.keep(*_CHANGING)
        record = record | {"params": _with_todays_secrets(plan, record)}
        if theirs:
            message = "%s is from an earlier attempt. It is up to your trainer whether it goes on from there."
            log.info(message, theirs[0])
    imported = RunCode(path) if has_steps or theirs or plan.parent or saved_code else None
    is_edited = imported and (imported.retouched if plan.settings["code"] == "current" else imported.edited)(sources)
    has_new_inputs = plan.settings["code"] == "current" and accept_inputs(folder, record, sources.project)
    if (is_edited or has_new_inputs) and not saved_code:
        folder.retire_code()
    elif imported and imported.is_damaged:
        folder.replace(IMPORTS, imported.record())
    note_imports(folder.store)
    if not saved_code:
        # A copy that differs from today's file in its comments is the one that the recorded hash is of.
        retouched = {file for file in RunCode(path).retouched(sources) if (path / CODE / file).exists()}
        folder.store.write({f"{CODE}/{file.as_posix()}": text for file, text in code.items() if file not in retouched})
    folder.begin(record, job=scheduler_job(), format=FORMAT, takes_run=not plan.job.script or plan.job.script.takes_run)
    note_inputs(folder.store)
    (path / INPUTS).touch()
    return left


def _start_again(plan: Plan, folder: Folder, earlier: Record | None, saved_code: bool) -> tuple[Record, bool]:
    """The new record, and whether the run is to use code that is saved in it."""
    path, overwrite = plan.folder, plan.overwrites(earlier)
    same = earlier if earlier and earlier["id"] == plan.id and not overwrite else None
    keep_code = saved_code and same is not None
    if earlier is not None and not overwrite:
        log.info("%s has no checkpoint, and starts again.", path)
    finished = earlier is not None and earlier["status"] == "finished"
    folder.replaces_work = overwrite and (finished or bool(saved_steps(path / CHECKPOINTS)))
    theirs = (METRICS,) if same and not same.get("takes_run", True) else ()
    folder.clear(everything=overwrite, spare=((CODE, IMPORTS) if keep_code else ()) + theirs)
    folder.store.keep(*_CHANGING)
    if not keep_code:
        note_imports(folder.store)
    link = (plan.link or (earlier or {}).get("parent")) if plan.branch is None else None
    record = _new_record(plan, same)
    if plan.parent is not None:
        inherit(plan, plan.parent, record, link or {})
    config = with_ours(
        place(stored_form(final_template(plan, record), plan.job.sources.project), shown(path)), **COMMAND_KEYS
    )
    with atomic_write(path / CONFIG) as file:
        file.write(yaml_text.dump(literal(config)).encode())
    write_origin(plan, folder, record)
    return record, keep_code or (saved_code and plan.parent is not None)


def _with_todays_secrets(plan: Plan, record: Record) -> dict[str, Any]:
    """A run's parameters. A variable may have been called a secret since they were stored, or the reverse."""
    stored, project = record["params"], plan.job.sources.project
    keys = [key for key in stored.keys() & plan.params.keys() if "<secret:" in spelt([stored[key], plan.params[key]])]
    today = identity.parameters(stored_form(final_template(plan, record), project), project) if keys else {}
    return dict(stored | {key: today[key] for key in keys})


def final_template(plan: Plan, record: Record) -> Config:
    """With the seed that was drawn for it."""
    drawn = plan.settings["seed"] is None
    return with_ours(plan.template, seed=setting(record["params"], "seed")) if drawn else plan.template


def write_origin(plan: Plan, folder: Folder, record: Record) -> None:
    job, project = plan.job, plan.job.sources.project
    template = yaml_text.dump(portable(with_ours(plan.template, **COMMAND_KEYS), project))
    origin = {"template": template, "home": str(project) if PROJECT_DIR in template else None, "schemas": job.schemas}
    folder.hold.check()
    write_json(folder.path / ORIGIN, record | origin | {"hydra": job.hydra and job.hydra.stored})


def _new_record(plan: Plan, earlier: Record | None) -> Record:
    params, job, project = plan.params, plan.job, plan.job.sources.project
    if plan.settings["seed"] is None:
        source = earlier or (read_record(plan.parent) if plan.parent else None)
        seed = setting(source["params"], "seed") if source else secrets.randbelow(2**31)
        params = identity.parameters(stored_form(with_ours(plan.template, seed=seed), project), project)
    now = time.time()
    same = earlier or (read_record(plan.folder) if plan.directory is None else None) or {}
    return {
        "format": FORMAT,
        "id": plan.id,
        "uid": uuid.uuid4().hex,
        "name": str(plan.settings["name"]),
        "exp": job.exp,
        "status": "running",
        "step": 0,
        "total": None,
        "unit": None,
        "best": None,
        "result": None,
        "error": None,
        "params": params,
        "choices": job.choices,
        "config_name": job.config_name,
        "configs": list(map(str, config_folders(job.hydra.config, job.sources.frozen or project)))
        if job.hydra
        else None,
        "has_rules": bool(Rules.of(plan.settings["directory"])),
        "parent": None,
        "program": job.script and job.script.program,
        "command": same.get("command", job.overrides) if plan.directory is None else job.overrides,
        "project": os.path.relpath(project, plan.folder.resolve()),
        "versions": None,
        "git": git_state(project),
        "hardware": None,
        "times": {"created": now, "updated": now, "finished": None, "seconds": 0.0, "launched": job.began},
    }
