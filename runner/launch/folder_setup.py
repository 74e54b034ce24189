"""Taking a run's folder, and filling it: config, records, code, and what a child inherits."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, pieces
from runner.config.keys import leaves
from runner.config.template import Config, literal, place, resolve
from runner.directory.folder import Folder, check_is_ours
from runner.directory.media import media_files
from runner.directory.names import (
    ARTIFACTS,
    BEST,
    CHECKPOINTS,
    CODE,
    CONFIG,
    DAMAGED,
    IMPORTS,
    LATEST,
    LOADED,
    METRICS,
    ORIGIN,
    UNFINISHED,
    is_checkpoint,
    listing,
)
from runner.directory.record import FORMAT, read_record
from runner.errors import RunnerError
from runner.files import PARTIAL, atomic_write, duplicate, retried, revive, write_json
from runner.launch.environment import git_state
from runner.launch.plan import Plan, Record, parent_step, scheduler_job
from runner.snapshot.importer import Importer
from runner.snapshot.sources import differing, read_imports, store

log = logging.getLogger("runner")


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
    sources = plan.job.sources
    script = sources.module_file(plan.config["entry"].partition(":")[0])
    with Importer(sources):
        snapshot = pieces.build("snapshot", plan.config["snapshot"])
        # Ours walks the frozen copy. Another may want files that a sweep does not freeze.
        follows = getattr(snapshot, "follows_imports", False)
        return sources.read(snapshot.files((sources.frozen if follows else None) or sources.project, script)), follows


def fill(plan: Plan, folder: Folder, record: Record | None, code: dict[Path, bytes]) -> None:
    """Makes the folder ready to train in. `record` is what it held."""
    path, overwrite = plan.folder, plan.overwrites(record)
    saved_code = plan.wants_saved_code(record)
    if saved_code and not overwrite and plan.upgraded():
        log.info("The bundled experiment has changed with the runner. This run goes on with its saved code.")
    if record is None or overwrite or not saved_steps(path / CHECKPOINTS):
        keep_code = saved_code and record is not None and record["id"] == plan.id and not overwrite
        if record is not None and not overwrite:
            log.info("%s has no checkpoint, and starts again.", path)
        finished = record is not None and record["status"] == "finished"
        folder.replaces_work = overwrite and (finished or bool(saved_steps(path / CHECKPOINTS)))
        folder.clear(everything=overwrite, spare=(CODE, IMPORTS) if keep_code else ())
        record = _new_record(plan, record if record and record["id"] == plan.id and not overwrite else None)
        if plan.parent is not None:
            _inherit(plan, plan.parent, record)
        saved_code = keep_code or (saved_code and plan.parent is not None)
        shown = os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
        config = place(final_config(plan, record), shown) | identity.COMMAND_KEYS
        with atomic_write(path / CONFIG) as file:
            file.write(OmegaConf.to_yaml(literal(config)).encode())
        write_origin(plan, folder, record)
    else:
        code = {
            file: content for file, content in code.items() if file.suffix == ".py" or not (path / CODE / file).exists()
        }
    if not saved_code:
        if differing(read_imports(path / IMPORTS), plan.job.sources):
            folder.retire_code()
        store(code, path / CODE)
    folder.begin(record, job=scheduler_job(), format=FORMAT)


def final_config(plan: Plan, record: Record) -> Config:
    """The config with the seed that was drawn for it."""
    return (
        plan.config if plan.config["seed"] is not None else resolve(plan.template | {"seed": record["params"]["seed"]})
    )


def write_origin(plan: Plan, folder: Folder, record: Record) -> None:
    template = OmegaConf.to_yaml(plan.template | identity.COMMAND_KEYS)
    folder.hold.check()
    write_json(folder.path / ORIGIN, record | {"template": template})


def _new_record(plan: Plan, earlier: Record | None) -> Record:
    seed = plan.config["seed"]
    if seed is None:
        source = earlier or (read_record(plan.parent) if plan.parent else None)
        seed = source["params"]["seed"] if source else secrets.randbelow(2**31)
    config = final_config(plan, {"params": {"seed": seed}})
    params = {
        key: repr(value) if isinstance(value, bytes | Path) else value
        for key, value in leaves(identity.identity(config))
    }
    now, project = time.time(), plan.job.sources.project
    same = earlier or (read_record(plan.folder) if plan.directory is None else None) or {}
    return {
        "format": FORMAT,
        "id": plan.id,
        "uid": uuid.uuid4().hex,
        "name": str(config["name"]),
        "exp": plan.job.exp,
        "status": "running",
        "step": 0,
        "total": None,
        "unit": None,
        "best": None,
        "result": None,
        "error": None,
        "params": params,
        "parent": None,
        "command": same.get("command", plan.job.overrides) if plan.directory is None else plan.job.overrides,
        "project": os.path.relpath(project, plan.folder.resolve()),
        "versions": None,
        "git": git_state(project),
        "hardware": None,
        "times": {"created": now, "updated": now, "finished": None, "seconds": 0.0},
    }


def _inherit(plan: Plan, parent: Path, record: Record) -> None:
    """Gives a child its own copy of all that it needs, so that the parent can change or go."""
    before, path = read_record(parent), plan.folder
    if before is None:
        raise RunnerError(f"{path} began from {parent}, which is gone, so it cannot start again.")
    step = parent_step(parent)
    plan.check_code(parent, before)
    lines = identity.difference(revive(before["params"]), record["params"])
    log.info("Going on from %s at %s %d, as a new run:\n%s", parent, before["unit"] or "step", step, "\n".join(lines))
    record["parent"] = {"id": before["id"], "dir": os.path.relpath(parent.resolve(), path.resolve()), "step": step}
    # A release of format 1 had one loop. An unfinished parent may have had more than it reached.
    record["parent"]["phases"] = (
        before.get("phases", 1) if before["status"] == "finished" or before["format"] == 1 else None
    )
    record.update(versions=before["versions"], hardware=before["hardware"], step=step)
    if before.get("inexact"):
        record["inexact"] = before["inexact"]
    (path / CHECKPOINTS).mkdir(exist_ok=True)
    for name in listing(parent / CHECKPOINTS):
        if is_checkpoint(name) and name not in (BEST, LATEST, UNFINISHED) and not name.endswith((DAMAGED, PARTIAL)):
            retried(partial(duplicate, parent / CHECKPOINTS / name, path / CHECKPOINTS / name))
    artifacts = (parent / ARTIFACTS).read_text("utf-8").splitlines() if (parent / ARTIFACTS).exists() else []
    for name in (METRICS, IMPORTS, ARTIFACTS, *artifacts):
        if (parent / name).is_file() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            retried(partial(shutil.copyfile, parent / name, path / name))
    for name in media_files(parent):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A live parent has renamed a file that it was writing.
            retried(partial(duplicate, parent / name, path / name))
    if (parent / LOADED).is_dir():
        duplicate(parent / LOADED, path / LOADED)
    if (parent / CODE).is_dir():
        shutil.copytree(parent / CODE, path / CODE, dirs_exist_ok=True, copy_function=shutil.copyfile)
