"""What a front end asks of the launcher, and what comes of it."""

import abc
import dataclasses
import json
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from runner.config import identity
from runner.config.keys import Config, ours, setting, with_ours
from runner.config.overrides import has_misread_key
from runner.config.resolving import resolve, stored_form
from runner.config.sameness import PROJECT_DIR, Rules, portable, spelt
from runner.config.schemas import Schemas
from runner.config.variables import Variables, as_secrets
from runner.directory.record import RunRecord
from runner.files import strict
from runner.launch.neighbours import Neighbours
from runner.observers.probe import Probe
from runner.snapshot.importer import Importer
from runner.snapshot.sources import Sources

ABSENT: Any = object()
Differences = dict[str, tuple[Any, Any]]
"""For each key, the stored value and today's. Either may be `ABSENT`."""


class Loading(NamedTuple):
    importer: Importer
    unseeded: bool
    """Whether this process had drawn random numbers before there was a seed."""
    folder: Path
    launched: float
    """When the run's first command was given."""
    writes: bool


class Loaded(NamedTuple):
    call: Callable[[Any, Any], Any]
    """Takes the `Run`, if the function wants one, and the device."""
    schemas: Schemas
    """Those of `run.cfg`."""
    files: Sequence[str] = ()
    """What Hydra is going to write into the run's folder."""


class Entry(abc.ABC):
    """The experiment's function. Picklable."""

    exp: str | None = None
    program: str | None = None
    """What follows `python` to start it, unless that is the runner itself."""
    takes_run: bool = True
    makes_default_group: bool = True
    """Whether the runner makes torch's default process group. A script may make it itself."""
    hydra: Config | None = None
    """What a run keeps of the `hydra` node, for `resume=PATH`."""

    @abc.abstractmethod
    def enter(self) -> None:
        """Readies a process that may have been spawned for this run."""

    @abc.abstractmethod
    def file(self, spec: "RunSpec") -> Path | None:
        """That of the function, if it is the project's."""

    @abc.abstractmethod
    def load(self, spec: "RunSpec", loading: Loading) -> Loaded: ...

    def config_folders(self, sources: Sources) -> list[Path] | None:
        """In the project, unless they are just `configs`."""
        return None


@dataclass(frozen=True)
class RunSpec:
    template: Config
    """The config with its references."""
    overrides: list[str]
    entry: Entry
    sources: Sources
    resumes: Path | None = None
    step: int | None = None
    """The run that `resume=PATH` names, and the step of `resume=PATH@STEP`."""
    schemas: Schemas = field(default_factory=dict)
    choices: dict[str, str | None] = field(default_factory=dict)
    """The option of each config group."""
    config_name: str | None = None
    variables: tuple[str, ...] = ()
    """Those of the environment that the config reads."""
    doubted: Collection[str] = ()
    """Those among them that `differences` is to take for secrets, although the config does not say so."""
    cpus: int | None = None
    """This job's share of the CPUs, in a sweep."""
    quiet: bool = False
    """Whether output goes to `run.log` alone."""
    probe: Probe | None = None
    rung: int | None = None
    """For a search's trial, the one at which it pauses. One beyond the last has it run to its end."""
    rerun_of: str | None = None
    began: float = field(default_factory=time.time)
    """When the command was given, which a sweep's jobs share."""
    neighbours: Neighbours = field(default_factory=Neighbours)
    names_near_matches: bool = True

    def but(self, **fields: Any) -> "RunSpec":
        return dataclasses.replace(self, **fields)

    def with_settings(self, **settings: Any) -> "RunSpec":
        return self.but(template=with_ours(self.template, **settings))

    def seeded_as(self, record: RunRecord) -> "RunSpec":
        """With the seed that was drawn for a run."""
        return self.with_settings(seed=setting(record.params, "seed")) if self.settings["seed"] is None else self

    @cached_property
    def config(self) -> Config:
        """Resolved, but for a seed yet to be drawn and the run's folder."""
        return resolve(self.template)

    @cached_property
    def settings(self) -> Config:
        """The runner's keys."""
        return ours(self.config)

    @cached_property
    def stored(self) -> Config:
        """The config as a run keeps it, with stand-ins for text from the environment."""
        return stored_form(self.template, self.sources.project, self.config)

    @cached_property
    def params(self) -> dict[str, Any]:
        return identity.parameters(self.stored, self.sources.project)

    @cached_property
    def counted(self) -> Config:
        """What the run's `id` is the hash of."""
        return identity.counted(self.stored, self.sources.project)

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.settings["directory"])

    @cached_property
    def environment(self) -> Variables:
        return Variables(str(self.settings["entry"]), self.sources.project)

    def as_json(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Parameters as they come back from a record."""
        return dict(json.loads(as_secrets(json.dumps(strict(params), default=str), self.doubted)))

    @cached_property
    def _compared(self) -> tuple[dict[str, Any], set[str]]:
        """The parameters that count, and the keys whose values follow from a seed that is yet to be drawn."""
        own = self.as_json(self.params)
        seeded = self.as_json(self.with_settings(seed=1).params) if self.settings["seed"] is None else own
        unknown = {key for key in seeded if _differs(seeded[key], own.get(key, ABSENT))}
        return {key: value for key, value in self.rules.settled(own).items() if key not in unknown}, unknown

    @cached_property
    def _other_spellings(self) -> dict[str, Any]:
        """For each key whose value has a stand-in, that value in clear."""
        keys = [key for key, value in self._compared[0].items() if re.search(r"<secret:|<oc\.env:", spelt(value))]
        clear = self.as_json(identity.parameters(self.config, self.sources.project)) if keys else {}
        return {key: clear.get(key, ABSENT) for key in keys}

    def is_same_run(self, name: str, template: Config, params: Mapping[str, Any]) -> bool:
        """Whether a stored run is this one, whatever its hash."""
        return self.is_comparable(name, template) and self.differences(params, most_values=0) == {}

    def is_comparable(self, name: str, template: Config) -> bool:
        """Whether a stored run could be this one, by what its parameters do not show."""
        is_drawn, settings = ours(template).get("seed", 0) is None, self.settings
        is_alike = name == str(settings["name"]) and is_drawn == (settings["seed"] is None)
        return is_alike and not has_misread_key(template, self.template)

    def differences(self, params: Mapping[str, Any], most_values: int) -> Differences | None:
        """How a stored run's parameters differ from these.

        It gives up with None once more than `most_values` of the keys that both have differ.
        """
        (own, unknown), stored = self._compared, self.rules.settled(params) if self.rules else params
        found: Differences = {}
        for key, value in own.items():
            was = stored.get(key, ABSENT)
            if _differs(was, value) and (was is ABSENT or not self._is_spelt_otherwise(key, was, value)):
                found[key], most_values = (was, value), most_values - (was is not ABSENT)
                if most_values < 0:
                    return None
        return found | {key: (stored[key], ABSENT) for key in stored.keys() - own.keys() - unknown}

    def _is_spelt_otherwise(self, key: str, was: Any, value: Any) -> bool:
        """A run may have stored the project's path, or text from the environment, in another form."""
        if isinstance(value, str | list) and PROJECT_DIR in str(value) and portable(was, self.sources.project) == value:
            return True
        if key not in self._other_spellings and "<oc.env:" not in str(was):
            return False
        return not _differs(was, self._other_spellings.get(key, value)) or self.environment.is_same(was, value)


def _differs(old: Any, new: Any) -> bool:
    return old != new or type(old) is not type(new) or (type(old) is list and repr(old) != repr(new))


@dataclass
class Outcome:
    status: str
    """A run's status, or `refused`, or `running` when another process holds it."""
    code: int
    folder: Path | None = None
    result: Any = None
    message: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    skipped: bool = False
    """Whether the run had come so far before."""
    warnings: list[str] = field(default_factory=list)
