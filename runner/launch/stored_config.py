"""A stored run's own config as Hydra's primary config, for `resume=PATH` and `eval`."""

import os
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.config.arguments import key_of, value_of
from runner.config.identity import COMMAND_KEYS, GROUPS
from runner.config.template import Config, literal
from runner.directory.folder import recover
from runner.directory.names import CONFIG, ORIGIN
from runner.errors import RunnerError
from runner.files import read_json
from runner.results import StoredRun, find_runs, load_run
from runner.snapshot.sources import BUNDLED

STORED = "stored_run"


def stored_template(folder: Path) -> Config:
    origin = read_json(folder / ORIGIN) or {}
    try:
        text = origin.get("template") or (folder / CONFIG).read_text("utf-8")
        template: Any = OmegaConf.to_container(OmegaConf.create(text))
    except Exception as error:
        raise RunnerError(
            f"The config of {folder} cannot be read: {error}\n  Repeat the run's command instead."
        ) from None
    return dict(template if "template" in origin else literal(template)) | COMMAND_KEYS


def given(overrides: list[str], key: str) -> Any:
    return next((value_of(override) for override in reversed(overrides) if key_of(override) == key), None)


def latest_run(root: str, experiment: Any) -> StoredRun:
    runs = find_runs(root) if os.path.exists(os.path.expanduser(root)) else []
    idle = [
        run for run in runs if run.status not in ("finished", "running") and experiment in (None, run.record.get("exp"))
    ]
    if not idle:
        raise RunnerError(
            f"resume=latest found no unfinished run that is not running{f' of {experiment}' if experiment else ''} "
            f"in {root}.\n  `python -m runner ls` lists the runs, and directory.root=PATH looks elsewhere."
        )
    return max(idle, key=lambda run: run.record["times"]["updated"])


def find_run(wanted: Any, root: str) -> StoredRun:
    if not isinstance(wanted, str | int | float):
        raise RunnerError("resume takes one run. Sweep over other keys instead, or repeat the sweep's own command.")
    run = load_run(str(wanted), root)
    if os.path.isfile(str(wanted)) and str(wanted).endswith(".pt") and not str(wanted).endswith("latest.pt"):
        raise RunnerError(
            f"A run resumes from its newest checkpoint, so name its folder: resume={run.dir}\n"
            "  To start from the weights in this file, use init_from=PATH."
        )
    return run


def register(run: StoredRun, overrides: list[str]) -> list[str]:
    """Makes the run's config the primary config `STORED`, and returns the overrides to apply to it."""
    recover(run.dir)
    template, chosen, kept = stored_template(run.dir), [], []
    for override in overrides:
        key = key_of(override)
        if key == "exp":
            if value_of(override) != run.record.get("exp"):
                raise RunnerError(
                    f"{run.dir} is a run of {run.record.get('exp')} and has its own config. Leave out {override}."
                )
            continue
        is_group = any((root / "configs" / key).is_dir() for root in (Path.cwd(), BUNDLED))
        if is_group and not key.startswith("hydra") and not override.startswith("~"):
            old = template.pop(key, None) or {}
            if key in GROUPS:  # Another option, for the same purpose.
                template[key] = {name: old[name] for name in ("monitor", "mode", "root", "storage") if name in old}
            chosen.append({key: "???"})
            override = override.lstrip("+")
        elif override.startswith("+") and not key.startswith("hydra"):
            override = "++" + override.lstrip("+")  # The run may have this key by now.
        kept.append(override)
    ConfigStore.instance().store(STORED, {"defaults": ["hydra_settings", *chosen, "_self_"], **template})
    return kept
