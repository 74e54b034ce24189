"""A config as plain dicts, and which of its keys are the runner's. Reading runs needs this, and no OmegaConf."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Config = dict[str, Any]


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A list is a value."""
    if isinstance(tree, Mapping) and (tree or not key):
        for name, value in tree.items():
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, tree


GROUPS = ("directory", "snapshot", "seeding", "device", "loader", "checkpoint", "logger")
COMMAND_KEYS: Config = {"resume": None, "overwrite": False, "code": None}
"""Keys that say what to do with a run this time, with their defaults."""
RUNNER_KEYS = (*GROUPS, *COMMAND_KEYS, "name", "entry", "seed", "init_from", "diagnostics")
LATER_KEYS: Config = {
    "directory": {"ignore": [], "assume": None, "mirror": None},
    "checkpoint": {"keep_every": None, "stop_after_seconds": None, "frozen": "save", "on_inexact": "refuse"},
    "diagnostics": {"on_nan": "warn", "hang_seconds": None},
}
"""With their defaults, those that a stored run, or a piece that was written for format 1, may not know."""
SECTIONS = ("runner", "runner_")
"""Where those keys stand under `runner.main`: the second is for a project that has a `runner` key of its own."""


def section(config: Mapping[str, Any]) -> str | None:
    """The key that holds the runner's own, or None when they stand at the root."""
    for key in SECTIONS:
        node = config.get(key)
        if isinstance(node, Mapping) and "overwrite" in node and ".py:" in str(node.get("entry")):
            return key
    return None


def ours(config: Config) -> Config:
    key = section(config)
    return config if key is None else config[key]  # type: ignore[no-any-return]


def theirs(config: Config) -> Config:
    key = section(config)
    taken = RUNNER_KEYS if key is None else (key,)
    return {name: value for name, value in config.items() if name not in taken}


def with_ours(config: Config, **changes: Any) -> Config:
    key = section(config)
    return config | (changes if key is None else {key: config[key] | changes})


def prefix_in(params: Mapping[str, Any]) -> str:
    """What the runner's keys start with among a run's dotted parameters."""
    return next((f"{key}." for key in SECTIONS if ".py:" in str(params.get(f"{key}.entry"))), "")


def setting(params: Mapping[str, Any], key: str) -> Any:
    """One of the runner's keys, from a run's dotted parameters."""
    return params.get(prefix_in(params) + key, params.get("seed") if key == "seed" else None)


def seed_keys(params: Mapping[str, Any]) -> set[str]:
    return {"seed", prefix_in(params) + "seed"}


def map_text(function: Callable[[str], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_text(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_text(function, value) for value in tree]
    return function(tree) if isinstance(tree, str) else tree
