"""The layout of a checkpoint: tracked names at the top, and everything else under `"_runner"`."""

from typing import Any

from runner.directory.record import FORMAT
from runner.state.rank_differences import Tracked
from runner.state.registry import NAMESPACE


def assemble(tracked: Tracked, **rest: Any) -> dict[str, Any]:
    top = {name: entry["value"] for name, entry in tracked.items() if not name.startswith(NAMESPACE)}
    below = {
        name: {k: v for k, v in entry.items() if k != "value" or name not in top} for name, entry in tracked.items()
    }
    return top | {"_runner": {"format": FORMAT, "tracked": below, **rest}}


def tracked_in(payload: dict[str, Any]) -> Tracked:
    return {name: {"value": payload.get(name), **entry} for name, entry in payload["_runner"]["tracked"].items()}
