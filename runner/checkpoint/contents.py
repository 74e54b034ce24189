"""What a checkpoint holds. A storage is given the named objects at the top, and all else under `"_runner"`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from runner.checkpoint.catalog import Catalog, Entry
from runner.checkpoint.storage import Payload
from runner.errors import DamagedError
from runner.migrations import FORMAT, check_format, upgrade_checkpoint
from runner.position import Ended, Position
from runner.state.entries import Tracked
from runner.state.views import view

_OWN = "run."


class Score(TypedDict):
    score: float
    step: int
    file: str | None


@dataclass
class CheckpointMeta:
    """A new field needs a default, which the checkpoints from before it get."""

    id: str | None = None
    """That of the run which saved it."""
    step: int = 0
    code: str | None = None
    settings: dict[Any, Any] = field(default_factory=dict)
    """Those of the named objects, as the code had built them."""
    monitor: Any = None
    """The metric of a best state. A step has the mode too."""
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's share."""
    shards: dict[str, Any] | None = None

    # Of a best state.
    score: float | None = None
    phase: int = 0

    # Of a step: where the loops stood.
    position: Position = ()
    unit: str | None = None
    loops: list[dict[str, Any]] = field(default_factory=list)
    outer_at: list[int] = field(default_factory=list)
    ended: dict[Position, Ended] = field(default_factory=dict)
    births: list[Position] = field(default_factory=list)
    """Where tracked objects, loaders and compiled code were made inside a loop."""
    trains: bool = True
    catalog: Catalog = field(default_factory=dict)

    # Of a step: what the run itself goes on with.
    seed: int = 0
    folder: str = ""
    """The run's, to which its state may hold paths."""
    history: dict[str, Any] = field(default_factory=dict)
    best: list[Score] = field(default_factory=list)
    rungs: dict[str, Any] = field(default_factory=dict)
    since_best: dict[str, Any] | None = None
    resets: dict[str, Any] = field(default_factory=dict)
    nonfinite: dict[str, Any] | None = None
    microbatches: bool = False
    elastic: bool = False
    """Whether any number of ranks can go on from it."""
    witness: str = ""
    doubts: list[str] = field(default_factory=list)
    """What may hold state that the save could not see."""

    # Set by `migrations`.
    may_have_finished: bool = False
    has_one_best: bool = False
    """Whether the scores of all the run's models counted for one best."""
    unsaved: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Checkpoint:
    tracked: Tracked
    meta: CheckpointMeta

    @classmethod
    def of(cls, payload: Any, path: Path) -> "Checkpoint":
        if not isinstance(payload, dict) or not isinstance(stored := payload.get("_runner"), dict):
            raise DamagedError(f"{path} is damaged (it is not a checkpoint of the runner)")
        check_format(stored.get("format"), path)
        known = CheckpointMeta.__dataclass_fields__
        meta = CheckpointMeta(**{key: each for key, each in upgrade_checkpoint(stored).items() if key in known})
        meta.ended = {loop: Ended(*each) for loop, each in meta.ended.items()}
        meta.catalog = {step: Entry(*each) for step, each in meta.catalog.items()}
        entries = stored["tracked"].items()
        return cls({name: {"value": payload.get(name), "born": (0,), **entry} for name, entry in entries}, meta)

    def objects(self) -> dict[str, Any]:
        """The named ones, as they stand at the top."""
        return {name: entry["value"] for name, entry in self.tracked.items() if not name.startswith(_OWN)}

    def payload(self) -> Payload:
        top = self.objects()
        below = {
            name: {key: each for key, each in entry.items() if key != "value" or name not in top}
            for name, entry in self.tracked.items()
        }
        meta = {key: each if key == "ranks" else view(each, whole=True) for key, each in vars(self.meta).items()}
        return top | {"_runner": {"format": FORMAT, "tracked": below, **meta}}
