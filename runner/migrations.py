"""Brings what earlier releases stored to today's format as it is read, so that no other code meets theirs.

This file has the records. What takes more than data stands in the `migrations.py` of its room: `directory` has a first
manifest, `state` the objects of a checkpoint, `loader` the places of its loaders, and `microbatches` its gradients.
"""

from pathlib import Path
from typing import Any

from runner.errors import RunnerError

FORMAT = 3
Stored = dict[str, Any]


def check_format(number: object, path: Path) -> None:
    if not isinstance(number, int) or number > FORMAT:
        raise RunnerError(
            f"{path} has format {number}, and this release reads formats up to {FORMAT}.\n"
            "  Upgrade exact-runner to open it."
        )


def upgrade_record(record: Stored) -> Stored:
    """That of `run.json` or `origin.json`."""
    if (number := record["format"]) not in (1, 2):
        return record
    has_mode = any("checkpoint.mode=" in str(word) for word in _listed(record.get("command")))
    migrated = {"has_one_loop": number == 1, "secrets_by_name": number == 2, "min_by_default": not has_mode}
    return record | {"migrated": [name for name, holds in migrated.items() if holds]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def upgrade_checkpoint(meta: Stored) -> Stored:
    """What a checkpoint has under `"_runner"`."""
    if meta["format"] > 2:
        return meta
    if meta["format"] == 1 and "needs" in meta:
        meta = meta | _as_nested_loops(meta)
    return meta | {"may_have_finished": meta["format"] == 1, "has_one_best": True, "unsaved": _unsaved(meta)}


def _as_nested_loops(meta: Stored) -> Stored:
    """A step of format 1 has one loop, and all that it tracks was born above that."""
    step, unit = meta["step"], meta["unit"]
    earlier = sorted(other for other in meta["needs"] if other < step)[-1:]
    return {
        "position": (0, step) if meta["loop"] else (),
        "loops": [{"unit": unit, "count": step, "total": None}],
        # A provisional one was saved after a `break`, or when the code below the loop read its variables.
        "ended": {(0,): (unit, step, step - 1, True, True)} if meta["provisional"] else {},
        "catalog": {
            other: ((0, other), files, earlier if other == step else []) for other, files in meta["needs"].items()
        },
    }


def _unsaved(meta: Stored) -> list[str]:
    """What the release that wrote a checkpoint had found to be missing from it."""
    found = meta.get("check", {})
    changing = [each[3] for each in found.get("watched", ()) if each[4] and "is built otherwise" not in each[3][1]]
    return [problem for _, problem, *_ in (*found.get("lost", ()), *changing)]
