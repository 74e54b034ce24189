"""What makes one run differ from another, and what its folder is called."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from runner.config.concealing import Concealer
from runner.config.keys import GROUPS, Config, leaves, ours, prefix_in, section, theirs
from runner.config.resolving import NOW, RUN_DIR
from runner.config.sameness import Rules, portable
from runner.errors import RunnerError
from runner.spelling import KEY

_LONGEST_LABEL = 64
_CHANGING = re.compile(f"{RUN_DIR}|{NOW}")


def identity(config: Config, project: Path) -> Config:
    """The user's keys, and the few of the runner's that change results.

    Changing this renames every stored run. A new key may join only while it differs from its default.
    """
    settings, user, key = ours(config), theirs(config), section(config)
    found = {"entry": settings["entry"], "seed": settings["seed"]}
    if settings.get("init_from") is not None:
        found["init_from"] = settings["init_from"]
    checkpoint = settings["checkpoint"]
    if checkpoint.get("monitor") is not None:
        found["checkpoint"] = {"monitor": checkpoint["monitor"], "mode": checkpoint.get("mode", "min")}
        keepless = checkpoint["_target_"] in ("runner.checkpoint.Latest", "runner.checkpoint.Nothing")
        if keepless or checkpoint.get("keep_best") == 0:  # `load_best` then leaves other weights.
            found["checkpoint"]["best"] = False
    seeding = "runner.seeding.Exact" if key is None else "runner.seeding.Warn"
    for group, default in (("seeding", seeding), ("loader", "runner.loader.Seeded")):
        if settings[group]["_target_"] != default:
            keys = {name: value for name, value in settings[group].items() if name != "num_workers"}
            found[group] = keys if len(keys) > 1 else keys["_target_"]
    if key is not None and "seed" in user and user["seed"] == found["seed"]:
        del found["seed"]
    return portable(user | (found if key is None else {key: found}), project)  # type: ignore[no-any-return]


def parameters(config: Config, project: Path) -> dict[str, Any]:
    """The identity by dotted keys, as `run.json` holds it. What is ignored is there too."""

    def storable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: storable(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(storable, value))
        return repr(portable(value, project)) if isinstance(value, bytes | PurePath) else value

    return {key: storable(value) for key, value in leaves(identity(config, project))}


def counted(config: Config, project: Path) -> Config:
    """What is hashed."""
    return Rules.of(ours(config)["directory"]).without_ignored(identity(config, project))  # type: ignore[no-any-return]


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {repr(key): _canonical(item) for key, item in value.items()}
    return [_canonical(item) for item in value] if isinstance(value, list) else value


def digest(name: str, identity: Config, parent: tuple[Any, ...] | None) -> str:
    text = json.dumps([name, _canonical(identity), parent], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def difference(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A line for each dotted key that differs."""
    concealed = Concealer().value([old, new])
    sides = [{key: json.dumps(value, default=str, ensure_ascii=False) for key, value in s.items()} for s in concealed]
    pairs = {key: [side.get(key, "(unset)") for side in sides] for key in {**old, **new}}
    return [f"  {key}: {before} -> {after}" for key, (before, after) in pairs.items() if before != after]


def _safe(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"\.{2,}|[^A-Za-z0-9.+-]+", "_", plain).strip("_.") or "_"


def label(overrides: Sequence[str], identity: Config) -> str:
    """The overrides that are part of the identity, short and shell-safe. The hash tells the rest."""
    concealer, parts = Concealer(), {}
    values = dict(leaves(concealer.value(identity)))
    prefix = prefix_in(values)
    for override in overrides:
        key, _, typed = concealer.override(override).lstrip("+~").partition("=")
        key = key.replace("/", ".") if prefix else key
        if key in values or any(other.startswith(f"{key}.") for other in values):
            value = values[key] if key in values and key not in [prefix + group for group in GROUPS] else typed
            key = key.removeprefix(prefix) if key.removeprefix(prefix) not in values else key
            text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
            parts[key] = f"{_safe(key)[-24:].lstrip('.-+')}={_safe(text)[-24:]}"
    joined = ",".join(parts[key] for key in sorted(parts))
    if len(joined) > _LONGEST_LABEL:
        joined = joined[: _LONGEST_LABEL + 1].rpartition(",")[0]
    return joined or "default"


def folder_name(name: Any) -> str:
    """`name` as a relative path. It may have several parts, as in vision/resnet."""
    parts = re.split(r"[/\\]", str(name))
    if isinstance(name, dict | list) or _CHANGING.search(str(name)) or any(not p or p[0] == "." for p in parts):
        raise RunnerError(
            f"name cannot be {name!r}: it is a folder inside {KEY}directory.root, so no part of it may be empty,\n"
            f"  start with a dot or change with each attempt. To put runs elsewhere, set {KEY}directory.root."
        )
    safe = (re.sub(r"^-|[^\w.=,+-]", "_", part).encode()[:120].decode(errors="ignore") for part in parts)
    return "/".join(safe)
