"""A stored run's own config, as a template."""

import os
from pathlib import Path

from runner.config import yaml_text
from runner.config.keys import (
    COMMAND_KEYS,
    LATER_KEYS,
    Config,
    map_text,
    ours,
    with_ours,
)
from runner.config.sameness import PROJECT_DIR
from runner.config.template import literal
from runner.directory.names import CONFIG
from runner.directory.record import read_origin
from runner.errors import RunnerError


def stored_template(folder: Path, project: Path) -> Config:
    origin = read_origin(folder)
    try:
        text = origin.template or (folder / CONFIG).read_text("utf-8")
        template = yaml_text.load(text)
    except Exception as error:
        raise RunnerError(
            f"The config of {folder} cannot be read: {error}\n  Repeat the run's command instead."
        ) from None
    template = with_ours(template if origin.template else literal(template), **COMMAND_KEYS)
    for key, defaults in LATER_KEYS.items():
        node = ours(template).get(key)
        if isinstance(node, dict) and str(node.get("_target_", "runner.")).startswith("runner."):
            node.update(defaults | node)
    home = literal(origin.home if origin.home and os.path.isdir(origin.home) else str(project))
    return dict(map_text(lambda text: text.replace(PROJECT_DIR, home), template))
