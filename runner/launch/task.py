"""The function that Hydra calls for each job, with whichever launcher."""

import enum
import re
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner.config.adopted import HELD
from runner.config.keys import SECTIONS, Config, ours
from runner.config.resolving import resolve
from runner.config.schemas import schemas_of
from runner.config.source import PROJECT
from runner.config.template import as_written, literal, make_template
from runner.config.wording import Wording
from runner.launch import output
from runner.launch.attempt import launch
from runner.launch.hydra_job import HydraJob
from runner.launch.job import Job, Outcome
from runner.launch.neighbours import Neighbours
from runner.launch.script import Script
from runner.launch.stored_config import read_origin
from runner.process.start import started_at
from runner.snapshot.sources import Sources


class JobError(Exception):
    """A job did not finish. Its cause has been printed already."""

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class Task:
    """Picklable, since joblib and submitit send it to other processes."""

    def __init__(self, script: Script | None = None) -> None:
        self.script, self.project = script, script.project if script else Path.cwd()
        self.began = started_at()
        self.stored: Path | None = None
        self.step: int | None = None
        self.exp: str | None = None
        self.swept = False
        self.overwrites = False
        self.cpus: int | None = None
        self.quiet = False
        self.looks_ahead = False
        """Whether the launcher plans each job before it starts it."""
        self.outcomes: list[Outcome] = []
        self.callbacks: Callbacks | None = None
        self.neighbours = Neighbours()
        if script is not None:
            self.__wrapped__ = script.function  # Hydra finds the configs from its file.

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "__wrapped__"} | {"callbacks": None}

    def sources(self, hydra: Any) -> Sources:
        """A sweep points Hydra at a frozen copy of the project, which holds the code as well."""
        if self.script is not None:
            return Sources(self.project, hydra[HELD].frozen and Path(hydra[HELD].frozen), self.script.folder)
        root = next(Path(each.path).parent for each in hydra.runtime.config_sources if each.provider == PROJECT)
        return Sources(self.project, None if root == self.project else root)

    def job(self, config: DictConfig) -> Job:
        """`config` may have its `hydra` node still."""
        hydra: Any = HydraConfig.get()
        origin, chosen = read_origin(self.stored) if self.stored else {}, as_written(hydra.runtime.choices)
        choices = (origin.get("choices") or {}) | {k: v for k, v in chosen.items() if not k.startswith("hydra/")}
        written, sources = _entries(config), self.sources(hydra)
        exp, adopted = None if self.script else choices.get("exp") or self.exp, None
        if self.script is None:
            written["name"] = literal(exp or "default") if written.get("name") is None else written["name"]
            template = make_template(written, config)
        else:
            output.stand_apart(Wording(self.script.program))
            held = as_written(hydra[HELD])
            template = _with_settings(written, held["settings"], config, self.script)
            kept = origin.get("hydra") or held["hydra"] | {"job.name": hydra.job.name}
            kept |= {"runtime.choices": chosen | choices}
            adopted = HydraJob(hydra._get_parent(), None if self.stored else template, kept, self.callbacks)
        self.swept = sources.frozen is not None
        self.overwrites |= ours(template).get("overwrite") is True
        return Job(
            template,
            as_written(hydra.overrides.task),
            exp,
            sources,
            self.stored,
            self.cpus,
            self.quiet,
            step=self.step,
            schemas=origin.get("schemas") or schemas_of(config),
            choices=choices,
            config_name=origin.get("config_name") or hydra.job.config_name,
            variables=tuple(re.findall(r"\$\{\s*oc\.env:\s*(\w+)", repr(written))),
            began=self.began,
            neighbours=self.neighbours,
            names_twins=not self.swept or (not self.looks_ahead and hydra.job.get("num", 0) == 0),
            script=self.script,
            hydra=adopted,
        )

    def __call__(self, config: DictConfig) -> Any:
        outcome = launch(self.job(config))
        self.outcomes.append(outcome)
        if outcome.code > 128 or (outcome.code and not self.swept):
            raise SystemExit(outcome.code)  # An Exception would let a sweep go on to its next job.
        if outcome.code:
            raise JobError(1, outcome.message or outcome.status)
        return outcome.result


def _entries(config: DictConfig) -> Config:
    """As they are written. Hydra's own node is large, and is left unread."""
    return {key: _written(config._get_node(key)) for key in config if key != "hydra"}  # type: ignore[misc]


def _written(node: Any) -> Any:
    if OmegaConf.is_config(node):
        return as_written(node)
    return node._value().name if isinstance(node._value(), enum.Enum) else node._value()


def _with_settings(written: Config, settings: Config, live: DictConfig, script: Script) -> Config:
    """The template of a script's job: its own config, with the runner's keys in a section."""
    key = next(key for key in SECTIONS if key not in written)
    settings = settings | {"entry": script.entry}
    settings["name"] = literal(script.file.stem) if settings["name"] is None else settings["name"]
    follows = settings["seed"] == "???"
    template = make_template(written | {key: settings | ({"seed": 0} if follows else {})}, live)
    if follows and "seed" in written:
        own = resolve(template)["seed"]
        template[key]["seed"] = "${seed}" if type(own) is int and 0 <= own < 2**63 else None
    return template
