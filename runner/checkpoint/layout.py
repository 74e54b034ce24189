"""The layout of a checkpoint: the named objects at the top, and everything else under `"_runner"`."""

from typing import Any

from runner.directory.record import FORMAT
from runner.state.entries import Tracked
from runner.state.views import view

_OWN = "run."


def assemble(tracked: Tracked, **rest: Any) -> dict[str, Any]:
    top = {name: entry["value"] for name, entry in tracked.items() if not name.startswith(_OWN)}
    below = {
        name: {k: v for k, v in entry.items() if k != "value" or name not in top} for name, entry in tracked.items()
    }
    records = {key: value if key == "ranks" else view(value, whole=True) for key, value in rest.items()}
    return top | {"_runner": {"format": FORMAT, "tracked": below, **records}}


def tracked_in(payload: dict[str, Any]) -> Tracked:
    return {
        name: {"value": payload.get(name), "born": (0,), **entry}
        for name, entry in payload["_runner"]["tracked"].items()
    }


def upgrade(payload: dict[str, Any]) -> None:
    """Makes a step of format 1 one of format 2. It has one loop, and all that it tracks was born above that."""
    saved = payload["_runner"]
    if saved["format"] > 1 or "needs" not in saved:
        return
    step, unit = saved["step"], saved["unit"]
    # A provisional one was saved after a `break`, or when the code below the loop read its variables.
    ended = {(0,): (unit, step, step - 1, True, True)} if saved["provisional"] else {}
    earlier = sorted(other for other in saved["needs"] if other < step)[-1:]
    saved.update(
        position=(0, step) if saved["loop"] else (),
        loops=[{"unit": unit, "count": step, "total": None}],
        outer_at=[],
        ended=ended,
        births=[],
        trains=True,
        catalog={
            other: ((0, other), files, earlier if other == step else []) for other, files in saved["needs"].items()
        },
    )
