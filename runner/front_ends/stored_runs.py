"""The run that `resume=PATH` or `eval` names, and its own config as Hydra's primary config."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from runner.checkpoint.catalog import saved_steps
from runner.config.arguments import key_of, value_of
from runner.config.keys import (
    GROUPS,
    Config,
    leaves,
    ours,
    prefix_in,
    section,
    setting,
)
from runner.config.template import literal
from runner.directory.folder import recover
from runner.directory.names import CHECKPOINTS, STEP_FILE
from runner.errors import RunnerError
from runner.front_ends.script_loader import SHARED_KEYS
from runner.launch.init_source import split_step
from runner.launch.stored_config import stored_template
from runner.mirror.address import is_mirrored
from runner.mirror.copies import everything
from runner.mirror.synced import Synced
from runner.results import StoredRun, find_runs, load_run
from runner.results.obtaining import localised, obtain
from runner.snapshot.sources import BUNDLED
from runner.spelling import KEY, PROGRAM

STORED = "stored_run"


def script_entry(run: StoredRun) -> str | None:
    """The `file:function` of a run that a script made."""
    return setting(run.params, "entry") if prefix_in(run.params) else None


def given(overrides: list[str], key: str) -> Any:
    return next((value_of(override) for override in reversed(overrides) if key_of(override) == key), None)


def in_mirror(wanted: Any, root: str, mirror: str | None) -> Any:
    """The URL of a run that is not on this disk, if the command names a mirror. For a hash, too."""
    text, step = split_step(str(wanted))
    if mirror is None or not isinstance(wanted, str) or is_mirrored(text) or os.path.exists(os.path.expanduser(text)):
        return wanted
    with contextlib.suppress(RunnerError):
        load_run(text, root)
        return wanted
    below = os.path.relpath(os.path.expanduser(text), os.path.expanduser(root))
    url = load_run(text, mirror, want=None).place if text.isalnum() else f"{mirror}/{below}"
    return wanted if below.startswith("..") and not text.isalnum() else url + f"@{step}" * (step is not None)


def latest_run(root: str, mirror: str | None, experiment: Any, entry: str | None) -> StoredRun:
    runs = find_runs(root) if os.path.exists(os.path.expanduser(root)) else []
    if mirror and is_mirrored(mirror):
        runs = list({run.id: run for run in sorted([*find_runs(mirror, want=None), *runs], key=_updated)}.values())
    idle = [
        run
        for run in runs
        if run.status not in ("finished", "running", "paused")
        and experiment in (None, run.record.exp)
        and script_entry(run) == entry
    ]
    if not idle:
        raise RunnerError(
            f"{KEY}resume=latest found no unfinished run that is not "
            f"running{f' of {experiment}' if experiment else ''} "
            f"in {root}.\n  `python {PROGRAM} ls` lists the runs, and {KEY}directory.root=PATH looks elsewhere."
        )
    return obtain(max(idle, key=_updated).place, root, everything)


def _updated(run: StoredRun) -> float:
    return run.record.times["updated"]


def find_run(wanted: Any, root: str) -> tuple[StoredRun, int | None]:
    """The run, and the step if `wanted` names one, as PATH@STEP or by its file."""
    if not isinstance(wanted, str | int | float):
        raise RunnerError("resume takes one run. Sweep over other keys instead, or repeat the sweep's own command.")
    text, step = split_step(str(wanted))
    text = localised(text, root)
    if step is None and (match := STEP_FILE.fullmatch(Path(text).name)):
        text, step = str(Path(text).parent), int(match[1])
    run = obtain(text, root, everything)
    if os.path.isfile(text) and text.endswith(".pt") and not text.endswith("latest.pt"):
        raise RunnerError(
            f"A run resumes from its newest checkpoint, so name its folder: {KEY}resume={run.dir}\n"
            f"  Add @STEP for an earlier step. To start from the weights in this file, use {KEY}init_from=PATH."
        )
    if step is not None and step not in (steps := saved_steps(run.dir / CHECKPOINTS)):
        raise RunnerError(
            f"{run.dir} has no checkpoint of step {step}. It has: {', '.join(map(str, reversed(steps))) or 'none'}\n"
            f"  {KEY}checkpoint.keep_every=N keeps one every N steps."
        )
    return run, step


def register(run: StoredRun, overrides: list[str], project: Path) -> list[str]:
    """Makes the run's config the primary config `STORED`, and returns the overrides to apply to it."""
    template, chosen, kept = prepared(run, overrides, project)
    ConfigStore.instance().store(STORED, {"defaults": defaults_around("_self_", template, chosen), **template})
    return kept


def defaults_around(own: Any, template: Config, chosen: list[dict[str, str]]) -> list[Any]:
    """A defaults list in which `own` stands for the template."""
    return [own, *chosen] if section(template) is not None else ["hydra_settings", *chosen, own]


def prepared(run: StoredRun, overrides: list[str], project: Path) -> tuple[Config, list[dict[str, str]], list[str]]:
    """The run's config less the groups that are chosen anew, those groups, and the overrides as they apply to it."""
    recover(run.dir)
    template, chosen, kept = stored_template(run.dir, project), [], []
    adopted = section(template) is not None
    if mirror := Synced.of(run.dir).mirror:  # It may have got one since it began.
        ours(template)["directory"]["mirror"] = literal(mirror)
    for override in overrides:
        key = key_of(override)
        if key == "exp" and not adopted:
            if value_of(override) != run.record.exp:
                raise RunnerError(
                    f"{run.dir} is a run of {run.record.exp} and has its own config. Leave out {override}."
                )
            continue
        if adopted:
            is_group = key in run.record.choices
        else:
            is_group = any((root / "configs" / key).is_dir() for root in (project, BUNDLED))
        if is_group and not key.startswith("hydra") and not override.startswith("~"):
            *above, last = key.rpartition("@")[2].replace("/", ".").split(".")
            holder = functools.reduce(lambda node, step: node.get(step) or {}, above, template)
            old = holder.pop(last, None) or {}
            if key in GROUPS and not adopted:  # Another option, for the same purpose.
                template[key] = {name: old[name] for name in SHARED_KEYS if name in old}
            chosen.append({key: "???"})
            override = override.lstrip("+")
        elif override.startswith("+") and not key.startswith("hydra") and (not adopted or _holds(template, key)):
            override = "++" + override.lstrip("+")  # The run may have this key by now.
        kept.append(override)
    return template, chosen, kept


def _holds(template: Config, key: str) -> bool:
    return any(f"{each}.".startswith(f"{key}.") for each, _ in leaves(template))
