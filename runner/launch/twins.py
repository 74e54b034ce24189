"""Stored runs whose config is a job's in all that counts, or nearly so."""

import contextlib
import functools
import json
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.checkpoint.catalog import saved_steps
from runner.config import identity, yaml_text
from runner.config.arguments import key_of, quote
from runner.config.concealing import Concealer
from runner.config.keys import Config, ours, seed_keys, with_ours
from runner.config.overrides import has_misread_key
from runner.config.resolving import stored_form
from runner.config.sameness import PROJECT_DIR, Rules, portable, spelt
from runner.config.variables import Variables, as_secrets
from runner.directory.names import CHECKPOINTS
from runner.directory.record import read_record
from runner.errors import RunnerError
from runner.files import strict
from runner.launch.job import Job
from runner.launch.stored_config import read_origin

Changes = dict[str, tuple[Any, Any]]
"""For each key that differs, the stored value and the job's."""
_ABSENT: Any = object()
_MOST_KEYS, _MOST_LOOKS = 6, 200
_MASKED = r"<secret:|<oc\.env:"
_LENGTH = re.compile(r"(^|[._])(epochs?|steps|iters|iterations|timesteps)$")
_NO_LENGTH = re.compile(r"warm|accum|log|eval|val|save|decay|start|every|per_|patience")
_NO_MATTER = re.compile(r"workers|pin_memory|prefetch|verbose|progress|(log|print)_(every|freq|interval)")


@dataclass
class Twin:
    folder: Path
    record: dict[str, Any]
    changes: Changes


def _differs(old: Any, new: Any) -> bool:
    return old != new or type(old) is not type(new) or (type(old) is list and repr(old) != repr(new))


class Twins:
    def __init__(
        self,
        job: Job,
        template: Config,
        config: Config,
        home: Path,
        parent: tuple[Any, ...] | None,
        secrets: Collection[str] = (),
    ) -> None:
        """`secrets` are variables to take for such, although the config does not say so."""
        self._job, self._template, self._config, self._home, self._parent = job, template, config, home, parent
        self._rules, self._drawn = Rules.of(ours(config)["directory"]), ours(config)["seed"] is None
        self._secrets, self._variables = secrets, Variables(str(ours(config)["entry"]), job.sources.project)
        self._params = self._as_stored(stored_form(template, job.sources.project, config))

    def _as_stored(self, config: Config) -> dict[str, Any]:
        params = identity.parameters(config, self._job.sources.project)
        return dict(json.loads(as_secrets(json.dumps(strict(params), default=str), self._secrets)))

    @functools.cached_property
    def _unknown(self) -> set[str]:
        """The keys whose values follow from a seed that is yet to be drawn."""
        if not self._drawn:
            return set()
        seeded = self._as_stored(stored_form(with_ours(self._template, seed=1), self._job.sources.project))
        return {key for key in seeded if _differs(seeded[key], self._params.get(key, _ABSENT))}

    def _near(self, most: int) -> Iterator[tuple[Path, Changes]]:
        """The folders whose runs differ in one value, or else in having or lacking keys, in `most` keys in all."""
        rules, own, unknown = self._rules, self._rules.settled(self._params), self._unknown
        placed, masked = ({key for key in own if re.search(mark, spelt(own[key]))} for mark in (PROJECT_DIR, _MASKED))
        clear = self._as_stored(self._config) if masked else own
        for name, stored in self._job.neighbours.params(self._home).items():
            old, changes, values = rules.settled(stored) if rules else stored, {}, 0
            for key, value in own.items():
                was = old.get(key, _ABSENT)
                if not _differs(was, value) or key in unknown:
                    continue
                if key in placed and portable(was, self._job.sources.project) == value:
                    continue
                is_masked = was is not _ABSENT and (key in masked or "<oc.env:" in str(was))
                if not is_masked or (_differs(was, clear.get(key, value)) and not self._variables.is_same(was, value)):
                    changes[key], values = (was, value), values + (was is not _ABSENT)
                    if values > min(most, 1):
                        break
            else:
                changes |= {key: (old[key], _ABSENT) for key in old.keys() - own.keys() - unknown}
                if len(changes) <= most and (len(changes) == 1 or not values):
                    yield self._home / name, changes

    def _opened(self, folder: Path, changes: Changes) -> Twin | None:
        with contextlib.suppress(RunnerError, OSError):
            record = read_record(folder) or {}
            link = record.get("parent") or {}
            parent = tuple(link[key] for key in ("id", "step", "ranks") if key in link) or None
            if record.get("name") == str(ours(self._config)["name"]) and parent == self._parent:
                template = yaml_text.load(read_origin(folder).get("template") or "")
                if (ours(template).get("seed", 0) is None) == self._drawn and not has_misread_key(
                    template, self._template
                ):
                    return Twin(folder, record, changes)
        return None

    def same(self) -> list[Twin]:
        """The runs that count as the job's. First comes the one that has got furthest, and then the most alike."""

        def merit(twin: Twin) -> tuple[Any, ...]:
            status, alike = twin.record["status"], twin.record["params"] == self._params
            step = 0 if status == "finished" else next(iter(saved_steps(twin.folder / CHECKPOINTS)), -1)
            return status == "finished", status == "running", step, alike, -twin.record["times"]["created"]

        return sorted(filter(None, (self._opened(*each) for each in self._near(0))), key=merit, reverse=True)

    def hint(self, swept: bool) -> str | None:
        """For a new run, a line about the stored one that its user may have meant."""
        typed, seeds = set(map(key_of, self._job.overrides)), seed_keys(self._params)

        def may_be_meant(changes: Changes) -> bool:
            if any(_ABSENT in pair for pair in changes.values()):
                return not any(f"{key}.".startswith(f"{each}.") for key in changes for each in typed)
            return any(
                key not in seeds and (not swept or key not in typed or _kind(key, *changes[key])) for key in changes
            )

        near = [each for each in self._near(_MOST_KEYS) if may_be_meant(each[1])]
        near.sort(key=lambda each: (not any(_kind(key, *pair) for key, pair in each[1].items()), len(each[1]), each[0]))
        for folder, changes in near[:_MOST_LOOKS]:
            status = _status(folder)
            if status and (text := self._advice(folder, changes, status)):
                twin = self._opened(folder, changes)
                if twin and twin.record["times"].get("launched") != self._job.began and not _was_typed(twin):
                    return f"This is a new run. {folder} {text}"
        return None

    def _advice(self, folder: Path, changes: Changes, status: str) -> str | None:
        conceal = Concealer().value
        changes = {key: (conceal(old, key), conceal(new, key)) for key, (old, new) in changes.items()}
        added = {key: new for key, (old, new) in changes.items() if old is _ABSENT}
        removed = [key for key, (_, new) in changes.items() if new is _ABSENT]
        resume = f"python -m runner {shlex.quote(f'resume={folder}')}"
        reuse = "If that changes no result, reuse it by adding this, here or in the config:"
        if added or removed:
            remedies = [f"++directory.assume.{key}={_literal(value)}" for key, value in added.items()]
            remedies += [self._ignoring(removed)] * bool(removed)
            parts = " and ".join(filter(None, [_keys("lacks", added), _keys("has", removed)]))
            return f"differs only in that it {parts}.\n  {reuse} {shlex.join(remedies)}"
        ((key, (old, new)),) = changes.items()
        difference = f"differs only in {key} ({spelt(old)}, now {spelt(new)})"
        ignore, kind = f"{reuse} {shlex.quote(self._ignoring([key]))}", _kind(key, old, new)
        if kind == "longer" and saved_steps(folder / CHECKPOINTS):
            return f"{difference}.\n  To train only the rest, as its child: {resume} {key}={new}"
        if kind == "no matter":
            return f"{difference}.\n  {ignore}"
        if status != "finished":
            return f"is unfinished, and {difference}.\n  To go on with it as it was: {resume}\n  {ignore}"
        return None

    def _ignoring(self, keys: list[str]) -> str:
        return f"++directory.ignore=[{','.join([*self._rules.ignore, *keys])}]"


def _kind(key: str, old: Any, new: Any) -> str | None:
    """What a change is, where that suggests by itself that the stored run would do."""
    if _ABSENT in (old, new):
        return "key"
    is_length = _LENGTH.search(key) and not _NO_LENGTH.search(key.rpartition(".")[2])
    if is_length and all(type(each) in (int, float) for each in (old, new)) and new > old:
        return "longer"
    return "no matter" if _NO_MATTER.search(key) else None


def _status(folder: Path) -> str | None:
    """That of an idle run which has work in it."""
    with contextlib.suppress(RunnerError, OSError):
        status = (read_record(folder) or {}).get("status")
        return status if status == "finished" or (status != "running" and saved_steps(folder / CHECKPOINTS)) else None
    return None


def _was_typed(twin: Twin) -> bool:
    """Whether a key that only the stored run has came from its command line."""
    typed = tuple(f"{key_of(each)}." for each in twin.record.get("command") or ())
    return any(new is _ABSENT and f"{key}.".startswith(typed) for key, (_, new) in twin.changes.items())


def _keys(verb: str, keys: Collection[str]) -> str:
    return f"{verb} {', '.join(keys)}" if keys else ""


def _literal(value: Any) -> str:
    """In Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    return quote(value) if isinstance(value, str) else json.dumps(value)
