"""`run.json`, and `origin.json`, which has the first of these records.

docs/reference/formats.md describes the fields.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from runner.directory.lock import is_locked
from runner.directory.names import ORIGIN, RECORD
from runner.directory.replacing import RENAMED, standing
from runner.files import read_json
from runner.migrations import FORMAT, check_format, upgrade_record

RUNGS = (27, 9, 3)
"""A search pauses its trials at one of so many parts of their loop."""


class Rung(TypedDict):
    step: int
    score: Any


class Times(TypedDict, total=False):
    created: float
    updated: float
    finished: float | None
    seconds: float
    launched: float


class Best(TypedDict, total=False):
    monitor: str | None
    mode: str | None
    score: Any
    step: int
    file: str | None


class Parent(TypedDict, total=False):
    id: str
    dir: str
    step: int
    phases: int | None
    went_back: bool
    same: bool
    ranks: int


class Pace(TypedDict, total=False):
    share: float | None
    steps_per_second: float | None
    seconds_idle: float | None
    seconds_left: float | None


class SavedBy(TypedDict, total=False):
    ranks: int
    elastic: bool
    sharded: bool


@dataclass(frozen=True)
class RunRecord:
    """A new field needs a default, which the records from before it get."""

    id: str
    status: str
    format: int = FORMAT
    uid: str = ""
    name: str = ""
    exp: str | None = None
    step: int = 0
    total: int | None = None
    unit: str | None = None
    position: list[dict[str, Any]] | None = None
    pace: Pace | None = None
    phases: int = 1
    best: Best | None = None
    rungs: list[Rung] = field(default_factory=list)
    is_trial: bool = False
    earlier_bests: list[Any] = field(default_factory=list)
    result: Any = None
    error: dict[str, Any] | None = None
    inexact: list[str] = field(default_factory=list)
    nonfinite: dict[str, Any] | None = None
    stopped_by: str | None = None
    stalls: int = 0
    saved_by: SavedBy | None = None
    params: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    config_name: str | None = None
    configs: list[str] | None = None
    has_rules: bool = False
    parent: Parent | None = None
    rerun_of: str | None = None
    init_digest: str | None = None
    program: str | None = None
    takes_run: bool = True
    command: list[str] | None = None
    project: str | None = None
    versions: dict[str, Any] | None = None
    git: dict[str, Any] | None = None
    hardware: dict[str, Any] | None = None
    host: str | None = None
    card: str | None = None
    pid: int | None = None
    job: str | None = None
    times: Times = field(default_factory=lambda: Times())
    migrated: list[Literal["has_one_loop", "secrets_by_name", "min_by_default"]] = field(default_factory=list)
    """What the release that stored it did otherwise, until the run goes on."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "RunRecord":
        known = cls.__dataclass_fields__
        return cls(**{key: each for key, each in upgrade_record(stored).items() if key in known and each is not None})

    def stored(self) -> dict[str, Any]:
        return {key: each for key, each in vars(self).items() if each or key not in ("inexact", "migrated")}

    def but(self, **fields: Any) -> "RunRecord":
        return dataclasses.replace(self, **fields)

    @property
    def fixed_ranks(self) -> int | None:
        """The number of ranks on which it has trained, unless any other would give the same bits."""
        if self.saved_by:
            return None if self.saved_by.get("elastic") else self.saved_by["ranks"]
        return (self.hardware or {}).get("world_size")

    def wrong_field(self) -> str | None:
        """The first that has another type than it should, as after an edit by hand."""
        return _wrong_field(vars(self), RunRecord)


@functools.cache
def _field_types(kind: type) -> list[tuple[str, tuple[type, ...], type | None]]:
    """Each field's name, its classes, and the `TypedDict` that it is, if it is one."""
    found = []
    for name, hint in typing.get_type_hints(kind).items():
        first = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        section = first if typing.is_typeddict(first) else None
        classes = (dict,) if section else (int, float) if first is float else (typing.get_origin(first) or first,)
        found += [(name, (*classes, types.NoneType), section)] * (first is not Any)
    return found


def _wrong_field(values: Mapping[str, Any], kind: type) -> str | None:
    for name, classes, section in _field_types(kind):
        value: Any = values.get(name)
        if (section and type(value) is dict and _wrong_field(value, section)) or not isinstance(value, classes):
            return name
    return None


@dataclass(frozen=True)
class Origin:
    record: RunRecord | None = None
    template: str | None = None
    """The config as YAML, with its references."""
    home: str | None = None
    """The project's folder, if the template refers to that."""
    schemas: dict[str, Any] | None = None
    hydra: dict[str, Any] | None = None

    def stored(self) -> dict[str, Any]:
        own = {key: each for key, each in vars(self).items() if key != "record"}
        return (self.record.stored() if self.record else {}) | own


def read_origin(folder: Path) -> Origin:
    stored = read_json(folder / ORIGIN) or {}
    own: dict[str, Any] = {key: stored.get(key) for key in Origin.__dataclass_fields__ if key != "record"}
    return Origin(RunRecord.of(stored) if _is_record(stored) else None, **own)


def read_record(folder: Path) -> RunRecord | None:
    """The run's record with its true status, or None when the folder is not a run.

    A torn `run.json` is replaced by `origin.json`, the record as it was when the run began.
    An overwrite that was killed before its loop has replaced nothing, so the record is the earlier run's.
    """
    record = _read(folder)
    if (record is None or record.status == "died") and (place := standing(folder)) != folder:
        return _read(place, RENAMED)
    return record


def last_written(folder: Path) -> RunRecord | None:
    """`run.json` itself, for one who holds the folder, or knows who does."""
    stored = read_json(folder / RECORD) or {}
    return RunRecord.of(stored) if _is_record(stored) else None


def has_sound_record(folder: Path) -> bool:
    """Whether the status that `read_record` gives is the run's own last word."""
    return (read_json(folder / RECORD) or {}).get("status") in ("running", "finished", "stopped", "paused", "failed")


def _is_record(stored: dict[str, Any]) -> bool:
    return all(stored.get(key) is not None for key in ("format", "id", "status"))


def _read(folder: Path, suffix: str = "") -> RunRecord | None:
    for name in (RECORD + suffix, ORIGIN + suffix):
        stored = read_json(folder / name) or {}
        if isinstance(stored.get("format"), int):
            check_format(stored["format"], folder / name)
        if not _is_record(stored):
            continue
        record = RunRecord.of(stored)
        if record.status == "running" and not is_locked(folder):
            again = last_written(folder)  # It may have ended between the two looks.
            return again if again and again.status != "running" else record.but(status="died")
        return record
    return None
